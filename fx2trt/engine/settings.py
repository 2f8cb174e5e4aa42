"""Applies the rules of the installed TensorRT to the builder's options."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fx2trt import backend
from fx2trt.backend import Feature, trt
from fx2trt.core.options import BuilderOptions
from fx2trt.engine.timing_cache import TimingCache
from fx2trt.errors import InputError, warn_of_no_effect
from fx2trt.runtime.build_info import PORTABLE_CAPABILITY, BuildInfo, capability_of, parse_capability

CURRENT = "current"
"""Among `compute_capabilities`, the GPU that the engine is lowered for."""
_BUFFERS = (bytes, bytearray, memoryview, np.ndarray, trt.IHostMemory)


@dataclass(frozen=True)
class BuildSettings(BuilderOptions):
    """The builder's options, checked against the TensorRT in use. An option that it ignores warns."""

    timing_cache: Any = field(default=None, compare=False, repr=False)
    """The `serialized_cache` of an earlier TRTInterpreter result."""

    def __post_init__(self) -> None:
        if isinstance(self.compute_capabilities, str) and self.compute_capabilities == CURRENT:
            object.__setattr__(self, "compute_capabilities", [CURRENT])
        super().__post_init__()
        verbosity = self.profiling_verbosity
        self.require("profiling_verbosity", isinstance(verbosity, trt.ProfilingVerbosity), "a trt.ProfilingVerbosity")
        self.require("timing_cache", isinstance(self.timing_cache, _BUFFERS), "the bytes of an earlier result")
        if backend.has(Feature.COMPUTE_CAPABILITIES):
            known, asked = [*known_capabilities(), CURRENT], self.compute_capabilities
            is_valid = isinstance(asked, list | tuple) and all(isinstance(x, str) and x in known for x in asked)
            self.require("compute_capabilities", is_valid, f"a list from among {known}")
        if self.weight_streaming and self.require_user_allocation and backend.has(Feature.JIT_RUNTIME):
            raise InputError(f"{backend.describe()} can't combine weight_streaming with require_user_allocation.")
        self._warn_of_no_effect()

    def _warn_of_no_effect(self) -> None:
        reasons = {}
        if not backend.has(Feature.TIMING_CACHE):
            given = {
                "timing_cache": self.timing_cache is not None and memoryview(self.timing_cache).nbytes,
                "timing_cache_prefix": self.timing_cache_prefix,
                "save_timing_cache": self.save_timing_cache,
            }
            reason = f"{backend.describe()} times no kernels while it builds; cache_dir saves whole builds"
            reasons = {name: reason for name, is_given in given.items() if is_given}
        elif self.save_timing_cache and self.timing_cache_file is None:
            reasons["save_timing_cache"] = "no timing_cache_prefix says where"
        if any(x != CURRENT for x in self.compute_capabilities or ()) and not backend.has(Feature.COMPUTE_CAPABILITIES):
            reasons["compute_capabilities"] = f"{backend.describe()} builds for the GPU that it runs on"
        if self.hardware_compatible and backend.flavour == "rtx":
            reasons["hardware_compatible"] = "plans of TensorRT-RTX already run on compute capability 8.0 and later"
        if self.version_compatible and backend.flavour == "rtx":
            reasons["version_compatible"] = "a release of TensorRT-RTX loads only its own plans"
        if self.require_user_allocation and not backend.has(Feature.JIT_RUNTIME):
            reasons["require_user_allocation"] = "only TensorRT-RTX needs it to capture CUDA graphs"
        if self.cache_size_limit is not None and self.cache_dir is None:
            reasons["cache_size_limit"] = "there is no cache_dir"
        for name, reason in reasons.items():
            warn_of_no_effect(reason, **{name: True})

    @property
    def timing_cache_file(self) -> Path | None:
        prefix = self.timing_cache_prefix or os.environ.get("TRT_TIMING_CACHE_PREFIX")
        return Path(os.path.expanduser(f"{prefix}_timings.bin")) if prefix else None

    def timings(self) -> TimingCache | None:
        if not backend.has(Feature.TIMING_CACHE):
            return None
        given = None if self.timing_cache is None else bytes(self.timing_cache)
        return TimingCache(given, self.timing_cache_file, self.save_timing_cache)

    def provenance(self, device: torch.device, **known: Any) -> BuildInfo:
        """The build metadata of an engine that is built with these settings for `device`."""
        asked = self.compute_capabilities if backend.has(Feature.COMPUTE_CAPABILITIES) else None
        is_standard = backend.flavour == "standard"
        return BuildInfo.here(
            device,
            compute_capabilities=list(dict.fromkeys(_current(device) if x == CURRENT else x for x in asked or ())),
            hardware_compatible=self.hardware_compatible and is_standard,
            version_compatible=self.version_compatible and is_standard,
            weight_streaming=self.weight_streaming,
            **known,
        )

    def targets(self, device: torch.device) -> list[str]:
        """The compute capabilities that an engine for `device` must run on, as far as they are known."""
        provenance = self.provenance(device)
        if provenance.hardware_compatible:
            if parse_capability(here := capability_of(device)) < PORTABLE_CAPABILITY:
                raise InputError(f"hardware_compatible needs a GPU of compute capability 8.0 or newer, not {here}.")
            return ["8.0"]
        return provenance.compute_capabilities or ([capability_of(device)] if device.type == "cuda" else [])


def _current(device: torch.device) -> str:
    """The compute capability of `device`, or for the CPU, of the current GPU."""
    known = list(known_capabilities())
    if not backend.has_gpu():
        raise InputError(f"compute_capabilities has {CURRENT!r}, but there is no GPU. Name one from among {known}.")
    if (capability := capability_of(device)) not in known:
        raise InputError(
            f"compute_capabilities has {CURRENT!r}, but {backend.describe()} can't target this GPU's, {capability}. "
            "Leave the option out for a portable engine."
        )
    return capability


def known_capabilities() -> dict[str, Any]:
    """The compute capabilities that TensorRT-RTX can build for, by names such as "8.6"."""
    members = trt.ComputeCapability.__members__
    return {f"{name[2:-1]}.{name[-1]}": member for name, member in members.items() if name.startswith("SM")}

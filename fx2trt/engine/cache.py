"""The engine cache: stores engines in a directory, keyed by a hash of everything that affects the build."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch import fx

import fx2trt
from fx2trt import backend, converters, plugins, tracer
from fx2trt.converters import support
from fx2trt.core.specs import InputTensorSpec
from fx2trt.engine.fingerprint import NotFingerprintable, fingerprint
from fx2trt.engine.settings import BuildSettings
from fx2trt.errors import ArchiveError, CacheWarning, warn
from fx2trt.reference import ReferenceEngine, storage
from fx2trt.runtime.archive.engines import restore
from fx2trt.runtime.build_info import BuildInfo
from fx2trt.serialization.container import Reader, Writer
from fx2trt.serialization.encoding import Unstorable, require
from fx2trt.serialization.files import evict, require_regular_file, write_atomically
from fx2trt.tracer.ir.graph_utils import attribute_of, name_of

DEFAULT_SIZE_LIMIT = 20 << 30

_KIND = "cache entry"
_ENTRY = re.compile(r"[0-9a-f]{64}\.fx2trt-cache")
_PARTIAL = re.compile(rf"\.{_ENTRY.pattern}\.\w+\.partial")
_STALE_PARTIAL_SECONDS = 3600
_IMPORT_TIME = time.time()
_SCHEMA = {"key": str, "provenance": dict, "inputs": [str], "outputs": [str], "plan": int, "network": int | None}

_log = logging.getLogger("fx2trt.cache")


class BuiltEngine(NamedTuple):
    engine: Any
    input_names: list[str]
    output_names: list[str]


class Entry:
    """One engine's file in the cache. A cache failure causes a warning and a rebuild, never an error."""

    def __init__(self, path: Path, size_limit: int, allow_host_code: bool = False) -> None:
        self.path, self._size_limit, self._allow_host_code = path, size_limit, allow_host_code

    def read(self, device: torch.device) -> BuiltEngine | None:
        try:
            require_regular_file(self.path)
            with self.path.open("rb") as file:
                blobs = Reader(file, _KIND, str(self.path))
                with blobs.reading():
                    content = require(blobs.content, _SCHEMA, "the header")
                    if content["key"] != self.path.stem:
                        raise ArchiveError(f"{self.path} contains the entry for a different key.")
                    provenance = BuildInfo.from_json(content["provenance"])
                    engine = restore(
                        provenance, content["plan"], content["network"], blobs, device, self._allow_host_code
                    )
        except (FileNotFoundError, NotADirectoryError):
            _log.info("Engine cache miss: %s.", self.path)
            return None
        except (ArchiveError, OSError) as error:
            warn(f"A cache entry is unusable, so its engine is built again. {error}", CacheWarning)
            return None
        with contextlib.suppress(OSError):  # A read-only cache is still usable.
            os.utime(self.path)
        _log.info("Engine cache hit: %s.", self.path)
        return BuiltEngine(engine, content["inputs"], content["outputs"])

    def write(self, built: BuiltEngine, plan: Any, provenance: BuildInfo) -> None:
        blobs, engine = Writer(), built.engine
        try:
            content = {
                "key": self.path.stem,
                "provenance": dataclasses.asdict(provenance),
                "inputs": built.input_names,
                "outputs": built.output_names,
                "plan": blobs.add(plan),
                "network": storage.encode(engine, blobs) if isinstance(engine, ReferenceEngine) else None,
            }
            parts = blobs.parts(_KIND, content)
            size = sum(map(len, parts))
            if size > self._size_limit:
                reason = f"it takes {size:,} bytes, and cache_size_limit is {self._size_limit:,}"
                warn(f"The engine is not cached: {reason}.", CacheWarning)
                return
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._trim(self._size_limit - size)
            write_atomically(self.path, parts, durable=False)  # Checksums detect corruption from a power failure.
            self._trim(self._size_limit)  # Other processes may have added entries in the meantime.
        except (OSError, Unstorable, ArchiveError) as error:
            warn(f"The engine can't be cached in {self.path.parent}: {error}", CacheWarning)

    def _trim(self, budget: int) -> None:
        """Evicts the least recently used entries until the rest fit in `budget` bytes. Ignores unrelated files."""
        paths = list(self.path.parent.iterdir())
        for path in paths:
            with contextlib.suppress(OSError):  # Another process may be removing it.
                if _PARTIAL.fullmatch(path.name) and time.time() - path.stat().st_mtime > _STALE_PARTIAL_SECONDS:
                    path.unlink()
        evict((path for path in paths if _ENTRY.fullmatch(path.name)), budget, lambda file: file.st_size, self.path)


def entry_for(
    module: fx.GraphModule,
    specs: Sequence[InputTensorSpec],
    device: torch.device,
    settings: BuildSettings,
    verbosity: Any,
    renames: dict[str, str],
) -> Entry | None:
    """Returns the cache entry for this build, or None if there is no `cache_dir` or no reliable key."""
    if settings.cache_dir is None:
        return None
    options = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings) if field.compare}
    provenance = settings.provenance(device)  # It resolves "current" to a compute capability.
    options.update(
        profiling_verbosity=int(verbosity), renames=renames, compute_capabilities=provenance.compute_capabilities
    )
    shapes = [
        (spec.dtype, tuple(spec.shape), np.array(spec.shape_ranges).tolist(), spec.has_batch_dim) for spec in specs
    ]
    try:
        key = fingerprint((_environment(device), options, shapes, module), functools.partial(_describe, digests={}))
    except NotFingerprintable as reason:
        warn(f"cache_dir is not used for this engine, since changes could go undetected: {reason}.", CacheWarning)
        return None
    limit = DEFAULT_SIZE_LIMIT if settings.cache_size_limit is None else settings.cache_size_limit
    return Entry(
        Path(os.path.expanduser(settings.cache_dir)) / f"{key}.fx2trt-cache",
        limit,
        provenance.version_compatible,
    )


def _describe(module: fx.GraphModule, digests: dict[int, tuple[Any, str]]) -> list[Any]:
    """Describes each node and its converter for hashing. `digests` memoizes the converters' digests."""
    described = []
    for node in module.graph.nodes:
        target = attribute_of(node) if node.op in ("get_attr", "call_module") else node.target
        # Source lines are left out, so that editing a comment does not cause a rebuild.
        marks = {key: mark for key, mark in node.meta.items() if isinstance(mark, int | float)}
        converter = _converter_digest(node, digests) if node.op.startswith("call_") else None
        described.append((node.name, node.op, target, node.args, node.kwargs, node.meta.get("val"), marks, converter))
    return described


def _converter_digest(node: fx.Node, digests: dict[int, tuple[Any, str]]) -> str:
    converter = support.converter_for(node)
    if id(converter) not in digests:
        try:
            digests[id(converter)] = converter, fingerprint(converter)
        except NotFingerprintable as reason:
            raise NotFingerprintable(f"for the converter of {name_of(node)}, {reason}") from None
    return digests[id(converter)][1]


def _environment(device: torch.device) -> list[Any]:
    versions = [_own_source(), sys.version, str(torch.__version__), np.__version__, sympy.__version__]
    features = [feature.name for feature in backend.Feature if backend.has(feature)]
    # Standard TensorRT chooses kernels by timing them on this specific GPU model.
    gpu_name = None if backend.flavour == "rtx" else torch.cuda.get_device_name(device.index)
    return [
        versions,
        features,
        BuildInfo.here(device).as_name(),
        device.type,
        gpu_name,
        os.environ.get("NVIDIA_TF32_OVERRIDE"),
    ]


@functools.cache
def _own_source() -> list[str]:
    """Hashes fx2trt's source files, since the version number alone would miss edits to a checkout."""
    directories = [directory for package in (fx2trt, converters, plugins, tracer) for directory in package.__path__]
    files = {path.resolve() for directory in directories for path in Path(directory).rglob("*.py")}
    digests = sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in files)
    for path in files:
        if _IMPORT_TIME <= path.stat().st_ctime <= time.time():  # A later time is from a file server's clock.
            raise NotFingerprintable(f"{path} has changed since fx2trt was imported")
    return [fx2trt.__version__, *digests]

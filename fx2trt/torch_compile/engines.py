"""Builds and caches the engines of one Dynamo graph, by set of weights and by range of shapes."""

import contextlib
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fx2trt.core.autocast import without_autocast
from fx2trt.core.digests import weight_digest
from fx2trt.core.specs import InputTensorSpec
from fx2trt.core.warning_filters import ignoring
from fx2trt.errors import (
    EagerError,
    FallbackWarning,
    Fx2TrtError,
    InputError,
    ProfileClampedWarning,
    UnsupportedError,
    warn,
)
from fx2trt.lowering.options import LoweringOptions
from fx2trt.lowering.whole import lower_whole
from fx2trt.runtime import LoweredModule
from fx2trt.torch_compile.arguments import Arguments
from fx2trt.torch_compile.eager import UnderAutocast

MOST_CHANGES = 2
"""How many rebuilds a changing constant may cause before it becomes an input of the engine."""
MOST_INSTANCES = 64
MOST_BUILDS = 12
"""How many times one set of weights may be built for new shapes."""

_log = logging.getLogger("fx2trt")
Key = tuple[bytes | str, ...]


@dataclass
class _Instance:
    """The engines that were built for one set of values of the constants."""

    storages: "list[weakref.ref[torch.UntypedStorage]]" = field(default_factory=list)
    models: list[LoweredModule] = field(default_factory=list)
    builds: int = 0


class Engines:
    """Builds engines on demand. The arguments at the positions `written` are always inputs."""

    def __init__(self, arguments: Arguments, written: set[int], lowering: LoweringOptions) -> None:
        self._arguments, self._written, self._lowering = arguments, written, lowering
        arguments.make_inputs(written)
        self._instances: dict[Key, _Instance] = {}
        self._changes = Counter[int]()
        self._takes_ranges = True
        self._lock = threading.Lock()

    def run(self, args: Sequence[Any], may_build: bool) -> Sequence[Any] | None:
        """Runs the graph without its epilogue. Returns None if that needs a new engine and `may_build` is false."""
        with self._lock:
            instance = self._instance_for(args)
            models, tensors = list(instance.models), self._arguments.tensors(args)
        for model in models:
            with contextlib.suppress(InputError):  # It was built for other shapes. Nothing has been mutated.
                return tuple(model(*tensors))
        if not may_build:
            return None
        with self._lock:
            if self._instance_for(args) is instance and instance.models == models:
                return tuple(self._add_model(instance, args, tensors)(*tensors))
        return self.run(args, may_build)  # Another thread has built meanwhile.

    def _add_model(self, instance: _Instance, args: Sequence[Any], tensors: Sequence[torch.Tensor]) -> LoweredModule:
        if instance.builds == MOST_BUILDS:
            raise UnsupportedError(f"It has been built for {MOST_BUILDS} shapes, and these are different again.")
        replaces = self._takes_ranges and self._arguments.exceeds_ranges(tensors)
        model = self._build(args, [tensor.detach() for tensor in tensors])
        instance.models[:] = [model] if replaces else [model, *instance.models]
        instance.builds += 1
        return model

    def _instance_for(self, args: Sequence[Any]) -> _Instance:
        constants, floats = self._arguments.constants, self._arguments.floats
        key = tuple(repr(args[i].item()) if i in floats else weight_digest(args[i]) for i in constants)
        if key in self._instances:
            return self._instances[key]
        if volatile := self._retire(key, args):
            _log.info("%d constant(s) of a graph keep changing, and become inputs of its engine.", len(volatile))
            self._arguments.make_inputs(volatile)
            self._instances.clear()
            return self._instance_for(args)
        instance = self._instances[key] = _Instance()
        models = instance.models
        # The engines are freed with their model. The tensor of a float argument lives for one call only.
        instance.storages = [
            weakref.ref(args[i].untyped_storage(), None if i in floats else lambda _: models.clear()) for i in constants
        ]
        return instance

    def _retire(self, key: Key, args: Sequence[Any]) -> set[int]:
        """Drops the instances that the new `key` replaces, and returns the constants that change too often."""
        changed, differing = set[int](), set[int]()
        for old_key, instance in list(self._instances.items()):
            entries = zip(self._arguments.constants, instance.storages, old_key, key, strict=True)
            floats = self._arguments.floats  # Their tensors are obsolete, even if the garbage collector has yet to run.
            storages = {i: None if i in floats else storage() for i, storage, old, new in entries if old != new}
            differing.update(storages)
            if any(storage is None or storage is args[index].untyped_storage() for index, storage in storages.items()):
                changed.update(storages)
                del self._instances[old_key]
        self._changes.update(changed)
        if len(self._instances) == MOST_INSTANCES:
            return differing
        return {index for index in changed if self._changes[index] > MOST_CHANGES}

    def _build(self, args: Sequence[Any], tensors: Sequence[torch.Tensor]) -> LoweredModule:
        static = InputTensorSpec.from_tensors(tensors)
        specs = self._arguments.widen(tensors) if self._takes_ranges else static
        try:
            return self._lower(args, tensors, specs)
        except Fx2TrtError as error:
            if specs == static or isinstance(error, EagerError):
                raise
            model, self._takes_ranges = self._lower(args, tensors, static), False
            reason = f"because no engine supports a range. {error}"
            warn(f"A graph of torch.compile gets an engine for each shape, {reason}", FallbackWarning)
            return model

    def _lower(
        self, args: Sequence[Any], tensors: Sequence[torch.Tensor], specs: Sequence[InputTensorSpec]
    ) -> LoweredModule:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            ignoring(ProfileClampedWarning),
        ):  # The user asked for no range.
            model = UnderAutocast(self._arguments.bound_to(args))
            with without_autocast():
                options = self._lowering.with_graph(input_specs=specs)
                lowered = lower_whole(model, tensors, options, adds_sizes=False)  # Other sizes are built on demand.
        writes = {self._arguments.inputs[index] for index in lowered.signature.writes if index < len(tensors)}
        if lowered.signature.state or writes != self._written:
            raise UnsupportedError("Its engine would not write to the tensors that PyTorch writes to.")
        _log.info("Lowered a graph of torch.compile:\n%s", lowered.summary())
        return lowered

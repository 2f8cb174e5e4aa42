"""Lowers one recorded method, or else the outermost submodules in it, by repeating its calls on a private copy."""

import contextlib
import copy
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from fx2trt.acceleration.recorder import Call
from fx2trt.core.precision import KeptNode
from fx2trt.core.specs import InputTensorSpec
from fx2trt.errors import UnsupportedError
from fx2trt.lowering.options import LoweringOptions
from fx2trt.lowering.partial import recording
from fx2trt.lowering.partial.runs import Run, Runs, as_reference
from fx2trt.lowering.partial.search import Search, definition_of
from fx2trt.lowering.whole import lower_whole
from fx2trt.runtime import LoweredModule
from fx2trt.runtime.lowered_call import Autocast, tensors_of
from fx2trt.tracer.eager.model_copy import independent_copy

ROOT = "accelerated_module"
"""The path of the recorded module in a `Caller`."""
_IS_GLUE = "it has no matmul or convolution, so an engine would gain little and would limit its inputs"


class Caller(nn.Module):
    """Calls a module's `forward` as the user's code did. The search for submodules starts below a model."""

    def __init__(self, module: nn.Module, autocast: Autocast) -> None:
        super().__init__()
        self.add_module(ROOT, module)
        self.training, self.autocast = False, autocast

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for device_type, dtype in self.autocast:
                stack.enter_context(torch.autocast(device_type, dtype))
            return self.get_submodule(ROOT).forward(*args, **kwargs)


class RecordedRuns(Runs):
    """The recorded calls, and for each form among them the calls at the ends of its ranges."""

    def __init__(self, caller: Caller, calls: Sequence[Call], options: LoweringOptions, calibrates: bool) -> None:
        given = [Run(*call.rebuild()) for call in calls]
        super().__init__(caller, given[0].args, options.graph)
        self.given, self.calibration = given, given if calibrates else []
        self._forms: dict[object, list[Run]] = {}
        for call, run in zip(calls, given, strict=True):
            self._forms.setdefault(call.form, []).append(run)

    def corners(self, largest_bytes: int) -> Iterator[Run]:
        for runs in self._forms.values():
            of_form = copy.copy(self)
            of_form.given = runs
            if not any(runs[0].shapes):
                of_form.options = dataclasses.replace(self.options, max_batch_size=None)
            yield from Runs.corners(of_form, largest_bytes)

    def is_same_in_training(self) -> bool:
        """Whether the module, with the modes that its layers have, computes what it does in eval mode."""
        training = [part for part in self.original.modules() if part.training]
        if any(_drops(part) for part in training):
            return False
        for runs in self._forms.values() if training else ():
            results = []
            for model in (independent_copy(self.original, copy_parameters=True), self.fresh_model()):
                run = runs[0].copied()
                with as_reference(run, model):
                    results.append([*tensors_of(run.on(model)), *model.buffers()])
            if len(results[0]) != len(results[1]) or not all(map(_are_close, *results)):
                return False
        return True


def _drops(module: nn.Module) -> bool:
    """Whether the module has a rate of dropout. A layer that is dropped now and then would not show in one call."""
    rates = [value for name, value in vars(module).items() if "drop" in name or name == "p"]
    return any(type(rate) is float and 0 < rate < 1 for rate in rates)


def _are_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return is_alike and bool(torch.isclose(first, second, rtol=1e-5, atol=1e-6, equal_nan=True).all())


class RecordedSearch(Search[LoweredModule]):
    """With `whole`, it tries the recorded module only."""

    whole_is_verified = False

    def __init__(self, runs: RecordedRuns, options: LoweringOptions, whole: bool) -> None:
        super().__init__(runs, options, lower_whole)
        self._whole = whole
        self.examples: dict[str, list[recording.Call]] = {}
        """The calls that each submodule was lowered for, with their arguments."""

    def search(self) -> None:
        self.run(UnsupportedError())
        del self.kept[0]  # That is the caller.

    def called_within(self, path: str) -> Collection[str]:
        return {other for other, calls in self.survey.calls.items() if any(path in call.callers for call in calls)}

    def _is_ruled_out(self, path: str) -> bool:
        if self._whole and path != ROOT:
            self._closed.add(path)
            return True
        if path != ROOT and self._is_glue(path):
            module = self.runs.model.get_submodule(path)
            self._closed.add(path)
            self.kept.append(KeptNode(path, type(module).__name__, definition_of(module, path), _IS_GLUE))
            return True
        return super()._is_ruled_out(path)

    def _is_glue(self, path: str) -> bool:
        """Whether it only prepares data for other layers, as a detector's `transform` does for images of any size."""
        own, every = (any(call.matmuls for call in self.survey.calls[x]) for x in (path, ROOT))
        return every and not own and self.options.graph.min_acc_module_size is None

    def _at_requested_size(self, path: str, call: recording.Call) -> recording.Call:
        run = self.runs.surveyed[call.run]
        if path == ROOT and run.requested and call.shapes == run.shapes:
            return dataclasses.replace(call, shapes=run.requested, run=0)  # Run 0 is a given one, with no shortfall.
        return call

    def _attempt_with(
        self,
        path: str,
        specs: Sequence[InputTensorSpec],
        calls: Sequence[recording.Call],
        samples: Sequence[recording.Call],
    ) -> LoweredModule:
        result = super()._attempt_with(path, specs, calls, samples)
        self.examples.setdefault(path, []).extend(calls)
        return result

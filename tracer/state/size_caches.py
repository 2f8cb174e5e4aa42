"""Empties the caches that earlier calls have filled for one input size, such as the grid of a detection head.

The model compares each input with the cached size, so a trace would hold only for that size, or only for the others.
"""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fx2trt.core.specs import InputTensorSpec, Shape, count_profiles
from fx2trt.core.tolerance import TOLERANCES, layout_difference, relative_error
from fx2trt.errors import Fx2TrtError, UnsupportedError, holding_warnings, warn
from fx2trt.tracer.eager.attributes import Path, assign, describe, is_plain_tensor, restoring, value_at, values_in
from fx2trt.tracer.eager.example import Example, resized, set_eval
from fx2trt.tracer.eager.model_copy import independent_copy
from fx2trt.tracer.eager.state_carrier import CALL_COUNT
from fx2trt.tracer.ir.guards import StoppedEarly, size_range
from fx2trt.tracer.ir.module import AccModule


def trace_with_empty_caches(
    example: Example, specs: Sequence[InputTensorSpec], trace: Callable[[], AccModule]
) -> AccModule:
    """Returns `trace()`. If that fails or loses sizes because of a filled cache, empties it and traces again."""
    if not example.has_data or example.program is not None or not count_profiles(specs):
        return trace()
    with holding_warnings() as warnings:
        try:
            first: AccModule | UnsupportedError = trace()
        except StoppedEarly:  # An earlier trace has shown that no cache is the cause.
            raise
        except UnsupportedError as error:
            first = error
    if emptied := _emptied(example, _telling_shapes(example, specs, first)):
        with contextlib.ExitStack() as undo, contextlib.suppress(*[UnsupportedError] * isinstance(first, AccModule)):
            undo.enter_context(restoring(example.model))
            undo.callback(setattr, example, "carrier", example.carrier)
            for name in (*example.carrier.buffers, CALL_COUNT) if example.carrier else ():
                with contextlib.suppress(AttributeError):
                    delattr(example.model, name)
            example.carrier = None
            _assign_all(example.model, emptied)
            module = trace_with_empty_caches(example, specs, trace)
            undo.pop_all()
            return module
    for warning in warnings:
        warn(*warning)
    if isinstance(first, UnsupportedError):
        raise first
    return first


def _telling_shapes(
    example: Example, specs: Sequence[InputTensorSpec], outcome: AccModule | UnsupportedError
) -> list[list[Shape]]:
    """The shapes at which a cache would be refilled, if one can be the cause of `outcome`."""
    lost: list[list[Shape]] = []
    if isinstance(outcome, AccModule):
        corners: list[list[Shape]] = [
            [tuple(x.range_in(p)[end]) for x in specs] for p in range(count_profiles(specs)) for end in (0, 2)
        ]
        lost = [shapes for shapes in corners if outcome.sizes.rejection_reason(shapes)]
        if not (lost or (example.carrier and outcome.sizes.guards)):
            return []

    def other(size: int, low: int, high: int) -> int:
        return high if size == low else low

    pairs = zip(example.tensors, specs, strict=True)
    differing: list[Shape] = [
        tuple(other(size, *size_range(spec, axis)) for axis, size in enumerate(x.shape)) for x, spec in pairs
    ]
    return [differing, *(shapes for shapes in lost if shapes != differing)]


def _emptied(example: Example, others: list[list[Shape]]) -> dict[Path, Any]:
    """The empty value of each cache: of what follows the input sizes, but is not needed to get the same results."""
    held = {path: x for path, x in values_in(example.model).items() if _can_be_emptied(x)} if others else {}
    emptied: dict[Path, Any] = {}
    calls = [example.tensors]
    if not held or not (usual := _run(example, {}, calls)):
        return {}
    for shapes in others:
        tensors = [resized(tensor, shape) for tensor, shape in zip(example.tensors, shapes, strict=True)]
        if unusual := _run(example, {}, [tensors]):
            calls.append(tensors)
            for path, value in held.items():
                if (empty := _empty(emptied.get(path, value), usual[0].get(path), unusual[0].get(path))) is not None:
                    emptied[path] = empty
    emptied = {path: empty for path, empty in emptied.items() if describe(empty) != describe(held[path])}
    if not emptied or not (expected := _run(example, {}, [*calls, example.tensors])):
        return {}
    twice = _run(example, {}, [example.tensors] * 2)
    if not twice or any(describe(twice[0].get(path)) != describe(usual[0].get(path)) for path in emptied):
        return {}  # It is a counter, or state that grows.
    actual = _run(example, emptied, [*calls, example.tensors])
    return emptied if actual and len(actual[1]) == len(expected[1]) and all(map(_agree, actual[1], expected[1])) else {}


def _can_be_emptied(value: Any) -> bool:
    if is_plain_tensor(value):
        return not isinstance(value, nn.Parameter) and value.ndim > 0
    return type(value) is int and value > 0


def _empty(value: Any, first: Any, second: Any) -> Any:
    """`value` with 0 for each size that differs between `first` and `second`, or None if there is none."""
    if type(first) is not type(second) or describe(first) == describe(second):
        return None
    if not isinstance(value, Tensor):
        return 0
    if not isinstance(first, Tensor) or not value.ndim == first.ndim == second.ndim:
        return value.new_empty([0] * value.ndim)
    return value.new_empty([size * (a == b) for size, a, b in zip(value.shape, first.shape, second.shape, strict=True)])


def _assign_all(model: nn.Module, values: dict[Path, Any]) -> None:
    for path, value in values.items():
        if value_at(model, path) is not None:
            assign(model, path, value)


def _run(
    example: Example, values: dict[Path, Any], calls: Sequence[Sequence[Tensor]]
) -> tuple[dict[Path, Any], list[Tensor]] | None:
    """Makes `calls` to a copy of the model that has `values`. Returns what it then holds and the outputs, or None."""
    twin = copy.copy(example)
    twin.model, twin.carrier = independent_copy(example.model, copy_parameters=True), None
    set_eval(twin.model)
    _assign_all(twin.model, values)
    try:
        with torch.inference_mode(False), holding_warnings():
            runs = [twin.run_in_place([tensor.detach().clone() for tensor in call]) for call in calls]
    except Fx2TrtError:
        return None
    return values_in(twin.model), [output for run in runs for output in run.outputs]


def _agree(actual: Tensor, expected: Tensor) -> bool:
    tolerance = TOLERANCES.get(expected.dtype, 1e-4)
    return not layout_difference(actual, expected) and relative_error(actual, expected) <= tolerance

"""Tests a converter in one line.

    assert_converts(torch.add, dynamic((1, 2, 8), 3), torch.randn(3), ops={acc_ops.add})

A real engine is built each time. It runs on the GPU if there is one, else in the reference evaluator;
the environment variable FX2TRT_TEST_DEVICE overrides that.
"""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fx2trt import backend, passes
from fx2trt.comparison import scale_of
from fx2trt.errors import AccuracyError, InputError, UnsupportedError
from fx2trt.interpreter import TRTInterpreter
from fx2trt.runtime import LoweredModule, TRTModule
from fx2trt.specs import InputTensorSpec
from fx2trt.tracer.example import Example
from fx2trt.tracer.graphs import calls_in, lowest_precision, name_of
from fx2trt.tracer.tracing import trace_example
from fx2trt.verification import Verifier

__all__ = ["Dynamic", "as_module", "assert_converts", "assert_refuses", "dynamic"]

TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_CORNERS = ("minimum", "optimum", "maximum")


@dataclass(frozen=True)
class Dynamic:
    """An input of varying shape, as `dynamic` makes it."""

    spec: InputTensorSpec
    values: Callable[[tuple[int, ...]], torch.Tensor] | None = None

    def sample(self, corner: int) -> torch.Tensor:
        shape, dtype = tuple(self.spec.range_in(0)[corner]), self.spec.dtype
        if self.values:
            return self.values(shape).to(dtype)
        if dtype.is_floating_point or dtype == torch.bool:
            return self.spec.to_random_tensor(corner)
        return torch.randint(-9 if dtype.is_signed else 0, 10, shape, dtype=dtype)


def dynamic(
    *sizes: int | tuple[int, int, int],
    dtype: torch.dtype = torch.float32,
    values: Callable[[tuple[int, ...]], torch.Tensor] | None = None,
) -> Dynamic:
    """An input whose sizes are each an int or `(min, opt, max)`. `values(shape)` makes its data."""
    least, best, most = (tuple(s if isinstance(s, int) else s[corner] for s in sizes) for corner in range(3))
    return Dynamic(InputTensorSpec.from_ranges([(least, best, most)], dtype), values)


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def as_module(model: Callable[..., Any]) -> nn.Module:
    """`model` if it is a module, or else a module that calls it."""
    return model if isinstance(model, nn.Module) else _Function(model)


def assert_converts(
    model: Callable[..., Any],
    *inputs: Any,
    ops: Collection[Any] = (),
    absent_ops: Collection[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
) -> None:
    """Asserts that a module or function becomes one engine, whose results are eager's.

    Structure, shapes, dtypes and values are compared, with TF32 off. `dynamic` inputs are tried as
    static ones first, then at their minimum, optimum and maximum in one engine. If a converter used
    a feature that some TensorRT lacks, all is repeated without it.

    Args:
        model: What to lower.
        inputs: Its arguments: tensors, `dynamic` inputs or InputTensorSpecs, and anything else.
        ops: acc_ops that the traced graph must hold.
        absent_ops: acc_ops that it must not hold.
        kwargs: Its keyword arguments.
        tolerance: The error allowed in each value, relative to it. Values below 1 count as 1, or as
            the output's scale if that is smaller.
    """
    module = as_module(model)
    examples = [Example(module, *call) for call in _calls(inputs, kwargs or {})]
    try:
        _check(examples[1:2] or examples, ops, absent_ops, tolerance)
        if len(examples) > 1:
            _check(examples, ops, absent_ops, tolerance)
    except AccuracyError as error:
        raise AssertionError(str(error)) from None


def assert_refuses(
    model: Callable[..., Any], *inputs: Any, match: str, kwargs: Mapping[str, Any] | None = None
) -> None:
    """Asserts that lowering raises UnsupportedError, with a message in which the pattern `match` is found."""
    try:
        assert_converts(model, *inputs, kwargs=kwargs)
    except UnsupportedError as error:
        if not re.search(match, str(error)):
            raise AssertionError(f"Refused, but not for {match!r}: {error}") from error
    else:
        raise AssertionError("The model was converted, and should have been refused.")


def _calls(inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
    """The one call of static inputs, or the calls at the three corners of dynamic ones."""
    varying: list[Dynamic] = []

    def at(corner: int, value: Any) -> Any:
        if isinstance(value, InputTensorSpec):
            if len(value.shape_ranges) > 1:
                raise InputError("The test kit takes specs with one profile.")
            value = Dynamic(value)
        if isinstance(value, Dynamic):
            varying.append(value)
            return value.sample(corner)
        if type(value) is dict:
            return {key: at(corner, part) for key, part in value.items()}
        return type(value)(at(corner, part) for part in value) if type(value) in (list, tuple) else value

    for corner in range(len(_CORNERS)):
        yield at(corner, (tuple(inputs), dict(kwargs)))
        if not varying:
            return


def _check(
    examples: Sequence[Example], ops: Collection[Any], absent_ops: Collection[Any], tolerance: float | None
) -> None:
    """Builds one engine for the shapes of `examples`, and compares it with eager on each."""
    optimum = examples[len(examples) // 2]
    specs = [
        InputTensorSpec.from_ranges([(tuple(a.shape), tuple(b.shape), tuple(c.shape))], b.dtype, b.device)
        for a, b, c in zip(examples[0].tensors, optimum.tensors, examples[-1].tensors, strict=True)
    ]
    traced = trace_example(optimum, specs)
    found = {node.target: name_of(node) for node in calls_in(traced.graph)}
    for label, wrong in (("lacks", set(ops) - found.keys()), ("holds", set(absent_ops) & found.keys())):
        if wrong:
            names = sorted(getattr(op, "__name__", str(op)) for op in wrong)
            raise AssertionError(f"The graph {label} {names}. Its ops are {sorted(found.values())}.")
    passes.optimize(traced)

    precision = lowest_precision(traced.graph)
    # Sums of 16-bit values leave errors in proportion to the largest term, also in small results.
    scale = (lambda expected: min(scale_of(expected), 1.0)) if precision == torch.float32 else scale_of
    verifier = Verifier(optimum, traced, tolerance or TOLERANCES[precision], scale)
    device = os.environ.get("FX2TRT_TEST_DEVICE") or ("cuda" if backend.has_gpu() else "cpu")
    pending: list[frozenset[backend.Feature]] = [frozenset()]
    for switched_off in pending:
        with backend.without(*switched_off):
            interpreter = TRTInterpreter(traced, specs)
            engine = TRTModule(*interpreter.run(tf32=False, device=device), device=device)
        lowered = LoweredModule(engine, traced.signature, traced.state)
        for example in examples:
            verifier.verify(example.tensors, lowered.run_flat(example.tensors))
        for feature in sorted(interpreter.features_used, key=str):
            if switched_off | {feature} not in pending:
                pending.append(switched_off | {feature})

"""Every use of a private torch API, so that a new torch release has one file to break."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import _meta_registrations, _prims_common
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._library.custom_ops import CustomOpDef
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.ao.quantization.fx import _decomposed  # noqa: F401 - it defines the ops of PT2E
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true
from torch.nn.modules import transformer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "FloorDiv",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "ShapeEnv",
    "TorchDispatchMode",
    "enable_python_dispatcher",
    "statically_known_true",
    "unset_fake_temporarily",
]

quantized_decomposed: Any = torch.ops.quantized_decomposed


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def as_overloads(target: object) -> list[OpOverload]:
    """The overloads that a torch op, a packet of them or a `torch.library` custom op stands for."""
    if isinstance(target, CustomOpDef):
        return [target._opoverload]
    if isinstance(target, OpOverloadPacket):
        return [getattr(target, name) for name in target.overloads()]
    return [target] if isinstance(target, OpOverload) else []


def torch_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """Torch's own way of writing `op` in simpler ops, if it has one."""
    listed = decomposition_table.get(op)
    # These take the arguments of torch.nn.functional, and so misread ATen's: a reduction as `size_average`.
    is_misfit = listed is None or listed.__module__ == "torch._refs.nn.functional"
    return op.decompose if is_misfit and op._can_decompose() else listed


def graph_being_traced() -> torch.fx.Graph | None:
    """The graph to which torch.export is adding nodes, if it is."""
    mode = get_proxy_mode()
    return mode.tracer.graph if mode else None


class WriteWatcher(TorchDispatchMode):
    """Notes the tensors that ops write to while it is active."""

    def __enter__(self) -> "WriteWatcher":
        self.written: list[torch.Tensor] = []
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __torch_dispatch__(self, func: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        for index, argument in enumerate(func._schema.arguments):
            value = args[index] if index < len(args) else (kwargs or {}).get(argument.name)
            if argument.is_write and value is not None:
                self.written += value if isinstance(value, list | tuple) else [value]
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def made_traceable() -> Iterator[None]:
    """Replaces, with functions of the same meaning, a few of torch's that ask too much of sizes or values."""
    type_of = _prims_common.dtype_to_type_ctor

    def constructor(dtype: torch.dtype) -> Callable[[Any], Any]:
        return lambda x: type_of(dtype.to_real() if isinstance(x, torch.SymInt | torch.SymFloat) else dtype)(x)

    replacements: list[tuple[Any, str, Callable[..., Any]]] = [
        # Beside a complex tensor, shape rules call `complex()` on a size, which fixes it.
        (_prims_common, "dtype_to_type_ctor", constructor),
        # On torch 2.11, the shape rule of pools guards on a size's remainder.
        (_meta_registrations, "div_rtn", operator.floordiv),
        # nn.Transformer reads a mask's values to see if a faster kernel would do.
        (transformer, "_detect_is_causal_mask", lambda mask, is_causal=None, size=None: is_causal is True),
    ]
    with contextlib.ExitStack() as undo:
        for module, name, replacement in replacements:
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, replacement)
        yield


def expression_of(number: Any) -> sympy.Basic:
    """A Python or symbolic number, in terms of the symbols of the trace."""
    if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number.node.expr
    return sympy.sympify(number)


def example_of(number: Any) -> Any:
    """The value that a number had while tracing, or None if that depends on data."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number


def symbolic_number(shape_env: ShapeEnv, expression: sympy.Basic) -> Any:
    """The inverse of `expression_of`."""
    if not isinstance(expression, sympy.Expr):
        return shape_env.create_symboolnode(expression)
    if expression.is_integer:
        return shape_env.create_symintnode(expression, hint=None)
    return shape_env.create_symfloatnode(expression, hint=None)


def assumptions(shape_env: ShapeEnv) -> Iterator[tuple[sympy.Basic, Any]]:
    """What tracing took for granted about sizes, each with the frame that asked, or None."""
    for guard in shape_env.guards:
        yield shape_env.replace(guard.expr), guard.sloc.framework_loc
    for checks in shape_env.deferred_runtime_asserts.values():
        for check in checks:
            yield shape_env.replace(check.expr), None


def assumed_range(shape_env: ShapeEnv, symbol: sympy.Symbol) -> tuple[int, float]:
    bounds = shape_env.var_to_range[symbol]
    return int(bounds.lower), int(bounds.upper) if isinstance(bounds.upper, sympy.Integer) else math.inf


def frame_that_fixed(shape_env: ShapeEnv, size: int) -> Any:
    """The frame in which a dynamic size turned out to be the constant `size`, or None."""
    for symbol, value in shape_env.replacements.items():
        if value == size and symbol in shape_env.replacements_slocs:
            return shape_env.replacements_slocs[symbol].framework_loc
    return None


def holds_throughout(condition: sympy.Basic, ranges: Mapping[sympy.Symbol, tuple[int, int]]) -> bool:
    """Whether interval arithmetic proves `condition` over `ranges`."""
    try:
        bounds = bound_sympy(condition, {symbol: ValueRanges(*ends) for symbol, ends in ranges.items()})
    except (KeyError, NotImplementedError, AttributeError):
        return False
    return bounds.lower is sympy.true


def as_python(expression: sympy.Basic) -> str:
    return str(PythonPrinter().doprint(expression))


def as_function(expression: sympy.Basic, symbols: Sequence[sympy.Symbol]) -> Callable[..., Any]:
    """`expression` as a function of `symbols`, with Python's own arithmetic."""
    source = f"lambda {', '.join(map(str, symbols))}: {as_python(expression)}"
    function: Callable[..., Any] = eval(source, {"math": math, "torch": torch})
    return function

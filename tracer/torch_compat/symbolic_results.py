"""Infers the results of common ops on fake tensors of dynamic shape, many times faster than torch does.

Torch decomposes even an `add` into expansions and primitives, and each step compares symbolic sizes and strides. The
rules here cover only the calls whose result is the same at every size, so they need no guard. Torch gets all others,
including each invalid one.
"""

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from fx2trt.core.torch_compat import ThreadSafeMode
from fx2trt.tracer.torch_compat.api import FakeTensor, expression_of, hint_of, is_dynamic, unsupported_torch

try:
    from torch._subclasses.fake_tensor import in_kernel_invocation_manager
    from torch.utils._python_dispatch import _get_current_dispatch_mode
except ImportError as error:
    raise unsupported_torch(str(error)) from error

aten = torch.ops.aten
Sizes = Sequence[Any]
Rule = Callable[..., Any]

_RULES: dict[Any, Rule] = {}
"""A rule takes the op and its arguments, and returns the result, or None to leave the call to torch."""


@contextlib.contextmanager
def inferring_results(inputs: Sequence[Any]) -> Iterator[None]:
    """Applies the rules if one of the fake `inputs` of a trace is dynamic. Enter it before other dispatch modes."""
    if not (dynamic := [x for x in inputs if isinstance(x, FakeTensor) and is_dynamic(x)]):
        yield
        return
    # At symbolic sizes, filling and reading the cache of this trace's fake mode takes longer than it saves.
    dynamic[0].fake_mode.cache_enabled = False
    with _RuleMode():  # type: ignore[no-untyped-call]
        yield


class _RuleMode(ThreadSafeMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Export compiles the branches of a `torch.cond`.

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = _RULES[func](func, *args, **kwargs) if func in _RULES and _are_plain(args, kwargs) else None
        return func(*args, **kwargs) if result is None else result


def _are_plain(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the tensors are dense, dynamic but not data-dependent, and bound straight for their fake mode."""
    tensors, mode = _tensors_among(args), _get_current_dispatch_mode()
    return (
        all(type(x) is FakeTensor and x.fake_mode is mode and x.layout == torch.strided for x in tensors)
        and not (_tensors_among(kwargs.values()) or any(x.is_conj() or x.is_neg() or x.is_nested for x in tensors))
        and any(map(is_dynamic, tensors))
        and len({x.fake_device for x in tensors}) == 1
        and all(hint_of(n) is not None for x in tensors for n in (*x.shape, *x.stride(), x.storage_offset()))
    )


def _tensors_among(args: Any) -> list[Any]:
    return [x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg]) if isinstance(x, Tensor)]


def _rule(*ops: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _is(size: Any, number: int) -> bool:
    return type(size) is int and size == number


def _are_same(a: Any, b: Any) -> bool:
    return bool(a is b or expression_of(a) == expression_of(b))


def _has_axes(rank: int, *axes: int) -> bool:
    return all(-rank <= axis < rank for axis in axes)


# Views


def _view(x: Any, axes: Sequence[tuple[Any, Any]], shift: Any = 0) -> Tensor:
    """The view with a size and a stride for each of `axes`, that starts `shift` elements after `x`."""
    offset = x.storage_offset() if _is(shift, 0) else x.storage_offset() + shift
    with in_kernel_invocation_manager(x.fake_mode):
        meta = x.as_strided([size for size, _ in axes], [stride for _, stride in axes], offset)
    return FakeTensor(x.fake_mode, meta, x.fake_device)


def _axes_of(x: Tensor) -> list[tuple[Any, Any]]:
    return list(zip(x.shape, x.stride(), strict=True))


@_rule(aten.alias.default, aten.detach.default)
def _alias(op: Any, x: Tensor) -> Tensor:
    return _view(x, _axes_of(x))


@_rule(aten.select.int)
def _select(op: Any, x: Tensor, dim: int, index: Any) -> Tensor | None:
    if not (_has_axes(x.ndim, dim) and type(x.shape[dim]) is type(index) is int and _has_axes(x.shape[dim], index)):
        return None
    axes = _axes_of(x)
    size, stride = axes.pop(dim)
    return _view(x, axes, index % size * stride)


@_rule(aten.slice.Tensor)
def _slice(op: Any, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Tensor | None:
    if not _has_axes(x.ndim, dim) or any(isinstance(n, torch.SymInt) for n in (start, end, step)) or step <= 0:
        return None
    axes = _axes_of(x)
    size, stride = axes[dim]
    if isinstance(size, torch.SymInt):
        return _view(x, axes) if not start and end in (None, sys.maxsize) and step == 1 else None
    kept = range(size)[start:end:step]
    axes[dim] = len(kept), stride * step
    return _view(x, axes, kept.start * stride)


@_rule(aten.unsqueeze.default)
def _unsqueeze(op: Any, x: Tensor, dim: int) -> Tensor | None:
    if not _has_axes(x.ndim + 1, dim):
        return None
    axes, dim = _axes_of(x), dim % (x.ndim + 1)
    axes.insert(dim, (1, axes[dim][0] * axes[dim][1] if dim < x.ndim else 1))
    return _view(x, axes)


@_rule(aten.permute.default)
def _permute(op: Any, x: Tensor, dims: Sequence[int]) -> Tensor | None:
    if not _has_axes(x.ndim, *dims) or sorted(dim % x.ndim for dim in dims) != list(range(x.ndim)):
        return None
    return _view(x, list(map(_axes_of(x).__getitem__, dims)))


@_rule(aten.transpose.int)
def _transpose(op: Any, x: Tensor, first: int, second: int) -> Tensor | None:
    if not _has_axes(x.ndim, first, second):
        return None
    axes = _axes_of(x)
    axes[first], axes[second] = axes[second], axes[first]
    return _view(x, axes)


@_rule(aten.expand.default)
def _expand(op: Any, x: Tensor, shape: Sizes, *, implicit: bool = False) -> Tensor | None:
    if len(shape) != x.ndim or None in map(hint_of, shape):
        return None
    axes = _axes_of(x)
    for dim, wanted in enumerate(shape):
        if not (_is(wanted, -1) or _are_same(wanted, axes[dim][0])):
            if not (_is(axes[dim][0], 1) and expression_of(wanted).is_positive):
                return None
            axes[dim] = wanted, 0
    return _view(x, axes)


@_rule(aten.view.default, aten._unsafe_view.default)
def _reshape(op: Any, x: Tensor, shape: Sizes) -> Tensor | None:
    given = [size for size in shape if not _is(size, -1)]
    if len(given) < len(shape) - 1 or not all(hint_of(n) and expression_of(n).is_positive for n in (*given, *x.shape)):
        return None
    pairs = zip(_axes_of(x), _dense_strides(x.shape), strict=True)
    if not all(_is(size, 1) or _are_same(stride, dense) for (size, stride), dense in pairs):
        return None
    count, known = math.prod(x.shape), math.prod(given)
    if len(given) < len(shape):
        if not (expression_of(count) / expression_of(known)).is_integer:
            return None
        missing = count // known
        missing = int(missing) if expression_of(missing).is_number else missing
        shape = [missing if _is(size, -1) else size for size in shape]
    elif not _are_same(count, known):
        return None
    return _view(x, list(zip(shape, _dense_strides(shape), strict=True)))


def _dense_strides(shape: Sizes) -> list[Any]:
    strides: list[Any] = [1] * len(shape)
    for dim in reversed(range(1, len(shape))):
        size = shape[dim] if expression_of(shape[dim]).is_positive else torch.sym_max(shape[dim], 1)
        strides[dim - 1] = size if _is(strides[dim], 1) else strides[dim] * size
    return strides


# New tensors


def _new(like: Any, shape: Sizes, dtype: torch.dtype, order: Sequence[int] | None = None) -> Tensor | None:
    """A dense tensor whose axes lie in memory in `order`, the outermost first. None if it is a scalar or empty."""
    if not (shape and all((hint_of(size) or 0) > 0 for size in shape)):
        return None
    order = range(len(shape)) if order is None else order
    by_axis = dict(zip(order, _dense_strides([shape[dim] for dim in order]), strict=True))
    strides, count = [by_axis[dim] for dim in range(len(shape))], shape[order[0]] * by_axis[order[0]]
    mode = like.fake_mode
    with in_kernel_invocation_manager(mode), mode.shape_env.suppress_guards():
        meta = torch.empty([count], dtype=dtype, device="meta").as_strided(shape, strides)
    return FakeTensor(mode, meta, like.fake_device)


@functools.lru_cache(maxsize=4096)
def _is_larger(outer: sympy.Expr, inner: sympy.Expr) -> bool:
    """Whether the stride `outer` is `inner` times a number above 1, or times sizes."""
    number, sizes = (outer / inner).as_coeff_Mul()
    return bool(sizes.is_integer and sizes.is_positive and number >= 1 and number * sizes != 1)


def _lies_in_order(x: Tensor, order: Sequence[int]) -> bool:
    """Whether the strides of `x` decrease along `order`, at every size. Broadcast axes have no say."""
    axes = map(_axes_of(x).__getitem__, order)
    strides = [expression_of(stride) for size, stride in axes if not (_is(size, 1) or _is(stride, 0))]
    return all(_is_larger(outer, inner) for outer, inner in itertools.pairwise(strides))


def _new_like(operands: Sequence[Tensor], shape: Sizes, dtype: torch.dtype) -> Tensor | None:
    """The result of an elementwise op, which has the memory order of its first operand."""
    if all(_lies_in_order(x, range(x.ndim)) for x in operands):
        return _new(operands[0], shape, dtype)
    first = operands[0]
    if first.ndim < len(shape) or any(_is(size, 1) or _is(stride, 0) for size, stride in _axes_of(first)):
        return None  # The other operands, or ties, would decide.
    order = sorted(range(first.ndim), key=lambda dim: -hint_of(first.stride(dim)))
    return _new(first, shape, dtype, order) if _lies_in_order(first, order) else None


def _broadcast(shapes: Sequence[Sizes]) -> Sizes | None:
    result = []
    for sizes in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        size, *others = [size for size in sizes if not _is(size, 1)] or [1]
        if not all(_are_same(size, other) for other in others):
            return None
        result.append(size)
    return result[::-1]


_dtypes: dict[Any, torch.dtype] = {}


def _dtype_of(op: Any, *args: Any, **kwargs: Any) -> torch.dtype:
    """Asks torch, once for each kind of call, with tensors of one element. It raises if the dtypes are invalid."""

    def kind(arg: Any) -> Any:
        if isinstance(arg, Tensor):
            return arg.dtype, arg.ndim, arg.device
        return type(arg) if isinstance(arg, int | float | complex) else tuple(arg) if isinstance(arg, list) else arg

    key = op, torch.get_default_dtype(), *map(kind, args), *((name, kind(arg)) for name, arg in kwargs.items())
    if key not in _dtypes:
        small = [arg.new_empty([1] * arg.ndim) if isinstance(arg, Tensor) else arg for arg in args]
        _dtypes[key] = op(*small, **kwargs).dtype
    return _dtypes[key]


@_rule(aten.add.Tensor, aten.sub.Tensor, aten.rsub.Scalar, aten.mul.Tensor, aten.div.Tensor, aten.pow.Tensor_Scalar)
@_rule(aten.add.Scalar, aten.mul.Scalar, aten.div.Scalar, aten.maximum.default, aten.minimum.default, aten.where.self)
@_rule(*(op for x in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge) for op in (x.Tensor, x.Scalar)))
@_rule(aten.bitwise_and.Tensor, aten.bitwise_or.Tensor, aten.bitwise_not.default, aten.neg.default, aten.abs.default)
@_rule(*(x.default for x in (aten.exp, aten.log, aten.sqrt, aten.rsqrt, aten.cos, aten.sin, aten.tanh, aten.sigmoid)))
@_rule(aten.relu.default, aten.silu.default, aten.gelu.default, aten.softplus.default, aten.reciprocal.default)
@_rule(aten.clamp.default, aten.clamp_min.default, aten.floor_divide.default)
def _elementwise(op: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    operands = _tensors_among(args)
    if any(isinstance(arg, torch.SymInt | torch.SymFloat | torch.SymBool) for arg in (*args, *kwargs.values())):
        return None
    shape = _broadcast([x.shape for x in operands])
    return None if shape is None else _new_like(operands, shape, _dtype_of(op, *args, **kwargs))


@_rule(aten.new_empty.default)
def _new_empty(op: Any, x: Tensor, shape: Sizes, **options: Any) -> Tensor | None:
    is_usual = not any(options.values()) and all(expression_of(size).is_positive for size in shape)
    return _new(x, shape, x.dtype) if is_usual else None


@_rule(aten.clone.default)
def _clone(op: Any, x: Tensor, *, memory_format: torch.memory_format | None = None) -> Tensor | None:
    if memory_format is torch.contiguous_format:
        return _new(x, x.shape, x.dtype)
    return _new_like([x], x.shape, x.dtype) if memory_format in (None, torch.preserve_format) else None


@_rule(aten.sum.dim_IntList, aten.mean.dim)
def _reduce(op: Any, x: Tensor, dims: Sequence[int] | None, keepdim: bool = False, **kwargs: Any) -> Tensor | None:
    if not (dims and _has_axes(x.ndim, *dims)):
        return None
    reduced = {dim % x.ndim for dim in dims}
    shape = [1 if dim in reduced else size for dim, size in enumerate(x.shape) if keepdim or dim not in reduced]
    return _new(x, shape, _dtype_of(op, x, dims, keepdim, **kwargs))

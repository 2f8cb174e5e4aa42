"""`Builder`, a typed wrapper around INetworkDefinition that follows PyTorch's broadcasting and type promotion rules."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, overload

import torch

from fx2trt import backend
from fx2trt.backend import TORCH_DTYPES, TRT_DTYPES, Feature, trt
from fx2trt.converters.helpers.fused_operands import MOST_FUSED_OPERANDS, FusedOperands
from fx2trt.converters.helpers.promotion import dtype_of, float_type, is_number, result_type
from fx2trt.converters.helpers.reduction_chains import LONGEST_CHAIN, ReductionChains, is_unrolled
from fx2trt.converters.value import Op, Operand, Size, Value
from fx2trt.errors import BuildError

_COMPARISONS = (Op.EQUAL, Op.LESS, Op.GREATER)
_LOGIC = (Op.AND, Op.OR, Op.XOR)
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_SCATTERED_DTYPES = (torch.float32, *_HALF_DTYPES, torch.int32, torch.int64, torch.bool)
_IDENTITIES = {Op.SUM: 0, Op.SUB: 0, Op.PROD: 1, Op.FLOOR_DIV: 1}


def axes_mask(axes: Iterable[int]) -> int:
    """Returns non-negative `axes` as the bitmask that TensorRT expects."""
    return sum(1 << axis for axis in set(axes))


def is_static(sizes: Iterable[Size]) -> bool:
    return all(isinstance(size, int) for size in sizes)


class Builder:
    """Adds layers to a TensorRT network. A converter receives one as its first argument, `net`.

    Its methods take and return `Value`s. For a layer that has no method here, add it to the INetworkDefinition
    directly: `net.output(net.network.add_...(x.trt))`.
    """

    def __init__(self, network: Any) -> None:
        self.network = network
        self.features_used: set[Feature] = set()
        self._in_branch = False
        self._beside_control_flow = False
        self._size_casts = 0
        self._chains = ReductionChains()
        self._operands = FusedOperands()
        # TensorRT does not copy weights, so their memory must outlive the build.
        self._buffers: list[torch.Tensor] = []
        self._numbers: dict[tuple[str, torch.dtype, int], Value] = {}

    def has(self, feature: Feature) -> bool:
        """Returns whether the installed TensorRT has `feature`. `fx2trt.testing` also runs the converter without it."""
        if backend.has(feature):
            self.features_used.add(feature)
        return backend.has(feature)

    # Workarounds for builder bugs around loops and conditionals

    def needs_workarounds(self) -> bool:
        """Returns whether the finished network must be converted again, within `workarounds`.

        TensorRT-RTX's builder often crashes or fails if a network has a loop or conditional and, even unconnected to
        it, an attention layer or two casts of one size to float. Only the finished network can tell, because many
        converters add a loop at some shapes and dtypes and not at others.
        """
        if Feature.ATTENTION not in self.features_used and self._size_casts < 2:
            return False
        layers = map(self.network.get_layer, range(self.network.num_layers))
        return any(trt.ILayer.type.fget(x) in (trt.LayerType.TRIP_LIMIT, trt.LayerType.CONDITION) for x in layers)

    @contextlib.contextmanager
    def workarounds(self, *, in_branch: bool = False) -> Iterator[None]:
        """Avoids the layers that the builder fails on beside control flow, or within a branch of a conditional."""
        before = self._beside_control_flow, self._in_branch
        self._beside_control_flow, self._in_branch = True, in_branch
        try:
            with backend.without(Feature.ATTENTION):
                yield
        finally:
            self._beside_control_flow, self._in_branch = before

    # Conversions between Values and TensorRT objects

    def wrap(self, tensor: Any) -> Value:
        """Wraps an ITensor in a Value."""
        try:
            dims = tuple(tensor.shape)
        except (RuntimeError, ValueError) as error:
            raise BuildError("TensorRT could not infer the shape of a layer's output.") from error
        return Value(self, lambda: tensor, TORCH_DTYPES[tensor.dtype], dims)

    def layer(self, layer: Any) -> Any:
        """Returns `layer`, the result of `network.add_...`. Raises BuildError if TensorRT rejected the call."""
        if layer is None:
            raise BuildError("TensorRT refused a layer.")
        return layer

    def output(self, layer: Any, index: int = 0) -> Value:
        """Returns output `index` of `layer` as a Value. Set all of the layer's attributes and inputs first."""
        tensor = self.layer(layer).get_output(index)
        self._chains.follow(layer, tensor)
        self._operands.follow(layer, tensor)
        return self.wrap(tensor)

    def weights(self, data: torch.Tensor) -> Any:
        """Returns `data` as trt.Weights, and keeps its memory alive for as long as this builder."""
        if not data.numel():
            return trt.Weights(TRT_DTYPES[data.dtype])
        data = data.detach().cpu().resolve_neg().contiguous()
        self._buffers.append(data)
        return trt.Weights(TRT_DTYPES[data.dtype], data.data_ptr(), data.numel())

    def constant(self, data: torch.Tensor) -> Value:
        """Returns a constant Value. `data` moves to the CPU, so constants from different devices can be combined."""
        data = data.cpu()

        def make() -> Any:
            return self.layer(self.network.add_constant(tuple(data.shape), self.weights(data))).get_output(0)

        value = Value(self, make, data.dtype, tuple(data.shape), constant=data)
        if data.ndim > 1 and not data.is_contiguous() and data.mT.is_contiguous():  # Saves a copy in `matmul`.
            value.transpose_of = self.constant(data.mT)
        return value

    def tensor(self, operand: Operand, dtype: torch.dtype | None = None, rank: int = 0) -> Value:
        """Converts a Value or a Python number to a Value of `dtype`, prepending size-1 axes up to `rank`."""
        dtype = dtype or dtype_of(operand)
        if isinstance(operand, Value):
            return self.unsqueeze(self.cast(operand, dtype), *range(rank - operand.ndim))
        key = (repr(operand), dtype, rank)
        if key not in self._numbers:
            exact = torch.float64 if isinstance(operand, float) else dtype_of(operand)
            self._numbers[key] = self.constant(torch.tensor(operand, dtype=exact).to(dtype).reshape([1] * rank))
        return self._numbers[key]

    def aligned(self, *operands: Operand, dtype: torch.dtype | None = None) -> list[Value]:
        """Converts `operands` to Values of the same rank and dtype. The default dtype is PyTorch's promoted type."""
        rank = max((operand.ndim for operand in operands if isinstance(operand, Value)), default=0)
        return [self.tensor(operand, dtype or result_type(*operands), rank) for operand in operands]

    # Sizes

    def sizes_of(self, x: Value) -> tuple[Size, ...]:
        """Returns the shape of `x`. Prefer `x.shape`, which caches the result."""
        shape = functools.cache(lambda: self.output(self.network.add_shape(x.trt)))

        def dynamic(axis: int) -> Value:
            return Value(self, lambda: self.take(shape(), 0, axis).trt, torch.int64, (), is_number=True)

        return tuple(size if size >= 0 else dynamic(axis) for axis, size in enumerate(x.dims))

    def vector(self, items: Sequence[Operand], dtype: torch.dtype = torch.int64) -> Value:
        """Packs sizes or other scalars into a 1-D tensor, such as a layer's shape input."""
        if not any(isinstance(item, Value) for item in items):
            return self.constant(torch.tensor(items, dtype=dtype))
        return self.concat([self.tensor(item, dtype, 1) for item in items], 0)

    def numel(self, sizes: Iterable[Size]) -> Size:
        return functools.reduce(operator.mul, sizes, 1)

    def broadcast_shape(self, *shapes: Sequence[Size]) -> list[Size]:
        def merge(a: Size, b: Size) -> Size:
            if isinstance(a, int):
                return b if a == 1 else a
            return merge(b, a) if isinstance(b, int) else self.where(self.equal(a, 1), b, a)

        rank = max(map(len, shapes))
        padded = [[*[1] * (rank - len(shape)), *shape] for shape in shapes]
        return [functools.reduce(merge, sizes) for sizes in zip(*padded, strict=True)]

    # Elementwise ops

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        if x.dtype == dtype:
            return x
        if x.constant is not None:
            return self.constant(x.constant.to(dtype))
        if not x.ndim and x.dtype == torch.int64 and dtype.is_floating_point:
            self._size_casts += 1
            if self._beside_control_flow:  # There, the builder fails if one size is cast twice at rank 0 or 1.
                return self.reshape(self.cast(self.reshape(x, [1, 1]), dtype), [])
        return self.output(self.network.add_cast(x.trt, TRT_DTYPES[dtype]))

    def unary(self, op: Any, x: Value) -> Value:
        result = self.output(self.network.add_unary(x.trt, op))
        return result.as_number() if x.is_number else result

    def activation(self, kind: Any, x: Value, alpha: float | None = None, beta: float | None = None) -> Value:
        layer = self.layer(self.network.add_activation(x.trt, kind))
        if alpha is not None:
            layer.alpha = alpha
        if beta is not None:
            layer.beta = beta
        return self.output(layer)

    def binary(self, op: Any, a: Operand, b: Operand, *, as_float: bool = False) -> Value:
        """Applies an ElementWiseOperation with broadcasting and type promotion. `as_float` casts integers to float."""
        dtype = float_type(a, b) if as_float else result_type(a, b)
        for kept, other in ((a, b), (b, a)) if op in (Op.SUM, Op.PROD) else ((a, b),):
            if (
                isinstance(kept, Value)
                and kept.dtype == torch.int64
                and type(other) is int
                and other == _IDENTITIES.get(op)
            ):
                return kept
        working = dtype
        if dtype == torch.bool and op not in (*_LOGIC, Op.EQUAL):
            working = torch.int32
        elif dtype in _HALF_DTYPES and op not in _COMPARISONS and not (_fits(a, dtype) and _fits(b, dtype)):
            working = torch.float32  # As in PyTorch, where half(1e-3) * 1e5 does not overflow.
        left, right = self.aligned(a, b, dtype=working)
        result = self.output(self.network.add_elementwise(left.trt, right.trt, op))
        result.is_scaled = op in (Op.PROD, Op.DIV) and any(set(x.dims) <= {1} for x in (left, right))
        result = result if op in _COMPARISONS else result.to(dtype)
        return result.as_number() if is_number(a) and is_number(b) else result

    def equal(self, a: Operand, b: Operand) -> Value | bool:
        return self.binary(Op.EQUAL, a, b) if isinstance(a, Value) or isinstance(b, Value) else a == b

    @overload
    def minimum(self, a: Value, b: Operand) -> Value: ...
    @overload
    def minimum(self, a: Size, b: Size) -> Size: ...
    def minimum(self, a: Operand, b: Operand) -> Operand:
        return self.binary(Op.MIN, a, b) if isinstance(a, Value) or isinstance(b, Value) else min(a, b)

    @overload
    def maximum(self, a: Value, b: Operand) -> Value: ...
    @overload
    def maximum(self, a: Size, b: Size) -> Size: ...
    def maximum(self, a: Operand, b: Operand) -> Operand:
        return self.binary(Op.MAX, a, b) if isinstance(a, Value) or isinstance(b, Value) else max(a, b)

    @overload
    def where(self, condition: Value, a: Operand, b: Operand) -> Value: ...
    @overload
    def where(self, condition: Value | bool, a: Size, b: Size) -> Size: ...
    def where(self, condition: Value | bool, a: Operand, b: Operand) -> Operand:
        if not isinstance(condition, Value):
            return a if condition else b
        rank = max(operand.ndim for operand in (condition, a, b) if isinstance(operand, Value))
        choices = [self.tensor(operand, result_type(a, b), rank).trt for operand in (a, b)]
        result = self.output(self.network.add_select(self.tensor(condition, torch.bool, rank).trt, *choices))
        return result.as_number() if all(map(is_number, (condition, a, b))) else result

    # Data movement

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        static = tuple(size for size in shape if isinstance(size, int))
        if len(static) == len(shape):
            if static == x.dims and -1 not in static:
                return x
            if x.constant is not None:
                return self.constant(x.constant.reshape(static))
        layer = self.layer(self.network.add_shuffle(x.trt))
        layer.zero_is_placeholder = False
        if len(static) == len(shape):
            layer.reshape_dims = static
        else:
            layer.set_input(1, self.vector(shape).trt)
        return self.output(layer)

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        """Inserts size-1 axes. `axes` are positions in the result."""
        rank, sizes = x.ndim + len(axes), iter(x.shape)
        new = {axis % rank for axis in axes}
        return self.reshape(x, [1 if axis in new else next(sizes) for axis in range(rank)]) if axes else x

    def squeeze(self, x: Value, *axes: int) -> Value:
        removed = {axis % x.ndim for axis in axes}
        return self.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in removed]) if axes else x

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        order = [axis % x.ndim for axis in order]
        if order == sorted(order):
            return x
        if x.constant is not None:
            return self.constant(x.constant.permute(order))
        layer = self.layer(self.network.add_shuffle(x.trt))
        layer.first_transpose = order
        result = self.output(layer)
        if order[:-2] == list(range(x.ndim - 2)):
            result.transpose_of = x
        return result

    def slice(
        self,
        x: Value,
        starts: Sequence[Size],
        sizes: Sequence[Size],
        steps: Sequence[Size] | None = None,
        mode: Any = None,
        fill: Operand | None = None,
    ) -> Value:
        """Adds a Slice layer. Reading outside `x` requires a SampleMode as `mode`, or a `fill` value."""
        starts, steps = list(starts), list(steps or [1] * x.ndim)
        for axis, step in enumerate(steps):
            # The builder crashes on a dynamic step within a branch.
            if self._in_branch and isinstance(step, Value) and mode is None and fill is None:
                x = self.take(x, axis, self.iota(sizes[axis]) * step + starts[axis])
                starts[axis], steps[axis] = 0, 1
        parts = [starts, sizes, steps]
        layer = self.layer(self.network.add_slice(x.trt, *(p if is_static(p) else [1] * x.ndim for p in parts)))
        for index, part in enumerate(parts, 1):
            if not is_static(part):
                layer.set_input(index, self.vector(part).trt)
        if fill is not None:
            layer.mode = trt.SampleMode.FILL
            layer.set_input(4, self.tensor(fill, x.dtype).trt)
        elif mode is not None:
            layer.mode = mode
        return self.output(layer)

    def narrow(self, x: Value, axis: int, start: Size, count: Size, step: Size = 1) -> Value:
        """Returns `count` elements along `axis`, from `start` in steps of `step`. All must be within bounds."""
        starts: list[Size] = [0] * x.ndim
        steps: list[Size] = [1] * x.ndim
        sizes = list(x.shape)
        starts[axis], sizes[axis], steps[axis] = start, count, step
        return self.slice(x, starts, sizes, steps)

    def expand(self, x: Value, shape: Sequence[Size]) -> Value:
        x = self.tensor(x, rank=len(shape))
        if all(own is size or (isinstance(own, int) and own == size) for own, size in zip(x.shape, shape, strict=True)):
            return x
        return self.slice(x, [0] * x.ndim, shape, [self.where(own > 1, 1, 0) for own in x.shape])

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        """Concatenates `parts`. Many computed ones are joined in groups, since one kernel would stall the builder."""
        if len(parts) == 1:
            return parts[0]
        finished, group, count = list[Value](), list[Value](), 0
        for part in self.aligned(*parts):
            added = self._operands.count(part.trt)
            if group and added and count + added > MOST_FUSED_OPERANDS:
                finished.append(self.materialize(self._concat(group, axis)))
                group, count = [], 0
            group.append(part)
            count += added
        return self._concat([*finished, *group], axis)

    def _concat(self, parts: Sequence[Value], axis: int) -> Value:
        if len(parts) == 1:
            return parts[0]
        layer = self.layer(self.network.add_concatenation([part.trt for part in parts]))
        layer.axis = axis % parts[0].ndim
        return self.output(layer)

    def materialize(self, x: Value) -> Value:
        """Returns `x` through a Scatter layer, so that the builder does not fuse the layers before and after it."""
        may_be_shape = x.dtype in (torch.int32, torch.int64, torch.bool) and x.ndim == 1 and 0 <= x.dims[0] <= 64
        if x.dtype not in _SCATTERED_DTYPES or x.ndim == trt.Dims.MAX_DIMS or may_be_shape or 0 in x.dims:
            return x
        row = self.unsqueeze(x, 0)
        sources = self.full(row.shape, 0, x.dtype), self.tensor(0, torch.int32, rank=2), row
        layer = self.network.add_scatter(*(source.trt for source in sources), trt.ScatterMode.ND)
        return self.squeeze(self.output(layer), 0)

    def take(self, x: Value, axis: int, indices: Size) -> Value:
        """Gathers along `axis` at non-negative `indices`, like `numpy.take`: the axes of `indices` replace `axis`."""
        return self.output(self.network.add_gather(x.trt, self.tensor(indices).trt, axis % x.ndim))

    # Tensor creation

    def full(self, shape: Sequence[Size], value: Operand, dtype: torch.dtype) -> Value:
        return self.expand(self.tensor(value, dtype, len(shape)), shape)

    def iota(self, count: Size) -> Value:
        """Returns `arange(count)` as int64. `count` may be dynamic."""
        if isinstance(count, int):
            return self.constant(torch.arange(count))
        layer = self.layer(self.network.add_fill((1,), trt.FillOperation.LINSPACE, trt.DataType.INT64))
        for index, part in enumerate((self.vector([count]), self.tensor(0), self.vector([1]))):
            layer.set_input(index, part.trt)
        return self.output(layer)

    # Reductions, matmul and softmax

    def reduce(self, op: Any, x: Value, axes: Iterable[int], keepdim: bool = False) -> Value:
        """Applies a ReduceOperation over `axes`. For booleans, MAX means `any` and MIN means `all`."""
        axes = [axis % x.ndim for axis in axes] if x.ndim else []
        if not axes:
            return x
        working = x.to(torch.int32) if x.dtype == torch.bool else x
        result = self._reduction(working, axes, lambda x: self.network.add_reduce(x, op, axes_mask(axes), keepdim))
        # Compare instead of casting: MAX over an empty axis is the most negative integer.
        return result > 0 if x.dtype == torch.bool else result

    def _reduction(self, x: Value, axes: Sequence[int], add_layer: Callable[[Any], Any]) -> Value:
        """Adds a layer that reduces `axes` of `x`, after ending a chain of such layers that would stall the builder."""
        if not (x.dtype.is_floating_point and is_unrolled(x.dims, axes)):
            return self.output(add_layer(x.trt))
        if self._chains.length(x.trt) >= LONGEST_CHAIN and x.ndim < trt.Dims.MAX_DIMS and self.has(Feature.CUMULATIVE):
            # A cumulative sum over one element changes nothing, but the builder does not fuse across it.
            sources = self.unsqueeze(x, x.ndim).trt, self.tensor(x.ndim, torch.int32).trt
            layer = self.network.add_cumulative(*sources, trt.CumulativeOperation.SUM, False, False)
            x = self.squeeze(self.output(layer), x.ndim)
        result = self.output(add_layer(x.trt))
        self._chains.extend(result.trt)
        return result

    def matmul(self, a: Value, b: Value, *, transpose_a: bool = False, transpose_b: bool = False) -> Value:
        """Multiplies matrices. Both operands must have rank 2 or more, and their batch axes broadcast."""
        operands, ops = [], []
        for x, transposes in ((a, transpose_a), (b, transpose_b)):
            if x.transpose_of is not None:
                x, transposes = x.transpose_of, not transposes
            operands.append(x)
            ops.append(trt.MatrixOperation.TRANSPOSE if transposes else trt.MatrixOperation.NONE)
        a, b = self.aligned(*operands)
        return self.output(self.network.add_matrix_multiply(a.trt, ops[0], b.trt, ops[1]))

    def softmax(self, x: Value, axis: int) -> Value:
        if x.ndim < 2:  # The layer requires at least two axes.
            return self.reshape(self.softmax(self.tensor(x, rank=2), 1), x.shape)

        def add_layer(tensor: Any) -> Any:
            layer = self.layer(self.network.add_softmax(tensor))
            layer.axes = axes_mask([axis % x.ndim])
            return layer

        return self._reduction(x, [axis], add_layer)


def _fits(operand: Operand, dtype: torch.dtype) -> bool:
    """Returns whether `operand` can be cast to the 16-bit `dtype` without losing precision that PyTorch would keep."""
    if isinstance(operand, Value):
        return operand.dtype == dtype or operand.ndim > 0
    return not math.isfinite(operand) or torch.tensor(float(operand)).to(dtype).item() == operand

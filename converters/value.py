"""`Value`, the tensor type that converters take and return."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from fx2trt.backend import trt

if TYPE_CHECKING:
    from fx2trt.converters.builder import Builder

Op = trt.ElementWiseOperation


class Value:
    """A tensor in the network being built: an ITensor with a PyTorch dtype, a shape and Python operators.

    Operators add layers, and follow PyTorch's broadcasting and type promotion rules. Layers for constants and sizes
    are added on first access to `trt`, so unused ones cost nothing.
    """

    def __init__(
        self,
        net: Builder,
        make: Callable[[], Any],
        dtype: torch.dtype,
        dims: tuple[int, ...],
        *,
        constant: torch.Tensor | None = None,
        is_number: bool = False,
    ) -> None:
        self.net = net
        self._make = make
        self.dtype = dtype
        self.dims = dims
        """The shape at build time, with -1 for each dynamic dimension."""
        self.constant = constant
        """The tensor's data if it is known at build time, otherwise None."""
        self.is_weight = constant is not None
        """Whether this tensor is a constant, or is computed only from constants."""
        self.is_number = is_number
        """Whether this is a Python number in eager mode, such as a size. Numbers rank lowest in type promotion."""
        self.transpose_of: Value | None = None
        """The Value that this one transposes (last two axes), if any. `Builder.matmul` reads that Value directly."""
        self.zeroed_from: tuple[Value, Value] | None = None
        """`(x, kept)` if this Value is `x` with zeros in the rows where `kept` is false. A matmul reads `x` instead."""
        self.packings: dict[Size, tuple[Value, Value, Value]] = {}
        """How `expert_matmul` has packed rows by this index, for each number of experts."""
        self.is_scaled = False
        """Whether this tensor is the result of a multiplication or division with a scalar operand."""
        self.is_kv_cache = False
        """Whether this tensor is an updated KV cache, which is too large to copy."""

    @cached_property
    def trt(self) -> Any:
        """The underlying ITensor."""
        return self._make()

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @cached_property
    def shape(self) -> tuple[Size, ...]:
        """The shape, with an int for each static dimension and a rank-0 Value for each dynamic one."""
        return self.net.sizes_of(self)

    def to(self, dtype: torch.dtype | None) -> Value:
        return self.net.cast(self, dtype or self.dtype)

    def as_number(self) -> Value:
        """Returns this rank-0 tensor as a Value that is treated like a Python number in type promotion."""
        return Value(self.net, lambda: self.trt, self.dtype, (), is_number=True)

    def __repr__(self) -> str:
        return f"Value({self.dtype}, {self.dims})"

    def __bool__(self) -> bool:
        raise TypeError("A Value has no truth value at build time. Use net.where, or branch on its dims.")

    def __add__(self, other: Operand) -> Value:
        return self.net.binary(Op.SUM, self, other)

    def __radd__(self, other: Operand) -> Value:
        return self.net.binary(Op.SUM, other, self)

    def __sub__(self, other: Operand) -> Value:
        return self.net.binary(Op.SUB, self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.net.binary(Op.SUB, other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.net.binary(Op.PROD, self, other)

    def __rmul__(self, other: Operand) -> Value:
        return self.net.binary(Op.PROD, other, self)

    def __truediv__(self, other: Operand) -> Value:
        return self.net.binary(Op.DIV, self, other, as_float=True)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.net.binary(Op.DIV, other, self, as_float=True)

    def __floordiv__(self, other: Operand) -> Value:
        return self.net.binary(Op.FLOOR_DIV, self, other)

    def __rfloordiv__(self, other: Operand) -> Value:
        return self.net.binary(Op.FLOOR_DIV, other, self)

    def __mod__(self, other: Operand) -> Value:
        return self - self // other * other

    def __rmod__(self, other: Operand) -> Value:
        return other - other // self * self

    def __neg__(self) -> Value:
        return self.net.unary(trt.UnaryOperation.NEG, self) if self.dtype.is_floating_point else 0 - self

    def __lt__(self, other: Operand) -> Value:
        return self.net.binary(Op.LESS, self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.net.binary(Op.GREATER, self, other)

    # Negating > and < would return True for NaN.
    def __le__(self, other: Operand) -> Value:
        return (self < other) | self.net.binary(Op.EQUAL, self, other)

    def __ge__(self, other: Operand) -> Value:
        return (self > other) | self.net.binary(Op.EQUAL, self, other)

    # The remaining operators support only booleans.
    def __and__(self, other: Operand) -> Value:
        return self.net.binary(Op.AND, self, other)

    def __or__(self, other: Operand) -> Value:
        return self.net.binary(Op.OR, self, other)

    def __xor__(self, other: Operand) -> Value:
        return self.net.binary(Op.XOR, self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Value:
        return self.net.unary(trt.UnaryOperation.NOT, self)


Size = int | Value
"""A static or dynamic size. Python operators and `Builder.minimum`, `maximum` and `where` accept either."""
Operand = Value | bool | int | float
"""An operand of a builder method: a Value or a Python number."""

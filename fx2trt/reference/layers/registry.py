"""The table of kernels, and the helpers that they share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from fx2trt.reference.dtypes import round_to_tf32
from fx2trt.reference.errors import DataDependent, Refusal
from fx2trt.reference.graph import Layer, Shape

Compute = Callable[..., Tensor | Sequence[Tensor]]
ShapeRule = Callable[..., Sequence[int]]
_C = TypeVar("_C", bound=Compute)


@dataclass(frozen=True)
class Kernel:
    """`compute` and `shape` both take the layer and then its inputs, with None for one that is unset."""

    compute: Compute
    # The shape of the outputs. Without a rule, shape inference calls `compute` on meta tensors.
    shape: ShapeRule | None
    # The inputs whose values shape inference reads.
    sizes: tuple[int, ...]
    # The layer does no arithmetic, so its 16-bit inputs need not be widened to float32.
    only_moves: bool


KERNELS: dict[str, Kernel] = {}


def kernel(
    *kinds: str, shape: ShapeRule | None = None, sizes: tuple[int, ...] = (), only_moves: bool = False
) -> Callable[[_C], _C]:
    """Registers a function as the meaning of the `trt.LayerType`s named `kinds`."""

    def register(compute: _C) -> _C:
        KERNELS.update(dict.fromkeys(kinds, Kernel(compute, shape, sizes, only_moves)))
        return compute

    return register


def kernel_of(layer: Layer) -> Kernel:
    if layer.kind not in KERNELS:
        raise Refusal("the evaluator does not compute this type of layer")
    return KERNELS[layer.kind]


def same_shape(layer: Layer, x: Tensor, *others: Tensor | None) -> Shape:
    return x.shape


def data_dependent(layer: Layer, *inputs: Tensor | None) -> Shape:
    raise DataDependent


def broadcast(*shapes: Sequence[int]) -> Shape:
    """TensorRT's broadcasting, which wants equal ranks."""
    stretched = [set(sizes) - {1} for sizes in zip(*shapes, strict=False)]
    if len({len(shape) for shape in shapes}) > 1 or any(len(sizes) > 1 for sizes in stretched):
        raise Refusal(f"shapes {' and '.join(str(tuple(shape)) for shape in shapes)} don't broadcast")
    return tuple(sizes.pop() if sizes else 1 for sizes in stretched)


def integers(tensor: Tensor) -> list[int]:
    """The values of a shape tensor."""
    if tensor.is_meta:
        raise DataDependent
    return [int(value) for value in tensor.flatten().tolist()]


def setting(layer: Layer, attribute: str, tensor: Tensor | None) -> Any:
    """The values of `tensor` if that input is set, or else the attribute that it would replace."""
    return layer[attribute] if tensor is None else integers(tensor)


def valid_shape(sizes: Sequence[int] | None) -> Shape:
    if sizes is None or any(size < 0 for size in sizes):
        raise Refusal(f"{sizes} is not a shape")
    return tuple(sizes)


def axes_of(layer: Layer) -> list[int]:
    """The axes in the layer's bit mask."""
    return [axis for axis in range(layer["axes"].bit_length()) if layer["axes"] >> axis & 1]


def single_axis(layer: Layer) -> int:
    axes = axes_of(layer)
    if len(axes) != 1:
        raise Refusal(f"it works along one axis, and is given {axes}")
    return axes[0]


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """`vector`, shaped to broadcast along `axis` of a tensor of `rank`."""
    shape = [1] * rank
    shape[axis] = vector.numel()
    return vector.reshape(shape)


def factor(layer: Layer, x: Tensor) -> Tensor:
    """`x` as a tensor core would read it."""
    return round_to_tf32(x) if layer.tf32 and not x.is_meta else x

"""Derives other inputs from an example. A tensor that is passed twice stays one tensor."""

from collections.abc import Callable, Sequence

import torch

from fx2trt.accuracy.sizes import Shapes
from fx2trt.passes.eager import FlatInputs
from fx2trt.tracer.eager.example import resized


def scaled(tensors: FlatInputs) -> FlatInputs:
    """Other values that keep the signs and the order of each tensor, and stay within its range."""
    return _mapped(lambda x: x * 0.75 if x.is_floating_point() and x.itemsize > 1 else x, tensors)


def filled(tensors: FlatInputs, fill: int) -> FlatInputs:
    """`tensors` with `fill` in place of all integers and booleans."""
    return _mapped(lambda x: x if x.is_floating_point() or x.is_complex() else torch.full_like(x, fill), tensors)


def resized_to(tensors: FlatInputs, shapes: Shapes) -> FlatInputs:
    """`tensors`, cut or repeated to `shapes`."""
    made: dict[tuple[int, Sequence[int]], torch.Tensor] = {}
    return [made.setdefault((id(x), to), _resized(x.detach(), to)) for x, to in zip(tensors, shapes, strict=True)]


def _mapped(function: Callable[[torch.Tensor], torch.Tensor], tensors: FlatInputs) -> FlatInputs:
    results = {id(tensor): function(tensor.detach()) for tensor in tensors}
    return [results[id(tensor)] for tensor in tensors]


def _resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Like `resized`, but an ascending vector, such as the offsets of an EmbeddingBag, stays ascending."""
    is_longer_vector = tensor.ndim == 1 and 0 < len(tensor) < shape[0] and not tensor.is_complex()
    if is_longer_vector and bool((tensor[1:] >= tensor[:-1]).all()):
        return tensor[torch.arange(shape[0], device=tensor.device) * len(tensor) // shape[0]]
    return resized(tensor, shape)

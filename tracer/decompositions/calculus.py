"""Finite differences."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def gradient(
    input: Tensor, *, spacing: Any = None, dim: int | Sequence[int] | None = None, edge_order: int = 1
) -> tuple[Tensor, ...]:
    """torch.gradient, without reading a size as a Python int."""
    axes = range(input.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    spacings = spacing if isinstance(spacing, list | tuple) else [1 if spacing is None else spacing] * len(axes)
    return tuple(
        _derivative(input.movedim(axis, -1), own, edge_order).movedim(-1, axis)
        for axis, own in zip(axes, spacings, strict=True)
    )


def _derivative(values: Tensor, spacing: Any, edge_order: int) -> Tensor:
    """Along the last axis. `spacing` is one distance, or the coordinates of all items."""
    is_even = not isinstance(spacing, Tensor) or not spacing.ndim
    last = values.shape[-1] - 1
    here = torch.arange(last + 1, device=values.device)

    def run(start: Tensor, end: Tensor) -> Any:
        steps = (end - start).to(torch.result_type(values, 1.0))
        return steps * spacing if is_even else spacing[end] - spacing[start]

    def slope(start: Tensor, end: Tensor) -> Any:
        return (values.index_select(-1, end) - values.index_select(-1, start)) / run(start, end)

    secant: Tensor = slope((here - 1).clamp(min=0), (here + 1).clamp(max=last))
    if is_even and edge_order == 1:
        return secant
    # The slope of the parabola through the nearest three items.
    first = (here - 1).clamp(max=last - 2).clamp(min=0)
    second, third = first + 1, (first + 2).clamp(max=last)
    curvature = (slope(second, third) - slope(first, second)) / run(first, third)
    tangent: Tensor = slope(first, second) + curvature * (run(first, here) + run(second, here))
    is_edge = (here == 0) | (here == last)
    if is_even:
        return torch.where(is_edge, tangent, secant)
    return torch.where(is_edge, secant, tangent) if edge_order == 1 else tangent

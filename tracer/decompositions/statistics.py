"""Quantiles and histograms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fx2trt.tracer.decompositions.reductions import require_floats
from fx2trt.tracer.registry import aten, decomposes

_ROUNDINGS = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}


def _register_quantile(packet: Any, *, skips_nan: bool) -> None:
    @decomposes(packet.default, packet.scalar)
    def quantile(input: Tensor, q: Any, dim: int | None, keepdim: bool, *, interpolation: str) -> Tensor:
        q = q if isinstance(q, Tensor) else input.new_full((), q)
        over_all = dim is None or not input.ndim
        rows = (input.flatten() if over_all else input.movedim(dim or 0, -1)).sort().values
        last = (rows == rows).sum(-1, keepdim=True) - 1
        # PyTorch raises for a q outside 0 to 1. An engine can't, but must not read beyond the row.
        ranks = q.flatten().clamp(0, 1) * last.clamp(min=0)
        if not skips_nan:
            ranks = torch.where(last < rows.shape[-1] - 1, (last + 1).to(ranks.dtype), ranks)

        if interpolation in _ROUNDINGS:
            result = rows.gather(-1, _ROUNDINGS[interpolation](ranks).long())
        else:
            below, above = rows.gather(-1, ranks.long()), rows.gather(-1, ranks.ceil().long())
            result = below.lerp(above, 0.5) if interpolation == "midpoint" else below.lerp(above, ranks - ranks.floor())

        shape = list(rows.shape[:-1])
        if keepdim and over_all:
            shape = [1] * input.ndim
        elif keepdim:
            shape.insert((dim or 0) % input.ndim, 1)
        return result.movedim(-1, 0).reshape([*q.shape, *shape])


_register_quantile(aten.quantile, skips_nan=False)
_register_quantile(aten.nanquantile, skips_nan=True)


def _extent(x: Tensor, bounds: Sequence[float] | None, margin: float) -> tuple[Tensor, Tensor]:
    """A histogram's outer edges: `bounds` or those of the data, moved apart by `margin` if they meet."""
    if bounds is not None or (isinstance(x.numel(), int) and not x.numel()):
        low, high = (x.new_full((), bound) for bound in bounds or (0, 0))
    else:
        low, high = x.aminmax()
    meet = (low == high).to(x.dtype)
    return low - meet * margin, high + meet * margin


def _totals(bins: Tensor, is_counted: Tensor, count: int, weights: Tensor) -> Tensor:
    """The sum of the weights in each of `count` bins."""
    bins = bins.clamp(0, count - 1).masked_fill(~is_counted, count)
    return weights.new_zeros(count + 1).index_add(0, bins, weights)[:count]


@decomposes(aten.histc.default)
def histc(input: Tensor, bins: int, min: float, max: float) -> Tensor:
    require_floats(input, "histc")
    x = input.flatten()
    low, high = _extent(x, None if min == max else (min, max), margin=1)
    places = ((x - low) * bins / (high - low)).long()
    return _totals(places, (x >= low) & (x <= high), bins, torch.ones_like(x, dtype=torch.float32)).to(x.dtype)


@decomposes(aten.histogram.bins_tensor)
def histogram(input: Tensor, bins: Tensor, *, weight: Tensor | None, density: bool) -> tuple[Tensor, Tensor]:
    require_floats(input, "histogram")
    x = input.flatten()
    places = torch.searchsorted(bins, x, right=True) - 1
    weights = torch.ones_like(x) if weight is None else weight.flatten()
    totals = _totals(places, (x >= bins[0]) & (x <= bins[-1]), bins.shape[0] - 1, weights)
    return totals / totals.sum() / bins.diff() if density else totals, bins


@decomposes(aten.histogram.bin_ct)
def histogram_of_even_bins(
    input: Tensor, bins: int, *, range: Sequence[float] | None, weight: Tensor | None, density: bool
) -> tuple[Tensor, Tensor]:
    if range is None and isinstance(input.numel(), int) and not input.numel():
        range = (0, 1)
    low, high = _extent(input, range, margin=0.5)
    steps = torch.arange(bins + 1, device=input.device)
    width = (high - low) / bins
    # As linspace does, each half counts from its own end, so that both ends are exact.
    edges = torch.where(steps < (bins + 1) // 2, low + steps * width, high - (bins - steps) * width)
    return histogram(input, edges, weight=weight, density=density)

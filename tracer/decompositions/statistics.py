"""Decompositions of quantiles, histograms and covariance."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fx2trt.tracer.decompositions.reductions import is_empty, require_floats, widened
from fx2trt.tracer.registry import aten, decomposes
from fx2trt.tracer.torch_compat.api import statically_known_true

_MOST_COMPARISONS = 1 << 22
_ROUNDINGS = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}


@decomposes(aten.quantile.default, aten.quantile.scalar)
def quantile(
    input: Tensor,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
    skips_nan: bool = False,
) -> Tensor:
    q = q if isinstance(q, Tensor) else input.new_full((), q)
    over_all = dim is None or not input.ndim
    rows = (input.flatten() if over_all else input.movedim(dim or 0, -1)).sort().values
    last = (rows == rows).sum(-1, keepdim=True) - 1
    # PyTorch raises for q outside [0, 1]. An engine can't raise, so clamp to avoid reading out of bounds.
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


@decomposes(aten.nanquantile.default, aten.nanquantile.scalar)
def nanquantile(*args: Any, **kwargs: Any) -> Tensor:
    return quantile(*args, **kwargs, skips_nan=True)


def _extent(x: Tensor, bounds: Sequence[float] | None, margin: float) -> tuple[Tensor, Tensor]:
    """Returns a histogram's outer edges: `bounds` or the data range, widened by `margin` if they are equal."""
    if bounds is not None or is_empty(x):
        low, high = (x.new_full((), bound) for bound in bounds or (0, 0))
    else:
        low, high = x.aminmax()
    is_equal = (low == high).to(x.dtype)
    return low - is_equal * margin, high + is_equal * margin


def _totals(bins: Tensor, is_counted: Tensor, count: int, weights: Tensor) -> Tensor:
    """Returns the sum of the weights in each of `count` bins."""
    bins = bins.clamp(0, count - 1).masked_fill(~is_counted, count)
    return weights.new_zeros(count + 1).index_add(0, bins, weights)[:count]


@decomposes(aten.histc.default)
def histc(input: Tensor, bins: int, min: float, max: float) -> Tensor:
    if not input.is_cuda:  # Only the CUDA kernel takes integers.
        require_floats(input, "histc")
    x = input.flatten()
    low, high = _extent(x, None if min == max else (min, max), margin=1)
    scaled = (x if x.is_floating_point() else x.long()) - low
    indices = torch.div(scaled * bins, high - low, rounding_mode=None if x.is_floating_point() else "floor").long()
    is_counted = (x >= low) & (x <= high)
    if statically_known_true(x.numel() * bins <= _MOST_COMPARISONS):  # One kernel, as for the tokens of each expert.
        is_in_bin = indices.clamp(0, bins - 1) == torch.arange(bins, device=x.device).unsqueeze(1)
        return (is_in_bin & is_counted).sum(1, dtype=torch.int32).to(x.dtype)
    return _totals(indices, is_counted, bins, torch.ones_like(x, dtype=torch.float32)).to(x.dtype)


def _uniform_edges(x: Tensor, bins: int, bounds: Sequence[float] | None) -> Tensor:
    low, high = _extent(x, (0, 1) if bounds is None and is_empty(x) else bounds, margin=0.5)
    steps, width = torch.arange(bins + 1, device=x.device), (high - low) / bins
    # As in linspace, each half is computed from its nearer endpoint, so that both endpoints are exact.
    return torch.where(steps < (bins + 1) // 2, low + steps * width, high - (bins - steps) * width)


@decomposes(aten.histogramdd.default, aten.histogramdd.int_bins, aten.histogramdd.TensorList_bins)
def histogramdd(
    input: Tensor, bins: Any, bounds: Sequence[float] | None, weight: Tensor | None, density: bool
) -> tuple[Tensor, list[Tensor]]:
    require_floats(input, "histogram")
    columns = input.reshape(math.prod(input.shape[:-1]), input.shape[-1]).unbind(1)
    edges = [
        b if isinstance(b, Tensor) else _uniform_edges(x, b, bounds and bounds[2 * axis : 2 * axis + 2])
        for axis, (x, b) in enumerate(zip(columns, [bins] * len(columns) if type(bins) is int else bins, strict=True))
    ]
    indices, is_inside = torch.zeros_like(columns[0], dtype=torch.int64), torch.ones_like(columns[0], dtype=torch.bool)
    volumes = input.new_ones(())
    for x, edge in zip(columns, edges, strict=True):
        count = edge.shape[0] - 1
        indices = indices * count + (torch.searchsorted(edge, x, right=True) - 1).clamp(max=count - 1)
        is_inside = is_inside & (x >= edge[0]) & (x <= edge[-1])
        volumes = volumes.unsqueeze(-1) * edge.diff()
    weights = torch.ones_like(columns[0]) if weight is None else weight.flatten()
    totals = _totals(indices, is_inside, volumes.numel(), weights).reshape(volumes.shape)
    return totals / totals.sum() / volumes if density else totals, edges


@decomposes(aten.histogram.bin_ct, aten.histogram.bins_tensor)
def histogram(
    input: Tensor, bins: Any, *, range: Sequence[float] | None = None, weight: Tensor | None, density: bool
) -> tuple[Tensor, Tensor]:
    totals, edges = histogramdd(input.unsqueeze(-1), [bins], range, weight, density)
    return totals, edges[0]


def cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    """Computes `torch.cov` without the data-dependent checks that prevent export."""
    rows = widened(input if input.ndim == 2 else input.reshape(1, input.numel()))
    weights = rows.new_ones(rows.shape[1], dtype=rows.dtype.to_real())
    for given in (fweights, aweights):
        weights = weights if given is None else weights * given
    total = weights.sum()
    deviations = rows - (rows * weights).sum(1, keepdim=True) / total
    dof = total - (correction if aweights is None else correction * (weights * aweights).sum() / total)
    products = deviations @ (deviations * weights).T.conj()
    dtype = torch.result_type(input, 1.0 if aweights is None else aweights)
    result: Tensor = (products / dof.clamp(min=0)).to(dtype)
    return result.squeeze()


def corrcoef(input: Tensor) -> Tensor:
    covariance = cov(input)
    if not covariance.ndim:
        return covariance / covariance
    std = covariance.diagonal().sqrt()
    return (covariance / std.unsqueeze(1) / std).clamp(-1, 1)

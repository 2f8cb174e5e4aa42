"""What follows from sorting and binary search."""

import math
from typing import Any

import torch
from torch import Tensor

from fx2trt.tracer import acc_ops
from fx2trt.tracer.decompositions.reductions import is_empty
from fx2trt.tracer.registry import aten, decomposes

_FEW = 32
"""Up to this many candidates, comparing with all of them is cheaper than a search."""


def _as_tensor(value: Any, partner: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return partner.new_full((), value, dtype=torch.result_type(partner, value))


def _register_median_of_all(packet: Any) -> None:
    @decomposes(packet.default)
    def median(input: Tensor) -> Any:
        if is_empty(input):
            return input.new_full((), math.nan if input.is_floating_point() else torch.iinfo(input.dtype).min)
        return packet.dim(input.flatten(), 0)[0]


_register_median_of_all(aten.median)
_register_median_of_all(aten.nanmedian)


@decomposes(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    sequence: Tensor, input: Any, *, out_int32: bool, right: bool, side: str | None, sorter: Tensor | None
) -> Tensor:
    sequence = sequence if sorter is None else sequence.gather(-1, sorter)
    values = _as_tensor(input, sequence)
    places = acc_ops.searchsorted(sorted_sequence=sequence, input=values, right=right or side == "right")
    return places.int() if out_int32 else places


@decomposes(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(input: Any, boundaries: Tensor, *, out_int32: bool, right: bool) -> Tensor:
    return searchsorted(boundaries, input, out_int32=out_int32, right=right, side=None, sorter=None)


@decomposes(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor)
def isin(elements: Any, candidates: Any, *, assume_unique: bool, invert: bool) -> Tensor:
    elements, candidates = _as_tensor(elements, candidates), _as_tensor(candidates, elements)
    dtype = torch.result_type(elements, candidates)
    elements, candidates = elements.to(dtype), candidates.to(dtype).flatten()
    count = candidates.shape[0]
    if isinstance(count, int) and count <= _FEW:
        found: Tensor = (elements.unsqueeze(-1) == candidates).any(-1)
    else:
        ordered = candidates.sort().values
        # NaN would mislead the search. It sorts last, so infinity can stand in for it.
        keys = ordered.masked_fill(ordered != ordered, math.inf) if dtype.is_floating_point else ordered
        places = torch.searchsorted(keys, elements)
        found = (places < count) & (torch.cat([ordered, ordered.new_zeros(1)])[places] == elements)
    return ~found if invert else found

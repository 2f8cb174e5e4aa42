"""Ops that read or write at positions given by tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from fx2trt.backend import trt
from fx2trt.converters.builder import Builder
from fx2trt.converters.registry import INTS, tensorrt_converter
from fx2trt.converters.value import Value
from fx2trt.tracer import acc_ops


@tensorrt_converter(acc_ops.gather)
def gather(net: Builder, *, input: Value, dim: int, index: Value, sparse_grad: bool) -> Value:
    data, positions = net.tensor(input, rank=1), net.tensor(index, rank=1)
    layer = net.layer(net.network.add_gather_v2(data.trt, positions.trt, trt.GatherMode.ELEMENT))
    layer.axis = dim % data.ndim
    return net.output(layer) if index.ndim else net.reshape(net.output(layer), ())


@tensorrt_converter(acc_ops.index_select)
def index_select(net: Builder, *, input: Value, dim: int, index: Value) -> Value:
    return net.take(input, dim, net.tensor(index, rank=1)) if input.ndim else input


def _renormalises(*, max_norm: float | None, **_: Any) -> str | None:
    return None if max_norm is None else "max_norm rewrites the table on each call"


@tensorrt_converter(acc_ops.embedding, dtypes=INTS, unless=_renormalises)
def embedding(
    net: Builder,
    *,
    input: Value,
    weight: Value,
    padding_idx: int | None,
    max_norm: None,
    norm_type: float,
    scale_grad_by_freq: bool,
    sparse: bool,
) -> Value:
    # The other arguments shape gradients only.
    return net.take(weight, 0, input)


def _selects_by_mask(*, input: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> str | None:
    has_mask = any(part is not None and part.dtype not in INTS for part in indices)
    return "indexing with a mask gives a size that depends on data; use torch.where" if has_mask else None


@tensorrt_converter(acc_ops.index, unless=_selects_by_mask)
def index(net: Builder, *, input: Value, indices: Sequence[Value | None]) -> Value:
    positions = {
        axis: net.where(part < 0, part + input.shape[axis], part)
        for axis, part in enumerate(indices)
        if part is not None
    }
    axes = list(positions)
    if len(axes) == 1:
        return net.take(input, axes[0], positions[axes[0]])
    shape = net.broadcast_shape(*(part.shape for part in positions.values()))
    points = net.concat([net.unsqueeze(net.expand(part, shape), -1) for part in positions.values()], -1)
    data = net.permute(input, [*axes, *(axis for axis in range(input.ndim) if axis not in positions)])
    picked = net.output(net.network.add_gather_v2(data.trt, points.trt, trt.GatherMode.ND))
    if axes != list(range(axes[0], axes[-1] + 1)):
        return picked
    # The axes of adjacent indices take their place; those of separated ones come first.
    new, before = len(shape), axes[0]
    return net.permute(picked, [*range(new, new + before), *range(new), *range(new + before, picked.ndim)])

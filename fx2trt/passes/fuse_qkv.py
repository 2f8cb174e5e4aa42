"""Fuses the Q, K and V projections into one matmul, and splits its result after the reshape into heads.

TensorRT then fuses the bias into the matmul kernel, and transposes Q, K and V in one more kernel instead of three.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fx2trt import backend
from fx2trt.backend import Feature
from fx2trt.converters.support import refusal
from fx2trt.passes.constant_folding import add_constant
from fx2trt.passes.op_classes import MATMULS
from fx2trt.passes.utils import absorb, is_mergeable, operand, shape_of
from fx2trt.tracer import acc_ops
from fx2trt.tracer.ir.graph_utils import attribute_of, calls_in
from fx2trt.tracer.ir.meta import describe
from fx2trt.tracer.ir.module import AccModule
from fx2trt.tracer.ir.origin import origin_of
from fx2trt.tracer.ir.recipes import derive, recipe_of

_SHARED_SCALES = ("global_scale", "input_scale")


def fuse_qkv_projections(module: AccModule, *, quantizes: bool = False) -> None:
    """`quantizes` says that the weights will be quantized, after which the builder can't batch matmuls itself."""
    for target in (acc_ops.split, acc_ops.chunk):
        for split in module.graph.find_nodes(op="call_function", target=target):
            _split_after_reshape(split)
    fused: dict[Any, fx.Node | None] = {}  # Layers may share their weights.
    # Fuse only adjacent matmuls. Otherwise the cross-attention keys of all decoder layers would be live at once.
    matmuls = [node for node in calls_in(module.graph) if node.target in MATMULS]
    for key, group in itertools.groupby(matmuls, _projection_key):
        if key and len(linears := list(group)) > 1 and (quantizes or not _is_read_in_place(linears)):
            _fuse(module, linears, fused)


def _is_read_in_place(linears: Sequence[fx.Node]) -> bool:
    """Whether the builder would batch these projections itself, and let attention read its results without a copy."""
    if len(linears) != 3 or not backend.has(Feature.ATTENTION_MATMULS):
        return False
    if any(x.target is not acc_ops.linear or x.kwargs["bias"] or _is_mutable(x) for x in linears):
        return False
    transposes = [user for linear in linears for user in _only_user(linear).users]
    readers = {reader for transpose in transposes for reader in transpose.users}
    if len(readers) != 1 or any(node.target is not acc_ops.permute for node in transposes):
        return False
    (reader,) = readers
    if reader.target is not acc_ops.scaled_dot_product_attention or not is_mergeable(reader) or refusal(reader):
        return False
    adds_mask = reader.kwargs["attn_mask"] is not None and operand(reader, "attn_mask").meta["val"].is_floating_point()
    return not (reader.kwargs["is_causal"] or adds_mask) and len(set(map(shape_of, linears))) == 1


def _is_mutable(linear: fx.Node) -> bool:
    return bool(recipe_of(attribute_of(operand(linear, "weight"))))


def _head_shape(node: fx.Node) -> tuple[Any, ...] | None:
    """If `node` is only reshaped into heads, returns its leading sizes and the head size. Otherwise returns None."""
    if len(node.users) != 1 or not is_mergeable(node):
        return None
    reshape = _only_user(node)
    if reshape.target is not acc_ops.reshape or not is_mergeable(reshape) or len(shape_of(reshape)) < 3:
        return None
    *leading, count, width = shape_of(reshape)
    splits_last_axis = isinstance(count, int) and isinstance(width, int) and 0 < count * width == shape_of(node)[-1]
    return (*leading, width) if splits_last_axis else None


def _projection_key(node: fx.Node) -> tuple[Any, ...] | None:
    if node.target not in (acc_ops.linear, acc_ops.quantized_linear) or not (heads := _head_shape(node)):
        return None
    weight, bias = operand(node, "weight"), node.kwargs["bias"]
    wanted = [(weight, shape_of(weight)[-2:]), *([(bias, shape_of(node)[-1:])] if isinstance(bias, fx.Node) else [])]
    are_constant = all(
        part.op == "get_attr" and is_mergeable(part) and shape_of(part) == shape for part, shape in wanted
    )
    scheme = _quantization_scheme(node) if node.target is acc_ops.quantized_linear else ()
    return (
        (operand(node), heads, scheme) if are_constant and len(shape_of(weight)) == 2 and scheme is not None else None
    )


def _quantization_scheme(node: fx.Node) -> tuple[Any, ...] | None:
    """Returns what quantized layers must have in common to be fused, or None if `node` can't be."""
    if refusal(node):
        return None
    shared = [float(_parameter(node, name)) if node.kwargs.get(name) else None for name in _SHARED_SCALES]
    return node.kwargs["format"], node.kwargs.get("block_size"), not node.kwargs.get("zero_point"), *shared


def _split_after_reshape(split: fx.Node) -> None:
    whole, dim = operand(split), split.kwargs["dim"]
    if not is_mergeable(split) or dim not in (-1, len(shape_of(whole)) - 1):
        return
    if any(user.target is not acc_ops.getitem for user in split.users):
        return
    by_index: dict[Any, fx.Node] = {user.kwargs["idx"]: user for user in split.users}
    count = len(split.meta["val"])
    if count > 1 and len(split.users) == count and by_index.keys() == set(range(count)):
        parts = [by_index[index] for index in range(count)]
        kinds = set(map(_head_shape, parts))
        if len(kinds) == 1 and None not in kinds:
            absorb(_slice_heads(whole, parts), [split, *parts])


def _fuse(module: AccModule, linears: Sequence[fx.Node], fused: dict[Any, fx.Node | None]) -> None:
    first = linears[0]
    weights, biases = (tuple(linear.kwargs[name] for linear in linears) for name in ("weight", "bias"))
    if weights not in fused:
        fused[weights] = add_constant(module, derive(torch.cat, [_parameter(x, "weight") for x in linears]), first)
    if (weights, biases) not in fused:
        bias = derive(torch.cat, [*map(_bias, linears)]) if any(bias is not None for bias in biases) else None
        fused[weights, biases] = None if bias is None else add_constant(module, bias, first)
    kwargs = {**first.kwargs, "weight": fused[weights], "bias": fused[weights, biases]}
    for name in filter(kwargs.get, ("scale", "zero_point")):
        kwargs[name] = add_constant(module, torch.cat([_by_row(linear, name) for linear in linears]), first)
    whole = _add(first, first.target, kwargs, -1, sum(shape_of(linear)[-1] for linear in linears))
    absorb(whole, linears)
    _slice_heads(whole, linears)


def _parameter(linear: fx.Node, name: str) -> torch.Tensor:
    tensor: torch.Tensor = attribute_of(operand(linear, name))
    return derive(torch.Tensor.detach, tensor)


def _bias(linear: fx.Node) -> torch.Tensor:
    if linear.kwargs["bias"] is not None:
        return _parameter(linear, "bias")
    weight = _parameter(linear, "weight")
    return weight.new_zeros(len(weight), dtype=linear.meta["val"].dtype)


def _by_row(linear: fx.Node, name: str) -> torch.Tensor:
    """Returns the scales or zero points of a quantized layer, with one row for each row of its weight."""
    values = _parameter(linear, name)
    return values if linear.kwargs.get("block_size") else values.reshape(-1, 1).expand(shape_of(linear)[-1], 1)


def _slice_heads(whole: fx.Node, parts: Sequence[fx.Node]) -> fx.Node:
    """Reshapes `whole`, the concatenation of `parts`, into heads, and replaces each part's reshape with a slice."""
    reshapes = [_only_user(part) for part in parts]
    bounds = [0, *itertools.accumulate(shape_of(reshape)[-2] for reshape in reshapes)]
    first = min(reshapes)  # The first in graph order. The sizes that it reads are available there.
    out: Any = first.kwargs["acc_out_ty"]
    shape = (*out.shape[:-2], bounds[-1], shape_of(first)[-1])
    heads = _add(first, acc_ops.reshape, {"input": whole, "acc_out_ty": out._replace(shape=shape)}, -2, bounds[-1])
    for reshape, (start, stop) in zip(reshapes, itertools.pairwise(bounds), strict=True):
        reshape.target = acc_ops.slice_tensor
        reshape.kwargs = {"input": heads, "dim": len(shape) - 2, "start": start, "stop": stop, "step": 1}
    return heads


def _add(like: fx.Node, op: Any, kwargs: dict[str, Any], axis: int, size: int) -> fx.Node:
    """Adds a node before `like`, with the same origin and shape, except that `axis` has the given `size`."""
    with like.graph.inserting_before(like):
        node = like.graph.call_function(op, (), kwargs)
    shape = list(like.meta["val"].shape)
    shape[axis] = size
    describe(node, like.meta["val"].new_empty(shape), origin_of(like))
    return node


def _only_user(node: fx.Node) -> fx.Node:
    return next(iter(node.users))

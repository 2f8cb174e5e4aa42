"""Moves a linear layer ahead of the transposes between it and a norm, as in `nn.MultiheadAttention` and Swin.

The builder splits a norm into two kernels if its result is transposed. After the linear layer, the same transposes join
the kernel that splits the heads. The order doesn't matter as long as they move whole rows.
"""

from typing import Any

from torch import fx

from fx2trt.passes.utils import is_mergeable, operand, shape_of
from fx2trt.tracer import acc_ops
from fx2trt.tracer.ir.meta import describe
from fx2trt.tracer.ir.module import AccModule
from fx2trt.tracer.ir.origin import origin_of

_NORMS = (acc_ops.layer_norm, acc_ops.rms_norm)
_REORDERING = (acc_ops.permute, acc_ops.roll)


def delay_transposes(module: AccModule) -> None:
    for linear in module.graph.find_nodes(op="call_function", target=acc_ops.linear):
        if not _is_projection(linear):
            continue
        chain = [operand(linear)]
        while _moves_rows(chain[0]):
            chain.insert(0, operand(chain[0]))
        norm, *moves = chain
        if norm.target in _NORMS and any(move.target in _REORDERING for move in moves):
            _swap(norm, moves, linear)


def _is_projection(linear: fx.Node) -> bool:
    """Whether `linear` has a constant matrix, and its result is only reshaped, as into heads."""
    parameters = [node for node in linear.all_input_nodes if node is not linear.kwargs["input"]]
    return (
        [user.target for user in linear.users] == [acc_ops.reshape]
        and is_mergeable(linear)
        and len(shape_of(operand(linear, "weight"))) == 2
        and all(node.op == "get_attr" for node in parameters)
        and (linear.kwargs["bias"] is None or len(shape_of(operand(linear, "bias"))) == 1)
    )


def _moves_rows(node: fx.Node) -> bool:
    """Whether `node` has one user, and only rearranges the rows along the last axis."""
    if node.target not in (*_REORDERING, acc_ops.reshape, acc_ops.contiguous, acc_ops.pad):
        return False
    if len(node.users) != 1 or not is_mergeable(node):
        return False
    kwargs: Any = node.kwargs
    before, after = shape_of(operand(node)), shape_of(node)
    if node.target is acc_ops.permute:
        return bool(kwargs["permutation"][-1] % len(after) == len(after) - 1)
    if node.target is acc_ops.roll:
        # A dynamic shift is a gather, on which the builder can fail after a matmul.
        is_static = all(isinstance(shift, int) for shift in kwargs["shifts"])
        return is_static and bool(kwargs["dims"]) and all(dim % len(after) != len(after) - 1 for dim in kwargs["dims"])
    if node.target is acc_ops.pad:
        return all(amount == 0 for amount in kwargs["pad"])
    return before[-1:] == after[-1:]


def _swap(norm: fx.Node, moves: list[fx.Node], linear: fx.Node) -> None:
    width = shape_of(linear)[-1]
    linear.replace_all_uses_with(moves[-1])
    linear.update_kwarg("input", norm)
    moves[0].update_kwarg("input", linear)
    for earlier, node in zip([linear, *moves], moves, strict=False):
        earlier.append(node)
        if node.target is acc_ops.reshape:
            out: Any = node.kwargs["acc_out_ty"]
            node.update_kwarg("acc_out_ty", out._replace(shape=(*out.shape[:-1], width)))
    for node, like in zip([linear, *moves], [norm, *moves], strict=True):
        describe(node, linear.meta["val"].new_empty(*like.meta["val"].shape[:-1], width), origin_of(node))

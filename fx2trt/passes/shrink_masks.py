"""Gives attention a padding mask as it is before its broadcast over the queries, so it is never stored at full size.

transformers computes that mask as `(query_positions >= 0) & padding`, and expands the result.
"""

from typing import Any

import torch
from torch import fx

from fx2trt.passes.op_classes import view_chain
from fx2trt.passes.utils import is_mergeable, operand, shape_of
from fx2trt.tracer import acc_ops
from fx2trt.tracer.ir.graph_utils import attribute_of
from fx2trt.tracer.ir.module import AccModule
from fx2trt.tracer.ir.recipes import recipe_of

_ANDS = (acc_ops.bitwise_and, acc_ops.logical_and)


def shrink_masks(module: AccModule) -> None:
    for attention in module.graph.find_nodes(op="call_function", target=acc_ops.scaled_dot_product_attention):
        if attention.kwargs["attn_mask"] is None or not is_mergeable(attention):
            continue
        mask = operand(attention, "attn_mask")
        source: fx.Node | None = mask
        while source := _broadcast_source(source):
            if _stands_in(source, mask, operand(attention, "query")):
                attention.update_kwarg("attn_mask", source)


def _broadcast_source(node: Any) -> fx.Node | None:
    """Returns the node whose values `node` only repeats, if there is one."""
    if not is_mergeable(node):
        return None
    if node.target is acc_ops.expand:
        return operand(node)
    sides = [node.kwargs.get(name) for name in ("input", "other")] if node.target in _ANDS else []
    pairs = zip(sides, sides[::-1], strict=True)
    return next((side for side, other in pairs if isinstance(side, fx.Node) and _is_true(other)), None)


def _stands_in(source: fx.Node, mask: fx.Node, query: fx.Node) -> bool:
    """Whether `source` has all of the mask's keys, and lacks only sizes that the query has too."""
    shapes = [shape_of(node) for node in (source, mask, query)]
    return (
        source.meta["val"].dtype == mask.meta["val"].dtype
        and not any(node.meta.get("may_be_smaller") for node in (source, query))
        and len(set(map(len, shapes))) == 1
        and shapes[0][-1] == shapes[1][-1]
        and all(own == full or (own == 1 and full == queries) for own, full, queries in zip(*shapes, strict=True))
    )


def _is_true(value: Any) -> bool:
    """Whether `value` is a boolean tensor that is true everywhere, at every input size."""
    if not isinstance(value, fx.Node) or getattr(value.meta["val"], "dtype", None) != torch.bool:
        return False
    if value.op == "get_attr":
        return not recipe_of(attribute_of(value)) and bool(attribute_of(value).all())
    if not is_mergeable(value):
        return False
    if value.target in _ANDS:
        return _is_true(value.kwargs["input"]) and _is_true(value.kwargs["other"])
    if value.target is acc_ops.ge:
        return bool(value.kwargs["other"] == 0) and _is_position(value.kwargs["input"])
    return value.target is acc_ops.new_ones


def _is_position(value: Any) -> bool:
    """Whether `value` holds elements of `arange(n)`."""
    if not isinstance(value, fx.Node):
        return False
    source = view_chain(value)[-1]
    if source.target is acc_ops.add and source.kwargs["other"] == 0:  # The offset of an empty cache.
        return _is_position(source.kwargs["input"])
    is_counter = source.target is acc_ops.arange and (source.kwargs["start"], source.kwargs["step"]) == (0, 1)
    return is_counter and source.meta["val"].dtype == torch.int64

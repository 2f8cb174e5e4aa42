"""Computes independent linear layers of one shape and few rows as one batched matmul.

DiT has such layers for the timestep in each block, and a multi-task model in each head. Launching one takes about as
long as running it. Layers on the same input are left to the builder, which merges those itself.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fx2trt.passes.constant_folding import add_constant, is_pure
from fx2trt.passes.op_classes import MATMULS, is_cast_by_model
from fx2trt.passes.utils import absorb, is_mergeable, operand, results_of, shape_of
from fx2trt.tracer import acc_ops, acc_utils
from fx2trt.tracer.ir.graph_utils import attribute_of
from fx2trt.tracer.ir.meta import describe
from fx2trt.tracer.ir.module import AccModule
from fx2trt.tracer.ir.origin import origin_of
from fx2trt.tracer.ir.recipes import derive

MOST_ROWS = 16
LEAST_LAYERS = 4
"""Stacking the inputs and splitting the results can each take a kernel."""


def batch_linears(module: AccModule) -> None:
    results = results_of(module.graph)
    # The number of matmuls on the longest path to a node. Two matmuls of one depth can't depend on each other.
    # A node has none if it depends on an op that must stay in its place.
    depths: dict[fx.Node, int] = {}
    groups: dict[Any, list[fx.Node]] = defaultdict(list)
    for node in module.graph.nodes:
        is_movable = node.op in ("placeholder", "get_attr") or (is_pure(node) and not node.meta.get("has_effect"))
        if is_movable and all(source in depths for source in node.all_input_nodes):
            depths[node] = max(map(depths.__getitem__, node.all_input_nodes), default=0) + (node.target in MATMULS)
            if node.target is acc_ops.linear and node not in results and (key := _key(node)):
                groups[depths[node], key].append(node)
    for group in groups.values():
        inputs = [operand(linear) for linear in group]
        if len(set(inputs)) == len(group) >= LEAST_LAYERS:
            _batch(module, group)


def _key(linear: fx.Node) -> tuple[Any, ...] | None:
    """Returns what the layers of a batch have in common, or None if `linear` can't be in one."""
    source, weight, bias = operand(linear), operand(linear, "weight"), linear.kwargs["bias"]
    parameters = [weight, bias] if isinstance(bias, fx.Node) else [weight]
    # A copy of a weight with other users would be stored twice.
    if not all(node.op == "get_attr" and len(node.users) == 1 and is_mergeable(node) for node in parameters):
        return None
    shape, shapes = shape_of(source), tuple(map(shape_of, parameters))
    is_small = len(shape) == 2 and isinstance(shape[0], int) and 0 < shape[0] <= MOST_ROWS
    is_plain = len(shapes[0]) == 2 and shapes[1:] in ((), (shapes[0][:1],)) and not is_cast_by_model(source)
    return (shape, shapes, linear.meta["val"].dtype) if is_small and is_plain and is_mergeable(linear) else None


def _batch(module: AccModule, linears: Sequence[fx.Node]) -> None:
    first = min(linears)
    like, inputs = first.meta["val"], [operand(linear) for linear in linears]
    _move_before(first, inputs)

    def add(op: Any, shape: Sequence[int], origin: fx.Node = first, **kwargs: Any) -> fx.Node:
        with module.graph.inserting_before(first):
            node = module.graph.call_function(op, (), kwargs)
        describe(node, like.new_empty(shape), origin_of(origin))
        return node

    def stacked(name: str, view: Any) -> fx.Node:
        tensors = [derive(torch.Tensor.detach, attribute_of(operand(linear, name))) for linear in linears]
        return add_constant(module, derive(view, derive(torch.stack, tensors)), first)

    count, (rows, width), outputs = len(linears), shape_of(inputs[0]), like.shape[1]
    joined = add(acc_ops.cat, (count * rows, width), tensors=inputs, dim=0)
    shape = (count, rows, width)
    batch = add(acc_ops.reshape, shape, input=joined, acc_out_ty=acc_utils.build_raw_tensor_meta(shape=shape))
    result = add(acc_ops.matmul, (count, rows, outputs), input=batch, other=stacked("weight", lambda x: x.mT))
    absorb(result, linears)
    if first.kwargs["bias"] is not None:
        bias = stacked("bias", lambda x: x.unsqueeze(1))
        absorb(result := add(acc_ops.add, (count, rows, outputs), input=result, other=bias), linears)
    for index, linear in enumerate(linears):
        linear.replace_all_uses_with(add(acc_ops.getitem, (rows, outputs), linear, input=result, idx=(index,)))


def _move_before(first: fx.Node, nodes: Sequence[fx.Node]) -> None:
    """Moves `nodes` ahead of `first`, with the nodes that they need."""
    late, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) > first and node not in late:
            late.add(node)
            pending += node.all_input_nodes
    for node in sorted(late):
        first.prepend(node)

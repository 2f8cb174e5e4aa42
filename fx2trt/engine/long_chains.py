"""Finds where to cut a chain of pointwise ops whose steps are concatenated, such as the states of a recurrence.

TensorRT-RTX's builder computes each operand from the start of the chain, so the kernel's code grows quadratically.
"""

import torch
from torch import fx

from fx2trt.converters.helpers.fused_operands import MOST_FUSED_OPERANDS
from fx2trt.passes.op_classes import MATMULS, VIEWS, sources_of
from fx2trt.tracer import acc_ops


def nodes_to_materialize(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose values must be written to memory, so that the ops after them read them from there."""
    fused = _behind_wide_concatenations(graph)
    steps: dict[fx.Node, int] = {}
    cuts = set()
    for node in graph.nodes:
        # The operand of a matmul is in memory anyway.
        if node in fused and not any(user.target in MATMULS for user in node.users):
            is_shared = sum(user in fused for user in node.users) > 1
            steps[node] = max((steps.get(source, 0) for source in node.all_input_nodes), default=0) + is_shared
            if steps[node] > MOST_FUSED_OPERANDS:
                cuts.add(node)
                steps[node] = 0
    return cuts


def _behind_wide_concatenations(graph: fx.Graph) -> set[fx.Node]:
    """The concatenations of many operands, with the nodes that compute those operands, back to the nearest matmul."""
    widths: dict[fx.Node, int] = {}
    for node in graph.nodes:
        if node.target is acc_ops.cat:
            widths[node] = sum(widths.get(part, 1) for part in sources_of(node.kwargs["tensors"]))
        elif node.target in VIEWS and node.all_input_nodes[0] in widths:
            widths[node] = widths[node.all_input_nodes[0]]
    found, pending = set(), [x for x in widths if x.target is acc_ops.cat and widths[x] > MOST_FUSED_OPERANDS]
    while pending:
        node = pending.pop()
        is_computed = node.op == "call_function" and isinstance(node.meta.get("val"), torch.Tensor)
        if is_computed and node not in found and node.target not in MATMULS:
            found.add(node)
            pending += node.all_input_nodes
    return found

"""Mixed precision: runs a float32 graph's matmuls, convolutions and the cheap ops between them in 16 bits."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate

from fx2trt.passes import op_classes
from fx2trt.passes.constant_folding import fold_constants
from fx2trt.passes.precision.masks import MaskSaturation
from fx2trt.passes.precision.overflow import Ranges, unsafe_constant
from fx2trt.passes.retyping import add_cast, dequantizes, dtype_of, value_operands
from fx2trt.tracer import acc_ops
from fx2trt.tracer.ir.graph_utils import calls_in, is_part_of_tuple, remove_dead_code
from fx2trt.tracer.ir.meta import describe
from fx2trt.tracer.ir.module import AccModule
from fx2trt.tracer.ir.origin import origin_of

_READ_SHAPES = (acc_ops.size, acc_ops.numel)


class PrecisionPlan:
    """Decides which nodes run in `dtype`, and records why other candidates stay in float32."""

    def __init__(
        self, graph: fx.Graph, dtype: torch.dtype, pinned: Mapping[fx.Node, str], ranges: Ranges | None
    ) -> None:
        self.dtype, self.pinned = dtype, pinned
        self.low: set[fx.Node] = set()
        self.kept: dict[fx.Node, str] = {}
        self.out_of_range: list[fx.Node] = []
        """The nodes in `kept` whose measured values do not fit `dtype`."""
        for node in calls_in(graph):
            if is_part_of_tuple(node):
                if node.all_input_nodes[0] in self.low:
                    self.low.add(node)
            elif self._is_candidate(node):
                self._decide(node, pinned.get(node), ranges)
        for node in reversed(graph.nodes):
            # Squares overflow first, so a multiplication with only float32 users stays in float32. So does a norm.
            if node.target in (acc_ops.mul, acc_ops.group_norm) and not any(user in self.low for user in node.users):
                self.low.discard(node)

    def _is_candidate(self, node: fx.Node) -> bool:
        sources = [source for source in value_operands(node) if op_classes.float_dtypes(source)]
        if {dtype for part in (node, *sources) for dtype in op_classes.float_dtypes(part)} != {torch.float32}:
            return False
        if node.target in op_classes.MATMULS | op_classes.EMBEDDINGS or dequantizes(node):
            return True
        computed = [source for source in sources if source.op != "get_attr"]
        are_low = all(source in self.low and not source.meta.get("is_cast") for source in computed)
        # A group norm is one kernel only without casts. Its statistics are in float32 either way.
        follows_operands = node.target is acc_ops.group_norm or op_classes.follows_operand_dtype(node)
        return follows_operands and bool(computed) and are_low

    def _decide(self, node: fx.Node, pinned: str | None, ranges: Ranges | None) -> None:
        if reason := (pinned or fp32_by_design(node) or unsafe_constant(node, self.dtype)):
            self.kept[node] = reason
        elif node.target in op_classes.TRANSPOSED_CONVOLUTIONS and self.dtype == torch.bfloat16:
            self.kept[node] = "TensorRT has no such layer in bfloat16"
        elif ranges and (reason := ranges.rejection_reason(node)):
            self.kept[node] = reason
            self.out_of_range.append(node)
        else:
            self.low.add(node)


def fp32_by_design(node: fx.Node) -> str | None:
    """Returns why the model evidently intends this matmul or convolution to run in float32, or None."""
    operands = op_classes.matmul_operands(node) if node.target in op_classes.MATMULS else []
    if operands and all(map(op_classes.is_cast_by_model, operands)):
        return "the model casts its operands to float32"
    if node.target in (acc_ops.matmul, acc_ops.einsum) and any(map(op_classes.holds_integers, operands)):
        return "it multiplies integers"
    return None


def mix_precision(module: AccModule, plan: PrecisionPlan) -> None:
    """Applies `plan`. Inputs and outputs keep their dtypes, and weights are stored in the dtype they are used in."""
    casts, masks = _Casts(), MaskSaturation(plan.dtype)

    def lowered(value: Any) -> Any:
        return value.to(plan.dtype) if isinstance(value, torch.Tensor) and value.dtype == torch.float32 else value

    for node in list(module.graph.nodes):
        if node in plan.low:
            mask = node.kwargs.get("attn_mask")
            if isinstance(mask, fx.Node) and dtype_of(mask) == torch.float32:
                node.update_kwarg("query", casts.to(op_classes.matmul_operands(node)[0], plan.dtype))
                masks.apply(node)
            for source in value_operands(node):
                if dtype_of(source) == torch.float32:
                    node.replace_input_with(source, casts.to(source, plan.dtype))
            _set_value(node, map_aggregate(node.meta["val"], lowered))
        elif node.target not in _READ_SHAPES and not is_part_of_tuple(node):
            for source in node.all_input_nodes:
                if source in plan.low and dtype_of(source) == plan.dtype:
                    node.replace_input_with(source, casts.to(source, torch.float32))
    for cast in module.graph.find_nodes(op="call_function", target=acc_ops.to_dtype):
        source = cast.all_input_nodes[0]
        if source in casts.widened:  # The model's own cast needs no detour through float32.
            cast.replace_input_with(source, casts.widened[source])
    if plan.dtype == torch.float16:  # bfloat16 has too few digits for a residual stream.
        for norm in module.graph.find_nodes(op="call_function", target=acc_ops.layer_norm):
            _share_rounded_result(norm, casts, plan)
    fold_constants(module)
    remove_dead_code(module.graph)
    module.recompile()


def _share_rounded_result(norm: fx.Node, casts: "_Casts", plan: PrecisionPlan) -> None:
    """Lets a residual add read the float16 copy of a norm's result that a matmul reads, as in BERT.

    The engine then stores only that copy. The add and the next norm still compute in float32.
    """
    if norm in plan.pinned or not (rounded := casts.made.get(norm)):
        return
    for user in list(norm.users):
        is_residual = user.target is acc_ops.add and any(source in casts.widened for source in user.all_input_nodes)
        if is_residual and user not in plan.pinned:
            user.replace_input_with(norm, add_cast(rounded, torch.float32))


class _Casts:
    """Inserts casts, at most one for each value."""

    def __init__(self) -> None:
        self.made: dict[fx.Node, fx.Node] = {}
        self.widened: dict[fx.Node, fx.Node] = {}
        """The source of each cast to float32."""

    def to(self, source: fx.Node, dtype: torch.dtype) -> fx.Node:
        if dtype_of(source) == dtype:
            return source
        if source not in self.made:
            self.made[source] = self._make(source, dtype)
        return self.made[source]

    def _make(self, source: fx.Node, dtype: torch.dtype) -> fx.Node:
        if dequantizes(source):  # A cast after a DQ node would keep TensorRT from fusing it.
            with source.graph.inserting_after(source):
                duplicate = source.graph.node_copy(source)
            _set_value(duplicate, source.meta["val"].to(dtype))
            return duplicate
        only_casts = source.target is acc_ops.to_dtype and not source.kwargs.get("device")
        if only_casts and dtype_of(source.all_input_nodes[0]) == dtype:
            return source.all_input_nodes[0]
        cast = add_cast(source, dtype)
        if dtype == torch.float32:
            self.widened[cast] = source
        return cast


def _set_value(node: fx.Node, value: Any) -> None:
    describe(node, value, origin_of(node))
    if dequantizes(node):
        out: Any = node.kwargs["acc_out_ty"]
        node.update_kwarg("acc_out_ty", out._replace(dtype=value.dtype))
    elif node.target is acc_ops.quantized_embedding:
        node.update_kwarg("dtype", value.dtype)

"""Constant folding: precomputes the nodes that depend only on weights and other constants."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fx2trt.backend import has_gpu
from fx2trt.converters.support import refusal
from fx2trt.tracer import acc_ops
from fx2trt.tracer.eager.reference import gpus_of, reference_kernels
from fx2trt.tracer.ir.graph_utils import attribute_of, fake_mode_of, is_builtin, is_random, tensors_in, with_values
from fx2trt.tracer.ir.meta import describe
from fx2trt.tracer.ir.module import AccModule
from fx2trt.tracer.ir.origin import origin_of
from fx2trt.tracer.ir.recipes import NoRecipe, derive, recipe_of
from fx2trt.tracer.torch_compat.api import OpOverload, fake_mode_in

_ALWAYS_FOLDED_ELEMENTS = 1 << 16
_added: "weakref.WeakValueDictionary[int, torch.Tensor]" = weakref.WeakValueDictionary()


def add_constant(module: fx.GraphModule, value: torch.Tensor, like: fx.Node) -> fx.Node:
    """Adds a constant node for `value` before `like`, with the same origin."""
    with module.graph.inserting_before(like):
        node = module.graph.create_node("get_attr", "", name=f"_{like.name}_constant")
    node.target = node.name
    if not recipe_of(value):
        value = value.detach()  # It may be the model's own tensor.
        _added[id(value)] = value
    module.register_buffer(node.name, value)
    if recipe_of(value):  # Converters take a real value as known at build time.
        mode = fake_mode_in(tensors_in(like.meta["val"])) or fake_mode_of(module.graph)
        value = mode.from_tensor(value.detach(), static_shapes=True)
    describe(node, value, origin_of(like))
    return node


def is_added_constant(tensor: torch.Tensor) -> bool:
    """Whether a pass has added `tensor` and it is not mutable. It may be a view of one of the model's weights."""
    return id(tensor) in _added


def constant_values(module: AccModule, is_wanted: Callable[[fx.Node, list[torch.Tensor]], bool]) -> dict[fx.Node, Any]:
    """Evaluates the constants, and each node with only constant inputs for which `is_wanted(node, tensors)` holds."""
    values: dict[fx.Node, Any] = {}
    for node in module.graph.nodes:
        if node.op == "get_attr":
            values[node] = attribute_of(node)
        elif all(source in values for source in node.all_input_nodes) and is_pure(node):
            args, kwargs = with_values((node.args, node.kwargs), values.__getitem__)
            if is_wanted(node, tensors := tensors_in((args, kwargs))) and not _is_sized_by_weights(node, tensors):
                with contextlib.suppress(NoRecipe):
                    values[node] = evaluate(node, args, kwargs)
    return values


def evaluate(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Computes `node` on the values of its arguments."""
    assert callable(node.target)
    if kwargs.get("device") and not has_gpu():  # The graph was traced on fake CUDA tensors.
        kwargs = {**kwargs, "device": None}
    with torch.no_grad(), reference_kernels(gpus_of(tensors_in((args, kwargs)))):
        return derive(node.target, *args, **kwargs)


def _is_sized_by_weights(node: fx.Node, sources: list[torch.Tensor]) -> bool:
    """Whether new values of a mutable weight could change the shape of `node`."""
    sizes = [tensor.numel() for tensor in tensors_in(node.meta["val"])]
    return any(map(recipe_of, sources)) and not all(isinstance(size, int) for size in sizes)


def fold_constants(module: AccModule) -> None:
    """Replaces each node whose arguments are all constant by its value, unless that is a large broadcast."""
    values = constant_values(module, lambda node, sources: not _is_large_broadcast(node, sources))
    for node, value in values.items():
        if node.op != "get_attr" and isinstance(value, torch.Tensor) and any(user not in values for user in node.users):
            constant = add_constant(module, value, node)
            constant.meta["is_cast"] = _is_marked_as_cast(node)
            node.replace_all_uses_with(constant)


def _is_marked_as_cast(node: fx.Node) -> bool:
    sources = node.all_input_nodes
    return bool(node.meta.get("is_cast")) or (len(sources) == 1 and _is_marked_as_cast(sources[0]))


def is_pure(node: fx.Node) -> bool:
    """Whether `node` is safe to fold or deduplicate. Custom ops, random ops and the DQ of a Q/DQ pair are not."""
    if node.target is acc_ops.dequantize and getattr(node.kwargs.get("acc_out_ty"), "qparams", None):
        return False
    is_standard_op = (
        node.target.namespace in ("aten", "prims") if isinstance(node.target, OpOverload) else is_builtin(node)
    )
    return is_standard_op and not is_random(node) and bool(tensors_in(node.meta["val"]))


def _is_large_broadcast(node: fx.Node, sources: list[torch.Tensor]) -> bool:
    sizes = [tensor.numel() for tensor in tensors_in(node.meta["val"])]
    if not all(isinstance(size, int) for size in sizes):  # The shape is data-dependent.
        return False
    is_large = sum(sizes) > max(_ALWAYS_FOLDED_ELEMENTS, sum(source.numel() for source in sources))
    return is_large and refusal(node) is None

"""Makes a trace reject numbers whose difference is lost in float32, such as two timestamps."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fx2trt.core.rounding import OPERATORS, positions_in
from fx2trt.core.structure import Number
from fx2trt.errors import InputError, UnsupportedError
from fx2trt.lowering.forms import Call
from fx2trt.tracer.ir.graph_utils import inputs_of
from fx2trt.tracer.ir.module import AccModule

_CANCELING = ("add", "sub", "remainder")
_STEEP_AT_ZERO = ("log", "pow", "reciprocal", "rsqrt", "sqrt")
_MAX_LENGTH = 2000
"""The most characters in an expression, which each call evaluates."""


def add_precision_conditions(module: AccModule, calls: Sequence[Call]) -> None:
    """Adds the conditions to the signature. Raises UnsupportedError if one of `calls` violates them."""
    signature = module.signature
    added = tuple(("rounding", expression) for expression in _expressions(module))
    if not added:
        return
    module.meta["signature"] = dataclasses.replace(signature, conditions=(*signature.conditions, *added))
    for call in calls:
        try:
            dataclasses.replace(signature, conditions=added).check_call(call.args, call.kwargs)
        except InputError as error:
            raise UnsupportedError(str(error)) from None


def _expressions(module: AccModule) -> list[Any]:
    """The floats that Python computes from the arguments alone, with a step that can cancel digits."""
    pairs = enumerate(zip(module.signature.parameters.slots, inputs_of(module.graph), strict=False))
    found: dict[fx.Node, Any] = {
        user: ("input", position)
        for position, (slot, node) in pairs
        if isinstance(slot, Number) and slot.kind != "size"
        for user in node.users
        if isinstance(user.meta.get("val"), torch.SymInt | torch.SymFloat)
    }
    canceling: set[fx.Node] = set()
    for node in module.graph.nodes:
        name, value = getattr(node.target, "__name__", None), node.meta.get("val")
        if name in OPERATORS and isinstance(value, torch.SymInt | torch.SymFloat):
            operands = [found.get(x) if isinstance(x, fx.Node) else x for x in node.kwargs.values()]
            if None not in positions_in(expression := (name, *operands)) and len(str(expression)) <= _MAX_LENGTH:
                found[node] = expression
                cancels = name in _CANCELING and isinstance(value, torch.SymFloat)
                if cancels or canceling.intersection(node.all_input_nodes):
                    canceling.add(node)
    results = [node for node in found if node in canceling and not all(user in found for user in node.users)]
    # A tiny error does matter in a divisor or a logarithm. The reciprocal shows it.
    return [found[node] for node in results] + [("div", 1.0, found[node]) for node in results if _is_magnified(node)]


def _is_magnified(node: fx.Node) -> bool:
    """Whether a use of `node` can turn a tiny error in a value near zero into a large one."""
    pending, seen = [node], {node}
    while pending:
        source = pending.pop()
        for user in source.users:
            name = getattr(user.target, "__name__", None)
            if name in _STEEP_AT_ZERO or (name == "div" and user.kwargs["other"] is source):
                return True
            if user not in seen and _is_scalar(user.meta.get("val")):
                seen.add(user)
                pending.append(user)
    return False


def _is_scalar(value: object) -> bool:
    return isinstance(value, torch.SymFloat) or (isinstance(value, torch.Tensor) and value.dim() == 0)

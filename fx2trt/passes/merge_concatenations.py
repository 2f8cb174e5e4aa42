"""Merges nested concatenations, as from `out = torch.cat([out, x])` in a loop. The builder fuses only a few levels."""

from typing import Any

from torch import fx

from fx2trt.passes.op_classes import sources_of
from fx2trt.passes.utils import absorb, is_mergeable, shape_of
from fx2trt.tracer import acc_ops
from fx2trt.tracer.ir.module import AccModule
from fx2trt.tracer.registry import repeats_release


def merge_concatenations(module: AccModule) -> None:
    if repeats_release.get():
        return
    merged: set[fx.Node] = set()
    for node in sorted(module.graph.find_nodes(op="call_function", target=acc_ops.cat), reverse=True):
        if node in merged or not is_mergeable(node):
            continue
        parts, inner, pending = [], [], sources_of(node.kwargs["tensors"])[::-1]
        while pending:
            part = pending.pop()
            is_nested = part.target is acc_ops.cat and _axis(part) == _axis(node) and is_mergeable(part)
            if is_nested and _is_used_once(part):
                inner.append(part)
                pending += sources_of(part.kwargs["tensors"])[::-1]
            else:
                parts.append(part)
        if inner:
            node.update_kwarg("tensors", parts)
            absorb(node, inner)
            merged.update(inner)


def _axis(cat: fx.Node) -> int:
    dim: Any = cat.kwargs["dim"]
    return int(dim % len(shape_of(cat)))


def _is_used_once(node: fx.Node) -> bool:
    return len(node.users) == 1 and sources_of(next(iter(node.users)).kwargs).count(node) == 1

"""Finds the nodes that `keep_fp32` or `keep_in_torch` names."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

from torch import fx, nn

from fx2trt.errors import InputError, NoEffectWarning, warn
from fx2trt.passes.utils import merged_nodes
from fx2trt.tracer import acc_ops
from fx2trt.tracer.ir.graph_utils import SOURCE_KEY, calls_in
from fx2trt.tracer.ir.origin import origin_of
from fx2trt.tracer.mappings import is_module_class
from fx2trt.tracer.torch_compat.api import as_overloads

_NMS = {"batched_nms", "nms", "nms.default", "torchvision.nms", "torchvision.nms.default"}
"""`batched_nms` is traced straight to `padded_nms`, so no node has torchvision's op as its source."""


def select_nodes(graph: fx.Graph, model: nn.Module, pins: Collection[Any], argument: str) -> set[fx.Node]:
    """Returns the nodes matching `pins`: modules, module classes, module path patterns, ops, op names or node names."""
    pinned: set[fx.Node] = set()
    for pin in pins:
        paths = _paths(pin, model)
        nodes = [
            node
            for node in calls_in(graph)
            if any(_is_within(part, paths) or _is_named(part, pin) for part in merged_nodes(node))
        ]
        if isinstance(pin, str | nn.Module) and not (nodes or paths):
            shown = repr(pin) if isinstance(pin, str) else f"a {type(pin).__name__}"
            raise InputError(f"{argument} contains {shown}, which names no module or graph node of the model.")
        if not nodes:
            name = pin if isinstance(pin, str) else getattr(pin, "__name__", type(pin).__name__)
            message = f"{name} in {argument} has no effect: no op of the graph comes from it."
            warn(message, NoEffectWarning)
        pinned.update(nodes)
    return pinned


def _paths(pin: Any, model: nn.Module) -> list[str]:
    def matches(path: str, module: nn.Module) -> bool:
        if isinstance(pin, str):
            return fnmatchcase(path, pin)
        return isinstance(module, pin) if is_module_class(pin) else module is pin

    modules = list(model.named_modules(remove_duplicate=False))
    found = [module for path, module in modules if matches(path, module)]
    # A module that is registered twice is traced under either path.
    return [path for path, module in modules if any(module is other for other in found)]


def _is_within(node: fx.Node, paths: Collection[str]) -> bool:
    own = f"{origin_of(node).module_path}."
    return any(not path or own.startswith(f"{path}.") for path in paths)


def _is_named(node: fx.Node, pin: Any) -> bool:
    source = node.meta.get(SOURCE_KEY, "")
    if node.target is acc_ops.padded_nms and str(getattr(pin, "__name__", pin)).removeprefix("torch.ops.") in _NMS:
        return True
    sources = source, source.replace("_.", ".")  # An op also stands for its in-place form.
    if isinstance(pin, str):
        prefix = f"{pin.removeprefix('torch.ops.')}."
        return node.name == pin or ("." in pin and any(f"{each}.".startswith(prefix) for each in sources))
    if overloads := as_overloads(pin):
        return any(node.target is op or str(op) in sources for op in overloads)
    # Match by name, so that `F.linear` selects `acc_ops.linear`, and `F.silu` the decomposition of `aten.silu_`.
    names = (getattr(node.target, "__name__", node.target), source.partition(".")[2].partition(".")[0].rstrip("_"))
    return node.target is pin or getattr(pin, "__name__", None) in names

"""Warns of a model in training mode, which lowering either changes to eval mode or can't change."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from fx2trt.errors import warn
from fx2trt.tracer.eager.example import Example


def warn_of_training_mode(example: Example) -> None:
    _warn_of_changed_layer(example.model)
    effects = set()
    for op, arguments in _recorded_calls(example.program or example.original):
        if "dropout" in op and len(arguments) == 3 and arguments[1] and arguments[2] is True:
            effects.add("its dropout zeroes random values")
        # Without running statistics, a batch norm is the same in both modes.
        elif "batch_norm" in op and len(arguments) > 5 and arguments[3] is not None and arguments[5] is True:
            effects.add("its batch norms use each batch's statistics")
    if effects:
        warn(
            f"The model was captured in training mode, so {' and '.join(sorted(effects))}. "
            "Call model.eval() before you export or trace it."
        )


def _warn_of_changed_layer(model: nn.Module) -> None:
    for name, module in model.named_modules():
        # `getattr` would reach the config of a diffusers model, which warns.
        rate = vars(module).get("p" if "Dropout" in type(module).__name__ else "dropout", 0)
        drops = isinstance(rate, int | float) and rate > 0
        if module.training and (drops or getattr(module, "track_running_stats", False)):
            warn(
                f"{name or 'The model'} ({type(module).__name__}) is in training mode, but models are lowered "
                "in eval mode. Call model.eval() to get the same results from both."
            )
            return


def _recorded_calls(model: nn.Module | ExportedProgram) -> Iterator[tuple[str, Sequence[Any]]]:
    """The name and positional arguments of each op in the model's graphs, with constants as Python values."""
    if isinstance(model, ExportedProgram):
        yield from ((str(node.target), node.args) for node in model.graph.nodes)
    elif isinstance(getattr(model, "forward", None), torch.ScriptMethod):
        graph: Any = model.inlined_graph  # Its nodes don't keep it alive.
        for node in graph.nodes():
            yield node.kind(), [x.toIValue() if x.node().kind() == "prim::Constant" else x for x in node.inputs()]
    else:
        for child in model.children():
            yield from _recorded_calls(child)

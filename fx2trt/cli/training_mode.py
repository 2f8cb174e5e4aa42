"""Notices a model file that was captured in training mode, which `eval()` can't change afterward."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from fx2trt.errors import warn


def warn_of_training_mode(model: nn.Module | ExportedProgram, file: str) -> None:
    effects = set()
    for op, arguments in _calls(model):
        if "dropout" in op and len(arguments) == 3 and arguments[1] and arguments[2] is True:
            effects.add("its dropout zeroes random values")
        # Without running statistics, a batch norm is the same in both modes.
        elif "batch_norm" in op and len(arguments) > 5 and arguments[3] is not None and arguments[5] is True:
            effects.add("its batch norms use each batch's statistics")
    if effects:
        warn(
            f"{file} was captured in training mode, so {' and '.join(sorted(effects))}. "
            "Call model.eval() before you export or trace it."
        )


def _calls(model: nn.Module | ExportedProgram) -> Iterator[tuple[str, Sequence[Any]]]:
    """Each op's name and positional arguments, with constants as Python values."""
    if isinstance(model, ExportedProgram):
        yield from ((str(node.target), node.args) for node in model.graph.nodes)
    elif isinstance(model, torch.jit.ScriptModule) and hasattr(model, "forward"):
        graph = model.inlined_graph  # Its nodes don't keep it alive.
        for node in graph.nodes():
            yield node.kind(), [x.toIValue() if x.node().kind() == "prim::Constant" else x for x in node.inputs()]

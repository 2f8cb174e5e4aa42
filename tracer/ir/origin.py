"""Maps nodes, stack frames and exceptions to source lines of the user's model."""

import os
import re
import sys
import traceback
import weakref
from collections.abc import Iterable
from types import FrameType

import torch
from torch import fx

from fx2trt.core.origin import Origin
from fx2trt.tracer.torch_compat.api import GENERATED_FILE_PREFIX

REDIRECT_FILE = "<fx2trt redirect>"
_FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+)')
_NOT_THE_MODEL = frozenset({"torch", "fx2trt", "sympy", *sys.stdlib_module_names}) - {"__main__"}
_LIBRARY_DIRECTORIES = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__)))


_origins_by_name: weakref.WeakKeyDictionary[object, dict[str, Origin]] = weakref.WeakKeyDictionary()
"""For the generated `forward` of a GraphModule, the origins of its nodes."""


def is_model_code(module_name: object) -> bool:
    """Whether a Python module may hold a model's code: it is not torch, fx2trt, SymPy or the standard library."""
    return str(module_name).partition(".")[0] not in _NOT_THE_MODEL


def origin_of(node: fx.Node) -> Origin:
    """The source location of `node`, whether fx2trt or another tracer created it."""
    if "origin" in node.meta:
        origin: Origin = node.meta["origin"]
        return origin
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    places = _FRAME.findall(node.meta.get("stack_trace") or "")
    outside_torch = [place for place in places if not _is_in_torch(place[0])]
    file, line = (outside_torch or places or [(None, 0)])[-1]
    return Origin(file, int(line), paths[-1] if paths else "")


def origin_of_summary(frame: object) -> Origin:
    """The source location of a `traceback.FrameSummary`, or an empty Origin if it is inside torch or fx2trt."""
    if not isinstance(frame, traceback.FrameSummary) or _is_in_torch(frame.filename):
        return Origin()
    return Origin(frame.filename, frame.lineno or 0)


def origin_of_error(error: BaseException) -> Origin:
    """The innermost line of the model in the traceback of `error`."""
    return origin_in_frames(reversed(list(traceback.walk_tb(error.__traceback__))))


def origin_in_frames(frames: Iterable[tuple[FrameType, int]]) -> Origin:
    """The first of `frames`, innermost first, that is the model's own code.

    For a model made of torch's modules alone, that is the `forward` of the innermost one.
    """
    fallback = Origin()
    for frame, line in frames:
        module, file = frame.f_globals.get("__name__", ""), frame.f_code.co_filename
        if module == "fx2trt.tracer.eager.example":  # Frames above this one belong to our caller, not the model.
            break
        if file.startswith(GENERATED_FILE_PREFIX):
            return _origin_in_generated_code(frame, line)
        if is_model_code(module) and file != REDIRECT_FILE:
            return Origin(file, line)
        if not fallback.file and module.startswith("torch.nn.") and frame.f_code.co_name == "forward":
            fallback = Origin(file, line)
    return fallback


def _origin_in_generated_code(frame: FrameType, line: int) -> Origin:
    """Maps a line of a GraphModule's generated code to the source location of the node that it assigns."""
    here = Origin(frame.f_code.co_filename, line)
    owner = frame.f_locals.get("self")
    if not isinstance(owner, fx.GraphModule):
        return here
    name = re.split(r"\W", here.text, maxsplit=1)[0]
    if (forward := type(owner).forward) not in _origins_by_name:
        _origins_by_name[forward] = {node.name: origin_of(node) for node in owner.graph.nodes}
    origin = _origins_by_name[forward].get(name, here)
    return origin if origin.file else Origin(here.file, line, origin.module_path)


def _is_in_torch(file: str) -> bool:
    is_installed = re.search(r"(site|dist)-packages[/\\](torch|fx2trt)[/\\]", file)
    return bool(is_installed) or file.startswith(_LIBRARY_DIRECTORIES)

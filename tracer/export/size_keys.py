"""Lets a dynamic size be the key of a cache, which is then always missed.

A miss computes what a hit would return. That is not so for a table that is only read, so its key is specialized.
"""

import contextlib
import dis
import inspect
import operator
import types
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from fx2trt.core.object_graph import CachedFunction, is_a
from fx2trt.core.origin import Origin
from fx2trt.errors import UnsupportedError
from fx2trt.tracer.export.leaks import note_running_code
from fx2trt.tracer.ir.origin import is_model_code
from fx2trt.tracer.registry import Function
from fx2trt.tracer.torch_compat.api import expression_of
from fx2trt.tracer.torch_compat.patches import REQUIRED, Patch
from fx2trt.tracer.torch_compat.threads import undo_stack

_STORE = dis.opmap["STORE_SUBSCR"]
_lookups: ContextVar[dict[Any, Origin | None] | None] = ContextVar("lookups", default=None)
"""For each function and size, the line that looked it up, or None once the function has stored a value under it."""


@contextlib.contextmanager
def hashable_sizes() -> Iterator[None]:
    """Must be active until the keys have been removed from the caches."""
    keys: dict[int, torch.SymInt] = {}
    salt = object()  # Every trace has the same names for its sizes.

    def replacement(original: Function) -> Function:
        def hash_of(size: torch.SymInt) -> int:
            frame, lookups = inspect.currentframe().f_back, _lookups.get()  # type: ignore[union-attr]
            # Code that catches TypeError, as einops does, has its own way around its cache.
            is_ours = (
                frame and is_model_code(frame.f_globals.get("__name__")) and "TypeError" not in frame.f_code.co_names
            )
            if frame and is_ours and lookups is not None:
                if expression_of(size).is_number or not _note_lookup(frame, size, lookups):
                    return hash(operator.index(size))
                keys[id(size)] = size
            return hash((salt, expression_of(size))) if id(size) in keys else original(size)

        return hash_of

    with undo_stack() as undo:
        Patch("torch:SymInt", "__hash__", replacement, REQUIRED, "Caches have sizes as keys.").apply(undo)
        yield


@contextlib.contextmanager
def sizes_as_keys() -> Iterator[None]:
    """Wraps a call of the model. Raises if a lookup turns out not to belong to a cache."""
    token = _lookups.set(lookups := dict[Any, Origin | None]())
    try:
        yield
    finally:
        _lookups.reset(token)
    for origin in filter(None, lookups.values()):
        raise UnsupportedError(f"The model looks up a dynamic size in a dict or a set. Make it static.{origin.cite()}")


def _note_lookup(frame: types.FrameType, size: torch.SymInt, lookups: dict[Any, Origin | None]) -> bool:
    """Returns whether `frame` may be using a cache."""
    code, key = frame.f_code, (frame.f_code, expression_of(size))
    step = code.co_code[frame.f_lasti]
    is_call = "CALL" in dis.opname[step] and "get" not in code.co_names
    if step == _STORE or (is_call and ("setdefault" in code.co_names or _names_a_cached_function(frame))):
        lookups[key] = None
    elif _STORE in code.co_code[::2]:
        lookups.setdefault(key, Origin(code.co_filename, frame.f_lineno))
    else:
        return False
    note_running_code()
    return True


def _names_a_cached_function(frame: types.FrameType) -> bool:
    names = frame.f_code.co_names
    values: list[Any] = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
    values += [inspect.getattr_static(owner, name, None) for owner in values for name in names]
    return any(is_a(x.__func__ if is_a(x, staticmethod | classmethod) else x, CachedFunction) for x in values)

"""Keeps dynamic sizes symbolic where a model passes them to `len`, `int`, `float`, `math` or NumPy.

Python insists on a plain number from these, which specializes the size. So a trace notes where that happens. The
functions of those Python modules are then made to call symbolic versions, and the model is traced again.
"""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, TypeVar

import torch

from fx2trt.core.object_graph import functions_of
from fx2trt.errors import UnsupportedError
from fx2trt.tracer.eager.example import Example
from fx2trt.tracer.export.call_rewriting import Replace, rewritten_code, rewritten_lines
from fx2trt.tracer.export.early_stop import stop_if_specialized
from fx2trt.tracer.export.leaks import clean_caches
from fx2trt.tracer.export.size_tensors import has_symbols
from fx2trt.tracer.export.symbolic_functions import symbolic_version
from fx2trt.tracer.torch_compat.api import expression_of, hint_of
from fx2trt.tracer.torch_compat.numbers import SPECIALIZATIONS, is_dynamic_size
from fx2trt.tracer.torch_compat.threads import confined, undo_stack

T = TypeVar("T")
Function = Callable[..., Any]

_FLOAT_ARITHMETIC = ("__add__", "__radd__", "__sub__", "__rsub__", "__mul__", "__rmul__")
_LIBRARIES = ("torch", "fx2trt", "sympy", "numpy", "contextlib", "functools")


def keeping_sizes_symbolic(export: Callable[[], T]) -> T:
    """Repeats `export` for as long as it reaches more code that a symbolic version of a function would help."""
    programs: list[T] = []
    with undo_stack() as undo:
        rewriter = _Rewriter(undo)
        while True:
            try:
                programs[:] = [export()]
            except UnsupportedError as error:
                rewriter.note_failure(error)
                if not rewriter.has_work() and not programs:
                    raise
            if not rewriter.has_work():
                # Code that needs a plain number, say as a key, fails on a symbolic one. Then an earlier program stands.
                return programs[0]
            rewriter.rewrite()
            clean_caches()


class _Rewriter:
    """Finds the Python modules whose functions need rewriting, and rewrites them until `undo` closes."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo
        self._done: set[int] = set()
        self._noted: dict[int, dict[str, Any]] = {}
        """The global variables of each module that is to be rewritten, by their id."""
        for owner, name in SPECIALIZATIONS:
            self._wrap(owner, name, self._noting)
        for name in _FLOAT_ARITHMETIC:
            self._wrap(torch.SymFloat, name, _in_python_order)

    def _wrap(self, owner: type, name: str, wrapper: Callable[[Function], Function]) -> None:
        original = getattr(owner, name)
        self._undo.callback(setattr, owner, name, original)
        setattr(owner, name, confined(wrapper(original), original))

    def _noting(self, convert: Function) -> Function:
        def noted(number: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_dynamic_size(number):
                return convert(number, *args, **kwargs)
            frames = _model_frames(traceback.walk_stack(inspect.currentframe()))
            for frame, line in frames[:1]:
                self._note(frame, line, _unless_item)
            plain = convert(number, *args, **kwargs)
            if frames and not is_dynamic_size(number) and not self.has_work():
                stop_if_specialized()
            return plain

        return noted

    def note_failure(self, error: BaseException) -> None:
        """Notes the model's line in the traceback, and code that may have rejected a symbolic number for its type."""
        error = error.__cause__ or error
        for frame, line in _model_frames(reversed(list(traceback.walk_tb(error.__traceback__))))[:1]:
            is_about_types = isinstance(error, TypeError | ValueError | AssertionError)
            has_sizes = is_about_types and has_symbols(list(frame.f_locals.values()))
            # On a tensor, `item` stays as it is, so it would only cost a trace.
            replace = symbolic_version if isinstance(error, AttributeError) else _unless_item
            self._note(frame, None if has_sizes else line, replace)

    def _note(self, frame: FrameType, line: int | None, replace: Replace) -> None:
        """Notes the module of `frame` if rewriting it would change `line`, or with None, any line of the function."""
        scope = frame.f_globals
        if id(scope) not in self._done and id(scope) not in self._noted:
            lines = rewritten_lines(frame, replace)
            if line in lines or (line is None and lines):
                self._noted[id(scope)] = scope

    def has_work(self) -> bool:
        return bool(self._noted)

    def rewrite(self) -> None:
        """Rewrites all functions of the noted modules, so that a file with many such calls takes one more trace."""
        for function in functions_of(self._noted.values()):
            code = rewritten_code(function, symbolic_version)
            if code is not function.__code__:
                self._undo.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = code
        self._done.update(self._noted)
        self._noted.clear()


def _unless_item(callee: object) -> Function | None:
    return None if isinstance(callee, str) and callee == "item" else symbolic_version(callee)


def _model_frames(frames: Iterable[tuple[FrameType, int]]) -> list[tuple[FrameType, int]]:
    """Those of `frames`, innermost first, that run the model's own code."""
    found: list[tuple[FrameType, int]] = []
    for frame, line in frames:
        if frame.f_code is Example.call.__code__:
            return found
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            found.append((frame, line))
    return []


def _in_python_order(operation: Function) -> Function:
    """Keeps SymPy from regrouping `n * 0.1 * 10` as `n * 1.0`, which may be rounded to another integer."""

    def enclosed(number: Any) -> Any:
        is_size = isinstance(number, torch.SymFloat) and hint_of(number) is not None
        return number / 1.0 if is_size and (expression_of(number).is_Add or expression_of(number).is_Mul) else number

    return lambda left, right: operation(enclosed(left), enclosed(right))

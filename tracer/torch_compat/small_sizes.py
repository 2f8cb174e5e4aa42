"""Extends export's assumption that no input size is 0 or 1 to derived sizes, such as `n - 1` or `(n + 1) // 2`.

Meta kernels ask whether a size is 1, to broadcast it, or 0, to return early. The answer seldom changes what an op
computes, so it is collected instead of guarded on, and size probing tests it. The model's own conditions stay guards.
"""

import contextlib
import functools
import inspect
import re
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

import sympy

from fx2trt.tracer.torch_compat.api import ShapeEnv, kind_of
from fx2trt.tracer.torch_compat.size_ranges import always_holds, declared_ranges

Function = Callable[..., Any]

_EVALUATORS = re.compile(r"torch|torch\.fx\.experimental\.sym\w+|fx2trt\.tracer\.torch_compat\.\w+")
"""The modules through which a SymBool becomes a bool, with our patches of them."""
_DYNAMO_GUARD = "", "guard"
"""The generated function in which Dynamo checks the sizes that it has traced a `torch.cond` for."""
SHORTCUTS = {
    ("torchvision.transforms.functional", "resize"),
    ("torchvision.transforms.v2.functional._geometry", "resize_image"),
}
"""Functions that compare sizes and strides only to skip work, so that the long way is right at every size."""


class SmallSizes:
    """What one trace assumes about derived sizes."""

    def __init__(self) -> None:
        self.assumptions: dict[sympy.Basic, traceback.FrameSummary | None] = {}
        """Conditions such as `n - 1 != 1`, each with the line of the model that led to it."""
        self.is_example_too_small = False
        """Whether a derived size is 0 or 1 at the traced sizes but not at the largest, which restricts the trace."""
        self.restrictions: set[sympy.Basic] = set()
        """The guards such as `n // side**2 == 1` that the trace has got because a derived size is 0 or 1."""
        self.model_equates_sizes = False
        self.compared: set[sympy.Basic] = set()
        """The sizes whose being 0 or 1 decides a condition in the model's own code."""

    @contextlib.contextmanager
    def assumed(self) -> Iterator[None]:
        """Collects the assumptions. The "capture" patches must be active."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)


_active: ContextVar[SmallSizes | None] = ContextVar("small_sizes", default=None)


def evaluate_with_assumptions(evaluate: Function) -> Function:
    """Wraps `ShapeEnv.evaluate_sym_node`."""

    def evaluate_sym_node(shape_env: ShapeEnv, node: Any, *args: Any, **kwargs: Any) -> Any:
        if (small := _active.get()) and isinstance(node.hint, bool) and (asker := _asker()):
            condition = node.expr
            if _place(asker) in SHORTCUTS and isinstance(condition, sympy.Eq):
                return sympy.false
            is_model = not _is_library(asker) and _place(asker) != _DYNAMO_GUARD
            if is_model and isinstance(condition, sympy.Eq if node.hint else sympy.Ne):
                small.model_equates_sizes |= len(condition.free_symbols) > 1
            if is_model and isinstance(condition, sympy.Rel) and condition.rhs in (0, 1, 2):
                small.compared |= condition.free_symbols
            if _is_library(asker) and (usual := _answer_from_two_up(condition)) is not None:
                assumption = condition if usual else sympy.Not(condition)
                if node.hint == usual:
                    if assumption not in small.assumptions:
                        frame = _model_frame()
                        small.assumptions[assumption] = frame and traceback.extract_stack(frame, 1)[0]
                    return sympy.true if usual else sympy.false
                small.restrictions.add(sympy.Not(assumption))
                largest = {symbol: (high, high) for symbol, (_, high) in declared_ranges(shape_env).items()}
                small.is_example_too_small |= always_holds(assumption, largest)
        elif small and node.hint is None and len(args) < 2 and not kwargs and _validates_emptiness(node.expr):
            return sympy.false if isinstance(node.expr, sympy.Eq) else sympy.true
        return evaluate(shape_env, node, *args, **kwargs)

    return evaluate_sym_node


def _validates_emptiness(condition: sympy.Basic) -> bool:
    """Whether the meta kernel of a resize asks if a data-dependent size is 0, only to raise an error in that case."""
    asker = _asker() if isinstance(condition, sympy.Eq | sympy.Ne | sympy.Gt) and condition.rhs == 0 else None
    return asker is not None and _place(asker)[0] == "torch._meta_registrations" and "upsample" in _place(asker)[1]


def refining_single_sizes(refine: Function) -> Function:
    """Wraps `ShapeEnv._refine_ranges`, so that it draws no bounds from a guard that relates several input sizes."""

    def refine_ranges(shape_env: ShapeEnv, condition: sympy.Basic) -> None:
        symbols = condition.free_symbols
        if len(symbols) < 2 or not symbols <= declared_ranges(shape_env).keys():
            refine(shape_env, condition)

    return refine_ranges


def chooses_conv_backend(condition: sympy.Basic) -> bool:
    """Whether a convolution asks if its input is large enough for oneDNN or NNPACK, which sets only the layout."""
    asker = _asker() if isinstance(condition, sympy.Gt | sympy.Ge) else None
    return asker is not None and _place(asker) == ("torch._subclasses.fake_impls", "conv")


def is_in_shortcut() -> bool:
    """Whether the running op was called by one of `SHORTCUTS`."""
    frame = _model_frame()
    return frame is not None and _place(frame) in SHORTCUTS


@functools.lru_cache(maxsize=4096)
def _answer_from_two_up(condition: sympy.Basic) -> bool | None:
    """If `condition` only tells 0 or 1 from the other values of a derived size, its result for those others."""
    if not isinstance(condition, sympy.Rel) or condition.rhs not in (0, 1, 2):
        return None
    if condition.lhs.is_Symbol or any(kind_of(part) == "Mod" for part in sympy.preorder_traversal(condition.lhs)):
        return None
    zero, one, two, three = (bool(condition.func(size, condition.rhs)) for size in range(4))
    return two if two == three and not zero == one == two else None


def _asker() -> FrameType | None:
    """The frame that tests a condition, or None if it requires the condition, as `torch._check` does."""
    frame = inspect.currentframe()
    while frame and _EVALUATORS.fullmatch(_place(frame)[0]):
        if frame.f_code.co_name == "expect_true":
            return None
        frame = frame.f_back
    return frame


def _model_frame() -> FrameType | None:
    frame = inspect.currentframe()
    while frame and _is_library(frame):
        frame = frame.f_back
    return frame


def _is_library(frame: FrameType) -> bool:
    return _place(frame)[0].partition(".")[0] in ("torch", "fx2trt")


def _place(frame: FrameType) -> tuple[str, str]:
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name

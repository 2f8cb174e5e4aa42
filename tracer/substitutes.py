"""Torch functions of which export loses something, and what is traced in their place."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from fx2trt.tracer import acc_ops
from fx2trt.tracer.decompositions import calculus, statistics
from fx2trt.tracer.decompositions.ranges import spaced
from fx2trt.tracer.registry import Function

Hide = Callable[[Function, dict[str, Any]], Any]
"""Traces a call of an acc_op as one node."""


def _softsign(hide: Hide, input: torch.Tensor) -> Any:
    """It is written in Python, so no op would name it."""
    return hide(acc_ops.softsign, {"input": input})


def _linspace(
    hide: Hide, start: Any, end: Any, steps: Any, *, dtype: Any = None, device: Any = None, **others: Any
) -> torch.Tensor | None:
    """Its schema has a plain int, which would fix a dynamic size."""
    if isinstance(steps, torch.SymInt) and others.get("out") is None and (dtype is None or dtype.is_floating_point):
        return spaced(start, end, steps, dtype=dtype, device=device)
    return None


def _written_out(function: Function) -> Function:
    """For what torch computes in C++ that reads values, or sizes as plain ints."""
    return lambda hide, *args, out=None, **kwargs: function(*args, **kwargs) if out is None else None


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    F.softsign: _softsign,
    torch.linspace: _linspace,
    torch.gradient: _written_out(calculus.gradient),
    **dict.fromkeys((torch.cov, torch.Tensor.cov), _written_out(statistics.cov)),
    **dict.fromkeys((torch.corrcoef, torch.Tensor.corrcoef), _written_out(statistics.corrcoef)),
}
"""Each takes a `Hide` and the function's arguments. It returns the result, or None to leave the call alone."""

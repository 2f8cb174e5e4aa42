"""Tells a cast that asks for float32, like `x.to(F32)`, from one that follows another tensor, like `x.to(y.dtype)`.

In a float32 model both pass the same object, so the calling frame's bytecode shows where the dtype came from.
"""

import bisect
import dis
import functools
import inspect
import itertools
from collections.abc import Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

import torch

from fx2trt.tracer.registry import Function, aten

CAST_KEY = "fx2trt_cast"

_METHODS = (torch.Tensor.to, torch.Tensor.type)
_SOFTMAXES = (torch.Tensor.softmax, torch.softmax, torch.nn.functional.softmax)
_TAKE_A_DTYPE = {*_METHODS, *_SOFTMAXES, torch.as_tensor, torch.asarray}
# Not `to.dtype_layout`, which export also records for a move to a device.
_EXPORTED_CASTS = {aten.to.dtype, aten.to.device, aten.softmax.int}
_FLOAT32 = (torch.float32, torch.FloatTensor, "torch.FloatTensor")
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF")
_VARIABLE_STORES = ("STORE_FAST", "STORE_DEREF")


def asks_for_float32(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the call that the model is making gives float32 whatever the dtypes of the model's tensors are."""
    if function not in _TAKE_A_DTYPE and function not in _EXPORTED_CASTS:
        return function is torch.Tensor.float
    if not any(isinstance(x, torch.dtype | type | str) and x in _FLOAT32 for x in (*args, *kwargs.values())):
        return False
    return function in _EXPORTED_CASTS or not _passes_a_tensors_dtype(_caller_of(inspect.currentframe()))


def _caller_of(frame: FrameType | None) -> FrameType | None:
    """The next frame outward that belongs to neither torch nor fx2trt, apart from its own models."""
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in ("torch", "fx2trt") or module == "fx2trt.generation.steps":
            break
    return frame


@functools.lru_cache(maxsize=32)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _running(frame: FrameType) -> int:
    """The index of the instruction that `frame` is executing."""
    return bisect.bisect_right(_instructions(frame.f_code), frame.f_lasti, key=lambda step: step.offset) - 1


def _passes_a_tensors_dtype(frame: FrameType | None) -> bool:
    return frame is not None and _is_read_from_tensor(frame, _running(frame))


def _is_read_from_tensor(frame: FrameType, end: int) -> bool:
    """Whether the expression that ends before instruction `end` takes its dtype from a `.dtype` attribute."""
    steps, is_read = _instructions(frame.f_code), False
    indices = itertools.dropwhile(lambda i: steps[i].opname in _VARIABLE_STORES, reversed(range(end)))
    for index in indices:
        step = steps[index]
        is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if is_attribute and step.argval in ("to", "type", "softmax", "as_tensor", "asarray"):
            return is_read or (step.argval == "type" and steps[index + 1].opname in ("PRECALL", "CALL", "CALL_METHOD"))
        if step.opname.startswith(("STORE_", "POP_TOP", "RETURN_")):
            break
        if is_attribute and step.argval in ("float32", "float"):
            if steps[index - 1].argval == "torch":  # As in `promote_types(x.dtype, torch.float32)`.
                return False
        elif step.opname == "LOAD_GLOBAL" and frame.f_globals.get(step.argval) is torch.float32:
            return False
        elif step.opname.startswith(_VARIABLE_LOADS):
            names = [name for name in _names(step) if frame.f_locals.get(name) is torch.float32]
            is_read = is_read or any(_holds_a_tensors_dtype(frame, name, index) for name in names)
        elif step.argval == "dtype":  # An attribute, or the argument of `getattr`.
            is_read = True
    return is_read


def _holds_a_tensors_dtype(frame: FrameType, name: str, end: int) -> bool:
    """Follows a variable to its last assignment before instruction `end`, or else into the calling frame."""
    steps = _instructions(frame.f_code)
    for index in reversed(range(end)):
        if steps[index].opname.startswith(_VARIABLE_STORES) and name in _names(steps[index]):
            return _is_read_from_tensor(frame, index)
    caller = _caller_of(frame)
    if name not in frame.f_code.co_freevars:
        return _passes_a_tensors_dtype(caller)
    while caller and name not in caller.f_code.co_cellvars:
        caller = _caller_of(caller)
    return caller is not None and _holds_a_tensors_dtype(caller, name, _running(caller))


def _names(step: dis.Instruction) -> tuple[str, ...]:
    """The variables of an instruction. Since Python 3.13, there may be two."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)

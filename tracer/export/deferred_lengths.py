"""Keeps lengths in their tensor when a model turns them into a list or an array just to pack a batch with them."""

import functools
import inspect
import operator
import traceback
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

from fx2trt.core.object_graph import globals_in
from fx2trt.tracer.ir.origin import is_model_code
from fx2trt.tracer.registry import SUBSTITUTES, Function


class DeferredLengths:
    """Stands for the result of the tensor's `method`, which is only called if something other than packing uses it."""

    def __init__(self, method: str, tensor: Tensor) -> None:
        self._method, self._tensor = method, tensor.clone()

    @functools.cached_property
    def _value(self) -> Any:
        return getattr(self._tensor, self._method)()

    def for_packing(self) -> Any:
        return vars(self).get("_value", self._tensor)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:  # For isinstance.
        return list if self._method == "tolist" else type(self._value)


def _delegate(name: str) -> Function:
    return lambda self, *args, **kwargs: operator.methodcaller(name, *args, **kwargs)(self._value)


for _name in "len iter reversed contains getitem setitem array eq ne lt le gt ge add sub mul floordiv neg".split():  # noqa: SIM905
    setattr(DeferredLengths, f"__{_name}__", _delegate(f"__{_name}__"))


def defer(method: str, tensor: Tensor, **options: Any) -> DeferredLengths | None:
    """Returns None unless the calling function packs a batch, and `tensor` could be its lengths."""
    if options or tensor.ndim != 1 or tensor.dtype not in (torch.int32, torch.int64):
        return None
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    caller = next(
        (x for x in frames if x.f_code.co_name == "_value" or is_model_code(x.f_globals.get("__name__"))), None
    )
    names = (*caller.f_code.co_names, *globals_in(caller.f_code)) if caller else ()
    # It is often imported under a shorter name.
    packs = caller and any(
        n == "pack_padded_sequence" or caller.f_globals.get(n) is pack_padded_sequence for n in names
    )
    return DeferredLengths(method, tensor) if packs else None


SUBSTITUTES[Tensor.numpy] = lambda hide, tensor, **options: defer("numpy", tensor, **options)

"""Calls a lowered submodule from the Python code of a model."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fx2trt.core import structure
from fx2trt.core.torch_compat import has_global_hooks, has_hooks, is_any_autocast_enabled
from fx2trt.errors import InputError
from fx2trt.runtime.lowered_module import LoweredModule

Autocast = tuple[tuple[str, torch.dtype], ...]
"""The device types for which autocast is on, each with its dtype."""


def current_autocast() -> Autocast:
    if not is_any_autocast_enabled():
        return ()
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind))


def tensors_of(value: Any, seen: set[int] | None = None) -> Iterator[torch.Tensor]:
    """Yields the tensors in any nested value, except those in the containers whose ids are in `seen`."""
    seen = set() if seen is None else seen
    if isinstance(value, torch.Tensor):
        yield value
    elif id(value) not in seen and (parts := structure.parts_of(value)) is not None:
        seen.add(id(value))
        for part in parts.values():
            yield from tensors_of(part, seen)


def argument_tensors(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The tensors of a call. It is faster than `tensors_of` for arguments that are not nested."""
    tensors = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif value is not None:
            tensors += tensors_of(value)
    return tensors


@dataclass(frozen=True)
class LoweredCall:
    """A submodule, lowered for calls with one set of tensor arguments."""

    lowered: LoweredModule
    autocast: Autocast = ()
    dim_orders: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    """The memory layout of each result that is not contiguous in eager, since the caller's `view` may rely on it."""

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if current_autocast() != self.autocast:
            raise InputError("torch.autocast is not set as it was during lowering.")
        lowered = self.lowered
        result = (lowered if has_hooks(lowered) or has_global_hooks() else lowered.forward)(*args, **kwargs)
        if not self.dim_orders:
            return result
        given = set(map(id, argument_tensors(args, kwargs)))  # These keep their own layout.
        for index, tensor in enumerate(tensors_of(result)):
            if len(order := self.dim_orders.get(index, ())) == tensor.ndim > 1 and id(tensor) not in given:
                laid_out = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
                tensor.data = laid_out.copy_(tensor)
        return result


def are_empty(tensors: Sequence[torch.Tensor]) -> bool:
    return bool(tensors) and not any(tensor.numel() for tensor in tensors)


def cause_of(reason: str) -> str:
    """What the reasons for two fallbacks have in common if they differ only in sizes or other numbers."""
    return re.sub(r"-?\d[\d.e+-]*", "", reason)

"""Notes which properties of tensors, other than shapes and values, a model reads in eager."""

import copy
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from fx2trt.core.structure import Structure
from fx2trt.tracer.eager.example import Example

_KINDS = {**dict.fromkeys(("is_contiguous", "stride", "storage_offset"), "contiguous"), "requires_grad": "detached"}


class Observation(NamedTuple):
    """What tracing needs to know from a call of the model in eager."""

    result: Structure
    properties: Collection[str]
    """The `kinds` of a PropertyReads."""
    has_true_values: bool
    """False if repeated matmuls were skipped."""


class PropertyReads(TorchFunctionMode):
    """Notes whether the model reads the strides or `requires_grad` of any tensor."""

    def __init__(self) -> None:
        self.kinds: set[str] = set()
        """The kinds of conditions on calls that these reads may call for."""

    def watching(self, example: Example) -> Example:
        """A copy of `example` that calls its model under this mode."""

        def invoke(values: Mapping[str, Any]) -> Any:
            with self:
                return example.invoke(values)

        watched = copy.copy(example)
        vars(watched)["invoke"] = invoke
        return watched

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():  # It allows no side effects in a branch of `torch.cond`.
            # A property is read through its `__get__`.
            name = getattr(getattr(func, "__self__", func), "__name__", "")
            if name in _KINDS:
                self.kinds.add(_KINDS[name])
        return func(*args, **(kwargs or {}))

"""Lets an eager run share a large model's parameters with the caller, by stopping it before it writes to one."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from fx2trt.tracer.eager.reference import is_dense
from fx2trt.tracer.ir.graph_utils import tensors_in
from fx2trt.tracer.torch_compat.api import OpOverload, schema_of
from fx2trt.tracer.torch_compat.eager_mode import EagerMode

_MIN_BYTES = 64 << 20
"""Smaller parameters are copied in less time than it takes to intercept each op."""


class SharedWrite(BaseException):
    """The model is about to write to memory that it shares with the caller's model."""


def is_worth_sharing(model: nn.Module) -> bool:
    parameters = list(model.parameters())
    return all(map(is_dense, parameters)) and sum(parameter.nbytes for parameter in parameters) >= _MIN_BYTES


def refusing_writes(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Raises SharedWrite in place of an op that would write to the memory of a parameter that `model` has now."""
    return _WriteGuard(model).active()


def written_by(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The dense tensors whose data a call of `op` changes."""
    schema = schema_of(op)
    if not schema.is_mutable or torch.Tag.inplace_view in op.tags:
        return []
    given = {**dict(zip((argument.name for argument in schema.arguments), args, strict=False)), **kwargs}
    return list(filter(is_dense, tensors_in([given.get(x.name) for x in schema.arguments if x.is_write])))


class _WriteGuard(EagerMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._shared = {parameter.untyped_storage() for parameter in model.parameters()}

    def call(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(tensor.untyped_storage() in self._shared for tensor in written_by(op, args, kwargs)):
            raise SharedWrite
        return op(*args, **kwargs)

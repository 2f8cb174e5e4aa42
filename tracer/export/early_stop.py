"""Ends an export as soon as the model specializes a dynamic size, for a caller that will then make that size static."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import torch

from fx2trt.core.specs import InputTensorSpec
from fx2trt.errors import UnsupportedError
from fx2trt.tracer.ir.guards import ShapeConstraints, StaticSizeError, StoppedEarly
from fx2trt.tracer.torch_compat.api import shape_env_of

_Inputs = tuple[Sequence[str], Sequence[torch.Tensor], Sequence[InputTensorSpec]]
_watched: ContextVar[list[_Inputs] | None] = ContextVar("watched", default=None)


class Stop(BaseException):
    """Carries the error out of the export. It is no Exception, since the model may catch those."""

    def __init__(self, error: StoppedEarly) -> None:
        self.error = error


@contextlib.contextmanager
def stopping_early() -> Iterator[None]:
    """Lets `capture` raise StoppedEarly."""
    token = _watched.set([])
    try:
        yield
    finally:
        _watched.reset(token)


def watch(paths: Sequence[str], inputs: Sequence[torch.Tensor], specs: Sequence[InputTensorSpec]) -> None:
    """Takes the fake inputs of the export that is starting."""
    if (watched := _watched.get()) is not None:
        watched[:] = [(paths, inputs, specs)] if inputs else []


def stop_if_specialized() -> None:
    for paths, inputs, specs in _watched.get() or ():
        try:
            ShapeConstraints(paths, inputs, specs).reject_specialized_sizes(shape_env_of(inputs[0]))
        except StaticSizeError as error:
            raise Stop(StoppedEarly(str(error), error.axes)) from None
        except UnsupportedError:  # The rest of the model may still determine the size.
            pass

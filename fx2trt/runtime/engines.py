"""Loads plans, and reads what an engine takes and gives."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from fx2trt import backend
from fx2trt.backend import TORCH_DTYPES, trt
from fx2trt.devices import choose_device
from fx2trt.errors import ArchiveError, InputError
from fx2trt.specs import ShapeRange
from fx2trt.trt_log import LOGGER, Capture


@functools.cache
def _runtime() -> Any:
    """It must outlive every engine that it loads."""
    return trt.Runtime(LOGGER)


def device_of(engine: Any, asked: torch.device | str | None) -> torch.device:
    """Where `engine`, or a plan, is to run."""
    if isinstance(engine, trt.ICudaEngine | trt.IHostMemory | bytes | bytearray | memoryview):
        if asked is not None and torch.device(asked).type != "cuda":
            raise InputError("A plan runs on a GPU only. The evaluator needs the network, which lowering gives it.")
        return choose_device(asked or "cuda")
    if not hasattr(engine, "create_execution_context"):
        raise InputError(f"A TRTModule takes an engine or the bytes of a plan, not {type(engine).__name__}.")
    if asked is not None and torch.device(asked).type != "cpu":
        raise InputError(f"The reference evaluator runs on the CPU, not on {asked}.")
    return torch.device("cpu")


def deserialize(plan: Any, device: torch.device) -> Any:
    """The ICudaEngine of `plan`, on the GPU `device`."""
    with torch.cuda.device(device), Capture() as log:
        engine = _runtime().deserialize_cuda_engine(plan)
    if engine is None:
        raise ArchiveError(
            f"{backend.describe()} can't load this plan. It loads only those that the same release built "
            f"for this kind of GPU, so lower the model again here. {log.explanation()}"
        )
    return engine


@dataclass(frozen=True)
class Binding:
    """One input or output of an engine."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    device: torch.device
    """Where its memory must be. TensorRT keeps tensors that decide shapes on the host."""

    @classmethod
    def of(cls, engine: Any, name: str, device: torch.device) -> "Binding":
        on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
        dtype, shape = TORCH_DTYPES[engine.get_tensor_dtype(name)], tuple(engine.get_tensor_shape(name))
        return cls(name, dtype, shape, torch.device("cpu") if on_host else device)

    def range_in(self, engine: Any, profile: int) -> ShapeRange:
        if -1 not in self.shape:
            return self.shape, self.shape, self.shape
        least, best, most = map(tuple, engine.get_tensor_profile_shape(self.name, profile))
        return least, best, most


def tensor_names(engine: Any, mode: Any) -> list[str]:
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    return [name for name in names if engine.get_tensor_mode(name) == mode]

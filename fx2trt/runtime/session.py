"""One execution context, and the steps of a call through it."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fx2trt.errors import ExecutionError, InputError
from fx2trt.runtime.engines import Binding
from fx2trt.specs import choose_profile
from fx2trt.trt_log import Capture

_GPU_ALIGNMENT = 256


class Session:
    """Runs an engine, a call at a time. The reference evaluator's engine takes the very same steps."""

    def __init__(
        self, engine: Any, input_names: Sequence[str], output_names: Sequence[str], device: torch.device
    ) -> None:
        self.engine = engine
        self.device = device
        self.inputs = [Binding.of(engine, name, device) for name in input_names]
        self.outputs = [Binding.of(engine, name, device) for name in output_names]
        self.profiles = [
            [binding.range_in(engine, profile) for binding in self.inputs]
            for profile in range(max(engine.num_optimization_profiles, 1))
        ]
        self._names = list(input_names)
        self._lock = threading.Lock()
        # One stream for all calls: they share the context's scratch memory, so they must not overlap.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        with self._on_stream(), Capture() as log:
            self.context = engine.create_execution_context()
        if self.context is None:
            raise ExecutionError(f"The engine got no execution context. {log.explanation()}")

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self._validate(tensors)
        profile = choose_profile(self.profiles, self._names, [tensor.shape for tensor in tensors])
        tensors = [_addressable(tensor, binding) for tensor, binding in zip(tensors, self.inputs, strict=True)]
        with self._lock, Capture() as log, self._on_stream() as stream:
            if not self._set_inputs(tensors, profile, stream):
                raise InputError(f"The engine refuses the shapes {self._shown(tensors)}. {log.explanation()}")
            results = [self._allocate(binding) for binding in self.outputs]
            buffers = [_addressable(result, binding) for result, binding in zip(results, self.outputs, strict=True)]
            if not (self._set_addresses(self.outputs, buffers) and self.context.execute_async_v3(stream)) or log.errors:
                raise ExecutionError(f"The engine failed on the shapes {self._shown(tensors)}. {log.explanation()}")
        return [result.to(self.device) for result in results]

    def _validate(self, tensors: Sequence[torch.Tensor]) -> None:
        if len(tensors) != len(self.inputs):
            raise InputError(
                f"The engine takes {len(self.inputs)} inputs ({', '.join(self._names)}), not {len(tensors)}."
            )
        for tensor, binding in zip(tensors, self.inputs, strict=True):
            if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
                kind = tensor.layout if isinstance(tensor, torch.Tensor) else type(tensor).__name__
                raise InputError(f"{binding.name} must be a dense tensor, not {kind}.")
            if tensor.dtype != binding.dtype:
                raise InputError(f"{binding.name} is {tensor.dtype}, but must be {binding.dtype}.")
            if tensor.device not in (self.device, binding.device):
                raise InputError(f"{binding.name} is on {tensor.device}, but the engine runs on {self.device}.")

    def _set_inputs(self, tensors: Sequence[torch.Tensor], profile: int, stream: int) -> bool:
        context = self.context
        if profile != context.active_optimization_profile and not context.set_optimization_profile_async(
            profile, stream
        ):
            return False
        for tensor, binding in zip(tensors, self.inputs, strict=True):
            if -1 in binding.shape and not context.set_input_shape(binding.name, tuple(tensor.shape)):
                return False
        try:
            return self._set_addresses(self.inputs, tensors) and not context.infer_shapes()
        except RuntimeError:  # The sizes contradict one another, or break a guard.
            return False

    def _set_addresses(self, bindings: Sequence[Binding], tensors: Sequence[torch.Tensor]) -> bool:
        # An empty tensor's own data_ptr is 0, whatever its storage.
        addresses = (tensor.data_ptr() or tensor.untyped_storage().data_ptr() for tensor in tensors)
        return all(map(self.context.set_tensor_address, (binding.name for binding in bindings), addresses))

    def _allocate(self, binding: Binding) -> torch.Tensor:
        shape = tuple(self.context.get_tensor_shape(binding.name))
        if -1 in shape:
            raise ExecutionError(f"The size of {binding.name} depends on data, which TRTModule does not serve.")
        return torch.empty(shape, dtype=binding.dtype, device=binding.device)

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[int]:
        """Gives the handle of a stream whose work lies between the caller's earlier and later work.

        Torch's current stream stays the caller's, so the allocator reuses no buffer before that.
        """
        if self._stream is None:
            yield 0
            return
        callers = torch.cuda.current_stream(self.device)
        with torch.cuda.device(self.device):
            self._stream.wait_stream(callers)
            try:
                yield self._stream.cuda_stream
            finally:
                callers.wait_stream(self._stream)

    def _shown(self, tensors: Sequence[torch.Tensor]) -> str:
        return ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in zip(self._names, tensors, strict=True))


def _addressable(tensor: torch.Tensor, binding: Binding) -> torch.Tensor:
    """`tensor` in memory that TensorRT accepts: dense, aligned, and not at address 0 even if empty."""
    if not tensor.numel():
        return torch.empty(1, dtype=tensor.dtype, device=binding.device)[:0].view(tensor.shape)
    tensor = tensor.detach().to(binding.device).resolve_neg().contiguous()
    return tensor.clone() if tensor.is_cuda and tensor.data_ptr() % _GPU_ALIGNMENT else tensor

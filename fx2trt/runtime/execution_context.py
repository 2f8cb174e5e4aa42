"""Runs a call on one execution context: sets the shapes, allocates outputs and scratch memory, and enqueues."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from fx2trt.backend.log import RECENT_ERRORS, LogCapture, format_errors
from fx2trt.errors import ExecutionError, InputError
from fx2trt.runtime.allocator import OutputAllocator
from fx2trt.runtime.bindings import Binding, Bindings
from fx2trt.runtime.streams import CudaStream, Stream


@dataclass(frozen=True)
class Outputs:
    """Describes how to allocate an engine's outputs for one set of input shapes."""

    sized: list[tuple[str, Callable[[], torch.Tensor] | int]]
    """The name of each output whose shape is known before the engine runs, with a function that allocates it, or
    the position of the input that it updates in place.
    """
    data_dependent: dict[int, Binding]
    """The outputs with data-dependent shapes, by position."""


@dataclass(eq=False)
class CallShapes:
    """The optimization profile and output shapes, cached for all calls that have the same input shapes."""

    profile: int
    shapes: dict[str, tuple[int, ...]]
    wants_graph: bool
    weights: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The last inputs, if they are mutable weights. Their addresses are set with the shapes, not in every call."""
    outputs: Outputs | None = None
    """None until an execution context has run shape inference for these input shapes."""

    def __str__(self) -> str:
        return ", ".join(f"{name} {shape}" for name, shape in self.shapes.items() if name not in self.weights)


class PooledContext:
    """An execution context, from TensorRT or the reference evaluator, that runs one call at a time.

    Each call takes scratch memory from torch's caching allocator and frees it, so engines that run in turn share it.
    """

    def __init__(self, context: Any, bindings: Bindings, stream: Stream) -> None:
        self.context = context
        self.stream = stream
        self.is_private = True
        """False once exposed to the user. The context then owns its scratch memory, and its shapes may change."""
        self.keeps_scratch = False
        """Whether the scratch memory of a call stays allocated afterward, as a CUDA graph needs."""
        self.last_call: CallShapes | None = None
        """The shapes of the last successful call, if they are still set on the context."""
        self._scratch: torch.Tensor | None = None
        self._scratch_size = 0
        self._has_shape_inputs = bool(bindings.shape_inputs)
        self._input_names = bindings.input_names
        self._given_inputs: list[tuple[int, str]] = []
        self._dynamic_inputs = [binding.name for binding in bindings.inputs if -1 in binding.shape]
        self._outputs = [*bindings.outputs, *bindings.hidden_outputs]
        self._aliases = bindings.aliases
        self._allocators: dict[str, OutputAllocator] = {}
        # An empty tensor has a null address, which TensorRT rejects, so this buffer is bound instead.
        self._spare = torch.empty(8, dtype=torch.uint8, device=bindings.device)
        self._spare_address = self._spare.data_ptr()
        self._set_address = context.set_tensor_address

    def run(self, call: CallShapes, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Runs the engine and returns its outputs. `tensors` must be contiguous, aligned and match `call`."""
        errors = RECENT_ERRORS.count
        outputs = call.outputs
        if outputs is None or call is not self.last_call or not self.is_private:
            outputs = self._prepare(call, tensors, errors)
        set_address, results = self._set_address, []
        for position, name in self._given_inputs:
            if not set_address(name, tensors[position].data_ptr() or self._spare_address):
                self._fail(f"refused the address of {name}", call, errors)
        for name, source in outputs.sized:
            result = tensors[source] if isinstance(source, int) else source()
            results.append(result)
            if not set_address(name, result.data_ptr() or self._spare_address):
                self._fail(f"refused the address of {name}", call, errors)
        if self._scratch_size:
            scratch = self._spare.new_empty(self._scratch_size)
            self.context.set_device_memory(scratch.data_ptr(), self._scratch_size)
            if self.keeps_scratch:
                self._scratch = scratch
        self.execute(call, errors)
        self.last_call = call
        if outputs.data_dependent:
            for position, binding in outputs.data_dependent.items():
                results.insert(position, self._allocators[binding.name].take())
        return results

    def bind_updated_inputs(self, call: CallShapes, tensors: Sequence[torch.Tensor]) -> None:
        """Sets the addresses of only the inputs that the engine updates in place, and of their outputs."""
        errors = RECENT_ERRORS.count
        for output, index in self._aliases.items():
            for name in (self._input_names[index], output):
                if not self._set_address(name, tensors[index].data_ptr() or self._spare_address):
                    self._fail(f"refused the address of {name}", call, errors)

    def execute(self, call: CallShapes, errors: int) -> None:
        """Enqueues the engine. `errors` is `RECENT_ERRORS.count` before the call, as some failures are only logged."""
        if not self.context.execute_async_v3(self.stream.handle) or (
            RECENT_ERRORS.count != errors and RECENT_ERRORS.since(errors)
        ):
            self._fail("failed", call, errors)

    def set_shapes(self, call: CallShapes, errors: int) -> None:
        """Sets the optimization profile and the input shapes of `call` on the context."""
        context, self.last_call = self.context, None
        if call.profile != context.active_optimization_profile and not context.set_optimization_profile_async(
            call.profile, self.stream.handle
        ):
            self._fail(f"refused profile {call.profile}", call, errors)
        for name in self._dynamic_inputs:
            if not context.set_input_shape(name, call.shapes[name]):
                self._fail(f"refused the shape of {name}", call, errors)

    def _prepare(self, call: CallShapes, tensors: Sequence[torch.Tensor], errors: int) -> Outputs:
        self.set_shapes(call, errors)
        if len(self._given_inputs) != len(tensors):  # The weights come after them.
            self._given_inputs = list(enumerate(self._input_names[: len(tensors)]))
        if call.outputs is None or self._has_shape_inputs or call.weights:  # Shape inference reads shape inputs.
            for name, tensor in zip(self._input_names, (*tensors, *call.weights.values()), strict=True):
                if not self._set_address(name, tensor.data_ptr() or self._spare_address):
                    self._fail(f"refused the address of {name}", call, errors)
        outputs = call.outputs = call.outputs or self._infer(call, errors)
        if outputs.data_dependent or self._allocators:
            self._set_allocators(call, outputs, errors)
        if self.is_private:
            # This also lays the memory out for the new shapes, so the size can't be remembered from an earlier call.
            self._scratch_size = self.context.update_device_memory_size_for_shapes()
            if RECENT_ERRORS.count != errors and RECENT_ERRORS.since(errors):
                self._fail("reported no size for its scratch memory", call, errors)
            if not self._scratch_size:
                self.context.set_device_memory(self._spare_address, 0)
        return outputs

    def _infer(self, call: CallShapes, errors: int) -> Outputs:
        with LogCapture() as log:
            try:
                is_accepted = not self.context.infer_shapes()
            except RuntimeError:  # The shapes are inconsistent or violate a guard.
                is_accepted = False
        if not is_accepted or log.errors:
            raise InputError(f"The engine refuses the shapes {call}. {log.explanation()}")
        outputs = Outputs([], {})
        for position, binding in enumerate(self._outputs):
            sizes = self.context.get_tensor_shape(binding.name)
            if sizes.__len__() != len(binding.shape):  # `len` would raise for the rank of -1 that means failure.
                self._fail(f"inferred no shape for {binding.name}", call, errors)
            shape = tuple(sizes)
            if binding.name in self._aliases:
                outputs.sized.append((binding.name, self._aliases[binding.name]))
            elif -1 in shape:
                outputs.data_dependent[position] = binding
            else:
                # Torch parses this faster than the keywords of `torch.empty`.
                like = torch.empty(0, dtype=binding.dtype, device=binding.device)
                outputs.sized.append((binding.name, functools.partial(like.new_empty, *(shape or [()]))))
        return outputs

    def _set_allocators(self, call: CallShapes, outputs: Outputs, errors: int) -> None:
        for position, binding in enumerate(self._outputs):
            if (position in outputs.data_dependent) != (binding.name in self._allocators):
                allocator = OutputAllocator(binding, self.stream) if position in outputs.data_dependent else None
                if not self.context.set_output_allocator(binding.name, allocator):
                    self._fail(f"refused the allocator of {binding.name}", call, errors)
                if allocator is None:
                    del self._allocators[binding.name]
                else:
                    self._allocators[binding.name] = allocator

    def _fail(self, failure: str, call: CallShapes, errors: int) -> NoReturn:
        self.last_call = None
        self.stream.precede_caller()
        for allocator in self._allocators.values():
            allocator.reset()
        raise ExecutionError(f"The engine {failure} on the shapes {call}. {format_errors(RECENT_ERRORS.since(errors))}")


class GpuContext(PooledContext):
    """An execution context on a GPU. Its calls never overlap, even if they are on different streams."""

    def __init__(self, context: Any, bindings: Bindings, needs: object = None, has_own_stream: bool = False) -> None:
        super().__init__(context, bindings, CudaStream(bindings.device, has_own_stream))
        self._needs = needs  # Objects that must outlive the context. Set after it, so they are released after it.
        self._device = bindings.device
        self._uses_host = bindings.uses_host
        # The GPU must finish using the context before it is destroyed.
        weakref.finalize(self, self.stream.synchronize).atexit = False

    def run(self, call: CallShapes, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with torch.cuda.device(self._device.index):
            self.stream.choose()
            try:
                results = super().run(call, tensors)
            except BaseException:  # A switch of optimization profile may still be in flight.
                self.stream.precede_caller()
                raise
        return [result.to(self._device) for result in results] if self._uses_host else results

    def execute(self, call: CallShapes, errors: int) -> None:
        self.stream.follow_caller()
        try:
            super().execute(call, errors)
        finally:
            self.stream.precede_caller()
            if self._uses_host:  # Reuse of host memory is not stream-ordered.
                self.stream.synchronize()

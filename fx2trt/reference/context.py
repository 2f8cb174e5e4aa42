"""The reference evaluator's implementation of `trt.IExecutionContext`, which enforces the same preconditions."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec

import torch
from torch import Tensor

from fx2trt.backend import trt
from fx2trt.backend.log import LOGGER
from fx2trt.errors import Fx2TrtError, InputError
from fx2trt.reference.dtypes import EXTERNAL
from fx2trt.reference.graph import Shape, Value
from fx2trt.reference.program import NetworkEvaluator

Profile = dict[str, list[Shape]]

_ALIGNMENT = 256
_SHAPE_CACHE_SIZE = 256
_P = ParamSpec("_P")


def report(reason: object) -> None:
    LOGGER.log(trt.ILogger.Severity.ERROR, str(reason))


def _false_on_failure(
    method: Callable[Concatenate["ReferenceContext", _P], None],
) -> Callable[Concatenate["ReferenceContext", _P], bool]:
    @functools.wraps(method)
    def call(self: "ReferenceContext", /, *args: _P.args, **kwargs: _P.kwargs) -> bool:
        try:
            with self._exclusive():
                method(self, *args, **kwargs)
        except Fx2TrtError as error:
            report(error)
            return False
        return True

    return call


def _element_type(value: Value) -> torch.dtype:
    if value.dtype in ("INT4", "FP4"):
        raise InputError(f"{value.name!r} is {value.dtype}; the evaluator can't bind packed four-bit tensors.")
    return EXTERNAL[value.dtype]


class ReferenceContext:
    """An execution context that reads and writes raw CPU addresses. A failed call logs the reason and returns False.

    Calls are synchronous, so stream handles are only forwarded to output allocators.
    """

    def __init__(self, program: NetworkEvaluator, profiles: list[Profile]) -> None:
        self._program = program
        self._graph = program.graph
        self._aliases = program.graph.aliases()
        self._profiles = profiles
        self._profile_index = 0
        self._shapes = self._static_shapes()
        self._addresses: dict[str, int] = {}
        self._allocators: dict[str, Any] = {}
        self._profiler: Any = None
        self._inferred: dict[object, dict[str, Shape]] = {}
        self._current: dict[str, Shape] | None = None
        """The output shapes, until an input changes. A caller asks for them one at a time."""
        # Reentrant, since an output allocator may call back.
        self._in_use = threading.RLock()

    @property
    def active_optimization_profile(self) -> int:
        return self._profile_index

    @property
    def profiler(self) -> Any:
        """The profiler, which receives each layer's CPU time. These times don't predict those of a real engine."""
        return self._profiler

    @profiler.setter
    def profiler(self, profiler: Any) -> None:
        self._profiler = profiler

    @_false_on_failure
    def set_optimization_profile_async(self, profile_index: int, stream_handle: int) -> None:
        if not 0 <= profile_index < len(self._profiles):
            raise InputError(f"The engine has no profile {profile_index}; it has {len(self._profiles)} profiles.")
        if profile_index != self._profile_index:
            self._profile_index = profile_index
            self._shapes, self._current = self._static_shapes(), None

    @_false_on_failure
    def set_input_shape(self, name: str, shape: Sequence[int]) -> None:
        if name not in self._graph.inputs:
            raise InputError(f"The engine has no input named {name!r}.")
        value, shape = self._graph.inputs[name], tuple(shape)
        if not value.admits(shape):
            raise InputError(f"Input {name!r} must have shape {value.shape}; got {shape}.")
        if name not in self._graph.shape_inputs:
            self._check_within_profile(name, "shape", shape)
        self._shapes[name], self._current = shape, None

    @_false_on_failure
    def set_tensor_address(self, name: str, memory: int) -> None:
        if name not in self._graph.inputs and name not in self._graph.outputs:
            raise InputError(f"The engine has no input or output named {name!r}.")
        self._addresses[name] = int(memory)

    @_false_on_failure
    def set_output_allocator(self, name: str, output_allocator: Any) -> None:
        if name not in self._graph.outputs:
            raise InputError(f"The engine has no output named {name!r}.")
        self._allocators[name] = output_allocator

    def update_device_memory_size_for_shapes(self) -> int:
        """Returns 0, since the evaluator needs no scratch memory. Logs an error if an input shape is not set."""
        if unspecified := self._unspecified():
            report(f"The shapes of inputs {unspecified} are not specified.")
        return 0

    def set_device_memory(self, memory: int, size: int) -> None:
        """Accepts scratch memory, which the evaluator does not use."""

    def infer_shapes(self) -> list[str]:
        """Returns the names of the insufficiently specified inputs. Raises RuntimeError for any other failure."""
        try:
            with self._exclusive():
                if not (unspecified := self._unspecified()):
                    self._output_shapes()
                return unspecified
        except Fx2TrtError as error:
            report(error)
            raise RuntimeError(str(error)) from error

    def get_tensor_shape(self, name: str) -> Any:
        """Returns the shape of an input or output, with -1 for each size that is not yet known or is data-dependent."""
        value = self._graph.inputs.get(name) or self._graph.outputs.get(name)
        if value is None:
            report(f"The engine has no input or output named {name!r}.")
            return trt.Dims()
        try:
            with self._exclusive():
                if name in self._graph.outputs and (self._current or not self._unspecified()):
                    return trt.Dims(self._output_shapes()[name])
        except Fx2TrtError as error:
            report(error)
        return trt.Dims(self._shapes.get(name, value.shape))

    @_false_on_failure
    def execute_async_v3(self, stream_handle: int) -> None:
        if unspecified := self._unspecified():
            raise InputError(f"The shapes of inputs {unspecified} are not specified.")
        shapes = self._output_shapes()
        self._check_addresses(shapes)
        inputs = {name: self._read(name) for name in self._graph.inputs}
        results = self._program.run(inputs, None if self._profiler is None else self._profiler.report_layer_time)
        for name, result in results.items():
            _element_type(self._graph.outputs[name])
            if self._allocators.get(name) is not None:
                address = self._allocate(name, result, stream_handle)
            elif result.shape == shapes[name]:
                address = self._addresses[name]
            else:
                raise InputError(f"Output {name!r} has shape {tuple(result.shape)}, not {shapes[name]}.")
            ctypes.memmove(address, result.data_ptr(), result.nbytes)

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        if not self._in_use.acquire(blocking=False):
            raise InputError("Another thread is using this execution context, which is not thread-safe.")
        try:
            yield
        finally:
            self._in_use.release()

    def _static_shapes(self) -> dict[str, Shape]:
        return {name: value.shape for name, value in self._graph.inputs.items() if value.is_static}

    def _unspecified(self) -> list[str]:
        return [
            name
            for name in self._graph.inputs
            if name not in self._shapes or (name in self._graph.shape_inputs and not self._addresses.get(name))
        ]

    def _check_within_profile(self, name: str, what: str, sizes: Shape) -> None:
        low, _, high = self._profiles[self._profile_index][name]
        if len(sizes) != len(low) or not all(a <= b <= c for a, b, c in zip(low, sizes, high, strict=True)):
            raise InputError(
                f"The {what} {sizes} of input {name!r} is outside profile {self._profile_index}, "
                f"which covers {low} to {high}."
            )

    def _check_addresses(self, output_shapes: dict[str, Shape]) -> None:
        for name in self._graph.inputs:
            if not self._addresses.get(name):
                raise InputError(f"Input {name!r} has no address. Even an empty tensor needs a non-null address.")
        for name, source in self._aliases.items():
            if self._addresses.get(name) != self._addresses.get(source):
                raise InputError(f"Output {name!r} updates input {source!r} in place, so they need the same address.")
        for name, shape in output_shapes.items():
            if self._allocators.get(name) is not None:
                continue
            if -1 in shape:
                raise InputError(f"The shape of output {name!r} depends on data, so it needs an output allocator.")
            if not self._addresses.get(name):
                raise InputError(f"Output {name!r} has neither a non-null address nor an allocator.")

    def _output_shapes(self) -> dict[str, Shape]:
        if self._current:
            return self._current
        sizes = {name: self._read(name) for name in self._graph.shape_inputs}
        size_values = {name: tuple(tensor.flatten().tolist()) for name, tensor in sizes.items()}
        for name, values in size_values.items():
            self._check_within_profile(name, "value", values)
        key = (*(self._shapes[name] for name in self._graph.inputs), *size_values.values())
        if key not in self._inferred:
            if len(self._inferred) == _SHAPE_CACHE_SIZE:
                del self._inferred[next(iter(self._inferred))]
            self._inferred[key] = self._program.output_shapes(self._shapes, sizes)
        if not sizes:  # The values of a shape input can change without notice.
            self._current = self._inferred[key]
        return self._inferred[key]

    def _read(self, name: str) -> Tensor:
        tensor = torch.empty(self._shapes[name], dtype=_element_type(self._graph.inputs[name]), device="cpu")
        ctypes.memmove(tensor.data_ptr(), self._addresses[name], tensor.nbytes)
        return tensor

    def _allocate(self, name: str, result: Tensor, stream_handle: int) -> int:
        allocator = self._allocators[name]
        request = (name, self._addresses.get(name, 0), result.nbytes, _ALIGNMENT)
        if hasattr(allocator, "reallocate_output_async"):
            address = allocator.reallocate_output_async(*request, stream_handle)
        else:
            address = allocator.reallocate_output(*request)
        if not address:
            raise InputError(f"The allocator of output {name!r} returned a null address for {result.nbytes} bytes.")
        allocator.notify_shape(name, trt.Dims(tuple(result.shape)))
        return int(address)

"""Runs one engine from many threads, with a pool of execution contexts."""

import threading
from collections.abc import Collection, Sequence
from queue import Empty, SimpleQueue
from typing import Any

import torch

from fx2trt.errors import FallbackWarning, InputError, warn
from fx2trt.runtime import user_graphs
from fx2trt.runtime.bindings import Binding, Bindings
from fx2trt.runtime.context_factory import ContextFactory
from fx2trt.runtime.cuda_graphs import CaptureFailed, CudaGraphRunner
from fx2trt.runtime.execution_context import CallShapes, PooledContext
from fx2trt.runtime.options import Options

_GPU_ALIGNMENT = 256
_MAX_CACHED_CALLS = 1024

Key = tuple[Any, ...]


class Session:
    """A bounded pool of execution contexts. Input validation and shape inference are cached by input metadata.

    With a `profiler`, calls run one at a time on a single context without CUDA graphs, so that timings don't mix.
    `weights` are the engine's last inputs, which calls don't pass.
    """

    def __init__(
        self,
        engine: Any,
        bindings: Bindings,
        options: Options,
        profiler: Any = None,
        weights: Collection[torch.Tensor] = (),
    ) -> None:
        self.engine, self.bindings, self.options, self.profiler = engine, bindings, options, profiler
        self._weights = list(weights)
        self._alignment = _GPU_ALIGNMENT if bindings.device.type == "cuda" else 1
        names = [binding.name for binding in (*bindings.outputs, *bindings.hidden_outputs)]
        self._updated = [(names.index(name), index) for name, index in bindings.aliases.items()]
        """The position of each output that is an input updated in place, and that of the input."""
        self._needs_finish = bool(self._updated or bindings.hidden_outputs)
        self._calls: dict[Key, CallShapes] = {}
        self._graphs: dict[Key, CudaGraphRunner] = {}
        self._calls_lock = threading.Lock()
        self._pool_lock = threading.Lock()
        self._factory = ContextFactory(engine, bindings, options, profiler)
        self._is_on_gpu = bindings.device.type == "cuda"
        self._capture_failed = False
        self.pool: list[PooledContext | None] = [self._factory.make()]
        """The execution contexts. An entry is None after a capture takes its context, until a call needs a new one."""
        self.captured: list[PooledContext] = []
        """The contexts that the user's CUDA graphs refer to."""
        self._max_contexts = options.max_contexts if profiler is None else 1
        self._idle: SimpleQueue[int] = SimpleQueue()
        self._idle.put(0)

    def run(self, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns new output tensors, except that an input which the engine updates in place is returned itself."""
        if self._updated:
            self._require_separate(given)
        if self._is_on_gpu and torch.cuda.is_current_stream_capturing():
            return self._finish(given, self._run_in_capture(given))
        try:
            key, tensors = self._describe(given), given
            call = self._calls.get(key)
        except (AttributeError, RuntimeError):  # An input is not a dense tensor.
            call = None
        if call is None:
            key, call, tensors = self._validate_call(given)
        if call.wants_graph and (replay := self._graphs.get(key) or self._new_graph(key, call, tensors)):
            return self._finish(given, replay.run(tensors))
        try:
            index = self._idle.get_nowait()
        except Empty:
            index = None
        if index is None:
            index = self._grow() or self._idle.get()
        try:
            outputs = (self.pool[index] or self._refill(index)).run(call, tensors)
        finally:
            self._idle.put(index)
        return self._finish(given, outputs) if self._needs_finish else outputs

    def _require_separate(self, tensors: Sequence[torch.Tensor]) -> None:
        ids = list(map(id, tensors))
        for index in self.bindings.aliases.values() if len(set(ids)) < len(ids) else ():
            if index < len(ids) and ids.count(ids[index]) > 1:
                name = self.bindings.input_names[index]
                raise InputError(f"The engine updates {name} in place, so that tensor can't also be another input.")

    def _finish(self, given: Sequence[torch.Tensor], outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Puts the `given` tensors in place of the outputs that update them, and drops the hidden outputs."""
        for position, index in self._updated:
            updated, own = outputs[position], given[index]
            if updated is not own and updated.data_ptr() != own.data_ptr():  # The engine could not write to it.
                own.detach().copy_(updated)
            outputs[position] = own
        return outputs[: len(self.bindings.outputs)]

    def public_context(self) -> Any:
        """Returns the pool's first IExecutionContext, set up so that the user can run it directly."""
        with self._pool_lock:
            pooled = self.pool[0]
            if pooled is None or pooled.is_private:
                pooled = self.pool[0] = self._factory.make_public(pooled.last_call if pooled else None)
        return pooled.context

    def _describe(self, tensors: Sequence[torch.Tensor]) -> Key:
        """Returns the cache key of a call: everything that decides whether the engine can read `tensors` directly."""
        key = []
        for tensor in tensors:
            address = tensor.data_ptr()
            is_plain = address and not address % self._alignment and tensor.is_contiguous() and not tensor.is_neg()
            key.append((tensor.shape, tensor.dtype, tensor.device, is_plain))
        return tuple(key)

    def _validate_call(self, tensors: Sequence[torch.Tensor]) -> tuple[Key, CallShapes, list[torch.Tensor]]:
        """Validates `tensors`, copies those that the engine can't read directly, and caches the call's shapes."""
        bindings, count, tensors = self.bindings, len(tensors), [*tensors, *self._weights]
        bindings.check(tensors)
        tensors = [self._readable(tensor, binding) for tensor, binding in zip(tensors, bindings.inputs, strict=True)]
        values = [tuple(tensors[index].flatten().tolist()) for index in bindings.shape_inputs]
        # The key includes the values of shape tensors, so calls that have them always miss the fast path in `run`.
        key = (*self._describe(tensors[:count]), *values)
        call = self._calls.get(key)
        if call is None:
            shapes = [tuple(tensor.shape) for tensor in tensors]
            profile = bindings.choose_profile(shapes, values)
            wants_graph = self.profiler is None and self.options.wants_graph(shapes[:count])
            weights = dict(zip(bindings.input_names[count:], tensors[count:], strict=True))
            call = CallShapes(profile, dict(zip(bindings.input_names, shapes, strict=True)), wants_graph, weights)
            with self._calls_lock:
                if len(self._calls) >= _MAX_CACHED_CALLS:
                    del self._calls[next(iter(self._calls))]
                self._calls[key] = call
        return key, call, tensors[:count]

    def _readable(self, tensor: torch.Tensor, binding: Binding) -> torch.Tensor:
        tensor = tensor.detach().to(binding.device).resolve_neg().contiguous()
        return tensor.clone() if tensor.is_cuda and tensor.data_ptr() % self._alignment else tensor

    def _grow(self) -> int | None:
        """Adds a context and returns its index. Returns None if the pool is full or another thread is adding one."""
        if len(self.pool) >= self._max_contexts or not self._pool_lock.acquire(blocking=False):
            return None
        try:
            if len(self.pool) >= self._max_contexts:
                return None
            self.pool.append(self._factory.make())
            return len(self.pool) - 1
        finally:
            self._pool_lock.release()

    def _refill(self, index: int) -> PooledContext:
        with self._pool_lock:
            pooled = self.pool[index] = self.pool[index] or self._factory.make()
        return pooled

    def _new_graph(self, key: Key, call: CallShapes, tensors: Sequence[torch.Tensor]) -> CudaGraphRunner | None:
        """Returns the CUDA graph for a call, or None to run without one. Shapes are captured on their second call."""
        if call.outputs is None:
            return None
        with self._pool_lock:
            if key in self._graphs:
                return self._graphs[key]
            if self._capture_failed:
                call.wants_graph = False
                return None
            if call.outputs.data_dependent or self.bindings.shape_inputs or self.bindings.uses_host:
                rejection = "the engine has data-dependent shapes"
            elif len(self._graphs) >= self.options.max_contexts:
                rejection = f"max_contexts allows {len(self._graphs)} graphs, and other shapes already use them"
            else:
                try:
                    replay = CudaGraphRunner(self._factory.make(for_graph=True), call, tensors, self.bindings)
                except CaptureFailed as error:
                    self._capture_failed, rejection = True, str(error).removesuffix(".")
                else:
                    self._graphs[key] = replay
                    return replay
        call.wants_graph = False
        warn(f"Some calls run without a CUDA graph: {rejection}.", FallbackWarning)
        return None

    def _run_in_capture(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Records a call in the user's CUDA graph, with an execution context that nothing else uses afterward."""
        user_graphs.require_capturable(self.bindings, self.profiler)
        _, call, tensors = self._validate_call(tensors)
        pooled = self._take_warm(call)
        if pooled is None:
            with self._pool_lock, user_graphs.outside_capture(self.bindings.device):
                pooled = self._factory.make(for_capture=True)
                # TensorRT needs one run before a capture, and the real inputs have no values yet.
                pooled.run(call, [torch.zeros_like(tensor) for tensor in tensors])
                pooled.stream.synchronize()
        self.captured.append(pooled)
        return user_graphs.record(pooled, call, tensors, self.bindings.device)

    def _take_warm(self, call: CallShapes) -> PooledContext | None:
        """Removes and returns an idle context that has just run these shapes, if the pool has one."""
        for _ in range(0 if self._factory.specializes_lazily else len(self.pool)):
            try:
                index = self._idle.get_nowait()
            except Empty:
                break
            try:
                pooled = self.pool[index]
                if pooled and pooled.is_private and pooled.last_call is call:
                    self.pool[index] = None
                    return pooled
            finally:
                self._idle.put(index)
        return None

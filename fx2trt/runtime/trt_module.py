"""TRTModule, which wraps a TensorRT engine as an nn.Module."""

import copy
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from fx2trt import backend
from fx2trt.backend import trt
from fx2trt.backend.devices import choose_device
from fx2trt.core.specs import ShapeRange
from fx2trt.core.torch_compat import assert_on_device
from fx2trt.errors import InputError, NoEffectWarning, PathError, warn
from fx2trt.reference import ReferenceEngine, storage
from fx2trt.runtime import engines
from fx2trt.runtime.bindings import CAPACITY_OUTPUT, Bindings
from fx2trt.runtime.options import Options
from fx2trt.runtime.session import Session
from fx2trt.runtime.to_device import Conversion, without_casts

_NEEDED_KEYS = ("engine", "input_names", "output_names")
_OTHER_KEYS = ("cuda_graph_batch_size", "reference", "weights")


class TRTModule(nn.Module):
    """Runs a TensorRT engine on torch tensors. Calls are thread-safe and ordered on the caller's current CUDA stream.

    Args:
        engine: An ICudaEngine, a serialized plan, or a ReferenceEngine. If it is None, the module is uninitialized
            until `load_state_dict` is called.
        input_names: The engine's input names, in the order that `forward` takes them. Defaults to the engine's order.
        output_names: The names of the outputs to return, in order. Defaults to all outputs in the engine's order.
        cuda_graph_batch_size: Enables CUDA graphs only for calls with this size in dimension 0; -1 disables that.
            The timing cache that `TRTModule(*interpreter_result)` passes in this position is treated as -1.
        device: The GPU to load a plan on, or that an ICudaEngine is on. Defaults to the current GPU.
        max_contexts: The maximum number of concurrent calls. Each needs an execution context, and all but the first
            are created only when calls overlap.
        cuda_graphs: Captures and replays a CUDA graph for repeated input shapes, up to `max_contexts` sets of shapes.
        runtime_cache: The directory in which TensorRT-RTX caches compiled kernels. True means `fx2trt/runtime` in the
            user's cache directory, and False disables the cache.
        weight_streaming_budget: The maximum number of bytes of weights to keep on the GPU, for a plan built with
            `weight_streaming`. By default, TensorRT chooses it from the free memory.
        allow_host_code: Allows loading a `version_compatible` plan, which contains code that runs on the CPU. Use it
            only for plans that you trust.
    """

    metadata: Any = None
    """Your own JSON, such as class names, which `save` stores and `load` restores."""

    def __init__(
        self,
        engine: Any = None,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        cuda_graph_batch_size: int | bytes | bytearray | None = -1,
        *,
        device: torch.device | str | None = None,
        max_contexts: int = 4,
        cuda_graphs: bool = False,
        runtime_cache: str | os.PathLike[str] | bool = True,
        weight_streaming_budget: int | None = None,
        allow_host_code: bool = False,
    ) -> None:
        super().__init__()
        if cuda_graph_batch_size is None or isinstance(cuda_graph_batch_size, bytes | bytearray):
            cuda_graph_batch_size = -1
        self._options = Options(
            max_contexts, cuda_graphs, cuda_graph_batch_size, runtime_cache, weight_streaming_budget, allow_host_code
        )
        self._asked_device = device
        self._session: Session | None = None
        self._reference: ReferenceEngine | None = None
        self.weights: dict[str, torch.Tensor] = {}
        """The engine's last inputs by name, if they are mutable weights. Calls don't pass them."""
        if engine is not None:
            self._open(engine, input_names, output_names, device)
            self._warn_of_unused_options()

    def _open(
        self,
        engine: Any,
        input_names: Sequence[str] | None,
        output_names: Sequence[str] | None,
        device: torch.device | str | None,
    ) -> None:
        device = engines.device_of(engine, device)
        if isinstance(engine, bytes | bytearray | memoryview | trt.IHostMemory):
            engine = engines.deserialize(engine, device, self._options.allow_host_code)
        elif engines.has_host_code(engine):  # Moving or unpickling this module loads the same plan again.
            self._options = dataclasses.replace(self._options, allow_host_code=True)
        budget = self._options.weight_streaming_budget
        if budget is not None and device.type == "cuda" and not engines.set_weight_budget(engine, budget, device):
            warn(
                "weight_streaming_budget has no effect: the engine has no streamable weights. See weight_streaming.",
                NoEffectWarning,
            )
        bindings = Bindings(engine, input_names, output_names, device)
        self.weights = {name: tensor.to(device) for name, tensor in self.weights.items()}
        self._session = Session(engine, bindings, self._options, weights=self.weights.values())
        self._reference = engine if isinstance(engine, ReferenceEngine) else None

    def _warn_of_unused_options(self) -> None:
        options, is_evaluator = self._options, self.device.type == "cpu"
        unused = {
            "cuda_graphs": options.cuda_graphs and is_evaluator,
            "cuda_graph_batch_size": options.cuda_graph_batch_size != -1 and is_evaluator,
            "weight_streaming_budget": options.weight_streaming_budget is not None and is_evaluator,
            "runtime_cache": not isinstance(options.runtime_cache, bool)
            and (is_evaluator or not backend.has(backend.Feature.JIT_RUNTIME)),
        }
        place = "the reference evaluator" if is_evaluator else backend.describe()
        for name in filter(unused.get, unused):
            warn(f"{name} has no effect in {place}.", NoEffectWarning)

    @property
    def session(self) -> Session:
        """The pool of execution contexts that runs the engine. Raises InputError if the module has no engine."""
        if (session := self._session) is None:
            raise InputError("This TRTModule has no engine. Give it one, or call load_state_dict.")
        return session

    def forward(self, *inputs: torch.Tensor, in_place: bool = False) -> torch.Tensor | tuple[torch.Tensor, ...]:
        """Runs the engine on `inputs`, ordered as `input_names`. Returns a tensor, or a tuple for several outputs.

        Args:
            inputs: The tensors, which stay unchanged: a KV cache update layer writes to a copy of its cache.
            in_place: Lets that layer write to the input itself, which is then also its output. The output
                `within_capacity` is returned too, if the plan has it, instead of being checked.

        Raises:
            PathError: The call would write outside the capacity of a KV cache.
        """
        session = self.session
        copies = session.bindings.writes_caches and not in_place
        outputs = _run_on_copies(session, inputs) if copies else session.run(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def bind_weights(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Makes `weights` the values of the engine's last inputs in all calls. They may be updated in place."""
        inputs = self.session.bindings.inputs
        expected = [(x.name, x.dtype, x.shape) for x in inputs[max(len(inputs) - len(weights), 0) :]]
        if [(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in weights.items()] != expected:
            raise InputError("The weights don't have the names, dtypes and shapes of the engine's last inputs.")
        self.weights = {name: tensor.to(self.device).contiguous() for name, tensor in weights.items()}
        self._restart(self.session.profiler)

    def configure(self, **options: Any) -> None:
        """Changes constructor options in place, such as `max_contexts`, `cuda_graphs` or `weight_streaming_budget`."""
        known = [field.name for field in dataclasses.fields(Options)]
        if unknown := options.keys() - known:
            raise InputError(f"The options are {known}, and not {sorted(unknown)}.")
        old, self._options = self._options, dataclasses.replace(self._options, **options)
        if self._session is None:
            return
        if old.weight_streaming_budget == self._options.weight_streaming_budget:
            self._restart(self._session.profiler)
        else:  # The budget can't be changed once the engine has execution contexts.
            self._reload(self.device)
        self._warn_of_unused_options()

    def enable_profiling(self, profiler: Any = None) -> None:
        """Reports each layer's time in every call to `profiler`, a trt.IProfiler. By default, the times are printed.

        While profiling is enabled, calls run one at a time and synchronize with the GPU.
        """
        if profiler is not None and not isinstance(profiler, trt.IProfiler):
            raise InputError(f"The profiler must be a trt.IProfiler, not {type(profiler).__name__}.")
        self._restart(trt.Profiler() if profiler is None else profiler)

    def disable_profiling(self) -> None:
        """Stops the per-layer profiling that `enable_profiling` started."""
        if self.session.profiler is not None:
            self._restart(None)

    def _restart(self, profiler: Any) -> None:
        """Replaces the contexts, whose profiler and settings are fixed. Calls in progress finish on the old ones."""
        old = self.session
        self._session = Session(old.engine, old.bindings, self._options, profiler, self.weights.values())
        self._session.captured = old.captured

    def _reload(self, device: torch.device) -> None:
        """Loads the plan again, on `device`."""
        reference, old = self._reference, self.session
        engine = reference if device.type == "cpu" and reference else engines.serialize(self.engine)
        self._open(engine, self.input_names, old.bindings.output_names, device)
        self._reference = reference  # Kept so that the module can move back to the CPU.
        self.session.captured = old.captured
        if old.profiler is not None:
            self._restart(old.profiler)

    def get_layer_info(self) -> str:
        """Returns the engine inspector's description of the engine's layers, as a JSON string."""
        return engines.layer_info(self.session.engine)

    @property
    def initialized(self) -> bool:
        """Whether the module has an engine, from its constructor or from `load_state_dict`."""
        return self._session is not None

    @property
    def engine(self) -> Any:
        """The underlying ICudaEngine, a ReferenceEngine on the CPU, or None if the module is uninitialized."""
        return self._session.engine if self._session else None

    @property
    def context(self) -> Any:
        """The first IExecutionContext, which runs all calls unless they overlap. Use it only between calls.

        Once it has been read, the context keeps scratch memory for the largest shapes, so you can run it directly.
        """
        return self.session.public_context()

    @property
    def device(self) -> torch.device:
        """The device that the engine runs on. The CPU means that calls run in the reference evaluator."""
        return self.session.bindings.device

    @property
    def plan(self) -> bytes:
        """The serialized engine, in the format that TensorRT's own tools read."""
        return bytes(engines.serialize(self.session.engine))

    @property
    def options(self) -> Options:
        """The current runtime options, such as `max_contexts` and `cuda_graphs`. Use `configure` to change them."""
        return self._options

    @property
    def cuda_graph_batch_size(self) -> int:
        """The batch size at which calls replay a CUDA graph, or -1 if none was set."""
        return self._options.cuda_graph_batch_size

    @property
    def input_names(self) -> list[str]:
        """The names of the engine's inputs, in the order that `forward` takes them."""
        return [binding.name for binding in self.session.bindings.inputs]

    @property
    def output_names(self) -> list[str]:
        """The names of the engine's outputs, in the order that `forward` returns them."""
        return [binding.name for binding in self.session.bindings.results]

    @property
    def input_dtypes(self) -> list[torch.dtype]:
        """The dtype of each input, in the order of `input_names`."""
        return [binding.dtype for binding in self.session.bindings.inputs]

    @property
    def output_dtypes(self) -> list[torch.dtype]:
        """The dtype of each output, in the order of `output_names`."""
        return [binding.dtype for binding in self.session.bindings.results]

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        """The shape of each input, in the order of `input_names`, with -1 for a dynamic dimension."""
        return [binding.shape for binding in self.session.bindings.inputs]

    @property
    def output_shapes(self) -> list[tuple[int, ...]]:
        """The shape of each output, in the order of `output_names`, with -1 for a dynamic dimension."""
        return [binding.shape for binding in self.session.bindings.results]

    @property
    def profiles(self) -> list[list[ShapeRange]]:
        """The `(min, opt, max)` shapes of each input in each optimization profile, indexed as `[profile][input]`."""
        return self.session.bindings.profiles

    def extra_repr(self) -> str:
        """Describes the inputs, the number of outputs and the device for `repr`."""
        if self._session is None:
            return "no engine"
        inputs = ", ".join(
            f"{name}{list(shape)}"
            for name, shape in zip(self.input_names, self.input_shapes, strict=True)
            if name not in self.weights
        )
        place = "in the reference evaluator" if self.device.type == "cpu" else f"on {self.device}"
        return f"{inputs} -> {len(self.output_names)} output(s), {place}"

    def _apply(self, fn: Conversion, recurse: bool = True) -> "TRTModule":
        """Implements `to`, `cuda` and `cpu` by reloading the plan on the target device."""
        move, here = without_casts(fn), self.device if self._session else torch.device("cpu")
        dtypes = {*self.input_dtypes, *self.output_dtypes} if self._session else {torch.uint8}
        (there,) = {move(torch.empty(0, dtype=dtype, device=here)).device for dtype in dtypes}
        if there != here and self._session is None:
            self._asked_device = there
        elif there != here:
            self._reload(there)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _stored(self) -> dict[str, Any]:
        stored: dict[str, Any] = {
            "engine": bytearray(engines.serialize(self.engine)),
            "input_names": self.input_names,
            "output_names": list(self.session.bindings.output_names),
            "cuda_graph_batch_size": self.cuda_graph_batch_size,
        }
        if self.weights:
            stored["weights"] = dict(self.weights)
        if self._reference is not None:
            planless = copy.copy(self._reference)
            planless.plan = None
            stored["reference"] = _as_tensor(storage.dumps(planless))
        return stored

    def _restore(self, stored: Mapping[str, Any], device: torch.device | str | None) -> None:
        engine, reference = _as_buffer(stored["engine"]), None
        if "reference" in stored:
            reference, device = storage.loads(_as_buffer(stored["reference"])), choose_device(device)
            reference.plan = np.frombuffer(engine, np.uint8).copy()
            engine = reference if device.type == "cpu" else engine
        self._open(engine, stored["input_names"], stored["output_names"], device)
        self._reference = reference

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self._session is not None:
            destination.update({prefix + key: value for key, value in self._stored().items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing_keys: list[str],
        *rest: Any,
    ) -> None:
        others = dict(state_dict)
        stored = {key: others.pop(prefix + key) for key in (*_NEEDED_KEYS, *_OTHER_KEYS) if prefix + key in others}
        super()._load_from_state_dict(others, prefix, metadata, strict, missing_keys, *rest)
        if missing := [prefix + key for key in _NEEDED_KEYS if key not in stored]:
            missing_keys += missing
            return
        batch_size = stored.get("cuda_graph_batch_size")
        if isinstance(batch_size, int) and batch_size != -1:
            self._options = dataclasses.replace(self._options, cuda_graph_batch_size=batch_size)
        self.weights = {name: tensor.clone() for name, tensor in stored.get("weights", {}).items()}
        self._restore(stored, self.device if self._session else self._asked_device)

    def _attributes(self) -> dict[str, Any]:
        return {**vars(self), "_session": None, "_reference": None}

    def __getstate__(self) -> dict[str, Any]:
        if self._session is None:
            return self._attributes()
        stored = self._stored()
        stored["engine"] = _as_tensor(stored["engine"])
        # The device is stored as an empty tensor, so that `torch.load`'s `map_location` applies to it.
        return {**self._attributes(), "_stored": (stored, torch.empty(0, device=self.device))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored, place = state.pop("_stored", (None, None))
        super().__setstate__({"weights": {}, **state})  # type: ignore[no-untyped-call]
        if stored is not None:
            self._restore(stored, place.device if place.is_cuda or "reference" in stored else None)

    def __copy__(self) -> "TRTModule":
        return self._init_copy(type(self).__new__(type(self)), self._attributes())

    def __deepcopy__(self, memo: dict[int, Any]) -> "TRTModule":
        clone = memo[id(self)] = type(self).__new__(type(self))
        return self._init_copy(clone, copy.deepcopy(self._attributes(), memo))

    def _init_copy(self, clone: "TRTModule", attributes: dict[str, Any]) -> "TRTModule":
        """Initializes a copy that shares the immutable engine but has its own execution contexts."""
        vars(clone).update(attributes, _reference=self._reference)
        if self._session is not None:
            session = Session(self.engine, self._session.bindings, self._options, None, clone.weights.values())
            vars(clone).update(_session=session)
        return clone


def call_in_place(module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `module`. If it is an engine that writes to KV caches, it writes to the given ones."""
    if isinstance(module, TRTModule) and module.session.bindings.writes_caches:
        kwargs["in_place"] = True
    return module(*args, **kwargs)


def _run_on_copies(session: Session, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Runs an engine that writes to KV caches as if it returned new ones."""
    written = set(session.bindings.aliases.values())
    copies = [x.detach().clone() if i in written and isinstance(x, torch.Tensor) else x for i, x in enumerate(inputs)]
    outputs = dict(zip(session.bindings.output_names, session.run(copies), strict=True))
    if (fits := outputs.pop(CAPACITY_OUTPUT, None)) is not None:
        if fits.is_cuda and torch.cuda.is_current_stream_capturing():
            assert_on_device(fits.all())
        elif not fits.all():
            raise PathError("The call writes outside the capacity of a KV cache.")
    return list(outputs.values())


def _as_tensor(data: bytearray) -> torch.Tensor:
    """Wraps bytes in a tensor, which `torch.save` writes raw. It would pickle bytes as text, limited to 4 GB."""
    return torch.frombuffer(data, dtype=torch.uint8)


def _as_buffer(value: Any) -> Any:
    return value.cpu().numpy().data if isinstance(value, torch.Tensor) else value

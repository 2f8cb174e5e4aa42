"""An engine as an nn.Module."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fx2trt.backend import trt
from fx2trt.errors import InputError, UnsupportedError
from fx2trt.runtime.engines import deserialize, device_of, tensor_names
from fx2trt.runtime.session import Session
from fx2trt.specs import ShapeRange

_STATE_KEYS = ("engine", "input_names", "output_names")


class TRTModule(nn.Module):
    """Runs one engine on torch tensors, ordered with the current CUDA stream.

    It takes tensors by position, and returns one output bare and several as a tuple.

    Args:
        engine: An ICudaEngine, the bytes of a plan, or the reference evaluator's engine. Without
            one, the module waits for `load_state_dict`.
        input_names: The engine's inputs in the order of a call; by default, in the engine's own.
        output_names: Its outputs, likewise.
        serialized_cache: Unused. It takes the last field of `TRTModule(*interpreter_result)`.
        device: The GPU to load a plan on, or that an ICudaEngine is on; by default the current one.
    """

    def __init__(
        self,
        engine: Any = None,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        serialized_cache: object = None,
        *,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self._asked_device = device
        self._session: Session | None = None
        if engine is not None:
            self._open(engine, input_names, output_names)

    def _open(self, engine: Any, input_names: Sequence[str] | None, output_names: Sequence[str] | None) -> None:
        device = device_of(engine, self._asked_device)
        if isinstance(engine, bytes | bytearray | memoryview | trt.IHostMemory):
            engine = deserialize(engine, device)
        names = []
        for given, mode in ((input_names, trt.TensorIOMode.INPUT), (output_names, trt.TensorIOMode.OUTPUT)):
            own = tensor_names(engine, mode)
            if given is not None and sorted(given) != sorted(own):
                raise InputError(f"The engine's {mode.name.lower()}s are {own}, not {list(given)}.")
            names.append(own if given is None else given)
        self._session = Session(engine, names[0], names[1], device)

    @property
    def _opened(self) -> Session:
        if self._session is None:
            raise InputError("This TRTModule has no engine. Give it one, or call load_state_dict.")
        return self._session

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        outputs = self._opened.run(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    @property
    def engine(self) -> Any:
        return self._session.engine if self._session else None

    @property
    def context(self) -> Any:
        return self._opened.context

    @property
    def device(self) -> torch.device:
        """Where it runs; the CPU means the reference evaluator."""
        return self._opened.device

    @property
    def plan(self) -> bytes:
        """The serialised engine, as TensorRT's own tools read it."""
        return bytes(self._opened.engine.serialize())

    @property
    def input_names(self) -> list[str]:
        return [binding.name for binding in self._opened.inputs]

    @property
    def output_names(self) -> list[str]:
        return [binding.name for binding in self._opened.outputs]

    @property
    def input_dtypes(self) -> list[torch.dtype]:
        return [binding.dtype for binding in self._opened.inputs]

    @property
    def output_dtypes(self) -> list[torch.dtype]:
        return [binding.dtype for binding in self._opened.outputs]

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        """With -1 for a dynamic size."""
        return [binding.shape for binding in self._opened.inputs]

    @property
    def output_shapes(self) -> list[tuple[int, ...]]:
        return [binding.shape for binding in self._opened.outputs]

    @property
    def profiles(self) -> list[list[ShapeRange]]:
        """For each optimisation profile, each input's `(min, opt, max)` shapes."""
        return self._opened.profiles

    def extra_repr(self) -> str:
        if self._session is None:
            return "no engine"
        inputs = ", ".join(
            f"{name}{list(shape)}" for name, shape in zip(self.input_names, self.input_shapes, strict=True)
        )
        place = "in the reference evaluator" if self.device.type == "cpu" else f"on {self.device}"
        return f"{inputs} -> {len(self.output_names)} output(s), {place}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self._session is not None:
            values = (bytearray(self._session.engine.serialize()), self.input_names, self.output_names)
            destination.update({prefix + key: value for key, value in zip(_STATE_KEYS, values, strict=True)})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing_keys: list[str],
        *_: Any,
    ) -> None:
        missing = [prefix + key for key in _STATE_KEYS if prefix + key not in state_dict]
        missing_keys += missing
        if not missing:
            self._open(*(state_dict[prefix + key] for key in _STATE_KEYS))

    def __deepcopy__(self, memo: dict[int, Any]) -> "TRTModule":
        """The copy shares the engine, which never changes, and has its own context."""
        if self._session is None:
            return TRTModule(device=self._asked_device)
        return TRTModule(self.engine, self.input_names, self.output_names, device=self.device)

    def __getstate__(self) -> dict[str, Any]:
        raise UnsupportedError("A TRTModule can't be pickled. Store its state_dict(), or the bytes of its plan.")

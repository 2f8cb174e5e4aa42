"""The eager runs that show how a model calls its submodules: on the given inputs, and on generated ones."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from fx2trt.accuracy.sizes import MAX_TENSOR_BYTES
from fx2trt.core import structure
from fx2trt.core.options import GraphOptions
from fx2trt.core.specs import InputTensorSpec, count_profiles, with_implicit_batch
from fx2trt.errors import EagerError, InputError, UnsupportedError
from fx2trt.lowering.input_specs import derive_specs, examples_for_specs
from fx2trt.lowering.partial.recording import Recording, Shapes
from fx2trt.runtime.lowered_call import tensors_of
from fx2trt.splitting.implicit_batch import DEFAULT_MAX_BATCH
from fx2trt.tracer.eager.example import Example, Model, eager_reference, resized, set_eval
from fx2trt.tracer.eager.model_copy import independent_copy
from fx2trt.tracer.eager.models import as_module
from fx2trt.tracer.ir.origin import origin_of_error

_CONSECUTIVE_CALLS = 3
_MOST_OPS_FACTOR = 1000


@dataclass(frozen=True)
class Run:
    """The arguments of a call of the whole model."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    is_given: bool = True
    """False for generated inputs, on which the model may fail."""
    repeats: int = 1
    requested: Shapes | None = None
    """The shapes that it stands for. They are larger than its own if they would take too much memory."""

    @property
    def shortfall(self) -> int:
        """How many times as large the requested inputs are."""
        return max(math.ceil(_ratio(self.requested, self.shapes)), 1) if self.requested else 1

    @property
    def tensors(self) -> list[torch.Tensor]:
        return list(tensors_of((self.args, self.kwargs)))

    @property
    def shapes(self) -> Shapes:
        return tuple(tuple(tensor.shape) for tensor in self.tensors if not tensor.is_nested)

    def copied(self) -> "Run":
        """A copy that a model may write to."""
        holder = nn.Module()
        vars(holder)["arguments"] = self.args, self.kwargs
        args, kwargs = vars(independent_copy(holder))["arguments"]
        return replace(self, args=args, kwargs=kwargs)

    def with_tensors(self, tensors: Iterable[torch.Tensor]) -> "Run":
        args, kwargs = structure.rebuild(structure.flatten((self.args, self.kwargs), "", []), iter(tensors))
        return Run(args, kwargs, is_given=False)

    def on(self, model: Callable[..., Any]) -> Any:
        return model(*self.args, **self.kwargs)


class Runs:
    """Runs copies of a model on the user's calls, and on inputs that reach the ends of the requested ranges."""

    def __init__(self, module: Model, input: Sequence[Any], options: GraphOptions) -> None:
        input, self._specs = examples_for_specs(module, input, options.input_specs)
        self.options = options
        self.original = as_module(module)
        """The caller's model, which is never called."""
        self.model = independent_copy(self.original)
        """The copy from which all others are made. It is never called either."""
        set_eval(self.model)
        example = Run(tuple(input), dict(options.kwarg_inputs or {}))
        self.given = [example, *self._read(example, options.additional_inputs, "additional_inputs")]
        self.calibration = self._read(example, options.calibration_inputs, "calibration_inputs")
        self.surveyed: list[Run] = []
        """The runs of `survey`, in the order of its recording."""
        self.failed: list[Run] = []
        self.written: set[str] = set()
        """The names of the parameters and buffers whose values a run has changed."""
        self.writes_parameters = True

    def _read(self, example: Run, calls: Iterable[Any] | None, option: str) -> list[Run]:
        runs = []
        names = Example(self.model, ()).parameters.positional if example.kwargs else ()
        for index, call in enumerate(() if calls is None else calls):
            if not isinstance(call, list | tuple | Mapping):
                raise InputError(f"{option}[{index}] is a {type(call).__name__}, not a tuple. Write [(x,)] for [x].")
            args, kwargs = ((), call) if isinstance(call, Mapping) else (tuple(call), {})
            named = names[: len(args)]
            runs.append(Run(args, {**{k: v for k, v in example.kwargs.items() if k not in named}, **kwargs}))
        return runs

    def fresh_model(self) -> nn.Module:
        return independent_copy(self.model, copy_parameters=self.writes_parameters)

    def survey(self) -> Recording:
        """Records the shapes of all calls. Raises EagerError if the model fails on a call that the user gave."""
        recording = Recording()
        for run in self.given:
            self._survey(recording, run)
        self.writes_parameters = not self.written.isdisjoint(dict(self.model.named_parameters()))
        example, first = self.given[0], recording.runs[0]
        is_stateful = recording.changes_model or self.written
        generated = [replace(example, is_given=False, repeats=_CONSECUTIVE_CALLS)] if is_stateful else []
        with contextlib.suppress(UnsupportedError):  # The arguments can't be flattened.
            generated += self.corners(first.largest_bytes)
            if first.has_read_values:
                generated += [example.with_tensors(_varied(x, gain) for x in example.tensors) for gain in (0.5, 2)]
        for run in generated:
            self._survey(recording, run, _MOST_OPS_FACTOR * (first.ops + 100))
        return recording

    def _survey(self, recording: Recording, run: Run, most_ops: int | None = None) -> None:
        self.surveyed.append(run)
        try:
            model = self.record(recording, run, most_ops)
        except EagerError:
            if run.is_given:
                raise
            self.failed.append(run)
            return
        before, after = ({**dict(m.named_parameters()), **dict(m.named_buffers())} for m in (self.model, model))
        self.written.update(name for name in before if name in after and _differ(before[name], after[name]))

    @property
    def successful(self) -> list[Run]:
        return [run for run in self.surveyed if not any(run is other for other in self.failed)]

    def record(self, recording: Recording, run: Run, most_ops: int | None = None) -> nn.Module:
        """Runs a new copy of the model, and returns it."""
        model = self.fresh_model()
        copies = [run.copied() for _ in range(run.repeats)]
        with as_reference(run, model), recording.watching(model, most_ops):
            try:
                for copy in copies:
                    recording.runs[-1].forget_reads()
                    copy.on(model)
            except Exception as error:
                raise EagerError(
                    f"The model fails in plain PyTorch on inputs of shapes {list(run.shapes)}, so it can't be lowered: "
                    f"{type(error).__name__}: {error}{origin_of_error(error).cite()}"
                ) from error
        return model

    def corners(self, largest_bytes: int) -> Iterator[Run]:
        """The example, cut or repeated to the smallest and the largest shapes of each optimization profile."""
        example, specs = self.given[0], self._requested_specs()
        seen = {run.shapes for run in self.given}
        for profile in range(count_profiles(specs)):
            low, _, high = (tuple(map(tuple, x)) for x in zip(*(spec.range_in(profile) for spec in specs), strict=True))
            fitting = high
            while _ratio(fitting, example.shapes) > max(MAX_TENSOR_BYTES / max(largest_bytes, 1), 4):
                fitting = tuple(
                    tuple(max(size // 2, min(size, usual + 1)) for size, usual in zip(*pair, strict=True))
                    for pair in zip(fitting, example.shapes, strict=True)
                )
                if all(
                    a <= b + 1 for x, y in zip(fitting, example.shapes, strict=True) for a, b in zip(x, y, strict=True)
                ):
                    break
            for shapes, requested in ((low, low), (fitting, high)):
                if shapes not in seen:
                    seen.add(shapes)
                    tensors = map(resized, (tensor.detach() for tensor in example.tensors), shapes)
                    yield replace(example.with_tensors(tensors), requested=requested)

    def _requested_specs(self) -> Sequence[InputTensorSpec]:
        options, example = self.options, self.given[0]
        limit = options.batch_limit or (None if options.explicit_batch_dimension else DEFAULT_MAX_BATCH)
        if self._specs is not None:
            return self._specs if limit is None else with_implicit_batch(self._specs, limit)
        ranks = list(map(len, example.shapes))
        return derive_specs([run.tensors for run in self.given if list(map(len, run.shapes)) == ranks], limit)


@contextlib.contextmanager
def as_reference(run: Run, model: nn.Module) -> Iterator[None]:
    """The context of every eager run. Outside inference mode, tensors count the writes to them."""
    with torch.inference_mode(False), eager_reference(run.tensors, model):
        yield


def _ratio(shapes: Shapes, others: Shapes) -> float:
    return max((math.prod(a) / max(math.prod(b), 1) for a, b in zip(shapes, others, strict=True)), default=1)


def _varied(tensor: torch.Tensor, gain: float) -> torch.Tensor:
    """Other values, which may pass other thresholds. The larger ones are shuffled too."""
    if not (tensor.is_floating_point() and tensor.itemsize > 1):
        return tensor
    values = tensor.detach().flatten() * gain
    if gain > 1:
        values = values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0), device="cpu")]
    return values.view(tensor.shape)


def _differ(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.layout != torch.strided or a.is_meta or (a.data_ptr() == b.data_ptr() and a.shape == b.shape):
        return False
    return a.shape != b.shape or not (torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all()))

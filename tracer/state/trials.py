"""Calls copies of a model in eager, and reports what each call computed and changed."""

import contextlib
import copy
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor, nn

from fx2trt.core import structure
from fx2trt.core.origin import Origin
from fx2trt.core.torch_compat import version_of
from fx2trt.tracer.eager.attributes import Path, describe, is_plain_tensor, value_at, values_in
from fx2trt.tracer.eager.example import Example, eager_reference
from fx2trt.tracer.eager.matmul_reuse import is_large, skip_repeated_matmuls
from fx2trt.tracer.eager.model_copy import independent_copy
from fx2trt.tracer.eager.property_reads import Observation, PropertyReads
from fx2trt.tracer.eager.shared_weights import SharedWrite
from fx2trt.tracer.ir.origin import is_model_code
from fx2trt.tracer.state.data_flow import INPUT, DataFlow, Formula, MemoryReads, NeedsValues


@dataclass(frozen=True)
class Trial:
    """One call of a model."""

    model: nn.Module
    """The model as the call left it."""
    values: dict[Path, Any]
    outputs: list[Formula]
    """The formulas of the result's tensors, and then of the arguments."""
    constants: list[Any]
    """The rest of the result."""
    formulas: dict[Path, Formula]
    changed: list[Path]
    """The values whose type, shape or Python value differs after the call, or that it added or removed."""
    updated: list[Path]
    """The tensors whose data may differ after the call."""
    written: list[Path]
    """The tensors that the call changed in place, by the paths that they had before it."""
    written_as_data: list[Path]
    written_inputs: list[int]
    replaced: list[Path]
    """The tensors in whose place the call left another object."""
    observed: Observation | None
    """Only a first call has it."""


class Trials:
    """Runs the example's inputs through copies of its model."""

    def __init__(self, example: Example, *, needs_values: bool) -> None:
        self.example = example
        self.flow = DataFlow()
        self.flow.has_true_values = needs_values
        self._copies_parameters = False
        tensors = _tensors(values_in(example.model))
        for path, tensor in tensors.items():
            self.flow.label(tensor, Formula(hash(path)))
        self.flow.shared = {tensor.untyped_storage() for tensor in tensors.values()}

    def copy_of(self, model: nn.Module) -> nn.Module:
        twin, originals = independent_copy(model, copy_parameters=self._copies_parameters), values_in(model)
        for path, tensor in _tensors(values_in(twin)).items():
            self.flow.label(tensor, self.flow.stored(originals.get(path, tensor)))
        return twin

    def run(self, model: nn.Module, prepare: Callable[[nn.Module], object] | None = None, number: int = 0) -> Trial:
        """Calls a copy of `model`, after `prepare` has changed it. Calls with one `number` have the same inputs."""
        while True:
            twin = self.copy_of(model)
            if prepare is not None:
                prepare(twin)
            try:
                trial = self._call(twin, number, is_first=prepare is None and not number)
            except SharedWrite:
                if self._copies_parameters:  # The tensor belongs to an object that can't be copied.
                    self.flow.shared = ()
                self._copies_parameters = True
            except NeedsValues:
                self.flow.has_true_values = True
            except Exception:
                if self.flow.has_true_values or not is_large(model):
                    raise
                self.flow.has_true_values = True  # The skipped matmuls may be the cause.
            else:
                if self.flow.has_true_values or not self._may_be_misled(trial):
                    return trial
                self.flow.has_true_values = True

    def _may_be_misled(self, trial: Trial) -> bool:
        """Whether Python code may see meaningless values: as a shape, or in the next call as what `trial` stored."""
        stores_and_reads = self.flow.read_in_python and (trial.changed or trial.updated)
        return bool(stores_and_reads or self.flow.has_meaningless_shapes) and is_large(trial.model)

    def values_before_reads(self, model: nn.Module) -> dict[Path, Any]:
        """What a copy of `model` holds when its call first takes a Python value from its inputs or its state."""
        twin, had_true_values = self.copy_of(model), self.flow.has_true_values
        self.flow.has_true_values = False
        try:
            with contextlib.suppress(Exception, NeedsValues):
                self._call(twin, 0, is_first=False)
        finally:
            self.flow.has_true_values = had_true_values
        return values_in(twin)

    def _call(self, model: nn.Module, number: int, *, is_first: bool) -> Trial:
        flow, example = self.flow, copy.copy(self.example)
        example.model, flow.call_number, flow.may_read_inputs = model, number, is_first
        inputs = [tensor.detach().clone() for tensor in example.tensors]
        for index, tensor in enumerate(inputs):
            flow.label(tensor, Formula(hash((INPUT, number, index)), frozenset([INPUT])))
        given = list(map(flow.formula_of, inputs))
        before = values_in(model)
        described = {path: describe(value) for path, value in before.items()}
        tensors = {path: (x, flow.formula_of(x), version_of(x)) for path, x in _tensors(before).items()}
        known = example.known_matmuls if is_first else None
        skipping = contextlib.nullcontext() if flow.has_true_values else skip_repeated_matmuls(model, known)
        properties = PropertyReads()
        example = properties.watching(example) if is_first else example
        with eager_reference(inputs, model), skipping, flow.active(), MemoryReads(flow):
            result, leaves = example.call_once(inputs)

        after = values_in(model)
        formulas = {path: flow.formula_of(tensor) for path, tensor in _tensors(after).items()}
        now = {path: describe(value) for path, value in after.items()}
        written = [path for path, (x, formula, _) in tensors.items() if flow.formula_of(x) != formula]
        return Trial(
            model,
            after,
            [flow.formula_of(x) for x in (*leaves, *inputs) if isinstance(x, Tensor)],
            [(part.path, describe(getattr(part, "value", None))) for part in structure.terminals(result)],
            formulas,
            [path for path in {**described, **now} if described.get(path) != now.get(path)],
            [path for path, formula in formulas.items() if path not in tensors or formula != tensors[path][1]],
            written,
            [path for path in written if version_of(tensors[path][0]) == tensors[path][2]],
            [index for index, tensor in enumerate(inputs) if flow.formula_of(tensor) != given[index]],
            [path for path, (tensor, _, _) in tensors.items() if after.get(path) is not tensor],
            Observation(result, properties.kinds, flow.has_true_values or not is_large(model)) if is_first else None,
        )

    def lines_that_change(self, model: nn.Module, paths: Collection[Path]) -> dict[Path, Origin]:
        """For each of `paths`, the first line of the user's code that changes its value in a call of `model`."""
        found: dict[Path, Origin] = {}
        watched: dict[Path, tuple[nn.Module, Any, Any]] = {}
        last = Origin()

        def summary(value: Any) -> Any:
            return describe(value), version_of(value) if isinstance(value, Tensor) else None

        def watch(twin: nn.Module) -> None:
            watched.update({path: (twin, value_at(twin, path), summary(value_at(twin, path))) for path in paths})

        def step(frame: FrameType, event: str, _: object) -> Any:
            nonlocal last
            module_name = str(frame.f_globals.get("__name__"))
            if not watched or not is_model_code(module_name) or module_name.startswith("namedtuple_"):
                return None
            for path, (twin, before, summarized) in list(watched.items()):
                if (value := value_at(twin, path)) is not before or summary(value) != summarized:
                    found[path] = last
                    del watched[path]
            last = Origin(frame.f_code.co_filename, frame.f_lineno) if event == "line" else last
            return step

        previous = sys.gettrace()
        sys.settrace(step)
        try:
            with contextlib.suppress(Exception):
                self.run(model, watch)
        finally:
            sys.settrace(previous)
        return found


def _tensors(values: dict[Path, Any]) -> dict[Path, Tensor]:
    return {path: value for path, value in values.items() if is_plain_tensor(value)}


def behavior(trial: Trial, state: Collection[Path] = ()) -> list[Any]:
    """A value that is equal for calls which compute their result, and the new tensors at `state`, in the same way."""
    formulas = [*trial.outputs, *map(trial.formulas.get, state)]
    return [trial.constants, *(formula and formula.digest for formula in formulas)]

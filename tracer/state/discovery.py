"""Works out which of the changes that `forward` makes to a model matter to later calls."""

import contextlib
import copy
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn

from fx2trt.core.origin import Origin
from fx2trt.core.specs import InputTensorSpec
from fx2trt.core.tolerance import TOLERANCES, layout_difference, relative_error
from fx2trt.errors import Fx2TrtError
from fx2trt.tracer.decompositions.quantization import freeze_fake_quantizers
from fx2trt.tracer.eager.attributes import (
    Path,
    assign,
    describe,
    is_plain_tensor,
    is_registered,
    name_of,
    value_at,
    values_in,
)
from fx2trt.tracer.eager.example import Example, eager_reference, resized, temporary_eval
from fx2trt.tracer.eager.property_reads import Observation
from fx2trt.tracer.eager.state_carrier import CALL_COUNT, StateCarrier, refuse
from fx2trt.tracer.ir.guards import size_range
from fx2trt.tracer.state.counters import could_matter
from fx2trt.tracer.state.data_flow import INPUT, ZEROS, Formula
from fx2trt.tracer.state.hooks import warn_of_lost_hooks
from fx2trt.tracer.state.trials import Trial, Trials, behavior
from fx2trt.tracer.state.variables import refuse_assigned_variables, variables_of

_MAX_LINES = 4
_MAX_FIRST_CALLS = 3
"""How many calls may differ from all later ones. Each adds a copy of the computation to the graph."""


def carry_state(
    example: Example, specs: Collection[InputTensorSpec], leaf_modules: Collection[type]
) -> Observation | None:
    """Moves the state of the example's model into buffers, or raises UnsupportedError if that can't be done.

    If a call changes nothing in the model, it returns what that call showed, since another would show the same.
    """
    if example.carrier is not None or example.program is not None or not example.has_data:
        return None
    with torch.inference_mode(False), torch.no_grad(), temporary_eval(example.model):
        trials = Trials(example, needs_values=bool(leaf_modules))
        variables = variables_of(example.model)
        try:
            freeze_fake_quantizers(example.model)  # As in export. Their fused op claims to write to its buffers.
            first = trials.run(example.model)
        except Exception:  # Tracing reports this, with more to say about it.
            return None
        assigns_variables = any(variable.read() is not variable.initial for variable in variables)
        refuse_assigned_variables(trials, first, variables)
        warn_of_lost_hooks(trials, first)
        if not (first.changed or first.updated):
            return None if assigns_variables or first.written else first.observed
        discovery = _Discovery(trials, first, leaf_modules)
        if not discovery.is_needed:
            return None
        carrier, buffers = discovery.plan()
        discovery.check_other_sizes(specs)
    for name, tensor in buffers.items():
        example.model.register_buffer(name, tensor)
    example.carrier = carrier
    return None


class _Discovery:
    def __init__(self, trials: Trials, first: Trial, leaf_modules: Collection[type]) -> None:
        self._trials, self._model, self._calls = trials, trials.example.model, [first]
        self._initial = values_in(self._model)
        self._leaves = [path for path, value in self._initial.items() if type(value) in leaf_modules]
        registered = {path for path in first.updated if is_registered(path)}
        self._exported = registered.intersection(first.written).difference(first.written_as_data, first.replaced)
        """The buffers whose updates export follows by itself. Those of a leaf module are traced as in-place writes."""
        self._exported |= {path for path in registered if _is_within(path, self._leaves)}
        aliases = {id(self._initial.get(path)) for path in first.written if path not in self._exported}
        self._exported = {path for path in self._exported if id(self._initial.get(path)) not in aliases}
        self._changes = [path for path in self._own([*first.changed, *first.updated]) if path not in self._exported]
        self._groups: dict[Path, Path] = {}
        """The tensors that differ from call to call, each with the first path that always holds the same tensor."""

    @property
    def is_needed(self) -> bool:
        return bool(self._changes)

    def plan(self) -> tuple[StateCarrier, dict[str, torch.Tensor]]:
        """Returns the carrier and the initial values of its buffers."""
        restless, count = self._run_until_steady()
        models = [self._model, *(call.model for call in self._calls[:count])]
        variants = self._label_state(models)
        steady = self._calls[count - 1].values
        live = self._live(variants, restless)
        for path in live:
            shapes = {describe(call.values[path]) for call in self._calls if is_plain_tensor(call.values.get(path))}
            if _is_within(path, restless) or len(shapes) > 1:
                self._refuse(
                    next((outer for outer in restless if _is_within(path, [outer])), path),
                    "its size changes. Allocate it at its final size, or pass it in and out as an argument",
                )
        self._refuse_counters(restless, count, live)

        missing = [path for path in live if describe(self._initial.get(path)) != describe(steady.get(path))]
        behaviors = [behavior(variant, live) for variant in variants]
        differs = bool(missing) or any(each != behaviors[-1] for each in behaviors)
        selects = differs
        if missing and count == 1:  # Often None is only a way to start from zeros.
            selects = behavior(self._run(models[-1], zeros=missing), live) != behaviors[0]
        left_to_export = set() if differs else self._exported
        written = list(dict.fromkeys(path for call in variants for path in call.written))
        written = [path for path in written if path not in left_to_export]
        self._refuse_overlap(written)

        groups = defaultdict(list)
        for path in live:
            if path not in left_to_export:
                groups[self._groups[path]].append(path)
        names: dict[str, list[Path]] = {}
        buffers = {}
        for paths in groups.values():
            name = re.sub(r"\W+", "_", name_of(paths[0])).strip("_") + "_state"
            while name in names or hasattr(self._model, name):
                name += "_"
            value = torch.zeros_like(steady[paths[0]]) if paths[0] in missing else self._initial[paths[0]]
            names[name], buffers[name] = paths, value.detach().clone(memory_format=torch.contiguous_format)
        if selects:
            buffers[CALL_COUNT] = torch.zeros((), dtype=torch.float32, device=self._device())
        cause = (missing or self._changes)[0]
        carrier = StateCarrier(
            names,
            written,
            count if differs else 0,
            selects,
            cause,
            sorted({index for call in variants for index in call.written_inputs}) if differs else (),
            self._trials.lines_that_change(self._model, [cause, *live][:_MAX_LINES]) if live or differs else {},
        )
        return carrier, buffers

    def check_other_sizes(self, specs: Collection[InputTensorSpec]) -> None:
        """Refuses what looks like a cache, but makes a result depend on the input sizes of an earlier call."""
        example = self._trials.example
        shapes = [_other_shape(tensor.shape, spec) for tensor, spec in zip(example.tensors, specs, strict=True)]
        kept = [path for path in self._changes if not _is_within(path, self._groups)]
        if self._trials.flow.is_random or not kept or shapes == [tuple(tensor.shape) for tensor in example.tensors]:
            return
        other = [resized(tensor, shape) for tensor, shape in zip(example.tensors, shapes, strict=True)]
        results = []
        for earlier in (example.tensors, other):
            twin = copy.copy(example)
            twin.model = self._trials.copy_of(self._model)
            try:
                with eager_reference(other, twin.model):
                    twin.call_once([tensor.clone() for tensor in earlier])
                    for path in filter(lambda path: is_plain_tensor(value_at(twin.model, path)), self._groups):
                        assign(twin.model, path, self._calls[0].values[path].clone())
                    results.append(twin.call_once([tensor.clone() for tensor in other])[1])
            except Exception:  # The model has no result to differ from.
                return
        if any(
            layout_difference(a, b) or relative_error(a, b) > TOLERANCES.get(b.dtype, 1e-4)
            for a, b in zip(*results, strict=False)
        ):
            self._refuse(kept[0], "it depends on the input sizes of an earlier call. Lower the model with static sizes")

    def _device(self) -> torch.device:
        return next((tensor.device for tensor in self._trials.example.tensors), torch.device("cpu"))

    def _own(self, paths: Iterable[Path]) -> list[Path]:
        """Leaves out the attributes of leaf modules, which a lowered model runs as Python code."""
        return [path for path in paths if path in self._exported or not _is_within(path, self._leaves)]

    def _run_until_steady(self) -> tuple[list[Path], int]:
        """Returns the Python values that never stop changing, and the number of calls after which the others do."""
        calls = self._calls
        while len(calls) < _MAX_FIRST_CALLS + 2 and (len(calls) == 1 or self._own(calls[-1].changed)):
            try:
                calls.append(self._trials.run(calls[-1].model, number=len(calls)))
            except Fx2TrtError:
                raise
            except Exception as error:
                self._refuse(self._changes[0], f"call {len(calls) + 1} on the example inputs fails with {error!r}")
        restless = self._own(path for call in calls[_MAX_FIRST_CALLS:] for path in call.changed)
        if self._trials.flow.read_in_python:  # A number from a tensor is steady only since the inputs are.
            changed = self._own(path for call in calls for path in call.changed)
            numbers = [path for path in changed if type(calls[-1].values.get(path)) in (int, float)]
            earlier = self._trials.values_before_reads(self._model) if numbers else {}
            restless += [
                x for x in numbers if any(describe(earlier.get(x)) != describe(c.values.get(x)) for c in calls)
            ]
        restless = [path for path in dict.fromkeys(restless) if not _is_within(path[:-1], restless)]
        settling = [any(not _is_within(path, restless) for path in self._own(call.changed)) for call in calls]
        return restless, max((number for number, each in enumerate(settling, 1) if each), default=1)

    def _label_state(self, models: list[nn.Module]) -> list[Trial]:
        """Calls each of `models` with its changing tensors as sources. A tensor computed from those joins them."""
        found = [path for call in self._calls[1:] for path in call.updated]
        found += [path for call in self._calls for path, formula in call.formulas.items() if formula.sources]
        found += sorted(self._exported, key=name_of)
        while True:
            first_paths: dict[Any, Path] = {}
            for path in self._own(dict.fromkeys([*self._groups, *found])):
                held = [values.get(path) for values in (self._initial, *(call.values for call in self._calls))]
                key = tuple(id(value) for value in held), path if self._is_assigned(path) else None
                self._groups[path] = first_paths.setdefault(key, path)
            variants = [self._run(model) for model in models]
            found = [path for call in variants for path, formula in call.formulas.items() if formula.sources]
            if not (found := [path for path in self._own(found) if path not in self._groups]):
                return variants

    def _is_assigned(self, path: Path) -> bool:
        """Whether attributes that held one tensor in the trials might hold different ones later."""
        return not any(path in call.written and path not in call.replaced for call in self._calls)

    def _run(self, model: nn.Module, values: Mapping[Path, Any] | None = None, zeros: Collection[Path] = ()) -> Trial:
        """Calls a copy of `model` with `values` assigned, and with its state as the sources of the formulas."""

        def prepare(twin: nn.Module) -> None:
            for path, value in (values or {}).items():
                assign(twin, path, value)
            held, copies = values_in(twin), dict[Any, torch.Tensor]()
            for path, group in self._groups.items():
                if is_plain_tensor(tensor := held.get(path)):
                    # A tensor that is written to keeps its aliases, and any other is the state of its own group.
                    key = group if self._is_assigned(path) else id(tensor)
                    if key not in copies:
                        value = held[path].detach().clone(memory_format=torch.contiguous_format)
                        copies[key] = nn.Parameter(value, False) if isinstance(tensor, nn.Parameter) else value
                        source = Formula(hash(("state", group)), frozenset([group]))
                        self._trials.flow.label(value, ZEROS if path in zeros else source)
                    assign(twin, path, copies[key])

        return self._trials.run(model, prepare)

    def _live(self, variants: list[Trial], restless: list[Path]) -> list[Path]:
        """The changing tensors that a result depends on, directly or through one another."""
        flow = self._trials.flow
        needed = {source for call in variants for formula in call.outputs for source in formula.sources}
        needed |= {*flow.read_in_python, *(self._groups[path] for path in self._exported)}
        needed |= {self._groups[path] for path in self._trials.example.shared_state if path in self._groups}
        if flow.has_branches or self._leaves:  # Not every read is visible.
            needed |= {group for path, group in self._groups.items() if not _is_within(path, restless)}
        while True:
            live = [path for path, group in self._groups.items() if group in needed]
            formulas = [call.formulas[path] for call in variants for path in live if path in call.formulas]
            if not (more := {source for formula in formulas for source in formula.sources} - needed - {INPUT}):
                return live
            needed |= more

    def _refuse_counters(self, restless: list[Path], count: int, live: list[Path]) -> None:
        model, held = self._calls[count - 1].model, self._calls[count - 1].values

        def two_calls(values: Mapping[Path, Any]) -> Any:
            with contextlib.suppress(Exception):
                first = self._run(model, values)
                return behavior(first, live), behavior(self._run(first.model), live)

        def matters(paths: list[Path]) -> bool:
            for call in self._calls[count:]:
                later = values_in(self._trials.copy_of(call.model))
                if two_calls({path: later[path] for path in paths if path in later and path in held}) != expected:
                    return True
            now = values_in(self._trials.copy_of(model))
            return could_matter({path: now.get(path) for path in paths}, lambda values: two_calls(values) == expected)

        if restless:
            expected = two_calls({})
            if expected is None or expected[0] != expected[1] or matters(restless):
                self._refuse(
                    next((path for path in restless if matters([path])), restless[0]),
                    "it is a Python value that keeps changing, and results depend on it. Keep it in a tensor, and "
                    "replace any `if` on it with torch.where",
                )

    def _refuse_overlap(self, written: list[Path]) -> None:
        """Each state tensor gets its own memory, so a write would no longer reach another view."""
        for values in (self._initial, *(call.values for call in self._calls)):
            views = defaultdict(list)
            for path, value in values.items():
                if is_plain_tensor(value):
                    views[value.untyped_storage()].append(path)
            for path in filter(lambda path: is_plain_tensor(values.get(path)), written):
                for other in views[values[path].untyped_storage()]:
                    if values[other] is not values[path] and other in self._groups:
                        self._refuse(path, f"the model writes to it, and `{name_of(other)}` is a view of its memory")

    def _refuse(self, path: Path, reason: str) -> NoReturn:
        refuse(path, reason, self._trials.lines_that_change(self._model, [path]).get(path, Origin()))


def _is_within(path: Path, outer: Iterable[Path]) -> bool:
    return any(path[: len(each)] == each for each in outer)


def _other_shape(shape: torch.Size, spec: InputTensorSpec) -> tuple[int, ...]:
    """The shape next to `shape` on each dynamic axis of `spec`."""
    ranges = [size_range(spec, axis) for axis in range(len(shape))]
    return tuple(
        size - 1 if size > max(low, 1) else min(size + 1, high) for size, (low, high) in zip(shape, ranges, strict=True)
    )

"""Traces a model as often as it takes to accept every given call and every requested size."""

import contextlib
import functools
import itertools
import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fx2trt.accuracy.sizes import SizePlan
from fx2trt.core.digests import is_plain
from fx2trt.core.options import GraphOptions
from fx2trt.core.specs import InputTensorSpec, count_profiles
from fx2trt.errors import (
    EagerError,
    Fx2TrtError,
    InputError,
    ProfileClampedWarning,
    UnsupportedError,
    holding_warnings,
    warn,
)
from fx2trt.lowering import number_inputs
from fx2trt.lowering.form_specs import centered_on, made_static
from fx2trt.lowering.forms import Call, Form, GivenCalls
from fx2trt.lowering.number_precision import add_precision_conditions
from fx2trt.lowering.size_coverage import Axis, Shapes, SizeSpace, fits, static_axes
from fx2trt.lowering.weight_selection import named_weights
from fx2trt.tracer.eager.example import Example, run_at
from fx2trt.tracer.eager.leaf_modules import observe_leaves
from fx2trt.tracer.export.early_stop import stopping_early
from fx2trt.tracer.ir.branches import other_path
from fx2trt.tracer.ir.guards import StaticSizeError, StoppedEarly
from fx2trt.tracer.ir.module import AccModule
from fx2trt.tracer.trace import trace_example

MAX_TRACES = 16
"""The most forms of call, and the most traces for the sizes of one form and path. Each holds the weights again."""
_MAX_FAILED_PROBES = 32


@dataclass(eq=False)
class Trace:
    """One graph, with the calls that it answers."""

    form: Form
    example: Example
    module: AccModule
    calls: list[Call]
    """The call that was traced, and then the other given calls that the graph accepts."""
    made_static: StaticSizeError | None = None
    """Why a size that should be dynamic is not."""
    added_because: str | None = None
    """If the trace only adds sizes to one that is usable without it, why that one rejects them."""
    folded_weights: Collection[Hashable] = ()
    """The storages of the weights that can't be mutable, because Python needs their values."""
    specs: list[InputTensorSpec] = field(init=False)
    """The optimization profiles, clamped to valid shapes. Those that have none are left out."""

    has_added_profiles = False

    def __post_init__(self) -> None:
        self.specs = [spec._replace(shape_ranges=[]) for spec in self.module.sizes.specs]
        self._add_profiles(self.module.sizes.specs)

    def _add_profiles(self, asked: Sequence[InputTensorSpec], containing: Shapes | None = None) -> None:
        for profile in range(count_profiles(asked)):
            single = [spec._replace(shape_ranges=[spec.range_in(profile)]) for spec in asked]
            if containing and not fits(containing, single):
                continue
            with contextlib.suppress(UnsupportedError), holding_warnings():
                fitted = self.module.sizes.fit(single)
                self.specs = [
                    old._replace(shape_ranges=[*old.shape_ranges, new.range_in(0)]) if -1 in old.shape else old
                    for old, new in zip(self.specs, fitted, strict=True)
                ]

    def extend_to(self, call: Call) -> bool:
        """Adds a profile if only clamping has excluded `call`, as both ends of a profile must satisfy the guards."""
        tensors, sizes = self.form.tensors(call), self.module.sizes
        shapes = _shapes_of(tensors)
        if fits(shapes, sizes.specs) and not (sizes.rejection_reason(shapes) or other_path(self.module, tensors)):
            self._add_profiles(centered_on(sizes.specs, shapes), shapes)
            self.has_added_profiles = True
        return self.accepts(call)

    @functools.cached_property
    def plan(self) -> SizePlan:
        """Says whether a call at other shapes would fit in memory."""
        return SizePlan(self.module, self.specs, (), None)

    @property
    def name(self) -> str:
        if self.calls[0] in self.form.calls:
            return self.calls[0].label or "the example"
        return f"inputs of shapes {list(_shapes_of(self.example.tensors))}"

    def accepts_shapes(self, shapes: Shapes) -> bool:
        has_profile = all(spec.shape_ranges for spec in self.specs if -1 in spec.shape)
        return has_profile and fits(shapes, self.specs) and not self.module.sizes.rejection_reason(shapes)

    def accepts(self, call: Call) -> bool:
        try:
            tensors = self.form.tensors(call)
            self.module.signature.check_call(call.args, call.kwargs)
        except InputError:
            return False
        return self.accepts_shapes(_shapes_of(tensors)) and not other_path(self.module, tensors)


def trace_calls(given: GivenCalls, options: GraphOptions, *, adds_sizes: bool = True) -> list[Trace]:
    """Traces every form of the given calls. The first trace is the example's.

    Without `adds_sizes`, sizes that no given call has get no traces, and a size that must be static is an error.
    """
    *ways, fixed = number_inputs.ways_to_pass(given.varying)
    refusal: Fx2TrtError | None = None
    for numbers in (*ways, fixed):
        try:
            forms = given.forms(numbers)
            if len(forms) > MAX_TRACES:
                raise UnsupportedError(
                    f"The calls have {len(forms)} forms, and at most {MAX_TRACES} get engines.{_because(refusal)}"
                )
            with holding_warnings() as held:
                traces = [trace for form in forms for trace in _FormTracer(form, options, adds_sizes).run()]
        except UnsupportedError as error:
            if numbers is fixed or isinstance(error, EagerError):
                raise
            refusal = error
            continue
        if not given.separates_orders and any(map(_rejects_own_call, traces)):
            given.separates_orders = True
            return trace_calls(given, options, adds_sizes=adds_sizes)
        for message, category in dict.fromkeys(held):
            warn(message, category)
        if constant := [path for path in given.varying if path not in numbers]:
            warn(f"The lowered model accepts only the given values of {', '.join(constant)}.{_because(refusal)}")
        return traces
    raise AssertionError


def _rejects_own_call(trace: Trace) -> bool:
    """A form is traced with the containers of its first call, whose order or types the model may depend on."""
    try:
        for call in filter(lambda call: call.label, trace.calls):
            trace.module.signature.check_call(call.args, call.kwargs)
    except InputError:
        return True
    return False


def _because(error: Exception | None) -> str:
    return "" if error is None else f" {error}".partition("\nPossible fixes")[0]


def _shapes_of(tensors: Sequence[Any]) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors)


def _any_accepts(traces: Collection[Trace], shapes: Shapes) -> bool:
    return any(trace.accepts_shapes(shapes) for trace in traces)


class _FormTracer:
    def __init__(self, form: Form, options: GraphOptions, adds_sizes: bool) -> None:
        self._form, self._options, self._adds_sizes = form, options, adds_sizes and form.first.has_data
        self._traces: list[Trace] = []
        self._failed: set[Shapes] = set()
        """Generated shapes that the model itself rejects."""
        self._static_at_first: set[Axis] = set()
        """The sizes that the model has made static in the first trace."""
        self._lost: list[tuple[SizeSpace, list[Trace], list[Shapes], str]] = []

    @property
    def _has_own_profiles(self) -> bool:
        """False if the requested profiles are left to be clamped in the build, which warns of that."""
        return len(self._traces) > 1 or self._traces[0].has_added_profiles

    def run(self) -> list[Trace]:
        for call in self._form.calls:
            if trace := next((trace for trace in self._traces if call in trace.calls or trace.accepts(call)), None):
                trace.calls += [call] * (call not in trace.calls)
            else:
                self._cover(self._trace(call))
        self._warn_of_lost_sizes()
        if self._has_own_profiles:
            for trace in self._traces:
                trace.module.sizes.specs = trace.specs
        for trace in self._traces:
            number_inputs.check_numbers(trace.example, trace.module, list(map(self._form.tensors, trace.calls)))
            add_precision_conditions(trace.module, trace.calls)
        return self._traces

    def _trace(self, call: Call) -> Trace:
        """Traces `call`. Sizes that the model turns into Python ints are made static, one after another."""
        form, cause = self._form, None
        shapes = _shapes_of(form.tensors(call))
        specs = centered_on(form.specs, shapes) if self._traces else form.specs
        folded: set[Hashable] = set()
        static: set[Axis] = set()
        while True:
            example = form.example(call)
            weights = named_weights(example.original, self._options.mutable_weights).values()
            example.mutable_weights = {x.untyped_storage() for x in filter(is_plain, weights)}
            example.mutable_weights -= folded
            # A loop that has fixed a size in one trace usually does so in the next, so that export can end there.
            stopping = stopping_early() if self._static_at_first and not static else contextlib.nullcontext()
            try:
                with call.named_in_errors(), stopping:
                    module = trace_example(
                        example, specs, observe_leaves(example, self._options.leaf_module_list or ())
                    )
            except StaticSizeError as error:
                if not (error.axes and self._adds_sizes):
                    raise
                static |= {*error.axes}
                if isinstance(error, StoppedEarly):  # A later layer may tie a mask's length to the loop's.
                    lengths = {shapes[index][axis] for index, axis in static & self._static_at_first}
                    static |= {(index, axis) for index, axis in self._static_at_first if shapes[index][axis] in lengths}
                elif not self._traces:
                    self._static_at_first = {(index, axis) for index, axis in static if shapes[index][axis] > 1}
                # A size that was widened only to match other forms needs no traces of its own.
                widened = [axis for axis in static if axis in static_axes(form.own_specs, form.specs)]
                form.specs = made_static(form.specs, widened, shapes)
                specs, cause = made_static(specs, static, shapes), cause or (None if widened else error)
            except UnsupportedError:
                if not example.read_weights:
                    raise
                folded |= example.read_weights  # The model may be captured if these weights are constants.
            else:
                self._traces.append(Trace(form, example, module, [call], cause, folded_weights=folded))
                return self._traces[-1]

    def _cover(self, first: Trace) -> None:
        """Adds traces for the sizes at which the model leaves the path of `first`."""
        form, sizes = self._form, first.module.sizes
        if not (self._adds_sizes and (sizes.guards or first.made_static or sizes.model_equates_sizes)):
            return
        seen = [_shapes_of(form.tensors(call)) for call in (first.calls[0], *form.calls)]
        space, family = SizeSpace(sizes, form.specs, seen), [first]
        count, steps, reason = len(self._traces), 0, f"They would need more than {MAX_TRACES} traces."
        first_gaps = gaps = space.gaps([sizes], first.accepts_shapes)
        try:
            while call := self._call_in(gaps, first):
                if not (self._options.trace_all_sizes or first.made_static):
                    reason = "They take another branch, and trace_all_sizes is False."
                    break
                if (steps := steps + 1) == MAX_TRACES or self._lost or self._is_hopeless(gaps, family):
                    break
                known = next((x for x in self._traces if x not in family and x.accepts(call)), None)
                if known:
                    family.append(known)
                elif not any(trace.extend_to(call) for trace in family):
                    family.append(self._trace(call))
                    rejection = sizes.rejection_reason(_shapes_of(form.tensors(call))) or "they take another path"
                    family[-1].added_because = None if first.made_static else rejection
                gaps = space.gaps([x.module.sizes for x in family], functools.partial(_any_accepts, family))
            else:
                if first.made_static and len(family) == 1 and not _any_accepts(family, self._largest()):
                    raise first.made_static  # The weights fix the size, so the request is a mistake.
                if len(family) > 1:  # Otherwise nothing suggests that the model runs at any other sizes.
                    self._warn_of_untried(gaps)
                return
        except Fx2TrtError as error:
            if first.made_static:
                raise
            reason = f"Tracing them fails.{_because(error)}"
        if first.made_static:
            raise UnsupportedError(f"{first.made_static}\n{reason.replace('They', 'Its sizes')}")
        del self._traces[count:]
        self._lost.append((space, [first], [gap[0] for gap in first_gaps if gap[0] not in self._failed], reason))

    def _is_hopeless(self, gaps: Sequence[Sequence[Shapes]], family: Sequence[Trace]) -> bool:
        """Whether `gaps` will need too many traces. Eager runs tell that much sooner than tracing does."""
        if any(trace.made_static for trace in family):  # Once three sizes have each needed a trace, all will.
            return sum(bool(trace.made_static) for trace in family) >= 3 and len(gaps) > _MAX_FAILED_PROBES
        if len(gaps) <= MAX_TRACES or len(family) > 1:
            return False
        valid = (gap for gap in gaps if self._call_in([gap], family[0]))
        return len(list(itertools.islice(valid, MAX_TRACES + 1))) > MAX_TRACES

    def _largest(self) -> Shapes:
        return tuple(tuple(spec.range_in(0)[2]) for spec in self._form.specs)

    def _call_in(self, gaps: Sequence[Sequence[Shapes]], first: Trace) -> Call | None:
        """A call that the model accepts at shapes in one of `gaps`: a given one, or else the example resized."""
        form = self._form
        given = {_shapes_of(form.tensors(call)): call for call in reversed(form.calls)}
        for gap in gaps:
            call = next((given[shapes] for shapes in gap if shapes in given), None)
            if call and not any(call in trace.calls for trace in self._traces):
                return call
            for shapes in dict.fromkeys((gap[0], max(gap[:64], key=lambda shapes: sum(map(math.prod, shapes))))):
                if shapes in self._failed or len(self._failed) >= _MAX_FAILED_PROBES:
                    continue
                has_state = bool(first.module.signature.state)
                if first.plan.is_cheap(shapes) and (run := run_at(first.example, shapes, copy_parameters=has_state)):
                    return form.call_on(run[0])
                self._failed.add(shapes)
        return None

    def _warn_of_untried(self, gaps: Sequence[Sequence[Shapes]]) -> None:
        untried = [gap[0] for gap in gaps if gap[0] not in self._failed]
        if untried and len(self._failed) >= _MAX_FAILED_PROBES:
            warn(
                f"The lowered model rejects some requested sizes, such as {list(untried[0])}. The search for them "
                f"ended after the model had failed on {_MAX_FAILED_PROBES} generated inputs. Pass the sizes that you "
                "need as additional_inputs.",
                ProfileClampedWarning,
            )

    def _warn_of_lost_sizes(self) -> None:
        is_accepted = functools.partial(_any_accepts, self._traces)
        for space, _, lost, reason in self._lost:
            if lines := space.describe([shapes for shapes in lost if not is_accepted(shapes)], is_accepted):
                listed = "".join(f"\n  {line}" for line in lines)
                warn(f"The lowered model rejects some requested sizes. {reason}{listed}", ProfileClampedWarning)
        specs = self._form.specs
        for profile in range(count_profiles(specs) if self._has_own_profiles else 0):
            for corner, label in ((0, "smallest"), (2, "largest")):
                if not is_accepted(shapes := tuple(tuple(spec.range_in(profile)[corner]) for spec in specs)):
                    reason = self._traces[0].module.sizes.rejection_reason(shapes) or "the model fails at them"
                    message = f"The {label} shapes of an optimization profile, {list(shapes)}, are rejected: {reason}."
                    warn(message, ProfileClampedWarning)

"""Lowers a model that can be captured as a whole."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from fx2trt.backend import has_gpu
from fx2trt.backend.devices import choose_device
from fx2trt.converters.support import refuse
from fx2trt.core.precision import LowerPrecision, parse_precision
from fx2trt.engine.gpu_support import require_precision
from fx2trt.errors import BuildError, FallbackWarning, Fx2TrtError, ProfileClampedWarning, warn
from fx2trt.lowering.derived_weights import in_temporary_file
from fx2trt.lowering.earlier_split import earlier_core
from fx2trt.lowering.forms import GivenCalls
from fx2trt.lowering.inputs import ExampleInputs, read_calibration_inputs
from fx2trt.lowering.interface import interface_of
from fx2trt.lowering.options import LoweringOptions
from fx2trt.lowering.pipeline import Prepared, build, prepare, without_data_ranges
from fx2trt.lowering.shared_state import SharedState, state_paths, state_positions
from fx2trt.lowering.tensor_names import TensorNames
from fx2trt.lowering.traces import Trace, trace_calls
from fx2trt.lowering.verification import Verification
from fx2trt.lowering.weight_inputs import add_weights
from fx2trt.lowering.weight_selection import WeightSelection, require_matches
from fx2trt.runtime import LoweredModule
from fx2trt.runtime.lowered_module import format_range
from fx2trt.tracer.eager.attributes import value_at
from fx2trt.tracer.eager.example import Example, Model
from fx2trt.tracer.ir.placement import node_gpus


def lower_whole(
    module: Model,
    input: Sequence[Any],
    options: LoweringOptions,
    *,
    adds_sizes: bool = True,
    loads_earlier: bool = False,
) -> LoweredModule:
    """Captures, builds and verifies `module`, or raises UnsupportedError if it can't be captured.

    With `loads_earlier`, the result loads the state dicts of earlier releases even if they split the model differently.
    """
    device = None if options.run.device is None else choose_device(options.run.device)
    given = GivenCalls(module, input, options.graph)
    precision = parse_precision(options.graph.lower_precision)
    for name in {"fp8", "nvfp4"} & {precision and precision.value, options.graph.weight_precision}:
        # Quantization takes long, so check first.
        require_precision(name, options.build.targets(device_without_warning(device, given.example)))
    traces = prepare_traces(given, options, adds_sizes=adds_sizes)
    device = choose_device(device, _devices_of(given.example, traces.values()))
    built = {}
    for trace, prepared in traces.items():
        with _unless_optional(trace):
            built[trace] = _build_and_verify(trace, prepared, options, device)
    lowered, *variants = built.values()
    first = next(iter(built))
    if loads_earlier and (earlier := earlier_core(first, traces[first], options.graph, device)):
        lowered.also_load_as(earlier)
    if variants:
        lowered.add_variants(variants, state_positions(list(built))[1:])
    used = [traces[trace] for trace in built]
    if used[0].weights:
        narrows = precision in (LowerPrecision.FP16, LowerPrecision.NVFP4) and options.graph.overflow_guard
        add_weights(lowered, used[0].weights, [prepared.module.graph for prepared in used], narrows)
    return lowered


def prepare_traces(given: GivenCalls, options: LoweringOptions, *, adds_sizes: bool = True) -> dict[Trace, Prepared]:
    """Traces the model, and runs every stage before the build on each trace. The example's comes first."""
    require_matches(given.example.original, options.graph.mutable_weights or ())
    given.fixes_counts = options.run.require_full_compilation
    traces = trace_calls(given, options.graph, adds_sizes=adds_sizes)
    shared = SharedState(traces)
    if missing := shared.missing():
        given.state = missing
        traces = trace_calls(given, options.graph, adds_sizes=adds_sizes)
        shared = SharedState(traces)
    while conflict := shared.conflict():
        if len(traces) == 1:
            raise conflict
        for trace in traces[1:]:
            with _unless_optional(trace):
                raise conflict
        traces = traces[:1]
        shared = SharedState(traces)
    names = TensorNames.given(options.graph, [trace.module for trace in traces])
    calibration = read_calibration_inputs(given, traces, options.graph.calibration_inputs)
    weights = _mark_weights(traces, options) if options.graph.mutable_weights else None
    found = {}
    for trace in traces:
        with _unless_optional(trace):
            prepared = prepare(trace, options.graph, None if calibration is None else calibration[trace])
            if options.run.require_full_compilation:
                refuse(prepared.causes)
            found[trace] = dataclasses.replace(prepared, weights=weights, names=names)
    return found


def _mark_weights(traces: Sequence[Trace], options: LoweringOptions) -> WeightSelection:
    state = [value_at(trace.example.model, path) for trace in traces for path in state_paths(trace)]
    selection = WeightSelection(
        traces[0].example.original,
        options.graph.mutable_weights,
        [trace.module for trace in traces],
        [tensor for tensor in state if isinstance(tensor, torch.Tensor)],
        {storage for trace in traces for storage in trace.folded_weights},
        options.graph.leaf_module_list or (),
    )
    selection.mark()
    return selection


@contextlib.contextmanager
def _unless_optional(trace: Trace) -> Iterator[None]:
    """Turns an error into a warning if `trace` only adds sizes, since the model is usable without it."""
    try:
        yield
    except Fx2TrtError as error:
        if not trace.added_because or any(call in trace.form.calls for call in trace.calls):
            raise
        shapes = ", ".join(format_range(x.range_in(0)) for x in trace.specs)
        warn(
            f"The lowered model rejects some requested sizes in {shapes}: {trace.added_because}. "
            f"Their own trace can't be used. {error}",
            ProfileClampedWarning,
        )


def _build_and_verify(
    trace: Trace, prepared: Prepared, options: LoweringOptions, device: torch.device
) -> LoweredModule:
    try:
        with in_temporary_file([prepared.traced, prepared.module]):
            lowered = build(prepared, options, device)
    except BuildError as error:
        if not prepared.partition.data_ranges.spans:
            raise
        # The user did not ask for these ranges, so they must not cost a model that lowers without them.
        prepared = dataclasses.replace(prepared, partition=without_data_ranges(prepared, options.graph))
        lowered = build(prepared, options, device)
        warn(f"Ops on data-dependent sizes fall back to PyTorch, since their engine failed. {error}", FallbackWarning)
    lowered.interface = interface_of(prepared)
    if options.run.verify:
        verification = Verification(ExampleInputs.of(trace), prepared, options, device)
        lowered.verified_error = verification.verify(lowered)
        lowered.verification_notes = verification.notes
        lowered.self_check = verification.self_check(lowered)
    else:
        lowered.self_check = "it was lowered with verify=False"
    return lowered


def device_without_warning(
    asked: torch.device | str | None, example: Example, prepared: Iterable[Prepared] = ()
) -> torch.device:
    """The device that lowering will choose, without the warning that there is no GPU."""
    return choose_device("cpu" if asked is None and not has_gpu() else asked, _devices_of(example, prepared))


def _devices_of(example: Example, prepared: Iterable[Prepared]) -> list[torch.device]:
    """The devices of the example inputs, then those of the weights, and then any others that the graphs use."""
    tensors = [*example.tensors, *example.model.parameters()]
    nodes = [node for each in prepared for node in each.traced.graph.nodes]
    return [*(tensor.device for tensor in tensors), *node_gpus(*nodes)]

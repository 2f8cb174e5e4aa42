"""Decides when a model is lowered in parts, and assembles the result."""

import contextlib
import itertools
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from fx2trt.backend.devices import choose_device
from fx2trt.core.precision import LowerPrecision, parse_precision
from fx2trt.core.tolerance import QUANTIZED_TOLERANCES, TF32_TOLERANCE, TOLERANCES
from fx2trt.errors import EagerError, FallbackWarning, Fx2TrtError, UnsupportedError, holding_warnings, warn
from fx2trt.lowering.options import LoweringOptions
from fx2trt.lowering.partial.module import PartlyLoweredModule, describe
from fx2trt.lowering.partial.runs import Runs
from fx2trt.lowering.partial.search import TOO_SMALL, Search, T, stranded_layers, stranding_error
from fx2trt.lowering.partial.verification import WholeVerification
from fx2trt.lowering.partial.weights import weights_of_model
from fx2trt.passes.precision.apply import FORMAT_DTYPES
from fx2trt.runtime import LoweredModule
from fx2trt.runtime.lowered_call import LoweredCall, current_autocast
from fx2trt.tracer.eager.example import Example, Model
from fx2trt.tracer.eager.model_copy import independent_copy
from fx2trt.tracer.eager.training_mode import warn_of_training_mode
from fx2trt.tracer.torch_compat.api import FakeTensor

_MOST_REASONS_SHOWN = 5
_TOLERANCES = {
    LowerPrecision.FP16: TOLERANCES[torch.float16],
    LowerPrecision.BF16: TOLERANCES[torch.bfloat16],
    LowerPrecision.INT8: QUANTIZED_TOLERANCES[torch.int8],
    LowerPrecision.FP8: QUANTIZED_TOLERANCES[torch.float8_e4m3fn],
}


class _Repeatable:
    """Reads an iterator only when it is needed, since invalid options should be refused before that."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __iter__(self) -> Iterator[Any]:
        self._iterator, copy = itertools.tee(self._iterator)
        return copy


def whole_or_in_parts(
    module: Model,
    input: Sequence[Any],
    options: LoweringOptions,
    whole: Callable[[Model, Sequence[Any], LoweringOptions], T],
    assemble: Callable[[Search[T], T | None], T],
) -> T:
    """Returns the result of `whole`, or if the model can't be captured, assembles its results for the submodules.

    That is also done if layers of the captured model fall back for a data-dependent size. `assemble` then gets both.
    """
    if isinstance(options.graph.calibration_inputs, Iterator):  # It may be read twice.
        options = options.with_graph(calibration_inputs=_Repeatable(options.graph.calibration_inputs))
    held: list[Any] = []
    captured = None
    try:
        try:
            with holding_warnings() as held:
                captured = whole(module, input, options)
        except UnsupportedError as error:
            if isinstance(error, EagerError) or not (search := _search(module, input, options, whole, error)):
                raise
        else:
            search = None
            # `save` stores the captured model, whose state would not follow that of the Python code.
            if stranded_layers(captured) and not getattr(captured, "state", ()):
                with contextlib.suppress(Fx2TrtError):  # The captured model works, so it remains a good result.
                    search = _search(module, input, options, whole, stranding_error(captured), captured)
            if not search:
                return captured
        held.clear()  # They describe a trace that is not used.
    finally:
        for message, category in held:
            warn(message, category)
    warn_of_training_mode(Example(module, ()))
    return assemble(search, captured)


def _search(
    module: Model,
    input: Sequence[Any],
    options: LoweringOptions,
    whole: Callable[[Model, Sequence[Any], LoweringOptions], T],
    cause: UnsupportedError,
    captured: T | None = None,
) -> Search[T] | None:
    """The finished search for submodules, or None if the model can't or shouldn't be lowered in parts."""
    if options.run.require_full_compilation or isinstance(module, ExportedProgram) or current_autocast():
        return None
    runs = Runs(module, input, options.graph)
    tensors = [*runs.given[0].tensors, *runs.model.parameters()]
    if not any(runs.model.children()) or any(x.is_meta or isinstance(x, FakeTensor) for x in tensors):
        return None
    search = Search(runs, options, whole)
    if captured is not None and not search.gains_from_parts("", captured):
        return None
    search.run(cause)
    return search if search.found else None


def assemble_module(search: Search[LoweredModule], captured: LoweredModule | None) -> LoweredModule:
    """Puts the lowered submodules into a copy of the model, verifies it, and warns of what runs as Python."""
    runs, options = search.runs, search.options
    calls: dict[str, list[LoweredCall]] = {}
    for found in search.found:
        calls.setdefault(found.path, []).append(LoweredCall(found.result, found.autocast, found.dim_orders))
    model = independent_copy(runs.model, copy_parameters=True)
    lowered = PartlyLoweredModule(model, calls, search.kept, runs.writes_parameters, captured)
    if option := options.graph.mutable_weights:
        lowered.add_weights(weights_of_model(runs.original, option, runs.written, lowered.parts_and_whole))
    device = choose_device(options.run.device, [engine.device for engine in lowered.engines])  # It may warn, once.
    if options.run.verify:
        verification = WholeVerification(runs, calls, options.run, _default_tolerance(lowered, options, device))
        lowered.verified_error, lowered.verification_notes = verification.verify(), verification.notes
    reasons = describe([each for each in search.kept if each.reason != TOO_SMALL], _MOST_REASONS_SHOWN)
    warn(
        f"{type(runs.model).__name__} is lowered in parts: {len(calls)} submodule(s) run in {len(lowered.engines)} "
        f"engine(s), and the rest runs as Python.\n{textwrap.indent(reasons, '  ')}",
        FallbackWarning,
    )
    return lowered


def _default_tolerance(lowered: PartlyLoweredModule, options: LoweringOptions, device: torch.device) -> float:
    dtypes = {dtype for engine in lowered.engines for dtype in (*engine.input_dtypes, *engine.output_dtypes)}
    dtypes.update(parameter.dtype for parameter in lowered.model.parameters())
    precision = parse_precision(options.graph.lower_precision) or LowerPrecision.FP32
    rounding = TF32_TOLERANCE if options.build.tf32 and device.type == "cuda" else TOLERANCES[torch.float32]
    if weights := "fp4" if precision is LowerPrecision.NVFP4 else options.graph.weight_precision:
        rounding = 2 * QUANTIZED_TOLERANCES[FORMAT_DTYPES[weights]]  # Each part has had the strict checks.
    return max(rounding, _TOLERANCES.get(precision, 0.0), *(TOLERANCES.get(dtype, 0.0) for dtype in dtypes))

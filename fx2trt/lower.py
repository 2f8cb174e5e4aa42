"""From a model to a module that runs its engine."""

import functools
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from fx2trt import passes, shapes
from fx2trt.backend import has_gpu, trt
from fx2trt.comparison import QUANTIZED_TOLERANCES, TF32_TOLERANCE, TOLERANCES
from fx2trt.devices import choose_device
from fx2trt.divergence import Divergence, search
from fx2trt.errors import AccuracyError, Fx2TrtWarning, InputError, UnsupportedError
from fx2trt.interpreter import TRTInterpreter
from fx2trt.passes.running import Call
from fx2trt.precision import LowerPrecision, apply_precision, parse_precision, quantized_types
from fx2trt.reference import EvaluationError
from fx2trt.runtime import LoweredModule, TRTModule
from fx2trt.specs import InputTensorSpec, count_profiles, validate, validate_call
from fx2trt.stepping import Walk
from fx2trt.tracer.acc_module import AccModule
from fx2trt.tracer.example import EagerRun, Example, Model, run_at
from fx2trt.tracer.graphs import lowest_precision
from fx2trt.tracer.tracing import trace_example
from fx2trt.verification import Verifier


def lower_to_trt(
    module: Model,
    input: Sequence[Any],
    max_batch_size: int | None = None,
    max_workspace_size: int | None = None,
    explicit_batch_dimension: bool = True,
    lower_precision: LowerPrecision | str | None = None,
    verbose_log: bool = False,
    timing_cache_prefix: str = "",
    save_timing_cache: bool = False,
    cuda_graph_batch_size: int = -1,
    dynamic_batch: bool = True,
    *,
    kwarg_inputs: Mapping[str, Any] | None = None,
    additional_inputs: Sequence[Any] | None = None,
    input_specs: Sequence[InputTensorSpec] | None = None,
    calibration_inputs: Iterable[Any] | None = None,
    keep_fp32: Collection[Any] = (),
    overflow_guard: bool = True,
    require_full_compilation: bool = False,
    truncate_double: bool = False,
    verify: bool = True,
    tolerance: float | None = None,
    tf32: bool = True,
    device: torch.device | str | None = None,
) -> LoweredModule:
    """Builds a TensorRT engine of `module`, and returns an nn.Module that is called like it.

    The model is lowered in eval mode. It, its buffers and the example inputs are left as they were.

    Args:
        module: An nn.Module, a GraphModule or an ExportedProgram.
        input: Example arguments; lists, tuples, dicts and dataclasses may nest.
        max_batch_size: Lets dimension 0 take 1 to this.
        max_workspace_size: The most scratch memory, in bytes, that a layer may use.
        explicit_batch_dimension: Must be True.
        lower_precision: "fp16", "bf16", "int8" or "fp8", for the products and what lies between them. Inputs and
            outputs keep their dtypes. By default, and for "fp32", the model's own dtypes hold.
        verbose_log: Prints TensorRT's whole log.
        timing_cache_prefix: Has no effect, and warns; so do the next two.
        dynamic_batch: False keeps the batch static in spite of `max_batch_size`.
        kwarg_inputs: Example keyword arguments.
        additional_inputs: Further argument tuples, or dicts by name. Each size that differs becomes
            dynamic over the range seen, and each call is verified.
        input_specs: A spec for each input tensor, for full control of shapes and profiles.
        calibration_inputs: Argument tuples, or dicts by name, from which int8 and fp8 scales are measured.
        keep_fp32: What `lower_precision` is to leave alone: modules, their classes or paths, ops, or node names.
        overflow_guard: Keeps in float32 what comes near the ends of float16's range on any input given here.
        require_full_compilation: Insists on one engine for the whole model, which is always so.
        truncate_double: Computes in float32 what the model computes in float64, which TensorRT lacks.
            The result still takes and returns the model's own dtypes.
        verify: Compares with eager on every example, and at each profile's smallest shapes.
        tolerance: The error that `verify` allows, relative to each output's scale.
        tf32: Lets the GPU round the operands of float32 products to TF32.
        device: The GPU to run on, or "cpu" for the reference evaluator.

    Raises:
        InputError: An argument is malformed, or contradicts another.
        UnsupportedError: The model can't be captured, or has an op that can't be converted.
        BuildError: A converter or TensorRT failed.
        AccuracyError: Verification failed.
    """
    example = Example(module, input, kwarg_inputs)
    calls = [example.tensors, *shapes.flatten_calls(example, additional_inputs)]
    precision = parse_precision(lower_precision)
    _require_positive(tolerance)
    if input_specs is not None and max_batch_size is not None:
        raise InputError("input_specs give every shape, so max_batch_size can't be given as well.")
    _warn_of_no_effect(
        timing_cache_prefix=bool(timing_cache_prefix),
        save_timing_cache=save_timing_cache,
        cuda_graph_batch_size=cuda_graph_batch_size != -1,
        max_batch_size=max_batch_size is not None and not dynamic_batch,
        tolerance=tolerance is not None and not verify,
    )
    if input_specs is None:
        input_specs = shapes.derive_specs(calls, max_batch_size if dynamic_batch else None)
    _require_within_specs(example, calls, input_specs)
    device = choose_device(device, [tensor.device for tensor in example.tensors])

    traced = trace_example(example, input_specs)
    for index, tensors in enumerate(calls[1:]):
        if objection := traced.sizes.objection([tensor.shape for tensor in tensors]):
            raise UnsupportedError(
                f"One engine can't serve both the example and additional_inputs[{index}]: {objection}."
            )
    passes.optimize(traced, truncate_double=truncate_double)
    calibration = _calibration_calls(example, traced, calibration_inputs)
    examples = calls if example.has_data else []
    low, kept = apply_precision(traced, precision, examples, calibration, example.model, keep_fp32, overflow_guard)
    verbosity = trt.ILogger.Severity.VERBOSE if verbose_log else None
    interpreter = TRTInterpreter(low, input_specs, explicit_batch_dimension, logger_level=verbosity)
    result = interpreter.run(None, max_workspace_size, tf32=tf32, device=device)
    lowered = LoweredModule(TRTModule(*result, device=device), traced.signature, traced.state)
    lowered.kept_in_fp32 = kept

    if verify:
        verifier = Verifier(example, traced, tolerance or _default_tolerance(low, tf32 and device.type == "cuda"))
        lowered.verified_error = _verify(verifier, lowered, low, calls, interpreter.input_specs)
    return lowered


def find_divergence(
    module: Model,
    input: Sequence[Any],
    *,
    kwarg_inputs: Mapping[str, Any] | None = None,
    input_specs: Sequence[InputTensorSpec] | None = None,
    lower_precision: LowerPrecision | str | None = None,
    calibration_inputs: Iterable[Any] | None = None,
    keep_fp32: Collection[Any] = (),
    overflow_guard: bool = True,
    truncate_double: bool = False,
    tolerance: float | None = None,
    tf32: bool = True,
    device: torch.device | str | None = None,
) -> Divergence | None:
    """The first node at which the network of `module` leaves eager PyTorch on `input`; None if none does.

    The arguments are those of `lower_to_trt`. The network is computed in the reference evaluator. On a GPU its
    engine is built and run as well, so that a fault of the network can be told from one of the engine.
    """
    example, precision = Example(module, input, kwarg_inputs), parse_precision(lower_precision)
    _require_positive(tolerance)
    if not example.has_data:
        raise InputError("Example inputs without data can't be compared. Pass real tensors.")
    device = choose_device(device or (None if has_gpu() else "cpu"), [tensor.device for tensor in example.tensors])
    traced = trace_example(example, input_specs)
    passes.optimize(traced, truncate_double=truncate_double)
    calibration = _calibration_calls(example, traced, calibration_inputs)
    low, _ = apply_precision(
        traced, precision, [example.tensors], calibration, example.model, keep_fp32, overflow_guard
    )

    interpreter, outputs = TRTInterpreter(low, traced.sizes.specs), None
    if device.type == "cuda":
        engine = TRTModule(*interpreter.run(tf32=tf32, device=device), device=device)
        outputs = LoweredModule(engine, traced.signature, traced.state).run_flat(example.tensors)
    verifier = Verifier(example, traced, tolerance or _default_tolerance(low, tf32 and device.type == "cuda"))
    return search(Walk(low, traced, interpreter.input_specs), verifier, example.tensors, outputs)


def _require_positive(tolerance: float | None) -> None:
    if not (tolerance is None or (isinstance(tolerance, int | float) and tolerance > 0)):
        raise InputError(f"tolerance is {tolerance!r}; it must be a positive number.")


def _calibration_calls(example: Example, traced: AccModule, inputs: Iterable[Any] | None) -> list[Call] | None:
    if inputs is None:
        return None
    if isinstance(inputs, torch.Tensor | Mapping | str) or not isinstance(inputs, Iterable):
        raise InputError(f"calibration_inputs must be a list of argument tuples, not {type(inputs).__name__}.")
    try:
        calls = shapes.flatten_calls(example, [dict(call) if isinstance(call, Mapping) else call for call in inputs])
    except InputError as error:
        raise InputError(str(error).replace("additional_inputs", "calibration_inputs")) from None
    if not calls:
        raise InputError("calibration_inputs is empty.")
    for index, tensors in enumerate(calls):
        try:
            validate_call(traced.sizes.specs, example.parameters.paths, tensors)
        except InputError as error:
            raise InputError(f"calibration_inputs[{index}] must have shapes that the engine takes: {error}") from None
    return [[tensor.to(like.device) for tensor, like in zip(call, example.tensors, strict=True)] for call in calls]


def _warn_of_no_effect(**arguments: bool) -> None:
    for name, is_given in arguments.items():
        if is_given:
            warnings.warn(f"{name} has no effect here.", Fx2TrtWarning, stacklevel=3)


def _require_within_specs(
    example: Example, calls: Sequence[Sequence[torch.Tensor]], specs: Sequence[InputTensorSpec]
) -> None:
    validate(specs, example.parameters.paths)
    for index, tensors in enumerate(calls[1:]):
        try:
            validate_call(specs, example.parameters.paths, tensors)
        except InputError as error:
            raise InputError(f"additional_inputs[{index}] contradicts input_specs: {error}") from None


def _default_tolerance(module: AccModule, uses_tf32: bool) -> float:
    quantized = [QUANTIZED_TOLERANCES[dtype] for dtype in quantized_types(module.graph)]
    return max(TOLERANCES[lowest_precision(module.graph)], TF32_TOLERANCE if uses_tf32 else 0.0, *quantized)


def _verify(
    verifier: Verifier,
    lowered: LoweredModule,
    module: AccModule,
    calls: Sequence[Call],
    specs: Sequence[InputTensorSpec],
) -> float:
    """`module` is the graph that the engine was built from."""
    if not verifier.example.has_data:
        raise InputError("Example inputs without data can't be verified. Pass real tensors, or verify=False.")

    walk = functools.cache(lambda: Walk(module, verifier.traced, specs))

    def culprit(tensors: Call, outputs: Sequence[torch.Tensor] | None = None) -> Divergence | None:
        try:
            return search(walk(), verifier, tensors, outputs)
        except EvaluationError as error:  # A GPU runs layers that the evaluator does not, such as plugins.
            warnings.warn(f"The network can't be checked node by node. {error}", Fx2TrtWarning, stacklevel=4)
            return None

    errors = []
    for tensors, run in _trials(verifier, calls, specs):
        outputs = lowered.run_flat(tensors)
        try:
            errors.append(verifier.verify(tensors, outputs, run))
        except AccuracyError as error:
            raise _blaming(str(error), culprit(tensors, outputs)) from None
        # The tolerance that quantisation needs would let a broken layer through.
        if quantized_types(module.graph) and (found := culprit(tensors)) and found.cause == "converter":
            raise _blaming("A node of the lowered model disagrees with eager PyTorch.", found)
    return max(errors)


def _trials(
    verifier: Verifier, calls: Sequence[Call], specs: Sequence[InputTensorSpec]
) -> Iterator[tuple[Call, EagerRun]]:
    """The examples, then each profile's smallest shapes."""
    yield from ((tensors, verifier.run_eagerly(tensors)) for tensors in calls)
    for profile in range(count_profiles(specs)):
        smallest = [tuple(spec.range_in(profile)[0]) for spec in specs]
        is_new = all(smallest != [tuple(tensor.shape) for tensor in tensors] for tensors in calls)
        has_state = bool(verifier.traced.signature.state)
        if is_new and (outcome := run_at(verifier.example, smallest, copy_parameters=has_state)):
            yield outcome


def _blaming(message: str, divergence: Divergence | None) -> AccuracyError:
    error = AccuracyError(f"{message}\n{divergence}" if divergence else message)
    error.divergence = divergence
    return error

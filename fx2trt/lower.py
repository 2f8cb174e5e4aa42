"""From a model to a module that runs its engine."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fx2trt import passes, shapes
from fx2trt.backend import trt
from fx2trt.comparison import TF32_TOLERANCE, TOLERANCES
from fx2trt.devices import choose_device
from fx2trt.errors import Fx2TrtWarning, InputError, UnsupportedError
from fx2trt.interpreter import TRTInterpreter
from fx2trt.precision import LowerPrecision
from fx2trt.runtime import LoweredModule, TRTModule
from fx2trt.specs import InputTensorSpec, count_profiles, validate, validate_call
from fx2trt.tracer.acc_module import AccModule
from fx2trt.tracer.example import Example, Model, run_at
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
        lower_precision: If given, it must be the precision that the model computes in.
        verbose_log: Prints TensorRT's whole log.
        timing_cache_prefix: Has no effect, and warns; so do the next two.
        dynamic_batch: False keeps the batch static in spite of `max_batch_size`.
        kwarg_inputs: Example keyword arguments.
        additional_inputs: Further argument tuples, or dicts by name. Each size that differs becomes
            dynamic over the range seen, and each call is verified.
        input_specs: A spec for each input tensor, for full control of shapes and profiles.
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
    if not (tolerance is None or (isinstance(tolerance, int | float) and tolerance > 0)):
        raise InputError(f"tolerance is {tolerance!r}; it must be a positive number.")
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
    verbosity = trt.ILogger.Severity.VERBOSE if verbose_log else None
    interpreter = TRTInterpreter(traced, input_specs, explicit_batch_dimension, logger_level=verbosity)
    result = interpreter.run(None, max_workspace_size, lower_precision, tf32=tf32, device=device)
    lowered = LoweredModule(TRTModule(*result, device=device), traced.signature, traced.state)

    if verify:
        verifier = Verifier(example, traced, tolerance or _default_tolerance(traced, tf32 and device.type == "cuda"))
        lowered.verified_error = _verify(verifier, lowered, calls, interpreter.input_specs)
    return lowered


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


def _default_tolerance(traced: AccModule, uses_tf32: bool) -> float:
    return max(TOLERANCES[lowest_precision(traced.graph)], TF32_TOLERANCE if uses_tf32 else 0.0)


def _verify(
    verifier: Verifier,
    lowered: LoweredModule,
    calls: Sequence[Sequence[torch.Tensor]],
    specs: Sequence[InputTensorSpec],
) -> float:
    if not verifier.example.has_data:
        raise InputError("Example inputs without data can't be verified. Pass real tensors, or verify=False.")
    errors = [verifier.verify(tensors, lowered.run_flat(tensors)) for tensors in calls]
    for profile in range(count_profiles(specs)):
        smallest = [tuple(spec.range_in(profile)[0]) for spec in specs]
        is_new = all(smallest != [tuple(tensor.shape) for tensor in tensors] for tensors in calls)
        if is_new and (outcome := run_at(verifier.example, smallest, copy_parameters=bool(lowered.signature.state))):
            tensors, run = outcome
            errors.append(verifier.verify(tensors, lowered.run_flat(tensors), run))
    return max(errors)

"""The public entry points of lowering."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from fx2trt.accuracy.divergence import Divergence
from fx2trt.core.options import FIELDS
from fx2trt.core.precision import LowerPrecision
from fx2trt.core.specs import InputTensorSpec
from fx2trt.errors import InputError, warn_of_no_effect
from fx2trt.lowering.forms import GivenCalls
from fx2trt.lowering.inputs import ExampleInputs
from fx2trt.lowering.meta_weights import explaining_meta_weights
from fx2trt.lowering.options import LoweringOptions
from fx2trt.lowering.partial.lowering import assemble_module, whole_or_in_parts
from fx2trt.lowering.pipeline import build
from fx2trt.lowering.verification import Verification
from fx2trt.lowering.whole import device_without_warning, lower_whole, prepare_traces
from fx2trt.runtime import LoweredModule
from fx2trt.tracer.eager.example import Model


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
    trace_all_sizes: bool = True,
    max_data_dependent_size: int | None = None,
    weight_precision: str | None = None,
    calibration_inputs: Iterable[Any] | None = None,
    keep_fp32: Collection[Any] = (),
    overflow_guard: bool = True,
    require_full_compilation: bool = False,
    min_acc_module_size: int | None = None,
    leaf_module_list: Collection[type] | None = None,
    keep_in_torch: Collection[Any] = (),
    plugins: Collection[str] = (),
    mutable_weights: bool | Collection[Any] = (),
    in_place_kv_cache: bool | None = None,
    truncate_double: bool = False,
    verify: bool = True,
    tolerance: float | None = None,
    compare: Callable[[Any, Any], Any] | None = None,
    tf32: bool = True,
    optimization_level: int | None = None,
    compute_capabilities: Sequence[str] | None = None,
    sparse_weights: bool = False,
    tactic_sources: int | None = None,
    profiling_verbosity: Any = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size_limit: int | None = None,
    build_timeout: float | None = None,
    build_in_process: bool = False,
    device: torch.device | str | None = None,
    hardware_compatible: bool = False,
    version_compatible: bool = False,
    weight_streaming: bool = False,
    require_user_allocation: bool = False,
    self_check_inputs: str | None = "generated",
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> LoweredModule:
    """Compiles a PyTorch model with TensorRT, and returns an nn.Module that is called like the model.

    Unsupported ops fall back to PyTorch, between as few engines as possible, and one log line reports that.
    If the model can't be captured as a whole, its submodules are lowered, and the rest runs as Python in a copy of it.
    The model is lowered in eval mode. The model, its buffers and the example inputs are not modified.

    Args:
        module: An nn.Module, which may be a GraphModule or TorchScript, an ExportedProgram, a method or a function.
        input: The example arguments. Lists, tuples, dicts and dataclasses may be nested, and an InputTensorSpec may
            replace a tensor.
        max_batch_size: Makes dimension 0 dynamic, from 1 to this size.
        max_workspace_size: The maximum scratch memory of a layer, in bytes.
        explicit_batch_dimension: False selects implicit batch mode: any batch size up to `max_batch_size` (by default
            2048) is accepted, and ops that mix samples fall back to PyTorch.
        lower_precision: "fp16", "bf16", "int8" or "fp8", for matmuls, convolutions and the elementwise ops between
            them. Inputs and outputs keep their dtypes. By default, and for "fp32", the model's own dtypes are used.
            "nvfp4" computes linear layers in FP4 and the rest in FP16, on compute capability 10.0 or newer.
        verbose_log: Prints TensorRT's verbose log.
        timing_cache_prefix: The path prefix of the timing cache file.
        save_timing_cache: Updates the timing cache file after the build.
        cuda_graph_batch_size: Replays calls with this batch size as CUDA graphs.
        dynamic_batch: False keeps the batch size static even if `max_batch_size` is given.
        kwarg_inputs: The example keyword arguments.
        additional_inputs: More example calls, as argument tuples or dicts by name. Each size that differs becomes
            dynamic over the range seen, and an int or a float that differs becomes an input. A call that differs in
            another way, or takes another branch, gets engines of its own. Each call is verified.
        input_specs: A spec for each input tensor, for full control of shapes and optimization profiles.
        trace_all_sizes: Adds engines for the requested sizes at which the model takes another branch than in the
            given calls. Each holds the weights again. With False, a warning lists those sizes instead.
        max_data_dependent_size: An upper bound for each size that depends on tensor values, such as the length after
            `repeat_interleave`, so that later ops can run in an engine. A call that exceeds it raises InputError.
        weight_precision: "int4", "int8" or "fp8" quantizes the weights of linear layers and embeddings, and leaves
            the activations in floating point. It needs no calibration data.
        calibration_inputs: Argument tuples, or dicts by name, on which the INT8, FP8 and NVFP4 scales are calibrated.
            They also make INT4 weights more accurate.
        keep_fp32: What to exclude from `lower_precision` and `weight_precision`: modules, their classes or paths, ops,
            or node names.
        overflow_guard: Keeps in float32 the nodes whose values approach the limits of float16 on any given input.
        require_full_compilation: Raises UnsupportedError if anything would fall back to PyTorch.
        min_acc_module_size: The minimum number of ops in an engine of a split model. By default, only subgraphs of
            one or two ops without a matmul or convolution are left to PyTorch.
        leaf_module_list: Module classes that run in PyTorch as a whole, so they don't have to be traceable.
        keep_in_torch: What to trace but run in PyTorch: modules, their classes or paths, ops, or node names.
        plugins: Which of "layer_norm" and "gelu" use plugins instead of TensorRT's native layers.
        mutable_weights: The weights that `update_weights` can replace without a new build: True for all, or modules,
            their classes, and paths or patterns of modules or weights. They become engine inputs, which costs speed.
        in_place_kv_cache: Lets the engine write into a preallocated KV cache itself, and check its capacity. With
            False it returns a new cache, which is copied back; Triton's TensorRT backend needs that. So the default
            is False with standard TensorRT, whose plans that backend serves, and True with TensorRT-RTX.
        truncate_double: Computes float64 ops, which TensorRT lacks, in float32. Inputs and outputs keep their dtypes.
        verify: Compares the result with eager PyTorch on every example, on consecutive calls, and at sizes across
            each optimization profile. `summary()` says what was checked.
        tolerance: The error that verification allows, relative to each output's scale.
        compare: Decides, instead of `tolerance`, whether two results agree. It is called with the lowered model's
            result and eager's, and rejects them by returning False or raising AssertionError.
        tf32: Lets the GPU round the operands of float32 matmuls and convolutions to TF32.
        optimization_level: TensorRT's builder optimization level, from 0 (the fastest build) to 5.
        compute_capabilities: The GPUs to build for, such as ["8.9", "12.0"], or "current" for the one in use. For
            TensorRT-RTX only, whose engines are portable by default.
        sparse_weights: Lets TensorRT use kernels for 2:4 sparse weights.
        tactic_sources: A bit mask of trt.TacticSource: the libraries whose kernels TensorRT may use.
        profiling_verbosity: The trt.ProfilingVerbosity, which sets the detail of `get_layer_info`.
        cache_dir: A directory in which engines are cached across runs.
        cache_size_limit: The maximum size of `cache_dir`, in bytes.
        build_timeout: The seconds after which the build of an engine is stopped with a BuildError.
        build_in_process: Runs TensorRT's builder in this process instead of a worker process. That saves a copy of
            the weights, but a crash of the builder then ends this process.
        device: The GPU to run on, or "cpu" for the reference evaluator.
        hardware_compatible: Builds a plan that runs on every GPU of compute capability 8.0 or newer, at some cost in
            speed. For standard TensorRT only.
        version_compatible: Builds a plan that later releases of TensorRT can load. It contains TensorRT's lean
            runtime, so `load` needs `allow_host_code=True`. For standard TensorRT only.
        weight_streaming: Lets weights stay in host memory, within the `weight_streaming_budget` given at load time.
        require_user_allocation: Guarantees that calls can be captured in your own CUDA graph, or fails the build.
            Execution contexts of the plan must then be USER_MANAGED. For TensorRT-RTX only.
        self_check_inputs: The inputs of the self-check that `save` stores: "generated", "example" (which puts your
            example data into the archive), or None for no check. It needs `verify`.
        input_names: A name for each input tensor, in order, for the plan and for Triton. Calls keep the model's own
            argument names.
        output_names: A name for each tensor of the result, in order, instead of output0, output1 and so on.

    Raises:
        InputError: An argument is invalid, or contradicts another.
        UnsupportedError: Neither the model nor a submodule can be traced, or `require_full_compilation` can't be met.
        BuildError: A converter or TensorRT failed.
        AccuracyError: Verification failed.
    """
    arguments = locals()
    with explaining_meta_weights(module):
        return lower(module, input, LoweringOptions.from_keywords({name: arguments[name] for name in FIELDS}))


def lower(module: Model, input: Sequence[Any], options: LoweringOptions) -> LoweredModule:
    """Does the work of `lower_to_trt`, with options that are already validated."""

    def whole(model: Model, input: Sequence[Any], options: LoweringOptions) -> LoweredModule:
        return lower_whole(model, input, options, loads_earlier=model is module)  # Earlier releases lowered no parts.

    return whole_or_in_parts(module, input, options, whole, assemble_module)


def find_divergence(
    module: Model,
    input: Sequence[Any],
    *,
    tolerance: float | None = None,
    tf32: bool = True,
    device: torch.device | str | None = None,
    **options: Any,
) -> Divergence | None:
    """Finds the first node at which the TensorRT network of `module` differs from eager PyTorch, or returns None.

    It takes the options of `lower_to_trt`, and computes the network in the reference evaluator. On a GPU the engine is
    built and run as well, so that a fault in the network can be told apart from one in the engine.
    """
    given = LoweringOptions.from_keywords({**options, "tolerance": tolerance, "tf32": tf32, "device": device})
    calls = GivenCalls(module, input, given.graph)
    if not calls.example.has_data:
        raise InputError("Example inputs without data can't be compared. Pass real tensors.")
    traces = prepare_traces(calls, given)
    device = device_without_warning(device, calls.example, traces.values())
    used = {"device", "require_full_compilation", "tf32", "tolerance"}
    if device.type == "cuda":
        used |= {"verbose_log", *given.build.changed()}
    for name in sorted({*given.build.changed(), *given.run.changed()} - used):
        warn_of_no_effect("find_divergence returns no engine, and builds one only on a GPU", **{name: True})
    for trace, prepared in traces.items():
        tensors = trace.example.tensors
        outputs = build(prepared, given, device).run_flat(tensors) if device.type == "cuda" else None
        if found := Verification(ExampleInputs.of(trace), prepared, given, device).find_divergence(tensors, outputs):
            return found
    return None

"""The stages from example inputs to a lowered module: trace, optimize, lower the precision, partition, and build."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import fx, nn

from fx2trt import backend, passes, splitting
from fx2trt.backend import Feature
from fx2trt.core.options import GraphOptions
from fx2trt.core.precision import KeptNode, LowerPrecision, parse_precision
from fx2trt.core.specs import InputTensorSpec
from fx2trt.engine.build import build_engine
from fx2trt.engine.network import Network
from fx2trt.errors import InputError, UnsupportedError
from fx2trt.lowering.engine_outputs import core_signature, find_repeats, without_repeats
from fx2trt.lowering.inputs import ExampleInputs
from fx2trt.lowering.options import LoweringOptions
from fx2trt.lowering.tensor_names import TensorNames
from fx2trt.lowering.traces import Trace
from fx2trt.lowering.weight_inputs import with_weights_as_inputs
from fx2trt.lowering.weight_selection import WeightSelection
from fx2trt.passes.eager import FlatInputs
from fx2trt.passes.node_selection import select_nodes
from fx2trt.passes.precision.apply import apply_precision, kept_node
from fx2trt.plugins import choose_plugins
from fx2trt.runtime import LoweredModule, TRTModule
from fx2trt.runtime.program import Program
from fx2trt.tracer.ir.graph_utils import outputs_of
from fx2trt.tracer.ir.module import AccModule
from fx2trt.tracer.ir.origin import origin_of

_LOGGER = logging.getLogger("fx2trt")
_QUANTIZED = (LowerPrecision.INT8, LowerPrecision.FP8, LowerPrecision.NVFP4)


@dataclass(frozen=True)
class Prepared:
    """A graph that has been through every pass and is ready to build."""

    traced: AccModule
    """The optimized graph in the model's own precision."""
    module: AccModule
    """The graph in the requested precision."""
    kept_in_fp32: list[KeptNode]
    causes: dict[fx.Node, str]
    """The nodes that must fall back to PyTorch, each with the reason."""
    partition: splitting.Partition
    weights: WeightSelection | None = None
    """The model's mutable weights, which are the same for all of its traces."""
    names: TensorNames = field(default_factory=TensorNames)
    drops_repeats: bool = False
    """Whether a result that is also the new value of a mutated tensor is one output of the engine."""
    calibration: Sequence[FlatInputs] | None = None

    @functools.cached_property
    def specs(self) -> list[InputTensorSpec]:
        """The requested input specs, clamped to the shapes for which the trace is valid."""
        return self.module.sizes.fit(self.module.sizes.specs)

    @property
    def flat_specs(self) -> list[InputTensorSpec]:
        """The specs of the inputs, followed by those of the state tensors."""
        return [*self.specs, *InputTensorSpec.from_tensors(self.module.state)]


def prepare(trace: Trace, options: GraphOptions, calibration: Sequence[FlatInputs] | None = None) -> Prepared:
    """Runs every stage between one trace of a model and its build."""
    traced, example = trace.module, trace.example
    for path, output in zip(traced.signature.output_paths, outputs_of(traced.graph), strict=True):
        if output.meta["val"].layout != torch.strided:
            raise UnsupportedError(f"{path} is a sparse tensor. Return it dense.{origin_of(output).cite()}")
    if calibration is not None and not calibration:
        raise InputError(f"None of calibration_inputs has the form and takes the path of {trace.name}.")
    examples = ExampleInputs.of(trace).calls if example.has_data else []
    # Triton's TensorRT backend, which can't update an input, loads only the plans of standard TensorRT.
    in_place = backend.flavour == "rtx" if options.in_place_kv_cache is None else options.in_place_kv_cache
    kv_caches = in_place and options.explicit_batch_dimension
    prepared = prepare_graph(traced, options, example.original, examples, calibration, kv_caches=kv_caches)
    return replace(prepared, drops_repeats=in_place, calibration=calibration)


def prepare_graph(
    traced: AccModule,
    options: GraphOptions,
    model: nn.Module | None = None,
    examples: Sequence[FlatInputs] = (),
    calibration: Sequence[FlatInputs] | None = None,
    *,
    kv_caches: bool = False,
) -> Prepared:
    """Runs the stages between tracing and building on `traced`, which is optimized in place.

    `model` resolves the module paths in `options`. The overflow guard measures value ranges on `examples`.
    """
    model = traced if model is None else model
    named = select_nodes(traced.graph, model, options.keep_in_torch, "keep_in_torch")
    splitting.keep_in_pytorch(traced, named, "keep_in_torch names it")
    quantizes = bool(options.weight_precision) or parse_precision(options.lower_precision) in _QUANTIZED
    passes.optimize(traced, truncate_double=options.truncate_double, kv_caches=kv_caches, quantizes=quantizes)
    implicit_batch = not options.explicit_batch_dimension
    if not splitting.find_reasons(traced, implicit_batch=implicit_batch):
        passes.optimize_single_engine(traced, quantizes=quantizes)
    module, kept = apply_precision(
        traced,
        options.lower_precision,
        examples,
        calibration,
        model,
        options.keep_fp32 or (),
        options.overflow_guard,
        options.weight_precision,
    )
    choose_plugins(module, options.plugins)
    causes = splitting.find_reasons(module, implicit_batch=implicit_batch)
    least = options.min_acc_module_size
    ranges = splitting.find_data_ranges(module, causes, traced, examples, options.max_data_dependent_size, least)
    return Prepared(traced, module, kept, causes, splitting.partition(module, causes, least, ranges))


def without_data_ranges(prepared: Prepared, options: GraphOptions) -> splitting.Partition:
    """The partition in which every op on a data-dependent size falls back."""
    return splitting.partition(prepared.module, prepared.causes, options.min_acc_module_size)


def build(
    prepared: Prepared, options: LoweringOptions, device: torch.device, features_used: set[Feature] | None = None
) -> LoweredModule:
    """Builds an engine for each supported subgraph. The optional features that they use go to `features_used`."""
    module, partition, settings = prepared.module, prepared.partition, options.build

    def build_subgraph(
        graph: fx.GraphModule, specs: Sequence[InputTensorSpec], renames: dict[str, str] | None = None
    ) -> TRTModule:
        network = Network(logging.DEBUG if options.run.verbose_log else None, device, renames)
        graph, weights = with_weights_as_inputs(graph)
        specs = [*specs, *InputTensorSpec.from_tensors(list(weights.values()))]
        engine, inputs, outputs, _ = build_engine(graph, specs, device, settings, network)
        if features_used is not None:
            features_used.update(network.net.features_used)
        has_host_code = settings.provenance(device).version_compatible
        batch_size = options.run.cuda_graph_batch_size
        built = TRTModule(engine, inputs, outputs, batch_size, device=device, allow_host_code=has_host_code)
        if weights:
            built.bind_weights(weights)
        return built

    core: TRTModule | Program
    # Each of the user's names must be in the plan, even that of a repeat.
    repeats = find_repeats(module) if prepared.drops_repeats and not prepared.names.outputs else {}
    if partition.is_whole:
        renames = prepared.names.renames(module, repeats)
        core = build_subgraph(without_repeats(module, repeats), prepared.flat_specs, renames)
    else:
        _LOGGER.warning("%s", partition.summary())
        split = splitting.split(module, partition, prepared.specs)
        graphs = {part.name: getattr(split, part.name) for part in partition.parts if part.is_engine}
        engines = {name: build_subgraph(graph, graph.meta["input_specs"]) for name, graph in graphs.items()}
        core = splitting.as_program(split, engines, prepared.flat_specs, device)
    signature = core_signature(module, core, repeats)
    lowered = LoweredModule(core, signature, [tensor.clone() for tensor in prepared.traced.state])
    lowered.kept_in_fp32 = prepared.kept_in_fp32
    lowered.kept_in_torch = [kept_node(node, reason) for node, reason in partition.reasons.items()]
    return lowered

"""The tracing pipeline: exports a model, normalizes it to acc_ops, and adds shape guards."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx

from fx2trt.core.origin import Origin
from fx2trt.core.specs import InputTensorSpec, Shape, validate, validate_call
from fx2trt.core.structure import Constant, Container, Slot, Structure
from fx2trt.core.updates import refuse_unrepeatable
from fx2trt.errors import EagerError, InputError, UnsupportedError
from fx2trt.tracer import acc_ops, complex_numbers, decompositions  # noqa: F401 - importing them registers the rules
from fx2trt.tracer.call_probing import probe_calls
from fx2trt.tracer.eager.example import Example
from fx2trt.tracer.eager.leaf_modules import NO_LEAVES, Leaves
from fx2trt.tracer.eager.matmul_reuse import is_large, skip_repeated_matmuls
from fx2trt.tracer.eager.property_reads import Observation, PropertyReads
from fx2trt.tracer.eager.reference import gpus_of
from fx2trt.tracer.eager.script_check import check_torchscript
from fx2trt.tracer.eager.training_mode import warn_of_training_mode
from fx2trt.tracer.experts.gathered_weights import fuse_gathered_weights
from fx2trt.tracer.experts.loops import trace_all_experts
from fx2trt.tracer.experts.selections import mask_selections
from fx2trt.tracer.export.capture import capture, largest_shapes, program_inputs
from fx2trt.tracer.export.isolation import tracing
from fx2trt.tracer.export.leaks import Caches
from fx2trt.tracer.ir.graph_utils import (
    calls_in,
    fake_mode_of,
    inputs_of,
    is_builtin,
    remove_dead_code,
    sink_constants,
    tensors_in,
)
from fx2trt.tracer.ir.guards import ShapeConstraints
from fx2trt.tracer.ir.module import AccModule
from fx2trt.tracer.ir.size_nodes import SizeWriter
from fx2trt.tracer.normalize.recorder import Recorder
from fx2trt.tracer.normalize.replay import normalize
from fx2trt.tracer.registry import NoRule
from fx2trt.tracer.size_probing import guard_small_sizes, move_to_example, shapes_without
from fx2trt.tracer.state.discovery import carry_state
from fx2trt.tracer.state.size_caches import trace_with_empty_caches
from fx2trt.tracer.state.stored_numbers import refuse_stored_numbers
from fx2trt.tracer.torch_compat.api import (
    ShapeEnv,
    expression_of,
    hint_of,
    shape_env_of,
    symbolic_number,
    with_replacements,
)
from fx2trt.tracer.torch_compat.layout_guards import LayoutGuards
from fx2trt.tracer.torch_compat.patches import patched
from fx2trt.tracer.torch_compat.small_sizes import SmallSizes

Recording = tuple[AccModule, Recorder, ShapeEnv]


def trace_example(
    example: Example, specs: Sequence[InputTensorSpec] | None = None, leaf_modules: Leaves = NO_LEAVES
) -> AccModule:
    """Traces `example` for the shape ranges in `specs`, or for its own static shapes."""
    paths = example.parameters.paths
    specs = InputTensorSpec.from_tensors(example.tensors) if specs is None else specs
    validate(specs, paths)
    try:
        validate_call(specs, paths, example.tensors)
    except InputError as error:
        raise InputError(f"The example inputs contradict their specs: {error}") from None
    example.leaf_modules = leaf_modules
    warn_of_training_mode(example)
    check_torchscript(example)
    _fill_shared_caches(example)
    return trace_with_empty_caches(example, specs, lambda: _trace(example, specs, leaf_modules))


def _trace(example: Example, specs: Sequence[InputTensorSpec], leaf_modules: Leaves) -> AccModule:
    first_call = carry_state(example, specs, leaf_modules.classes)

    def record() -> Recording:
        with Caches(example.model).cleaned():
            return _record_widest(example, specs, leaf_modules)

    with tracing(uses_gpu=bool(gpus_of(example.tensors, example.model))):
        try:
            module, recorder, shape_env = trace_all_experts(record, lambda recording: recording[0].graph)
        except UnsupportedError:
            if example.has_data:
                example.run(example.tensors, copy_parameters=True)  # An eager failure has a clearer error.
            raise
        if example.has_data:
            example.traced_gpus = frozenset(gpus_of([], module))
            eager = _validate_in_eager(example, module, first_call)
            if (signature := probe_calls(example, module, eager.properties)) is None:
                return _trace(example, specs, leaf_modules)
            refuse_unrepeatable(signature.result, eager.result)
            module.meta["signature"] = replace(signature, result=_with_numbers(signature.result, eager.result))
            guard_small_sizes(example, module)
        _add_checks(module, recorder, shape_env)

    if example.has_data:
        refuse_stored_numbers(example, has_state=bool(module.signature.state))
    if rejection := module.signature.layout_problem(example.tensors):
        raise UnsupportedError(rejection)
    module.sizes.reject_example([tensor.shape for tensor in example.tensors])
    return module


def _fill_shared_caches(example: Example) -> None:
    """Runs the model in full, or a trial run that skips matmuls could leave wrong values in the caller's cache."""
    if example.has_data and is_large(example.model) and Caches(example.model).has_shared_cache:
        with contextlib.suppress(EagerError):
            example.run(example.tensors, copy_parameters=True)


def _validate_in_eager(example: Example, module: AccModule, first_call: Observation | None) -> Observation:
    """Runs the model, since export accepts dtypes and arguments that the real kernels reject.

    The search for state has usually made that call already, though never in inference mode.
    """
    # A fallback op, such as a loop or a matrix factorization, may need the true values. So does a branch.
    may_skip = not module.signature.value_checks and all(map(is_builtin, calls_in(module.graph)))
    if first_call and (may_skip or first_call.has_true_values) and not torch.is_inference_mode_enabled():
        return first_call

    def observe(*, has_true_values: bool) -> Observation:
        reads = PropertyReads()
        run = reads.watching(example).run(example.tensors, copy_parameters=bool(module.signature.state))
        return Observation(run.result, reads.kinds, has_true_values)

    if may_skip:
        with contextlib.suppress(EagerError), skip_repeated_matmuls(example.model):
            return observe(has_true_values=False)
    return observe(has_true_values=True)


def _with_numbers(traced: Structure, eager: Structure | None) -> Structure:
    """Marks the results that are Python numbers in eager, since a complex `item()` is traced as a tensor."""
    if isinstance(traced, Container) and isinstance(eager, Container):
        children = {key: _with_numbers(child, eager.children.get(key)) for key, child in traced.children.items()}
        return replace(traced, children=children)
    is_number = isinstance(eager, Constant) and isinstance(eager.value, int | float | complex)
    return replace(traced, is_number=True) if is_number and isinstance(traced, Slot) else traced


def _record_widest(example: Example, specs: Sequence[InputTensorSpec], leaf_modules: Leaves) -> Recording:
    """Records at the example's sizes, or at others if a size that is derived from them is 0 or 1."""

    def elsewhere(first: Recording | None) -> Recording | None:
        if small_sizes.is_example_too_small:
            candidates = list(largest_shapes(specs))
        else:
            candidates = shapes_without(small_sizes.restrictions, first[0].sizes) if first else []
        if candidates and example.has_data:
            with contextlib.suppress(UnsupportedError):
                recording = _record(example, specs, leaf_modules, SmallSizes(), candidates)
                return recording if move_to_example(example, recording[0]) else None
        return None

    small_sizes = SmallSizes()
    try:
        first = _record(example, specs, leaf_modules, small_sizes)
    except UnsupportedError:
        if second := elsewhere(None):
            return second
        raise
    return elsewhere(first) or first


def _record(
    example: Example,
    specs: Sequence[InputTensorSpec],
    leaf_modules: Leaves,
    small_sizes: SmallSizes,
    candidates: Sequence[Sequence[Shape]] | None = None,
) -> Recording:
    layout_guards = LayoutGuards()
    with patched("capture"), small_sizes.assumed():
        with layout_guards.deferred():
            captured = capture(example, specs, leaf_modules, candidates=candidates)
            paths, inputs = example.parameters.paths, program_inputs(captured.program)
            ranges = ShapeConstraints(paths, inputs, specs).ranges
            normalized = normalize(captured, example.parameters, ranges)
            mask_selections(normalized.recorder, ranges)
            fuse_gathered_weights(normalized.recorder, ranges)
        layout_guards.add_if_observable(captured.program.graph_module)
        _guard_emptiness(normalized.recorder.graph)
    shape_env = shape_env_of(fake_mode_of(captured.program.graph))
    # Decompositions can equate or specialize sizes, so collect the constraints again after normalization.
    sizes = ShapeConstraints(paths, inputs, specs)
    sizes.reject_specialized_sizes(shape_env)
    sizes.add_assumptions(shape_env)
    sizes.add_assumed(shape_env, small_sizes.assumptions)
    sizes.model_equates_sizes = small_sizes.model_equates_sizes
    sizes.compared = {x for size in small_sizes.compared for x in with_replacements(shape_env, size).free_symbols}

    recorder = normalized.recorder
    sizes.add_aliases(recorder.same_numbers)
    remove_dead_code(recorder.graph)
    sink_constants(recorder.graph)
    module = AccModule(recorder.attributes, recorder.graph)
    module.meta.update(signature=normalized.signature, sizes=sizes, state=normalized.state, outcomes=captured.outcomes)
    module.meta["example"] = [tensor.detach() for tensor in example.tensors] if example.has_data else None
    return module.eval(), recorder, shape_env


def _guard_emptiness(graph: fx.Graph) -> None:
    """Assumes that no dynamic size becomes 0, since meta kernels accept empty tensors that real kernels reject."""
    tensors = tensors_in([node.meta.get("val") for node in graph.nodes])
    sizes = {expression_of(size): size for tensor in tensors for size in tensor.shape if not isinstance(size, int)}
    for size in filter(hint_of, sizes.values()):
        bool(size != 0)


def _add_checks(module: AccModule, recorder: Recorder, shape_env: ShapeEnv) -> None:
    """Inserts the guards as check nodes at the start of the graph, so that its engine rejects invalid sizes."""
    constraints, inputs = module.sizes, inputs_of(module.graph)
    writer = SizeWriter(recorder.add_call, shape_env, constraints.ranges)
    for symbol, (index, axis) in constraints.places.items():
        writer.learn_axis(inputs[index], axis, symbol)

    def add_check(condition: Any, explanation: str) -> None:
        message = f"These input sizes are not supported: {explanation}."
        recorder.add_call(acc_ops.check, {"condition": condition, "message": message}, None)

    recorder.origin, count = Origin(), len(module.graph.nodes)
    with module.graph.inserting_before(next(node for node in module.graph.nodes if node.op != "placeholder")):
        for index, axis, size in constraints.axes():
            if not size.is_number and constraints.places.get(size) != (index, axis):
                sides = {"input": writer.read(inputs[index], axis), "other": writer.write(size)}
                is_equal = recorder.add_call(acc_ops.eq, sides, symbolic_number(shape_env, sympy.true))
                add_check(is_equal, constraints.explain_derived_size(index, axis))
        for guard in constraints.guards:
            recorder.origin = guard.origin
            try:
                add_check(writer.write(guard.condition), constraints.explain(guard))
            except NoRule as refusal:
                raise UnsupportedError(f"An engine can't check that {constraints.explain(guard)}: {refusal}.") from None
    if len(module.graph.nodes) > count:
        module.recompile()

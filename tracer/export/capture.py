"""Runs torch.export on an example, with the dynamic dimensions that the specs declare."""

import contextlib
import functools
import itertools
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from fx2trt.core.origin import Origin
from fx2trt.core.specs import InputTensorSpec, Shape, count_profiles
from fx2trt.core.structure import Structure
from fx2trt.core.warning_filters import ignoring
from fx2trt.errors import Fx2TrtError, UnsupportedError
from fx2trt.tracer.decompositions.modelopt import unwrap_compressed_weights
from fx2trt.tracer.decompositions.quantization import add_pt2e_rules, freeze_fake_quantizers
from fx2trt.tracer.eager.data_attribute import following_assignments, write_back
from fx2trt.tracer.eager.example import Example, temporary_eval
from fx2trt.tracer.eager.leaf_modules import NO_LEAVES, Leaves
from fx2trt.tracer.export import early_stop
from fx2trt.tracer.export.batched_nms import tracing_batched_nms
from fx2trt.tracer.export.image_sizes import resizing_any_image
from fx2trt.tracer.export.interception import Interceptor, OpaqueCall, opaque_call_table
from fx2trt.tracer.export.python_sizes import keeping_sizes_symbolic
from fx2trt.tracer.export.size_simplifier import size_simplifier
from fx2trt.tracer.export.size_tensors import SizeTensorMode
from fx2trt.tracer.export.value_reads import DataDependentRead, ValueReads
from fx2trt.tracer.ir import origin
from fx2trt.tracer.ir.graph_utils import fake_mode_of
from fx2trt.tracer.ir.guards import size_range
from fx2trt.tracer.torch_compat.api import expression_of, shape_env_of
from fx2trt.tracer.torch_compat.numbers import forget_new_symbols
from fx2trt.tracer.torch_compat.patches import patched, simplify_sizes
from fx2trt.tracer.torch_compat.size_ranges import declare_ranges
from fx2trt.tracer.torch_compat.symbolic_results import inferring_results

MODEL_PREFIX = "model."
"""The prefix that the exported program adds to the names of the model's modules and tensors."""

_NUMBER_DTYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float32, torch.SymBool: torch.bool}


@dataclass(frozen=True)
class Captured:
    program: ExportedProgram
    result: Structure
    opaque_calls: list[OpaqueCall]
    is_functional: bool = False
    value_checks: tuple[str, ...] = ()
    """The messages for the conditions on tensor values, which are the last output if there are any."""
    outcomes: Mapping[Origin, Sequence[int]] = field(default_factory=dict)
    returned_inputs: Mapping[int, int] = field(default_factory=dict)
    """The position of each result that is an input itself, not a copy, and the position of that input."""

    def functionalized(self) -> "Captured":
        """Returns the program without in-place ops or autocast regions, at the cost of a second trace."""
        forget_new_symbols(shape_env_of(fake_mode_of(self.program.graph)))
        with opaque_call_table(self.opaque_calls), _translate_errors(), patched("export"):
            return replace(self, program=self.program.run_decompositions({}), is_functional=True)


class _FlatModel(nn.Module):
    """Wraps a model so that export sees only flat tensors as inputs and outputs."""

    def __init__(
        self,
        example: Example,
        specs: Sequence[InputTensorSpec],
        leaf_modules: Leaves,
        report: Callable[[tuple[Structure, dict[int, int]]], None],
        reading: Callable[[Sequence[torch.Tensor]], contextlib.AbstractContextManager[list[torch.Tensor]]],
    ) -> None:
        super().__init__()
        self.model = example.model
        self.example = example
        self.specs = specs
        self.leaf_modules = leaf_modules
        # Export restores the attributes of modules, so the result is handed out through a function.
        self.report = report
        self.reading = reading

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        _install_ranges(tensors, self.specs)
        early_stop.watch(self.example.parameters.paths, tensors, self.specs)
        if self.example.program is not None:
            _check_program_constraints(self.example.program, tensors)
        # Where a module is registered twice, `self.model` and its parts are proxies of other types.
        with (
            inferring_results(tensors),
            self.reading(tensors) as checks,
            Interceptor(self.example.model, self.leaf_modules).installed(),
            following_assignments(),
            resizing_any_image(),
            tracing_batched_nms(),
            SizeTensorMode(),
        ):
            result, leaves = self.example.call(tensors)
            leaves = write_back(tensors, leaves)
        inputs = {id(tensor): index for index, tensor in enumerate(tensors)}
        self.report((result, {position: inputs[id(x)] for position, x in enumerate(leaves) if id(x) in inputs}))
        return tuple(
            leaf
            if isinstance(leaf, torch.Tensor)
            else torch.full((), leaf, dtype=_NUMBER_DTYPES[type(leaf)], device="cpu")
            for leaf in (*leaves, *checks)
        )


def _install_ranges(tensors: Sequence[torch.Tensor], specs: Sequence[InputTensorSpec]) -> None:
    dynamic = [
        (size, size_range(spec, axis))
        for tensor, spec in zip(tensors, specs, strict=True)
        for axis, size in enumerate(tensor.shape)
        if isinstance(size, torch.SymInt)
    ]
    if dynamic:
        ranges = {expression_of(size): span for size, span in dynamic}
        declare_ranges(dynamic[0][0], ranges)
        simplify_sizes(dynamic[0][0], size_simplifier(ranges))


def capture(
    example: Example,
    specs: Sequence[InputTensorSpec],
    leaf_modules: Leaves = NO_LEAVES,
    *,
    candidates: Iterable[Sequence[Shape]] | None = None,
) -> Captured:
    """Exports the example, in eval mode; raises UnsupportedError with the line at which that fails.

    With `candidates`, it is traced at the first of those shapes that works, and not at its own.
    """
    if any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        raise UnsupportedError("A model can't be captured inside torch.autocast. Enter it in `forward` instead.")
    first_error = None
    for shapes in candidates or _shapes_to_trace(example, specs):
        try:
            return keeping_sizes_symbolic(functools.partial(_export, example, specs, shapes, leaf_modules))
        except early_stop.Stop as stop:
            raise stop.error from None
        except UnsupportedError as error:
            first_error = first_error or error
    assert first_error is not None
    raise first_error


def _shapes_to_trace(example: Example, specs: Sequence[InputTensorSpec]) -> Iterator[list[Shape]]:
    """The example's shapes, with dynamic sizes raised to 2, since export specializes 0 and 1."""
    shapes: list[Shape] = [tuple(tensor.shape) for tensor in example.tensors]
    raised = _at_least_two(shapes, specs)
    if (summed := _keeping_sums(shapes, raised, specs)) != raised:
        yield summed
    yield raised
    if raised != shapes:
        # Raising sizes one by one can break a relation among them, which the max shapes satisfy.
        yield from largest_shapes(specs)


def _keeping_sums(shapes: Sequence[Shape], raised: Sequence[Shape], specs: Sequence[InputTensorSpec]) -> list[Shape]:
    """Also raises each size that looks like the sum of two others, as a mask is as long as the past and new tokens."""
    axes = [(i, axis) for i, spec in enumerate(specs) for axis in range(len(spec.shape)) if _is_dynamic(spec, axis)]
    most = {(i, axis): size_range(specs[i], axis)[1] for i, axis in axes}
    summed = [list(shape) for shape in raised]
    # Three axes of a kind are enough for any one of them to be the sum of two others.
    alike: defaultdict[Any, list[tuple[int, int]]] = defaultdict(list)
    for i, axis in axes:
        alike[shapes[i][axis], most[i, axis], axis == 0].append((i, axis))
    for parts in itertools.combinations(sorted(part for kind in alike.values() for part in kind[:3]), 2):
        sizes, limits = [shapes[i][axis] for i, axis in parts], [most[part] for part in parts]
        # Sizes of 0 and batches of 1 add up by chance, so with those the sum must also have the widest range.
        least = max(limits) + (0 in sizes or any(axis == 0 for _, axis in parts))
        for i, axis in axes if min(sizes) < 2 else ():
            if (i, axis) not in parts and shapes[i][axis] == sum(sizes) and least <= most[i, axis] <= sum(limits):
                summed[i][axis] = sum(max(size, 2) for size in sizes)
    return list(map(tuple, summed))


def largest_shapes(specs: Sequence[InputTensorSpec]) -> Iterator[list[Shape]]:
    for profile in range(count_profiles(specs)):
        yield _at_least_two([spec.range_in(profile)[2] for spec in specs], specs)


def _at_least_two(shapes: Sequence[Shape], specs: Sequence[InputTensorSpec]) -> list[Shape]:
    return [
        tuple(max(size, 2) if _is_dynamic(spec, axis) else size for axis, size in enumerate(shape))
        for shape, spec in zip(shapes, specs, strict=True)
    ]


def _is_dynamic(spec: InputTensorSpec, axis: int) -> bool:
    return len({shape[axis] for triple in spec.shape_ranges for shape in triple}) > 1


def _export(
    example: Example,
    specs: Sequence[InputTensorSpec],
    shapes: Sequence[Shape],
    leaf_modules: Leaves,
    state: frozenset[Hashable] = frozenset(),
) -> Captured:
    # Fresh tensors: export treats inputs that share memory as aliases, and it never reads their data.
    tensors = tuple(tensor.new_empty(tuple(shape)) for tensor, shape in zip(example.tensors, shapes, strict=True))
    dynamic = tuple({axis: Dim.AUTO for axis in range(len(spec.shape)) if _is_dynamic(spec, axis)} for spec in specs)
    results: list[tuple[Structure, dict[int, int]]] = []
    reads = ValueReads(example, state)
    flat = _FlatModel(example, specs, leaf_modules, results.append, reads.installed)
    calls: list[OpaqueCall] = []
    with (
        temporary_eval(example.model),
        torch.no_grad(),
        opaque_call_table(calls),
        _translate_errors(),
        ignoring(message="`create_unbacked_symint` is deprecated"),  # Torchvision's fake kernel for NMS calls it.
        # Recurrent modules refresh a list of their own weights on each call, which is not model state.
        ignoring(message=r"The tensor attributes (\S+\._flat_weights\[\d+\],? )+were assigned"),
        # The search for state has already judged other assignments, such as that of a new entry of a cache.
        ignoring(message="The tensor attributes? .* assigned") if example.has_data else contextlib.nullcontext(),
    ):
        freeze_fake_quantizers(example.model)
        unwrap_compressed_weights(example.model)
        with patched("export"), patched("first export"):
            program = torch.export.export(
                flat, tensors, dynamic_shapes=(dynamic,) if any(dynamic) else None, strict=False
            )
    if reads.missed_state:
        return _export(example, specs, shapes, leaf_modules, reads.state)
    add_pt2e_rules()
    result, returned = results[-1]
    checks, outcomes = tuple(reads.messages), dict(reads.outcomes)
    return Captured(program, result, calls, value_checks=checks, outcomes=outcomes, returned_inputs=returned)


def program_inputs(program: ExportedProgram) -> list[torch.Tensor]:
    """The fake tensors that `program` was traced on, excluding its weights."""
    names = set(program.graph_signature.user_inputs)
    values = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    return [value for value in values if isinstance(value, torch.Tensor)]


def _check_program_constraints(program: ExportedProgram, tensors: Sequence[torch.Tensor]) -> None:
    """Enforces an ExportedProgram's own size constraints, which it does not check on symbolic sizes."""
    seen: dict[Any, Any] = {}
    for old, new in zip(program_inputs(program), tensors, strict=False):
        for old_size, size in zip(old.shape, new.shape, strict=False):
            expression = expression_of(old_size)
            fits = size == (int(expression) if expression.is_number else seen.setdefault(expression, size))
            if bounds := program.range_constraints.get(expression):
                fits = fits and (bounds.lower <= 2 or size >= int(bounds.lower))
                fits = fits and (not bounds.upper.is_Integer or size <= int(bounds.upper))
            if not fits:
                raise UnsupportedError(
                    f"The ExportedProgram takes an input of shape {tuple(old.shape)}, which these sizes "
                    "don't fit. Export it again, with dynamic_shapes that cover them."
                )


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except Fx2TrtError as error:
        raise type(error)(f"{error}{origin.origin_of_error(error).cite()}") from error
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        if "DataDependent" in type(error).__name__:
            reason = "its Python code depends on the values in a tensor"
            reason += f": {error}" if isinstance(error, DataDependentRead) else ""
        raise UnsupportedError(
            f"torch.export can't capture the model: {reason} ({type(error).__name__})."
            f"{origin.origin_of_error(error).cite()}\n{_possible_fixes(error)}"
        ) from error


def _possible_fixes(error: Exception) -> str:
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    model = next((owner.model for owner in owners if isinstance(owner, _FlatModel)), None)
    inside = list(model.modules())[1:] if model is not None else []
    failing = next((owner for owner in reversed(owners) if any(owner is module for module in inside)), None)
    leaf = (
        "move this code into a submodule and name its class in leaf_module_list"
        if failing is None
        else f"pass leaf_module_list=[{type(failing).__name__}]"
    )
    return (
        f"Possible fixes: {leaf}, so that it falls back to PyTorch; write the branch with torch.cond or torch.where; "
        "or make the code a torch.library custom op."
    )

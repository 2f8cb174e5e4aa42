"""Traces a model into a graph of acc_ops."""

import copy
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fx2trt.core.origin import Origin
from fx2trt.core.specs import InputTensorSpec, count_profiles, validate, within
from fx2trt.core.structure import SYMBOLIC
from fx2trt.errors import InputError, warn, warn_of_no_effect
from fx2trt.tracer.acc_tracer.classic_graph import as_classic_graph
from fx2trt.tracer.acc_tracer.value_checks import trace_past_checks
from fx2trt.tracer.eager.example import Example, Model
from fx2trt.tracer.eager.leaf_modules import observe_leaves
from fx2trt.tracer.ir.graph_utils import attribute_of, calls_in, inputs_of, leaves
from fx2trt.tracer.ir.module import AccModule
from fx2trt.tracer.trace import trace_example

_OTHER_SHAPES = (
    "The graph was traced for other shapes or dtypes than those in the specs, and its sizes are "
    "constants. Pass the model's specs to the tracer as well: acc_tracer.trace(..., input_specs=specs)."
)


@dataclass(frozen=True)
class _Source:
    """The example that a module was traced from, and the module's code and constants right after tracing."""

    example: Example
    trace: Callable[[Example, Sequence[InputTensorSpec]], tuple[AccModule, dict[Origin, str]]]
    code: str
    constants: list[torch.Tensor]


_sources: "weakref.WeakKeyDictionary[AccModule, _Source]" = weakref.WeakKeyDictionary()


def trace(
    mod: Model,
    sample_inputs: Sequence[Any],
    remove_assertions: bool = True,
    remove_exceptions: bool = True,
    use_acc_normalization: bool = True,
    ast_rewriter_allow_list: Collection[type] | None = None,
    leaf_module_list: Collection[type] | None = None,
    acc_normalization_block_list: Collection[Any] | None = None,
    dont_retrace_gm: bool = False,
    concrete_args: Mapping[str, Any] | None = None,
    *,
    kwarg_inputs: Mapping[str, Any] | None = None,
    input_specs: Sequence[InputTensorSpec] | None = None,
    classic_graph: bool = False,
) -> AccModule:
    """Returns a GraphModule of acc_ops that is called like `mod`, and computes the same in eager.

    Each node has `meta["tensor_meta"]` (shape and dtype) and `meta["origin"]` (module path and
    source line). An op that no rule covers remains an ATen node.

    Args:
        mod: An nn.Module, TorchScript, an ExportedProgram, a method or a function. It is not modified.
        sample_inputs: Example arguments; lists, tuples, dicts and dataclasses may nest.
        remove_assertions: Drops each `assert` on tensor values, with a warning. False rejects such a model.
        remove_exceptions: Drops each `if ...: raise` on tensor values, with a warning. False rejects such a model.
        kwarg_inputs: Example keyword arguments.
        input_specs: A spec for each input tensor. Without them, shapes are static.
        leaf_module_list: Module classes whose instances stay single `call_module` nodes.
        concrete_args: Extra keyword arguments, unless the example has them. Non-tensor arguments are always constants.
        classic_graph: Matches the output of Torch-TensorRT's FX tracer: targets are paths such as `conv.weight`,
            lists of sizes are tuples, and `|` and `^` on booleans are `logical_or` and `logical_xor`.

    The other arguments configured the classic tracer. They have no effect, and warn if changed from their defaults.
    """
    warn_of_no_effect(
        "torch.export captures every model the same way",
        use_acc_normalization=not use_acc_normalization,
        ast_rewriter_allow_list=ast_rewriter_allow_list,
        acc_normalization_block_list=acc_normalization_block_list,
        dont_retrace_gm=dont_retrace_gm,
    )
    if any(isinstance(leaf, SYMBOLIC) for leaf in leaves(sample_inputs)):
        raise InputError("Dynamo's symbolic sizes can't be example inputs. Pass dynamic=False, or backend='fx2trt'.")
    example, leaf_modules = Example(mod, sample_inputs, kwarg_inputs), tuple(leaf_module_list or ())
    if fixed := {
        name: value for name, value in (concrete_args or {}).items() if name not in example.parameters.arguments
    }:
        example = Example(mod, sample_inputs, {**fixed, **(kwarg_inputs or {})})
    example.repeats_updates = example.reads_values = False
    removable = ["remove_assertions"] * bool(remove_assertions) + ["remove_exceptions"] * bool(remove_exceptions)

    def trace_for(example: Example, specs: Sequence[InputTensorSpec] | None) -> tuple[AccModule, dict[Origin, str]]:
        observed = observe_leaves(example, leaf_modules)
        module, removed = trace_past_checks(lambda: trace_example(example, specs, observed), example, removable)
        return as_classic_graph(module, example.model) if classic_graph else module, removed

    module, removed = trace_for(example, input_specs)
    for origin, argument in removed.items():
        warn(
            "An engine can't check tensor values, so the graph computes as if this check always passed. "
            f"Pass {argument}=False to refuse the model instead.{origin.cite()}"
        )
    _sources[module] = _Source(example, trace_for, str(module.graph), _constants_of(module))
    return module


def paths_of(module: fx.GraphModule) -> list[str]:
    """The names of the input tensors, each of which needs a spec."""
    return module.sizes.paths if isinstance(module, AccModule) else [str(x.target) for x in inputs_of(module.graph)]


def traced_for(module: fx.GraphModule, specs: Sequence[InputTensorSpec]) -> AccModule:
    """Returns `module` if its trace is valid for `specs`, and otherwise retraces it for them."""
    validate(specs, paths_of(module))
    if not isinstance(module, AccModule):
        # The splitter records the specs and example inputs of each submodule in its meta.
        if not all(map(_keeps_static_sizes, module.meta.get("input_specs", ()), specs)):
            raise InputError(_OTHER_SHAPES)
        tensors = module.meta.get("example") or InputTensorSpec.create_inputs_from_specs(specs)
        example = Example(module, tensors).resized_to(specs)
        example.reads_values = False
        return trace_example(example, specs)

    source = _sources.get(module)
    if all(map(_covers, module.sizes.specs, specs)):
        if all("val" in node.meta for node in calls_in(module.graph)):
            return module
        # A pass has added nodes. Tracing the graph itself gives them shapes.
        plain = fx.GraphModule(module, copy.deepcopy(module.graph))
        retraced = traced_for(plain, [*specs, *InputTensorSpec.from_tensors(module.state)])
        if not module.state:  # It is still called like the model.
            retraced.meta["signature"] = module.signature
        return retraced
    if source is None or not _is_unchanged(module, source):
        raise InputError(_OTHER_SHAPES)
    return source.trace(source.example.resized_to(specs), specs)[0]


def _covers(traced: InputTensorSpec, wanted: InputTensorSpec) -> bool:
    def ranges(spec: InputTensorSpec) -> list[Any]:
        return [spec.range_in(profile) for profile in range(count_profiles([spec]) or 1)]

    return traced.dtype == wanted.dtype and all(
        any(within(low, bounds) and within(high, bounds) for bounds in ranges(traced))
        for low, _, high in ranges(wanted)
    )


def _keeps_static_sizes(traced: InputTensorSpec, wanted: InputTensorSpec) -> bool:
    sizes = zip(traced.shape, wanted.shape, strict=False)
    return (traced.dtype, len(traced.shape)) == (wanted.dtype, len(wanted.shape)) and all(
        a in (b, -1) for a, b in sizes
    )


def _constants_of(module: AccModule) -> list[torch.Tensor]:
    return [attribute_of(node) for node in module.graph.find_nodes(op="get_attr")]


def _is_unchanged(module: AccModule, source: _Source) -> bool:
    same_constants = all(now is then for now, then in zip(_constants_of(module), source.constants, strict=False))
    return same_constants and str(module.graph) == source.code

"""Traces a model into a graph of acc_ops."""

import copy
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fx2trt.errors import InputError
from fx2trt.specs import InputTensorSpec, count_profiles, validate, within
from fx2trt.tracer.acc_module import AccModule
from fx2trt.tracer.example import Example, Model
from fx2trt.tracer.graphs import attribute_of, calls_in, inputs_of
from fx2trt.tracer.tracing import trace_example


@dataclass(frozen=True)
class _Source:
    """What a module was traced from, and how it looked then."""

    example: Example
    leaf_modules: Collection[type]
    code: str
    constants: list[torch.Tensor]


_sources: "weakref.WeakKeyDictionary[AccModule, _Source]" = weakref.WeakKeyDictionary()


def trace(
    mod: Model,
    sample_inputs: Sequence[Any],
    *,
    kwarg_inputs: Mapping[str, Any] | None = None,
    input_specs: Sequence[InputTensorSpec] | None = None,
    leaf_module_list: Collection[type] | None = None,
) -> AccModule:
    """Returns a GraphModule of acc_ops that is called like `mod`, and computes the same in eager.

    Each node has `meta["tensor_meta"]` (shape and dtype) and `meta["origin"]` (module path and
    source line). An op that no rule covers stays a node of its ATen op.

    Args:
        mod: An nn.Module, a GraphModule or an ExportedProgram. It is left as it was.
        sample_inputs: Example arguments; lists, tuples, dicts and dataclasses may nest.
        kwarg_inputs: Example keyword arguments.
        input_specs: A spec for each input tensor. Without them, shapes are static.
        leaf_module_list: Module classes whose instances stay single `call_module` nodes.
    """
    example, leaf_modules = Example(mod, sample_inputs, kwarg_inputs), tuple(leaf_module_list or ())
    module = trace_example(example, input_specs, leaf_modules)
    _sources[module] = _Source(example, leaf_modules, str(module.graph), _constants_of(module))
    return module


def traced_for(module: fx.GraphModule, specs: Sequence[InputTensorSpec]) -> AccModule:
    """`module` if its trace holds for `specs`, or else a new trace that does."""
    if not isinstance(module, AccModule):
        validate(specs, [str(node.target) for node in inputs_of(module.graph)])
        return trace_example(Example(module, [spec.to_random_tensor() for spec in specs]), specs)

    validate(specs, module.sizes.paths)
    source = _sources.get(module)
    if all(map(_covers, module.sizes.specs, specs)):
        if all("val" in node.meta for node in calls_in(module.graph)):
            return module
        # A pass has added nodes. Tracing the graph itself gives them shapes.
        plain = fx.GraphModule(module, copy.deepcopy(module.graph))
        return traced_for(plain, [*specs, *InputTensorSpec.from_tensors(module.state)])
    if source is None or not _is_unchanged(module, source):
        raise InputError(
            "The graph was traced for other shapes or dtypes than the specs give, and holds its sizes as "
            "constants. Pass the specs to the tracer as well: acc_tracer.trace(..., input_specs=specs)."
        )
    return trace_example(source.example.fitted_to(specs), specs, source.leaf_modules)


def _covers(traced: InputTensorSpec, wanted: InputTensorSpec) -> bool:
    def ranges(spec: InputTensorSpec) -> list[Any]:
        return [spec.range_in(profile) for profile in range(count_profiles([spec]) or 1)]

    return traced.dtype == wanted.dtype and all(
        any(within(least, bounds) and within(most, bounds) for bounds in ranges(traced))
        for least, _, most in ranges(wanted)
    )


def _constants_of(module: AccModule) -> list[torch.Tensor]:
    return [attribute_of(node) for node in module.graph.find_nodes(op="get_attr")]


def _is_unchanged(module: AccModule, source: _Source) -> bool:
    same_constants = all(now is then for now, then in zip(_constants_of(module), source.constants, strict=False))
    return same_constants and str(module.graph) == source.code

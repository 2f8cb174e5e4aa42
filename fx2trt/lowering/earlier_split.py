"""Repeats the split that earlier releases made of a model, since their state dicts hold its engines but no steps.

They updated no KV cache in place, merged no writes to slices and no concatenations, and left torchvision's ops and
all ops on data-dependent sizes to PyTorch.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import fx

from fx2trt import splitting
from fx2trt.core.options import GraphOptions
from fx2trt.errors import Fx2TrtError, holding_warnings
from fx2trt.lowering.pipeline import Prepared, prepare, without_data_ranges
from fx2trt.lowering.traces import Trace
from fx2trt.passes.eager import FlatInputs
from fx2trt.passes.utils import merged_nodes
from fx2trt.runtime import TRTModule
from fx2trt.runtime.other_core import OtherCore
from fx2trt.tracer import acc_ops
from fx2trt.tracer.eager.leaf_modules import observe_leaves
from fx2trt.tracer.ir.graph_utils import SOURCE_KEY, calls_in, inputs_of, outputs_of
from fx2trt.tracer.registry import converts_torchvision, repeats_release
from fx2trt.tracer.trace import trace_example


def earlier_core(trace: Trace, prepared: Prepared, options: GraphOptions, device: torch.device) -> OtherCore | None:
    """The steps that earlier releases made of `trace`, if they differ from those of `prepared`."""
    if prepared.weights:  # They had no mutable weights.
        return None
    if _has_another_graph(prepared):
        try:
            prepared = _prepare_as_earlier(trace, options, prepared.calibration)
        except Fx2TrtError:  # Then they did not lower this model either.
            return None
    elif not prepared.partition.data_ranges.spans:
        return None
    return _core_of(prepared, without_data_ranges(prepared, options), device)


def _has_another_graph(prepared: Prepared) -> bool:
    nodes = list(calls_in(prepared.traced.graph))
    if any(node.meta.get(SOURCE_KEY, "").startswith("torchvision.") for node in nodes):
        return True
    return not prepared.partition.is_whole and any(map(_is_rewritten, nodes))


def _is_rewritten(node: fx.Node) -> bool:
    targets = [part.target for part in merged_nodes(node)]
    is_new = node.target in (acc_ops.cache_update, acc_ops.padded_nms)
    return is_new or acc_ops.slice_scatter in targets or targets.count(acc_ops.cat) > 1


def _prepare_as_earlier(trace: Trace, options: GraphOptions, calibration: Sequence[FlatInputs] | None) -> Prepared:
    token, release_token = converts_torchvision.set(False), repeats_release.set(True)
    try:
        with holding_warnings():  # The first trace has given them.
            example = trace.form.example(trace.calls[0])
            module = trace_example(
                example, trace.module.sizes.specs, observe_leaves(example, options.leaf_module_list or ())
            )
            again = replace(trace, example=example, module=module)
            return prepare(again, replace(options, in_place_kv_cache=False), calibration)
    finally:
        converts_torchvision.reset(token)
        repeats_release.reset(release_token)


def _core_of(prepared: Prepared, partition: splitting.Partition, device: torch.device) -> OtherCore:
    module = prepared.module
    if partition.is_whole:
        return OtherCore(None, {"": _counts(module.graph)}, is_earlier=True)
    split = splitting.split(module, partition, prepared.specs)
    counts = {part.name: _counts(getattr(split, part.name).graph) for part in partition.parts if part.is_engine}
    engines = {name: TRTModule(device=device) for name in counts}
    program = splitting.as_program(split, engines, prepared.flat_specs, device)
    return OtherCore.emptied(program, counts, is_earlier=True)


def _counts(graph: fx.Graph) -> tuple[int, int]:
    return len(inputs_of(graph)), len(outputs_of(graph))

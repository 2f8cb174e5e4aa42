"""Tells whether rounding, overflow, NaN or invalid indices explain a mismatch on generated inputs."""

from collections.abc import Sequence

import torch

from fx2trt.accuracy.divergence import Divergence, evaluate_nodes
from fx2trt.accuracy.node_compare import NodeComparison
from fx2trt.accuracy.stability import stable_outputs
from fx2trt.accuracy.verifier import Verifier
from fx2trt.core.tolerance import (
    layout_difference,
    relative_error,
)
from fx2trt.errors import AccuracyError
from fx2trt.passes.eager import FlatInputs
from fx2trt.reference import EvaluationError
from fx2trt.runtime.self_check import compare_outputs
from fx2trt.tracer.eager.example import EagerRun, eager_reference
from fx2trt.tracer.eager.input_copies import copies_as_given
from fx2trt.tracer.ir.graph_utils import random_outputs

_TRUST_INDICES = {f"acc_ops.{name}" for name in ("cache_update", "embedding_bag", "index_copy", "index_put", "scatter")}
"""Ops whose result is unspecified for offsets that don't fit or for repeated indices, as generated inputs may have."""


def is_harmless(
    verifier: Verifier,
    nodes: NodeComparison,
    tensors: FlatInputs,
    state: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    run: EagerRun,
    *,
    is_on_gpu: bool,
) -> bool:
    """Whether the trace, each node and the engine are all right, although `outputs` differ from `run`."""
    traced, inputs = verifier.traced, [*tensors, *state]

    def agree(a: torch.Tensor, b: torch.Tensor, is_random: bool) -> bool:
        return not layout_difference(a, b) and (is_random or relative_error(a, b) <= verifier.tolerance)

    expected = run.flat_outputs(traced.signature)
    if expected is None:
        return False
    with verifier.breaking_ties(), eager_reference(inputs, traced):
        baseline = traced.signature.call(traced.forward, copies_as_given(inputs))
    if verifier.indices and verifier.first_failure(tensors, baseline, run) is not None:
        return False  # Both broke ties alike, and the test for instability below would excuse any such output.
    suspects = [baseline]
    try:
        evaluated = evaluate_nodes(nodes, inputs)
    except EvaluationError:
        suspects.append(list(outputs))
    else:
        if isinstance(evaluated, Divergence):
            if evaluated.op in _TRUST_INDICES and any(x.dtype in (torch.int32, torch.int64) for x in tensors):
                return True
            # TensorRT's handling of NaN is unspecified.
            if evaluated.cause == "converter" and not any(tensor.isnan().any() for tensor in expected):
                return False
        elif not all(map(agree, outputs, evaluated.outputs, random_outputs(traced.graph))):
            if not is_on_gpu:
                return False
            suspects.append(list(outputs))
    try:
        if any(verifier.first_failure(tensors, suspect, run) is not None for suspect in suspects):
            stable = stable_outputs(traced, inputs, baseline, verifier.tolerance)
            for each in (expected, *suspects):
                compare_outputs(each, stable, traced.signature.output_paths, verifier.tolerance)
    except AccuracyError:
        return False
    return True

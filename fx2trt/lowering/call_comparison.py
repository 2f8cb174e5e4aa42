"""Compares one call of a lowered model with eager PyTorch, allowing for ties and quantization."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from fx2trt import splitting
from fx2trt.accuracy.divergence import Divergence, search_behind_quantization, search_divergence
from fx2trt.accuracy.harmless import is_harmless
from fx2trt.accuracy.node_compare import NodeComparison
from fx2trt.accuracy.notes import Notes
from fx2trt.accuracy.sizes import shapes_of
from fx2trt.accuracy.ties import deciding_nodes
from fx2trt.accuracy.verifier import Verifier
from fx2trt.core.tolerance import (
    QUANTIZED_TOLERANCES,
    TF32_TOLERANCE,
    TOLERANCES,
    relative_error,
    rms_error,
)
from fx2trt.errors import AccuracyError, Fx2TrtError, warn
from fx2trt.lowering.options import LoweringOptions
from fx2trt.lowering.pipeline import Prepared, build
from fx2trt.passes.eager import FlatInputs
from fx2trt.passes.precision.apply import quantized_types
from fx2trt.passes.retyping import QUANTIZED_WEIGHTS
from fx2trt.reference import EvaluationError
from fx2trt.runtime import LoweredModule
from fx2trt.runtime.program import Program
from fx2trt.tracer.eager.example import EagerRun, Example, eager_reference
from fx2trt.tracer.ir.graph_utils import lowest_precision, outputs_of

_LOGGER = logging.getLogger("fx2trt")
_QUANTIZATION_MARGIN = 2
_RUINED = 0.75
"""The relative RMS error from which quantization has left little of an output."""


class CallComparison:
    """Judges the outputs of what was built from `prepared`, and finds the node that causes a mismatch."""

    def __init__(
        self,
        example: Example,
        prepared: Prepared,
        options: LoweringOptions,
        device: torch.device,
        notes: Notes,
        *,
        is_on_gpu: bool,
    ) -> None:
        self._prepared, self._options, self._device = prepared, options, device
        self._notes, self._is_on_gpu = notes, is_on_gpu
        tolerance = options.run.tolerance or self.default_tolerance(options.build.tf32 and is_on_gpu)
        self.verifier = Verifier(example, prepared.traced, tolerance, compare=options.run.compare)
        self.errors = [0.0]
        """The relative error of each call that has passed."""

    def verify(
        self,
        lowered: LoweredModule,
        tensors: FlatInputs,
        run: EagerRun,
        outputs: Sequence[torch.Tensor] | None = None,
        run_again: Callable[[Verifier], EagerRun] | None = None,
        *,
        is_generated: bool,
        is_smallest: bool = False,
    ) -> bool:
        """Compares one call with `run`. Returns False if generated inputs cause a mismatch that proves no fault.

        A quantized model is also checked node by node, on a given call and on one that `is_smallest` in its profile.
        """
        outputs = run_lowered(lowered, tensors) if outputs is None else outputs
        if self._rounds_weights and not (is_generated or self._options.run.tolerance):
            self._allow_for_quantization(tensors, outputs, run)
        verifier = self.verifier
        try:
            try:
                self.errors.append(verifier.verify(tensors, outputs, run))
            except AccuracyError:
                if not self._probe:
                    raise
                assign(self._probe.state, lowered.state)
                probed = run_lowered(self._probe, tensors)
                verifier = replace(verifier, indices=probed[len(outputs) :])
                run = run_again(verifier) if run_again else verifier.run_eagerly(tensors)
                outputs = self._outputs_with_known_ties(outputs, probed[: len(outputs)], tensors, run)
                self.errors.append(verifier.verify(tensors, outputs, run))
                self._notes.add(
                    "Where the scores of a topk, sort, argmax or NMS tie, eager followed the engine's order."
                )
        except AccuracyError as error:
            if (
                is_generated
                and not verifier.compare
                and is_harmless(
                    verifier, self._node_comparison, tensors, lowered.state, outputs, run, is_on_gpu=self._is_on_gpu
                )
            ):
                reason = "rounding, overflow, NaN or invalid indices explain a mismatch"
                self._notes.leave_out(f"generated inputs of shapes {list(shapes_of(tensors))}", reason)
                _LOGGER.info("%s", error)  # It quotes values, which an archive's notes must not hold.
                return False
            is_first_call = all(map(_is_same, lowered.state, self._prepared.traced.state))
            found = self._try_find_divergence(tensors, outputs, verifier) if is_first_call else None
            raise with_divergence(str(error), found) from None
        # The wide tolerance of a quantized model would hide a broken layer.
        if self._rounds_weights and not (is_generated or verifier.compare):
            self._verify_behind_quantization(verifier, tensors, outputs)
        elif (not is_generated or is_smallest) and quantized_types(self._prepared.module.graph):
            found = self._try_find_divergence(tensors)
            if found and found.cause == "converter":
                raise with_divergence("A node of the lowered model disagrees with eager PyTorch.", found)
        return True

    @property
    def _rounds_weights(self) -> bool:
        """Whether lowering has quantized weights that the model has in floating point."""
        graphs = (self._prepared.module.graph, self._prepared.traced.graph)
        lowered, traced = (sum(node.target in QUANTIZED_WEIGHTS for node in graph.nodes) for graph in graphs)
        return lowered > traced

    def _allow_for_quantization(self, tensors: FlatInputs, outputs: Sequence[torch.Tensor], run: EagerRun) -> None:
        """Widens the tolerance to fit an example, unless the outputs are ruined as a whole.

        In 4 bits, a few logits of a usable language model are off by as much as the largest logit. Faults are left to
        `_verify_behind_quantization`.
        """
        largest = max(self.verifier.errors(tensors, outputs, run))
        if self.verifier.compare or not self.verifier.tolerance < _QUANTIZATION_MARGIN * largest < math.inf:
            return
        pairs = zip(outputs, run.flat_outputs(self._prepared.traced.signature) or (), strict=True)
        if all(rms_error(ours, theirs) < _RUINED for ours, theirs in pairs if theirs.is_floating_point()):
            self.verifier = replace(self.verifier, tolerance=_QUANTIZATION_MARGIN * largest)

    def _verify_behind_quantization(
        self, verifier: Verifier, tensors: FlatInputs, outputs: Sequence[torch.Tensor]
    ) -> None:
        graph = self._prepared.module.graph
        rounding = self._rounding_tolerance(self._options.build.tf32 and self._is_on_gpu)
        # A GPU's rounding may change a quantized activation by a step, or change the choice of a top-k.
        is_continuous = not (quantized_types(graph, weight_only=False) or deciding_nodes(graph))
        tolerance = max(rounding, self._options.run.tolerance or 0.0)
        try:
            found = search_behind_quantization(
                self._node_comparison, verifier, tolerance, tensors, outputs if is_continuous else None
            )
        except EvaluationError as error:
            warn(f"The network can't be checked node by node. {error}")
            return
        if found:
            raise with_divergence("The lowered model has an error that quantization does not explain.", found)

    @functools.cached_property
    def _probe(self) -> LoweredModule | None:
        """A second build that also returns what ties are decided by, such as a `topk`'s indices, or else None."""
        prepared = self._prepared
        module, output = prepared.module, prepared.module.graph.output_node()
        if not (indices := deciding_nodes(module.graph)):
            return None
        results = output.args
        output.args = ((*outputs_of(module.graph), *indices),)
        try:
            least, ranges = self._options.graph.min_acc_module_size, prepared.partition.data_ranges
            partition = splitting.partition(module, prepared.causes, least, ranges)
            return build(replace(prepared, partition=partition), self._options, self._device)
        except Fx2TrtError as error:
            _LOGGER.warning("Ties can't be told from faults, because a build that shows them failed: %s", error)
            return None
        finally:
            output.args = results

    def _outputs_with_known_ties(
        self, outputs: Sequence[torch.Tensor], probed: Sequence[torch.Tensor], tensors: FlatInputs, run: EagerRun
    ) -> Sequence[torch.Tensor]:
        """On a GPU, two builds may round differently. Outputs that then depend on other ties come from the probe."""
        if not self._is_on_gpu or self.verifier.first_failure(tensors, outputs, run) is None:
            return outputs
        graph = self._prepared.module.graph
        dependent = set(deciding_nodes(graph))
        for node in graph.nodes:
            if dependent.intersection(node.all_input_nodes):
                dependent.add(node)
        self._notes.add("Outputs that depend on tied scores were compared on a second build of the same network.")
        return [b if node in dependent else a for a, b, node in zip(outputs, probed, outputs_of(graph), strict=True)]

    def find_divergence(self, tensors: FlatInputs, outputs: Sequence[torch.Tensor] | None) -> Divergence | None:
        """The first node that differs from PyTorch on `tensors`. `outputs` are the engine's, if it has run."""
        return search_divergence(self._node_comparison, self.verifier, tensors, outputs)

    def _try_find_divergence(
        self, tensors: FlatInputs, outputs: Sequence[torch.Tensor] | None = None, verifier: Verifier | None = None
    ) -> Divergence | None:
        try:
            return search_divergence(self._node_comparison, verifier or self.verifier, tensors, outputs)
        except EvaluationError as error:  # A GPU runs layers that the evaluator does not, such as a library's plugins.
            warn(f"The network can't be checked node by node. {error}")
            return None

    @functools.cached_property
    def _node_comparison(self) -> NodeComparison:
        prepared = self._prepared
        return NodeComparison(prepared.module, prepared.traced, prepared.specs, prepared.partition)

    def default_tolerance(self, uses_tf32: bool) -> float:
        # Weights that the model itself has quantized add no error.
        quantized = quantized_types(self._prepared.module.graph, weight_only=self._rounds_weights)
        return max([self._rounding_tolerance(uses_tf32), *(QUANTIZED_TOLERANCES[dtype] for dtype in quantized)])

    def _rounding_tolerance(self, uses_tf32: bool) -> float:
        return max(TOLERANCES[lowest_precision(self._prepared.module.graph)], TF32_TOLERANCE if uses_tf32 else 0.0)


def run_lowered(lowered: LoweredModule, tensors: FlatInputs) -> list[torch.Tensor]:
    """Runs `lowered`. Its fallback ops compute without TF32, as they do in the eager reference."""
    with eager_reference(tensors, lowered) if isinstance(lowered.core, Program) else contextlib.nullcontext():
        return lowered.run_flat(tensors)


def assign(tensors: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    with torch.no_grad():
        for tensor, value in zip(tensors, values, strict=True):
            tensor.copy_(value)


def with_divergence(message: str, divergence: Divergence | None, *, is_described: bool = False) -> AccuracyError:
    error = AccuracyError(f"{message}\n{divergence}" if divergence and not is_described else message)
    error.divergence = divergence
    return error


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return relative_error(a, b) == 0

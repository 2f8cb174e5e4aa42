"""The last stage of lowering: chooses the calls on which the result is compared with eager PyTorch."""

import contextlib
import functools
import logging
import math
from collections.abc import Sequence

import torch

from fx2trt.accuracy.consecutive import ContinuingModel
from fx2trt.accuracy.divergence import Divergence
from fx2trt.accuracy.notes import Notes
from fx2trt.accuracy.self_check import record_self_check
from fx2trt.accuracy.sizes import EVALUATOR_BUDGET, Shapes, SizePlan, separates_equal_sizes, shapes_of
from fx2trt.accuracy.varied_inputs import filled, resized_to, scaled
from fx2trt.accuracy.verifier import Verifier
from fx2trt.errors import AccuracyError, EagerError, ExecutionError, Fx2TrtError, InputError, PathError
from fx2trt.lowering.call_comparison import CallComparison, assign, run_lowered, with_divergence
from fx2trt.lowering.inputs import ExampleInputs
from fx2trt.lowering.options import LoweringOptions
from fx2trt.lowering.pipeline import Prepared
from fx2trt.passes.eager import FlatInputs
from fx2trt.runtime import LoweredModule
from fx2trt.runtime.program import Program
from fx2trt.runtime.self_check import SelfCheck
from fx2trt.tracer import acc_ops
from fx2trt.tracer.eager.example import EagerRun, eager_reference
from fx2trt.tracer.eager.input_copies import copies_as_given
from fx2trt.tracer.ir.branches import other_path

_CANNOT_RUN = (torch.OutOfMemoryError, EagerError, InputError, ExecutionError)  # An error is not a wrong answer.
_INDEXING = (acc_ops.index, acc_ops.index_select)


class Verification:
    """Compares what was built from `prepared`, for `device`, with the model of `inputs`."""

    def __init__(
        self, inputs: ExampleInputs, prepared: Prepared, options: LoweringOptions, device: torch.device
    ) -> None:
        self._calls, self._prepared, self._options = inputs.calls, prepared, options
        self._is_on_gpu, self._notes = device.type == "cuda", Notes()
        self._comparison = CallComparison(
            inputs.example, prepared, options, device, self._notes, is_on_gpu=self._is_on_gpu
        )
        budget = None if self._is_on_gpu else EVALUATOR_BUDGET
        self._plan = SizePlan(prepared.traced, prepared.specs, list(map(shapes_of, inputs.calls)), budget)
        self.notes = self._notes.sentences
        """Sentences that say what `verify` checked, and what it left out."""

    @property
    def _verifier(self) -> Verifier:
        return self._comparison.verifier  # The first call may widen its tolerance.

    def verify(self, lowered: LoweredModule) -> float:
        """Returns the largest relative error of `lowered`, or raises AccuracyError. Its state is unchanged."""
        if not self._verifier.example.has_data:
            raise InputError("Example inputs without data can't be verified. Pass real tensors, or verify=False.")
        calls = [self._as_given(tensors) for tensors in self._calls]
        initial_state = [tensor.clone() for tensor in lowered.state]
        tensors = calls[0]
        try:
            try:
                count = self._verify_consecutive_calls(lowered, tensors)
            finally:
                assign(lowered.state, initial_state)
            for tensors in calls[1:]:
                self._comparison.verify(lowered, tensors, self._verifier.run_eagerly(tensors), is_generated=False)
        except PathError as error:
            if other_path(self._prepared.traced, tensors):
                raise
            raise AccuracyError(
                f"On an example of shapes {list(shapes_of(tensors))}, a condition on tensor values has another "
                "outcome in the engine than in PyTorch. If rounding changes it, name the layers before it in "
                "keep_fp32, or pass tf32=False.\n" + str(error).partition("\n")[2]
            ) from None
        sizes = self._verify_sizes(lowered, calls[0])
        checked = [f"{len(calls)} example call(s) as given", *[f"{count} consecutive calls"] * (count > 1)]
        if sizes:
            largest = max(sizes, key=lambda shapes: sum(map(math.prod, shapes)))
            checked.append(f"{len(sizes)} other size(s) up to {list(largest)}")
        judge = " with the compare function" if self._verifier.compare else ""
        self.notes.insert(0, f"Checked{judge}: {', '.join(checked)}.")
        return max(self._comparison.errors)

    def _as_given(self, tensors: FlatInputs) -> FlatInputs:
        """`tensors`, or separate copies if the model writes to memory that they share, which a call refuses."""
        for index in self._prepared.traced.signature.writes:
            if index < len(tensors):
                sharing = [x for x in tensors if x.untyped_storage() is tensors[index].untyped_storage()]
                if len(sharing) > 1 or (0 in tensors[index].stride() and not tensors[index].is_contiguous()):
                    self._notes.leave_out("inputs that share memory", "the model writes to them, so a call is refused")
                    return [tensor.detach().clone() for tensor in tensors]
        return tensors

    def _verify_consecutive_calls(self, lowered: LoweredModule, example: FlatInputs) -> int:
        """Verifies the example and the calls after it, which advances the state. Returns how many were verified."""
        signature, verifier = self._prepared.traced.signature, self._verifier
        model = ContinuingModel(verifier.example, copy_parameters=bool(signature.state))
        # Other values show a result that the model keeps from its first call.
        varied = example if _runs_python(lowered) else scaled(example)
        is_cheap = self._plan.is_cheap(shapes_of(example))
        calls = [example, varied, example] if is_cheap or signature.state else [example, example]
        outputs: Sequence[torch.Tensor] = ()
        for count, tensors in enumerate(calls):
            try:
                run = model.call(tensors, verifier)
                if count and (reason := other_path(self._prepared.traced, tensors, lowered.state)):
                    raise PathError(reason)  # The engine alone could miss that, by rounding.
                if count == 0 or signature.state or tensors is not calls[count - 1]:
                    outputs = run_lowered(lowered, tensors)
                if not self._comparison.verify(
                    lowered, tensors, run, outputs, model.repeat_last_call, is_generated=count > 0
                ):
                    return count
            except _CANNOT_RUN as error:
                if count == 0:
                    raise
                self._notes.leave_out(f"consecutive call {count + 1}", error)
                return count
            except AccuracyError as error:
                if count == 0:
                    raise
                raise with_divergence(
                    f"Consecutive call {count + 1} is wrong, although the first is right. The model may keep state "
                    f"that the lowered model doesn't. {error}",
                    error.divergence,
                    is_described=True,
                ) from None
            for index, value in zip(signature.writes, outputs[len(outputs) - len(signature.writes) :], strict=True):
                if index >= len(tensors):
                    assign([lowered.state[index - len(tensors)]], [value])
        return len(calls)

    def _verify_sizes(self, lowered: LoweredModule, example: FlatInputs) -> list[Shapes]:
        """Verifies generated inputs across each optimization profile. Returns the shapes that passed."""
        plan, attempted, passed = self._plan, [], []
        for shapes in [*plan.smallest, *([] if _runs_python(lowered) else plan.others())]:
            attempted.append(shapes)
            try:
                tensors, run = self._run_eagerly_at(example, shapes)
                if separates_equal_sizes(shapes_of(example), shapes):
                    self._require_valid_indices(tensors)
                if self._comparison.verify(
                    lowered, tensors, run, is_generated=True, is_smallest=shapes in plan.smallest
                ):
                    passed.append(shapes)
            except _CANNOT_RUN as error:
                if shapes in plan.smallest and not isinstance(error, EagerError | PathError):
                    raise
                self._notes.leave_out(f"the shapes {list(shapes)}", error)
        reason = "a tensor would take too much memory" if self._is_on_gpu else "they exceed the evaluator's budget"
        if _runs_python(lowered):
            reason = "the model runs Python code, whose loops might not end on generated inputs"
        for shapes in plan.largest:
            if shapes not in (*attempted, *map(shapes_of, self._calls)):
                self._notes.leave_out(f"the largest shapes, {list(shapes)}", reason, logging.INFO)
        return passed

    def _run_eagerly_at(self, example: FlatInputs, shapes: Shapes) -> tuple[FlatInputs, EagerRun]:
        """Runs the model on the example, cut or repeated to `shapes`. Raises EagerError if it accepts no such input."""
        tensors = resized_to(example, shapes)
        # Integers may be indices or lengths that the new shapes have put out of range, or that must equal a size.
        sizes = {size for shape in shapes for size in shape[1:]} if self._prepared.traced.signature.value_checks else ()
        for fill in (0, 1, *sorted(sizes)):
            with contextlib.suppress(EagerError, PathError):
                return tensors, self._run_eagerly_on_path(tensors)
            tensors = filled(tensors, fill)
        return tensors, self._run_eagerly_on_path(tensors)

    def _run_eagerly_on_path(self, tensors: FlatInputs) -> EagerRun:
        run = self._verifier.run_eagerly(tensors)
        if reason := other_path(self._prepared.traced, tensors):
            raise PathError(reason)
        return run

    def _require_valid_indices(self, tensors: FlatInputs) -> None:
        """Raises PathError if the trace indexes out of range where the model does not.

        transformers skips a mask of all ones in eager, even one with too few rows, but its trace reads every mask.
        """
        traced = self._prepared.traced
        if not any(node.target in _INDEXING for node in traced.graph.nodes):
            return
        inputs = copies_as_given([*tensors, *traced.state])
        try:
            with eager_reference(inputs, traced):
                traced.signature.call(traced.forward, inputs)
        except IndexError as error:
            raise PathError(str(error)) from None

    def self_check(self, lowered: LoweredModule) -> SelfCheck | str:
        """The check that an archive of the verified model stores, or the reason why there is none."""
        choice = self._options.run.self_check_inputs
        if choice is None:
            return "it was lowered with self_check_inputs=None"
        if _runs_python(lowered):
            # No archive can store it, and a loop in it might never end on generated inputs.
            return "it runs Python code"
        if self._verifier.compare and max(self._comparison.errors) > self._verifier.tolerance:
            return "only its compare function accepts its results, and an archive can't store a function"
        # Fallback ops follow the TF32 settings of whichever process loads the model.
        uses_tf32 = self._options.build.tf32 or isinstance(lowered.core, Program)
        gpu_tolerance = max(self._verifier.tolerance, self._comparison.default_tolerance(uses_tf32))
        try:
            accepts = functools.partial(self._is_within_data_ranges, lowered)
            return record_self_check(self._verifier, gpu_tolerance, choice == "example", accepts)
        except (Fx2TrtError, RuntimeError) as error:  # The lowering has succeeded, and must not fail for this extra.
            return f"recording it failed: {str(error).removesuffix('.')}"

    def _is_within_data_ranges(self, lowered: LoweredModule, tensors: FlatInputs) -> bool:
        """Generated values may select more rows than a bound that the user has stated for real ones."""
        try:
            return not self._prepared.partition.data_ranges.limits or bool(run_lowered(lowered, tensors))
        except InputError:
            return False

    def find_divergence(self, tensors: FlatInputs, outputs: Sequence[torch.Tensor] | None) -> Divergence | None:
        """The first node that differs from PyTorch on `tensors`. `outputs` are the engine's, if it has run."""
        return self._comparison.find_divergence(tensors, outputs)


def _runs_python(lowered: LoweredModule) -> bool:
    return isinstance(lowered.core, Program) and any(map(lowered.core.runs_python, lowered.core.steps))

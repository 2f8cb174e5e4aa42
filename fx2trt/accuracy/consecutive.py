"""Calls one eager model several times in a row, as a user would, so that each call sees what earlier ones left."""

import contextlib
import copy
from collections.abc import Sequence

import torch

from fx2trt.accuracy.verifier import Verifier
from fx2trt.tracer.eager.example import EagerRun, Example, set_eval
from fx2trt.tracer.eager.input_copies import copies_as_given
from fx2trt.tracer.eager.matmul_reuse import matmul_cache
from fx2trt.tracer.eager.model_copy import independent_copy
from fx2trt.tracer.eager.shared_weights import SharedWrite, is_worth_sharing, refusing_writes


class ContinuingModel:
    """A copy of the example's model that keeps its state from call to call."""

    def __init__(self, example: Example, copy_parameters: bool) -> None:
        self._is_guarded = copy_parameters and is_worth_sharing(example.model)
        self._original, self._copy_parameters = example, copy_parameters and not self._is_guarded
        # Calls repeat the example, so a CPU need not compute the matmuls of a model without state each time.
        repeats_matmuls = not copy_parameters and all(tensor.is_cpu for tensor in example.tensors)
        self._reusing = matmul_cache(example.model) if repeats_matmuls else contextlib.nullcontext
        self._history: list[tuple[Sequence[torch.Tensor], Verifier]] = []
        self._restart()

    def call(self, tensors: Sequence[torch.Tensor], verifier: Verifier) -> EagerRun:
        """Makes the next call, breaking ties as `verifier` does. Later calls may overwrite the result."""
        self._history.append((tensors, verifier))
        guard = refusing_writes(self._original.model) if self._is_guarded else contextlib.nullcontext()
        try:
            with self._reusing(), guard, verifier.breaking_ties():
                return self._example.run_in_place(copies_as_given(tensors))
        except SharedWrite:
            self._is_guarded, self._copy_parameters = False, True
            return self.repeat_last_call(verifier)

    def repeat_last_call(self, verifier: Verifier) -> EagerRun:
        """Takes back the last call, and makes it again with `verifier`."""
        *earlier, (tensors, _) = self._history
        self._restart()
        for call in earlier:
            self.call(*call)
        return self.call(tensors, verifier)

    def _restart(self) -> None:
        self._history = []
        self._example = copy.copy(self._original)
        self._example.model = independent_copy(self._original.model, copy_parameters=self._copy_parameters)
        set_eval(self._example.model)

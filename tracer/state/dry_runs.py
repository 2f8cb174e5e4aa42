"""Proves that two calls of a large model give the same results, without computing their matmuls."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from fx2trt.tracer.eager.attributes import Path, values_in
from fx2trt.tracer.eager.example import Example
from fx2trt.tracer.eager.matmul_reuse import is_large, skip_repeated_matmuls
from fx2trt.tracer.eager.reference import is_dense
from fx2trt.tracer.ir.graph_utils import calls_in, is_builtin
from fx2trt.tracer.ir.module import AccModule
from fx2trt.tracer.state.data_flow import INPUT, DataFlow, Formula, MemoryReads


class DryRuns:
    """Tensors are equal if the same ops compute them from the same inputs and weights, whatever their values are."""

    def __init__(self, example: Example, held: Mapping[Path, Tensor]) -> None:
        self._example, self._flow = example, DataFlow()
        self._flow.has_true_values, self._flow.may_read_inputs = False, True
        for path, tensor in held.items():
            self._flow.label(tensor, Formula(hash(path)))

    @classmethod
    def of(cls, example: Example, module: AccModule) -> "DryRuns | None":
        """Returns None if the model is too small to gain from them, or does something that they might not see."""
        has_state = example.carrier or module.signature.state
        if has_state or module.signature.value_checks or not is_large(example.model):
            return None
        held = {path: value for path, value in values_in(example.model).items() if isinstance(value, Tensor)}
        is_plain = all(map(is_builtin, calls_in(module.graph))) and all(map(is_dense, held.values()))
        return cls(example, held) if is_plain else None

    @contextlib.contextmanager
    def on(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        """The context for calls on `inputs`. It raises NeedsValues if the model reads the result of a matmul."""
        flow, example = self._flow, self._example
        for index, tensor in enumerate(inputs):
            flow.label(tensor, Formula(hash((INPUT, index)), frozenset([INPUT])))
        with skip_repeated_matmuls(example.model, example.known_matmuls), flow.active(), MemoryReads(flow):
            yield

    def are_equal(self, first: Tensor, second: Tensor) -> bool:
        is_comparable = is_dense(first) and is_dense(second) and not self._flow.has_meaningless_shapes
        return is_comparable and self._flow.formula_of(first) == self._flow.formula_of(second)

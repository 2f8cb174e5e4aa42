"""Follows tensors through an eager call, to learn how each is computed regardless of the values in the example."""

import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fx2trt.tracer.eager.matmul_reuse import MATMULS
from fx2trt.tracer.eager.reference import is_dense
from fx2trt.tracer.eager.shared_weights import SharedWrite, written_by
from fx2trt.tracer.ir.graph_utils import leaves, tensors_in
from fx2trt.tracer.registry import aten
from fx2trt.tracer.torch_compat.api import OpOverload
from fx2trt.tracer.torch_compat.eager_mode import EagerMode, is_in_subgraph

INPUT = "input"
"""The source that stands for the arguments of a call, and for the random numbers that it draws."""

_ZEROS = (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)


class Formula(NamedTuple):
    """How a tensor was computed."""

    digest: int
    """It is equal for tensors that the same ops computed from the same sources."""
    sources: frozenset[Any] = frozenset()
    """INPUT, and the paths of the state tensors that were read."""
    follows_matmul: bool = False
    """Whether the values are meaningless in a run that skips matmuls."""


ZEROS = Formula(hash("zeros"))


class NeedsValues(BaseException):
    """The model reads the values of a tensor in Python, in a run that computes meaningless ones."""


class DataFlow(EagerMode):
    """Keeps a Formula for each storage, so that views and `.data` need no handling of their own."""

    def __init__(self) -> None:
        super().__init__()
        self.formulas: weakref.WeakKeyDictionary[Any, Formula] = weakref.WeakKeyDictionary()
        self.shared: Collection[Any] = ()
        self.has_true_values = True
        self.may_read_inputs = False
        """Whether a run without true values goes on after a read that no matmul has affected, as of a padding mask."""
        self.has_meaningless_shapes = False
        """Whether a shape depends on the result of a matmul, which matters in a run that skips them."""
        self.call_number = 0
        self.read_in_python: set[Any] = set()
        """The sources of the tensors that became Python numbers."""
        self.is_random = False
        self.has_branches = False
        """Whether some code may not have run, as in `torch.cond`."""

    def label(self, tensor: Tensor, formula: Formula) -> None:
        if is_dense(tensor):
            self.formulas[tensor.untyped_storage()] = formula

    def stored(self, tensor: Tensor) -> Formula:
        """The formula of the whole storage of `tensor`. One that no op has made is identified by its values."""
        if not is_dense(tensor):
            return Formula(0)
        if (storage := tensor.untyped_storage()) not in self.formulas:
            has_values = not (tensor.is_meta or tensor.is_quantized)
            values = tensor.detach().cpu().to(torch.cdouble).resolve_conj().resolve_neg() if has_values else None
            self.formulas[storage] = Formula(0 if values is None else hash(values.numpy().tobytes()))
        return self.formulas[storage]

    def formula_of(self, tensor: Tensor) -> Formula:
        stored = self.stored(tensor)
        return Formula(hash((stored.digest, _layout(tensor))), stored.sources, stored.follows_matmul)

    def note_read(self, sources: frozenset[Any], follows_matmul: bool) -> None:
        needs_values = (follows_matmul or sources - {INPUT}) if self.may_read_inputs else sources
        if needs_values and not self.has_true_values:
            raise NeedsValues
        self.read_in_python |= sources

    def call(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        self.has_branches |= is_in_subgraph()
        given = leaves((args, kwargs))
        tensors = [x for x in given if isinstance(x, Tensor)]
        formulas = [self.formula_of(tensor) for tensor in tensors]
        sources = frozenset[Any]().union(*(formula.sources for formula in formulas))
        follows_matmul = op in MATMULS or any(formula.follows_matmul for formula in formulas)
        written = written_by(op, args, kwargs)
        if any(x.untyped_storage() in self.shared for x in written):
            raise SharedWrite
        if torch.Tag.data_dependent_output in op.tags:
            self.note_read(sources, follows_matmul)
        if follows_matmul and torch.Tag.dynamic_output_shape in op.tags:
            has_mask = any(x.dtype in (torch.bool, torch.uint8) for x in tensors[1:])
            self.has_meaningless_shapes |= op is not aten.index.Tensor or has_mask
        result = op(*args, **kwargs)

        others = [None if isinstance(x, Tensor | torch.Generator) else repr(x) for x in given]
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name():
            self.is_random = True
            sources, others = sources | {INPUT}, [*others, str(self.call_number)]
        digest = hash((op, *others, *(formula.digest for formula in formulas)))
        storages = [x.untyped_storage() for x in tensors if is_dense(x)]
        created = [x for x in tensors_in(result) if is_dense(x) and x.untyped_storage() not in storages]
        for index, tensor in enumerate([*written, *created]):
            if op is aten.clone.default and _layout(tensor) == _layout(args[0]):
                self.label(tensor, self.stored(args[0]))
            else:
                self.label(tensor, ZEROS if op in _ZEROS else Formula(hash((digest, index)), sources, follows_matmul))
        return result


class MemoryReads(TorchFunctionMode):
    """Tells `flow` of the reads that take a tensor's values without calling an op."""

    def __init__(self, flow: DataFlow) -> None:
        super().__init__()
        self._flow = flow

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and is_dense(args[0]):
            formula = self._flow.formulas.get(args[0].untyped_storage(), ZEROS)
            self._flow.note_read(formula.sources, formula.follows_matmul)
        return func(*args, **(kwargs or {}))


def _layout(tensor: Tensor) -> Any:
    if not is_dense(tensor):
        return None
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return tensor.dtype, tensor.shape, tensor.storage_offset(), tensor.is_conj(), tensor.is_neg(), *strides

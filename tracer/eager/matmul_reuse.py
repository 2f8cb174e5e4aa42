"""Speeds up the eager trial runs of a large model by skipping or caching repeated matmuls and convolutions."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from fx2trt.tracer.eager.reference import is_dense
from fx2trt.tracer.eager.shared_weights import written_by
from fx2trt.tracer.ir.graph_utils import leaves, tensors_in
from fx2trt.tracer.registry import aten
from fx2trt.tracer.torch_compat.api import OpOverload
from fx2trt.tracer.torch_compat.eager_mode import EagerMode

MATMULS = {
    aten.addmm.default,
    aten.bmm.default,
    aten.convolution.default,
    aten.mm.default,
    aten._native_multi_head_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._transformer_encoder_layer_fwd.default,
}
_MIN_PARAMETERS = 1_000_000
"""In a model with fewer parameters, intercepting each op costs more than it saves."""
_MAX_CACHE_BYTES = 1 << 28


def skip_repeated_matmuls(
    model: nn.Module, known: dict[Any, Any] | None = None
) -> contextlib.AbstractContextManager[Any]:
    """Skips repeated matmuls in a run that only checks that kernels accept their arguments. Values are meaningless.

    `known` collects the calls, so that runs which share it skip those of one another too.
    """
    return _SkipRepeatsMode({} if known is None else known).active() if is_large(model) else contextlib.nullcontext()


def reuse_matmuls(model: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Caches matmul results across runs of `model` and of its graph on the same inputs. Values are unaffected."""
    return matmul_cache(model)()


def matmul_cache(model: nn.Module) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """Like `reuse_matmuls`, for runs in separate blocks: each context that it makes has the same cache."""
    return _MatmulCacheMode(model).active if is_large(model) else contextlib.nullcontext


def is_large(model: nn.Module) -> bool:
    return sum(parameter.numel() for parameter in model.parameters()) >= _MIN_PARAMETERS


def _call_key(op: OpOverload, arguments: Any) -> tuple[Any, ...] | None:
    """A key of everything about a matmul call except its tensors' values, or None for any other op."""
    if op not in MATMULS or not all(map(is_dense, tensors_in(arguments))):
        return None
    return op, *((x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else x for x in leaves(arguments))


def _for_tensors(function: Any, value: Any) -> Any:
    return map_aggregate(value, lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf)


def _allocator_for(like: Tensor) -> functools.partial[Tensor]:
    return functools.partial(torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device=like.device)


def _by_first_row(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Computes a linear layer for one row and repeats that, since the kernel checks nothing about the others."""
    if op in (aten.mm.default, aten.addmm.default):
        *bias, rows, weight = args
        if rows.ndim == 2 and len(rows) > 1 and all(each.ndim == 1 for each in bias):
            return op(*bias, rows[:1], weight, **kwargs).repeat(len(rows), 1)
    return op(*args, **kwargs)


class _SkipRepeatsMode(EagerMode):
    """Returns zeros for a matmul that has already run with the same shapes, strides, dtypes and options."""

    def __init__(self, known: dict[Any, Any]) -> None:
        super().__init__()
        self._results = known

    def call(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        key = _call_key(op, (args, kwargs))
        if key in self._results:
            return map_aggregate(self._results[key], lambda x: x().zero_() if isinstance(x, functools.partial) else x)
        result = op(*args, **kwargs) if key is None else _by_first_row(op, args, kwargs)
        if key is not None:
            self._results[key] = _for_tensors(_allocator_for, result)
        return result


class _MatmulCacheMode(EagerMode):
    """Computes a matmul only once for the same weights and equal operands."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._weights = {x.untyped_storage().data_ptr() for x in model.parameters() if is_dense(x)}
        self._seen: defaultdict[Any, list[tuple[list[Tensor], Any]]] = defaultdict(list)
        self._bytes_left = _MAX_CACHE_BYTES

    def call(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(x.untyped_storage().data_ptr() in self._weights for x in written_by(op, args, kwargs)):
            self._seen.clear()
        key = _call_key(op, (args, kwargs))
        tensors = tensors_in((args, kwargs)) if key else []
        addresses = tuple(x.data_ptr() if x.untyped_storage().data_ptr() in self._weights else None for x in tensors)
        if not any(addresses):
            return op(*args, **kwargs)
        operands = [x for x, address in zip(tensors, addresses, strict=True) if address is None]
        for earlier, result in self._seen[key, addresses]:
            if all(map(torch.equal, earlier, operands)):
                return _for_tensors(Tensor.clone, result)
        result = op(*args, **kwargs)
        self._bytes_left -= sum(x.nbytes for x in tensors_in((operands, result)))
        if self._bytes_left > 0:
            self._seen[key, addresses].append(_for_tensors(Tensor.clone, (operands, result)))
        return result

"""Graph optimization passes that preserve results. The passes that lower precision are in `precision/`."""

import functools
from collections.abc import Callable

from fx2trt.passes.batch_linears import batch_linears
from fx2trt.passes.causal_mask import drop_constant_masks
from fx2trt.passes.constant_folding import fold_constants
from fx2trt.passes.counts_from_shapes import read_counts_from_shapes
from fx2trt.passes.cse import eliminate_common_subexpressions
from fx2trt.passes.delay_transposes import delay_transposes
from fx2trt.passes.float64_sinusoids import narrow_sinusoids
from fx2trt.passes.fold_batch_norm import fold_batch_norms
from fx2trt.passes.fuse_gelu import fuse_gelus
from fx2trt.passes.fuse_qkv import fuse_qkv_projections
from fx2trt.passes.kv_cache.grouped_heads import drop_repeated_heads
from fx2trt.passes.kv_cache.updates import rewrite_cache_writes
from fx2trt.passes.legalize_float64 import narrow_scalar_doubles, truncate_doubles
from fx2trt.passes.legalize_small_ints import widen_small_integers
from fx2trt.passes.limit_nms import limit_nms
from fx2trt.passes.mask_indices import mask_checked_indices
from fx2trt.passes.merge_concatenations import merge_concatenations
from fx2trt.passes.merge_reshapes import merge_reshape_chains
from fx2trt.passes.prequantized.rewrite import keep_weights_quantized
from fx2trt.passes.quantized_tensors import resolve_quantized_tensors
from fx2trt.passes.shrink_masks import shrink_masks
from fx2trt.passes.slice_writes import merge_slice_writes
from fx2trt.tracer.ir.graph_utils import remove_dead_code
from fx2trt.tracer.ir.module import AccModule

__all__ = [
    "fold_batch_norms",
    "fold_constants",
    "narrow_scalar_doubles",
    "optimize",
    "optimize_single_engine",
    "truncate_doubles",
    "widen_small_integers",
]


def optimize(
    module: AccModule, *, truncate_double: bool = False, kv_caches: bool = False, quantizes: bool = False
) -> None:
    """Applies the passes to `module`, in place. Only `truncate_double` changes results, by rounding.

    `kv_caches` adds checks to the module's signature, which only a LoweredModule reads. `quantizes` says that the
    weights will be quantized afterwards.
    """
    doubles = (truncate_doubles,) if truncate_double else (narrow_scalar_doubles, narrow_sinusoids)
    folds = (fold_constants, fold_batch_norms, drop_constant_masks)
    fuse_qkv: Callable[[AccModule], None] = functools.partial(fuse_qkv_projections, quantizes=quantizes)
    merges = (merge_reshape_chains, fuse_gelus, fuse_qkv)
    for rewrite in (
        resolve_quantized_tensors,
        read_counts_from_shapes,
        eliminate_common_subexpressions,
        keep_weights_quantized,
        limit_nms,
        *folds,
        *merges,
        *((rewrite_cache_writes, drop_repeated_heads) if kv_caches else ()),
        merge_slice_writes,
        merge_concatenations,
        mask_checked_indices,
        *doubles,
        widen_small_integers,
    ):
        rewrite(module)
        remove_dead_code(module.graph)
    module.recompile()


def optimize_single_engine(module: AccModule, *, quantizes: bool = False) -> None:
    """Applies the passes that need a graph without fallback.

    They could change which tensors pass between a split model's engines, and then its older state dicts would not fit.
    """
    shrink_masks(module)
    delay_transposes(module)
    if not quantizes:  # Only matrices are quantized, not stacks of them.
        batch_linears(module)
    remove_dead_code(module.graph)
    module.recompile()

"""Rewrites of a traced graph that leave its results as they are."""

from fx2trt.passes.batch_norm import fold_batch_norms
from fx2trt.passes.constants import fold_constants
from fx2trt.tracer.acc_module import AccModule
from fx2trt.tracer.graphs import remove_dead_code

__all__ = ["fold_batch_norms", "fold_constants", "optimize"]


def optimize(module: AccModule) -> None:
    """Applies every pass to `module`, in place."""
    for rewrite in (fold_constants, fold_batch_norms):
        rewrite(module)
        remove_dead_code(module.graph)
    module.recompile()

"""Replacements to trace for torch functions in which export would specialize a size or lose information."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F

from fx2trt.tracer import acc_ops
from fx2trt.tracer.decompositions import calculus, grids, lengths, losses, norms, quantization, statistics
from fx2trt.tracer.decompositions.ranges import dynamic_linspace
from fx2trt.tracer.mappings import PRESERVED_TARGETS
from fx2trt.tracer.registry import SUBSTITUTES, Function, Hide, aten
from fx2trt.tracer.torch_compat.api import expression_of
from fx2trt.tracer.torch_compat.layout_guards import note_stride_read


def _softsign(hide: Hide, input: torch.Tensor) -> Any:
    """Keeps `F.softsign` as one node. It is written in Python, so it has no ATen op to match."""
    return hide(acc_ops.softsign, {"input": input})


def _normalize(
    hide: Hide, input: torch.Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: Any = None
) -> Any:
    """Keeps `F.normalize` as one node if a user has registered a converter for its acc_op."""
    is_kept = out is None and any(acc_ops.normalize in targets for targets in PRESERVED_TARGETS)
    return hide(acc_ops.normalize, {"input": input, "p": p, "dim": dim, "eps": eps, "out": None}) if is_kept else None


def _linspace(
    hide: Hide, start: Any, end: Any, steps: Any, *, dtype: Any = None, device: Any = None, **others: Any
) -> torch.Tensor | None:
    """Traces `torch.linspace` with dynamic `steps`, which the plain int in its schema would specialize."""
    is_float = dtype.is_floating_point if dtype else not torch.result_type(start, end).is_complex
    if isinstance(steps, torch.SymInt) and others.get("out") is None and is_float:
        return dynamic_linspace(start, end, steps, dtype=dtype, device=device)
    return None


def _max_pool1d(hide: Hide, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Traces `max_pool1d` with a dynamic length, which its kernel would specialize."""
    if isinstance(input.shape[-1], int):
        return None
    whole = _global_pool(F.adaptive_max_pool1d, 1)(hide, input, *args, **kwargs)
    given = inspect.signature(acc_ops.max_pool1d).parameters
    keywords = {**dict(zip(given, (input, *args), strict=False)), **kwargs}
    return hide(acc_ops.max_pool1d, keywords) if whole is None else whole


def _global_pool(adaptive: Function, spatial: int) -> Function:
    """Traces global pooling such as `avg_pool2d(x, x.shape[2:])`, whose schema would specialize the kernel size."""

    def substitute(
        hide: Hide,
        input: torch.Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        *rest: Any,
        **others: Any,
    ) -> Any:
        kernel = kernel_size if isinstance(kernel_size, list | tuple) else [kernel_size] * spatial
        is_global = list(map(expression_of, kernel)) == list(map(expression_of, input.shape[-spatial:]))
        is_dynamic = any(isinstance(size, torch.SymInt) for size in kernel)
        is_plain = not (padding or rest or others.get("divisor_override")) and others.get("dilation", 1) == 1
        return adaptive(input, 1) if is_global and is_dynamic and is_plain else None

    return substitute


def _affine_grid(hide: Hide, theta: torch.Tensor, size: Any, align_corners: bool | None = None) -> Any:
    """Traces `F.affine_grid` with dynamic sizes, which torch's meta kernel would specialize."""
    is_dynamic = any(isinstance(length, torch.SymInt) for length in size[2:])
    return grids.affine_grid(theta, size, align_corners) if is_dynamic else None


def _take_along_dim(input: torch.Tensor, indices: torch.Tensor, dim: int | None = None) -> torch.Tensor | None:
    """Traces `take_along_dim` with dynamic sizes, which torch's implementation would specialize."""
    if dim is None or all(isinstance(size, int) for size in (*input.shape, *indices.shape)):
        return None
    length = input.shape[dim]
    input, indices = input.movedim(dim, -1), indices.movedim(dim, -1)
    rows = torch.broadcast_shapes(input.shape[:-1], indices.shape[:-1])
    return input.expand(*rows, -1).gather(-1, indices.expand(*rows, -1) % length).movedim(-1, dim)


def _dropout(
    input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, train: bool = True
) -> torch.Tensor | None:
    """Returns `input` itself if dropout is off. Torch 2.11 traces a copy, and so loses a later write to it."""
    return None if training and train and p else input


def _deepcopy(input: torch.Tensor, memo: dict[Any, Any]) -> Any:
    """Traces `copy.deepcopy` of a tensor, as in a cache, for which torch would read the memory of a fake one."""
    storage = input.untyped_storage()
    if memo.setdefault(("storage", id(storage)), (storage, input))[1] is not input:
        return None  # The two copies would have to share memory too.
    return input.clone()


def _cudnn_sampler(hide: Hide, input: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
    """Traces `cudnn_grid_sampler`, which has no meta kernel, as `F.grid_sample`."""
    return F.grid_sample(input, grid, align_corners=True)


def _inlined(function: Function) -> Function:
    """Makes a substitute from a function that is plain torch code and needs no `Hide`."""
    return lambda hide, *args, out=None, **kwargs: function(*args, **kwargs) if out is None else None


SUBSTITUTES.update(
    {
        F.softsign: _softsign,
        F.normalize: _normalize,
        torch.linspace: _linspace,
        F.affine_grid: _affine_grid,
        F.instance_norm: _inlined(norms.instance_norm),
        F.nll_loss: _inlined(losses.nll_loss),
        F.cross_entropy: _inlined(losses.cross_entropy),
        **dict.fromkeys(
            (torch.cudnn_grid_sampler, aten.cudnn_grid_sampler, aten.cudnn_grid_sampler.default), _cudnn_sampler
        ),
        **dict.fromkeys((torch.take_along_dim, torch.Tensor.take_along_dim), _inlined(_take_along_dim)),
        **dict.fromkeys((F.dropout, torch.dropout, aten.dropout.default), _inlined(_dropout)),
        torch.Tensor.__deepcopy__: _inlined(_deepcopy),
        F.max_pool1d: _max_pool1d,
        torch.max_pool1d: _max_pool1d,
        F.avg_pool1d: _global_pool(F.adaptive_avg_pool1d, 1),
        F.avg_pool2d: _global_pool(F.adaptive_avg_pool2d, 2),
        F.avg_pool3d: _global_pool(F.adaptive_avg_pool3d, 3),
        F.max_pool2d: _global_pool(F.adaptive_max_pool2d, 2),
        F.max_pool3d: _global_pool(F.adaptive_max_pool3d, 3),
        **dict.fromkeys(
            (torch.Tensor.stride, torch.Tensor.storage_offset, torch.Tensor.is_contiguous),
            _inlined(note_stride_read),
        ),
        **quantization.SUBSTITUTES,
        **{function: _inlined(code) for function, code in lengths.FUNCTIONS.items()},
        torch.gradient: _inlined(calculus.gradient),
        **dict.fromkeys((torch.quantile, torch.Tensor.quantile), _inlined(statistics.quantile)),
        **dict.fromkeys((torch.nanquantile, torch.Tensor.nanquantile), _inlined(statistics.nanquantile)),
        **dict.fromkeys((torch.cov, torch.Tensor.cov), _inlined(statistics.cov)),
        **dict.fromkeys((torch.corrcoef, torch.Tensor.corrcoef), _inlined(statistics.corrcoef)),
    }
)

"""Linear systems and determinants. An engine can't raise, so a singular matrix gives infinities or NaN."""

from typing import Any

import torch
from torch import Tensor

from fx2trt.tracer.registry import acc_op, aten, decomposes


@acc_op()
def solve(*, input: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """The solution of `input @ x = other`, for batches of one shape, and LAPACK's `info`."""
    result, info = torch.linalg.solve_ex(input, other)
    return result, info


@acc_op(aten.linalg_det, renamed={"A": "input"})
def det(*, input: Tensor) -> Tensor:
    return torch.det(input)


@acc_op(aten.linalg_slogdet, renamed={"A": "input"})
def slogdet(*, input: Tensor) -> tuple[Tensor, Tensor]:
    sign, logarithm = torch.slogdet(input)
    return sign, logarithm


@acc_op()
def cholesky(*, input: Tensor) -> Tensor:
    """The lower factor, from the lower triangle."""
    factor: Tensor = torch.linalg.cholesky_ex(input)[0]
    return factor


def _solve(matrix: Tensor, sides: Tensor, left: bool = True) -> Tensor:
    if not left:
        return _solve(matrix.mT, sides.mT).mT
    batch = torch.broadcast_shapes(matrix.shape[:-2], sides.shape[:-2])
    return solve(input=matrix.expand(*batch, -1, -1), other=sides.expand(*batch, -1, -1))[0]


def _identity_like(matrix: Tensor) -> Tensor:
    return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)


@decomposes(aten.linalg_inv_ex)
def _inverse(matrix: Tensor, *, check_errors: bool) -> tuple[Tensor, Tensor]:
    return solve(input=matrix, other=_identity_like(matrix).expand(matrix.shape))


@decomposes(aten.linalg_solve)
def _solve_for_matrices_or_vectors(matrix: Tensor, sides: Tensor, *, left: bool) -> Tensor:
    are_vectors = sides.ndim == 1 or (sides.ndim == matrix.ndim - 1 and sides.shape == matrix.shape[:-1])
    return _solve(matrix, sides.unsqueeze(-1)).squeeze(-1) if are_vectors else _solve(matrix, sides, left)


@decomposes(aten.linalg_solve_triangular)
def _solve_triangular(matrix: Tensor, sides: Tensor, *, upper: bool, left: bool, unitriangular: bool) -> Tensor:
    matrix = matrix.triu(int(unitriangular)) if upper else matrix.tril(-int(unitriangular))
    return _solve(matrix + _identity_like(matrix) if unitriangular else matrix, sides, left)


@decomposes(aten.linalg_cholesky)
def _cholesky(matrix: Tensor, *, upper: bool) -> Tensor:
    return cholesky(input=matrix.mT).mT if upper else cholesky(input=matrix)


@decomposes(aten.cholesky_solve)
def _cholesky_solve(sides: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = (factor.mT if upper else factor).tril()
    return _solve(lower.mT, _solve(lower, sides))


@decomposes(aten._linalg_det)
def _det_kernel(matrix: Tensor) -> tuple[Any, ...]:
    return det(input=matrix), None, None


@decomposes(aten._linalg_slogdet)
def _slogdet_kernel(matrix: Tensor) -> tuple[Any, ...]:
    return *slogdet(input=matrix), None, None

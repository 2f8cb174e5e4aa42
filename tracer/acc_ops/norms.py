"""Normalisation layers."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fx2trt.tracer.registry import NeedsFunctionalization, acc_op, aten, decomposes


@acc_op()
def batch_norm(
    *,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """With `training` it uses the batch's own statistics. It never updates the running ones."""
    statistics = (None, None) if training else (running_mean, running_var)
    return torch.batch_norm(input, weight, bias, *statistics, training, momentum, eps, True)


@decomposes(aten.batch_norm)
def _batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> Tensor:
    if training and running_mean is not None:
        raise NeedsFunctionalization("batch norm updates its running statistics")
    return batch_norm(
        input=input,
        running_mean=running_mean,
        running_var=running_var,
        weight=weight,
        bias=bias,
        training=training,
        momentum=momentum,
        eps=eps,
    )


@decomposes(aten._native_batch_norm_legit_no_training)
def _batch_norm_in_eval_mode(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, None, None]:
    return _batch_norm(input, weight, bias, mean, var, False, momentum, eps), None, None


@acc_op(aten.layer_norm)
def layer_norm(
    *,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return F.layer_norm(input, normalized_shape, weight, bias, eps)

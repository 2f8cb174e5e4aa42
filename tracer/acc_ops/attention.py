"""Attention."""

import torch.nn.functional as F
from torch import Tensor

from fx2trt.tracer.registry import acc_op, aten


@acc_op(aten.scaled_dot_product_attention)
def scaled_dot_product_attention(
    *,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )

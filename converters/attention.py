"""Converts scaled dot-product attention to TensorRT's attention layer where possible, else to matmuls and softmax."""

import math
from typing import Any

import torch

from fx2trt.backend import Feature, trt
from fx2trt.converters.builder import Builder
from fx2trt.converters.helpers.zeroed_rows import zero_rows
from fx2trt.converters.registry import FLOATS, tensorrt_converter
from fx2trt.converters.value import Operand, Value
from fx2trt.tracer import acc_ops


def _uses_dropout(*, dropout_p: float, **_: Any) -> str | None:
    return "attention applies dropout even in eval mode; pass dropout_p=0.0" if dropout_p else None


@tensorrt_converter(acc_ops.scaled_dot_product_attention, dtypes=FLOATS, unless=_uses_dropout)
def scaled_dot_product_attention(
    net: Builder,
    *,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None,
    dropout_p: float,
    is_causal: bool,
    scale: Operand | None,
    enable_gqa: bool,
) -> Value:
    rank = max(query.ndim, key.ndim, value.ndim)
    if scale is None:
        width = query.shape[-1]
        scale = max(width, 1) ** -0.5 if isinstance(width, int) else 1 / net.unary(trt.UnaryOperation.SQRT, width * 1.0)
    query, key, value = (net.tensor(part, rank=max(rank, 4)) for part in (query, key, value))
    mask = None if attn_mask is None else net.tensor(attn_mask, rank=query.ndim)
    if mask is not None and mask.dtype != torch.bool:
        mask = mask.to(query.dtype)

    is_fusible = _is_fusible(query, key, value)
    uses_layer = is_fusible and _fits_layer(query, key, mask)
    uses_layer = uses_layer and (is_causal or not _prefers_matmuls(net, query, key, mask))
    uses_layer = uses_layer and net.has(Feature.ATTENTION)
    # Releases without the V2 layer compute 16-bit causal attention incorrectly with 512 keys or more.
    # An explicit mask may select the same kernel, so those releases use matmuls and a softmax.
    uses_layer = uses_layer and (not is_causal or net.has(Feature.ATTENTION_V2))
    if is_causal and (mask is not None or not uses_layer):  # A causal layer ignores an explicit mask.
        mask, is_causal = _with_causal_mask(net, mask, query, key), False
    if uses_layer:
        result = _layer(net, _scaled(net, query, scale), key, value, mask, is_causal)
    else:
        if is_fusible:  # The builder fuses the matmuls only if it can prove that their dynamic sizes match.
            key = net.reshape(key, [query.shape[0], *key.shape[1:]])
            value = net.reshape(value, key.shape)
        result = _by_matmuls(net, query, key, value, mask, scale, enable_gqa)
    if attn_mask is not None and mask is not None and isinstance(attends := _has_unmasked_key(net, mask), Value):
        result = zero_rows(net, result, attends)
    return net.squeeze(result, *range(result.ndim - rank))


def _is_fusible(query: Value, key: Value, value: Value) -> bool:
    """Returns whether a fused kernel applies: rank 4, equal K and V shapes, static heads, no batch broadcasting."""
    if query.ndim != 4 or key.dims != value.dims or 0 in (*query.dims, *key.dims):
        return False
    heads, key_heads = query.dims[1], key.dims[1]
    return -1 not in (heads, key_heads, query.dims[3]) and heads % key_heads == 0 and query.dims[0] == key.dims[0]


def _fits_layer(query: Value, key: Value, mask: Value | None) -> bool:
    if query.is_scaled or key.is_scaled or query.dims[3] == 1:  # See `_scaled`.
        return False
    if key.is_kv_cache:  # For matmuls, the builder would copy it.
        return True
    # The layer converts a boolean mask to float at run time. Matmuls fuse too, and use the mask directly.
    return mask is None or mask.dtype != torch.bool or mask.constant is not None or query.dims[1] != key.dims[1]


def _prefers_matmuls(net: Builder, query: Value, key: Value, mask: Value | None) -> bool:
    """Both forms become one fused kernel, but only for matmuls does it write in the layout that the next op reads.

    Matmuls fuse only with 16-bit scores, which are too coarse in bfloat16, or once a large mask is added to them.
    """
    is_precise = query.dtype == torch.float16 and (mask is None or mask.dtype == torch.bool)
    return is_precise and query.dims[1] == key.dims[1] and not key.is_kv_cache and net.has(Feature.ATTENTION_MATMULS)


def _scaled(net: Builder, query: Value, scale: Operand) -> Value:
    """Scales the query by a vector of equal factors, which the builder does not fold into the attention layer.

    It folds a scalar, and crashes if the product has a second user, as after CSE when a query attends twice.
    """
    if isinstance(scale, Value):
        return query * scale
    factors = torch.full(query.dims[3:], scale, dtype=torch.float32)
    is_exact = torch.equal(factors.to(query.dtype).float(), factors)
    return (query * net.constant(factors.to(query.dtype) if is_exact else factors)).to(query.dtype)


def _layer(net: Builder, query: Value, key: Value, value: Value, mask: Value | None, is_causal: bool) -> Value:
    operands = (query.trt, key.trt, value.trt, trt.AttentionNormalizationOp.SOFTMAX)
    if net.has(Feature.ATTENTION_V2):
        kind = trt.CausalMaskKind.UPPER_LEFT if is_causal else trt.CausalMaskKind.NONE
        attention = net.layer(net.network.add_attention_v2(*operands, kind))
    else:
        attention = net.layer(net.network.add_attention(*operands, False))
    attention.decomposable = True  # Without it, float32 and unusual head sizes fail to build.
    if mask is not None:
        attention.mask = net.expand(mask, [*mask.shape[:2], query.shape[2], key.shape[2]]).trt
    return net.output(attention)


def _by_matmuls(
    net: Builder, query: Value, key: Value, value: Value, mask: Value | None, scale: Operand, enable_gqa: bool
) -> Value:
    if enable_gqa:
        heads = query.shape[-3]
        key, value = (net.take(part, -3, net.iota(heads) // (heads // part.shape[-3])) for part in (key, value))
    scores = _scores(net, query, key, scale) if mask is None else net.matmul(query * scale, key, transpose_b=True)
    if mask is not None:
        scores = net.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    return net.matmul(net.softmax(scores, -1).to(value.dtype), value)


def _scores(net: Builder, query: Value, key: Value, scale: Operand) -> Value:
    """Scales a 16-bit query by a power of two, and the scores by the rest, so that the fused kernel can apply both.

    Scaling the query by another factor takes a copy in float32. With a mask, this form adds more than it saves.
    """
    if query.dtype.itemsize != 2 or isinstance(scale, Value) or not 2**-14 <= scale <= 1:
        return net.matmul(query * scale, key, transpose_b=True)
    power = 2.0 ** math.floor(math.log2(scale))
    scores = net.matmul(query * power, key, transpose_b=True).to(torch.float32)
    return scores if power == scale else scores * (scale / power)


def _with_causal_mask(net: Builder, mask: Value | None, query: Value, key: Value) -> Value:
    causal = net.tensor(~(net.unsqueeze(net.iota(query.shape[-2]), 1) < net.iota(key.shape[-2])), rank=query.ndim)
    if mask is None:
        return causal
    return mask & causal if mask.dtype == torch.bool else net.where(causal, mask, -math.inf)


def _has_unmasked_key(net: Builder, mask: Value) -> Value | bool:
    """Returns whether each row has an unmasked key. For other rows, PyTorch returns zeros but softmax returns NaN."""
    if (known := mask.constant) is not None and (known if mask.dtype == torch.bool else known != -math.inf).any(
        -1
    ).all():
        return True
    visible = mask if mask.dtype == torch.bool else ~net.binary(trt.ElementWiseOperation.EQUAL, mask, -math.inf)
    return net.reduce(trt.ReduceOperation.MAX, visible, [-1], keepdim=True)

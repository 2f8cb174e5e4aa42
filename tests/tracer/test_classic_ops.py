"""The ops that Torch-TensorRT's FX front end converted keep their names and keywords."""

import inspect

import pytest

from fx2trt import CONVERTERS
from fx2trt.tracer import acc_ops

POOL = "input kernel_size stride padding"
OPS_BY_KEYWORDS = {
    "input": "abs acos asin atan ceil cos cosh exp floor log neg reciprocal sign sin sinh sqrt tan tanh sigmoid "
    "hardsigmoid softsign logical_not contiguous size numel dtype device max_full_reduce min_full_reduce",
    "input other": "add sub mul div floor_div trunc_div fmod maximum minimum eq ne gt lt logical_and logical_or "
    "logical_xor bitwise_and matmul",
    "input exponent": "pow",
    "input inplace": "relu selu",
    "input negative_slope inplace": "leaky_relu",
    "input alpha inplace": "elu",
    "input min_val max_val": "hardtanh",
    "input approximate": "gelu",
    "input dim dtype": "softmax cumsum",
    "input min max": "clamp",
    "input mask value": "masked_fill",
    "condition x y": "where",
    "input dim keepdim dtype": "sum prod mean",
    "input dim keepdim": "max_dim_reduce min_dim_reduce any",
    "input k dim largest sorted": "topk",
    "input weight bias": "linear",
    "equation operands": "einsum",
    "input weight bias stride padding dilation groups": "conv1d conv2d conv3d",
    "input weight bias stride padding output_padding groups dilation": "conv_transpose2d conv_transpose3d",
    f"{POOL} dilation ceil_mode return_indices": "max_pool1d max_pool2d max_pool3d",
    f"{POOL} ceil_mode count_include_pad": "avg_pool1d",
    f"{POOL} ceil_mode count_include_pad divisor_override": "avg_pool2d",
    "input output_size": "adaptive_avg_pool2d adaptive_avg_pool3d",
    "input running_mean running_var weight bias training momentum eps": "batch_norm",
    "input normalized_shape weight bias eps": "layer_norm",
    "input size scale_factor mode align_corners": "interpolate",
    "input pad mode value": "pad",
    "input start_dim end_dim": "flatten",
    "input dim": "squeeze unsqueeze",
    "input permutation": "permute",
    "input sizes": "expand",
    "input dims": "tile",
    "input size stride storage_offset": "as_strided",
    "tensors dim": "cat",
    "tensors": "tuple_construct",
    "input split_size dim": "split",
    "input chunks dim": "chunk",
    "input dim start stop step": "slice_tensor",
    "input idx": "getitem",
    "input size dtype device requires_grad": "new_ones new_empty",
    "input acc_out_ty": "reshape",
    "input acc_out_ty device": "to_dtype",
}


@pytest.mark.parametrize("keywords", OPS_BY_KEYWORDS)
def test_name_keywords_and_converter(keywords):
    for name in OPS_BY_KEYWORDS[keywords].split():
        op = getattr(acc_ops, name)
        assert op in CONVERTERS
        assert list(inspect.signature(op).parameters)[: len(keywords.split())] == keywords.split()

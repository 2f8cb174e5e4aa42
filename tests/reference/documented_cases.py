"""Cases for the modes that NVIDIA's parser never emits, so that the network is written here.

The expected value is what NVIDIA's documentation states, computed by another route than the
evaluator's. That is weaker evidence than a parsed case: a misreading could sit in both. Each case cites
the docstring in the bindings, unless it names another source.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

from fx2trt.backend import trt
from fx2trt.reference import EvaluationError, evaluate
from tests.reference.modes import modes_of
from tests.reference.networks import Net

CASES = {}


def documented(case):
    """Registers a function that fills a `Net` and gives pairs of an output and its expected value."""

    def run():
        torch.manual_seed(0)
        net = Net()
        outputs, expected = zip(*case(net), strict=True)
        results = net.run(*outputs)
        torch.testing.assert_close(results if len(outputs) > 1 else [results], expected)
        return modes_of(net.network)

    CASES[case.__name__] = run


@documented
def normalization_v1(net):
    """`add_normalization`: the scale is [1, C, 1, 1] for instance norm and [1, G, 1, 1] for group norm."""
    x = torch.randn(2, 6, 3, 4)
    data = net.input(x)
    scale, bias = torch.randn(2, 1, 1, 3, 4)
    yield net.normalization(data, scale, bias, 0b1100), F.layer_norm(x, (3, 4), scale[0, 0], bias[0, 0])
    scale, bias = torch.randn(2, 1, 6, 1, 1)
    expected = F.instance_norm(x, weight=scale.flatten(), bias=bias.flatten(), eps=0.1)
    yield net.normalization(data, scale, bias, 0b1100, epsilon=0.1), expected
    scale, bias = torch.randn(2, 1, 2, 1, 1)
    expected = F.group_norm(x, 2, scale.repeat_interleave(3), bias.repeat_interleave(3))
    yield net.normalization(data, scale, bias, 0b1100, num_groups=2), expected


@documented
def normalization_over_inner_axes(net):
    """`INormalizationLayer`: Y = (X - Mean(X, axes)) / Sqrt(Variance(X) + epsilon) * S + B."""
    x, (scale, bias) = torch.randn(2, 6, 3), torch.randn(2, 1, 6, 1)
    variance, mean = torch.var_mean(x, 1, correction=0, keepdim=True)
    for add in (net.normalization, net.normalization_v2):
        yield add(net.input(x), scale, bias, 0b010), (x - mean) / (variance + 1e-5).sqrt() * scale + bias


@documented
def attention(net):
    """`CausalMaskKind`: LOWER_RIGHT shows key j if j <= i + (s_kv - s_q). `IAttention`: key lengths."""
    q, k, v = torch.randn(2, 4, 3, 8), torch.randn(2, 4, 5, 8), torch.randn(2, 4, 5, 8)
    inputs = [net.input(x) for x in (q, k, v)]
    softmax, kinds = trt.AttentionNormalizationOp.SOFTMAX, trt.CausalMaskKind

    def expected(**options):
        return F.scaled_dot_product_attention(q, k, v, scale=1, **options)

    yield net.attention(*inputs, softmax, True), expected(is_causal=True)
    yield net.attention_v2(*inputs, softmax, kinds.LOWER_RIGHT), expected(attn_mask=causal_lower_right(3, 5))
    lengths = torch.tensor([2, 5], dtype=torch.int32)
    visible = torch.arange(5) < lengths.reshape(2, 1, 1, 1)
    yield (
        net.attention_v2(*inputs, softmax, kinds.NONE, key_value_lengths=lengths),
        expected(attn_mask=visible),
    )


@documented
def scale(net):
    """The operator reference: (input * scale + shift) ^ power, addressed from the channel axis on."""
    x = torch.rand(2, 3, 4, 5)
    shapes = {
        trt.ScaleMode.UNIFORM: (1,),
        trt.ScaleMode.CHANNEL: (3, 1, 1),
        trt.ScaleMode.ELEMENTWISE: (3, 4, 5),
    }
    for mode, shape in shapes.items():
        shift, factor, power = coefficients = torch.rand(3, *shape)
        yield (
            net.scale_nd(net.input(x), mode, *map(net.weights, coefficients), 1),
            (x * factor + shift) ** power,
        )


@documented
def activations(net):
    """`ActivationType`: the formulas of SCALED_TANH, SOFTPLUS and CLIP."""
    x, kinds = torch.randn(3, 4), trt.ActivationType
    formulas = {
        kinds.SCALED_TANH: lambda value: 0.5 * math.tanh(2 * value),
        kinds.SOFTPLUS: lambda value: 0.5 * math.log(math.exp(2 * value) + 1),
        kinds.CLIP: lambda value: max(0.5, min(2, value)),
    }
    for kind, formula in formulas.items():
        yield net.activation(net.input(x), kind, alpha=0.5, beta=2), x.clone().apply_(formula)


@documented
def padding(net):
    """`IPaddingLayer`: negative padding trims the edge."""
    x = net.input(torch.tensor([[[[1.0, 2, 3], [4, 5, 6]]]]))
    yield net.padding_nd(x, (1, -1), (0, 2)), torch.tensor([[[[0.0, 0, 0, 0], [2, 3, 0, 0], [5, 6, 0, 0]]]])


@documented
def blended_pooling(net):
    """`IPoolingLayer`: (1 - blendFactor) * maxPool + blendFactor * avgPool."""
    x = torch.randn(1, 2, 5, 6)
    pooled = net.pooling_nd(net.input(x), trt.PoolingType.MAX_AVERAGE_BLEND, (2, 3), blend_factor=0.25)
    yield pooled, 0.75 * F.max_pool2d(x, (2, 3), 1) + 0.25 * F.avg_pool2d(x, (2, 3), 1)


@documented
def convolution_rounded_up(net):
    """NvInfer.h, `PaddingMode`: EXPLICIT_ROUND_UP gives ceil((M - DK) / S) + 1 outputs."""
    x, kernel = net.input(torch.ones(1, 1, 3, 5)), net.weights(torch.ones(2, 2))
    options = {"stride_nd": (2, 2), "padding_mode": trt.PaddingMode.EXPLICIT_ROUND_UP}
    yield net.convolution_nd(x, 1, (2, 2), kernel, **options), torch.tensor([[[[4.0, 4, 2], [2, 2, 1]]]])


@documented
def slices(net):
    """`ISliceLayer`: its two worked examples."""
    x = net.input(torch.tensor([[0.0, 2, 4], [1, 3, 5]]))
    yield net.slice(x, (1, 0), (1, 2), (1, 2)), torch.tensor([[1.0, 5]])
    yield net.slice(x, (1,), (2,), (1,), axes=(1,)), torch.tensor([[2.0, 4], [3, 5]])


@documented
def batched_gather(net):
    """NvInfer.h, `IGatherLayer`: the first axis of data and indices is matched, and may broadcast."""
    x, indices = torch.randn(2, 3, 4), torch.tensor([[[3, 0]], [[1, 1]]])
    for given in (indices, indices[:1]):
        expected = torch.stack([x[batch][:, given.expand_as(indices)[batch]] for batch in range(2)])
        yield net.gather(net.input(x), given, 2, num_elementwise_dims=1), expected


@documented
def ragged_softmax(net):
    """`IRaggedSoftMaxLayer`: a softmax over each sequence's own length. The rest is not compared."""
    x, bounds = torch.randn(1, 2, 4), torch.tensor([[[3], [4]]], dtype=torch.int32)
    result = net.ragged_softmax(net.input(x), net.input(bounds))
    yield net.slice(result, (0, 0, 0), (1, 1, 3), (1, 1, 1)), x[:, :1, :3].softmax(-1)
    yield net.slice(result, (0, 1, 0), (1, 1, 4), (1, 1, 1)), x[:, 1:].softmax(-1)


@documented
def narrow_constants(net):
    """`Weights`, with ONNX's encodings of the types: the low half of a byte comes first."""
    packed, one = torch.tensor([0x87, 0x1F], dtype=torch.uint8), torch.tensor(1.0)
    encodings = {
        trt.DataType.INT4: (packed, [7.0, -8, -1, 1]),
        trt.DataType.FP4: (packed, [6.0, -0.0, -6, 0.5]),
        trt.DataType.FP8: (torch.tensor([0x38, 0xC0, 0x7E, 0x01], dtype=torch.uint8), [1.0, -2, 448, 2**-9]),
        trt.DataType.INT8: (torch.tensor([1, -128, 127, 0], dtype=torch.int8), [1.0, -128, 127, 0]),
    }
    for dtype, (data, values) in encodings.items():
        constant = net.network.add_constant((4,), net.weights(data, dtype, 4)).get_output(0)
        yield net.dequantize(constant, one, trt.DataType.FLOAT), torch.tensor(values)


def assertion():
    """The operator reference: an error is reported at run time if any element is false."""
    net = Net()
    x = net.input(torch.zeros(2, 3), (-1, -1))
    net.assertion(net.elementwise(net.shape(x), torch.tensor([2, 3]), trt.ElementWiseOperation.EQUAL), "two by three")
    assert net.run(net.identity(x)).shape == (2, 3)
    with pytest.raises(EvaluationError, match="two by three"):
        evaluate(net.network, {"x0": torch.zeros(2, 4)})
    return modes_of(net.network)


def non_zero():
    """`INonZeroLayer`: each column of the output is the position of one element that is not zero."""
    net = Net()
    x = net.input(torch.tensor([[0.0, 5, 0], [-1, 0, 2]]))
    outputs = [net.non_zero(x, dtype) for dtype in (trt.DataType.INT32, trt.DataType.INT64)]
    for positions in net.run(*outputs, sized_by_data=True):
        assert positions.tolist() == [[0, 1, 1], [1, 0, 2]]
    return modes_of(net.network)


def random_fills():
    """`IFillLayer.set_input`: minimum and maximum for uniform values, mean and deviation for normal ones."""
    torch.manual_seed(0)
    net, kinds = Net(), trt.FillOperation
    parameters = {1: torch.tensor(2.0), 2: torch.tensor(5.0)}
    uniform, normal = net.run(
        net.fill((200, 200), kinds.RANDOM_UNIFORM, trt.DataType.FLOAT, alpha=2.0, beta=5.0),
        net.fill((200, 200), kinds.RANDOM_NORMAL, trt.DataType.FLOAT, inputs=parameters),
    )
    assert 2 <= uniform.min() < 2.01 and 4.99 < uniform.max() <= 5
    moments = [float(moment) for x in (uniform, normal) for moment in torch.std_mean(x)]
    assert moments == pytest.approx([3 / math.sqrt(12), 3.5, 5, 2], abs=0.1)
    return modes_of(net.network)


CASES.update(assertion=assertion, non_zero=non_zero, random_fills=random_fills)

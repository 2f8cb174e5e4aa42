import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from fx2trt import (
    AccuracyError,
    Fx2TrtWarning,
    InputError,
    InputTensorSpec,
    LowerPrecision,
    TRTInterpreter,
    TRTModule,
    backend,
    lower_to_trt,
    tensorrt_converter,
    trt,
)
from fx2trt.core.tolerance import relative_error
from fx2trt.engine import trt_builder
from fx2trt.tracer import acc_ops, acc_tracer
from tests.helpers.hard_cases import CASES, Net

pytestmark = pytest.mark.filterwarnings("error::fx2trt.Fx2TrtWarning")

LOW = {"fp16": "HALF", "bf16": "BF16"}
LOWEST = torch.finfo(torch.float32).min
MATMULS = ("MATRIX_MULTIPLY", "CONVOLUTION", "ATTENTION_INPUT")
both = pytest.mark.parametrize("precision", LOW)


def mlp(width=16):
    return nn.Sequential(
        nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)
    )


def kept(lowered):
    return [(node.op.removeprefix("acc_ops."), node.reason) for node in lowered.kept_in_fp32]


@both
def test_a_chain_of_products_has_one_cast_at_each_end(lower, layers, types, precision):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), mlp()).eval()
    before, x = copy.deepcopy(model.state_dict()), torch.randn(2, 3, 6, 6)
    lowered = lower(model, x, precision=precision, max_batch_size=4)
    assert types(*MATMULS) == [LOW[precision]] * 4
    assert types("CAST") == ["FLOAT", LOW[precision]]
    assert "FLOAT" not in {layer.output.dtype for layer in layers("CONSTANT")}
    assert lowered(x).dtype == torch.float32
    assert 1e-5 < relative_error(lowered(x), model(x).detach()) < {"fp16": 2e-3, "bf16": 2e-2}[precision]
    assert_close(model.state_dict(), before, rtol=0, atol=0)


@both
def test_norms_softmax_and_sums_keep_their_precision(lower, layers, types, precision):
    def f(m, x):
        y = m.encoder(x)
        return y.softmax(-1), m.head(y).sum(1), m.head(y).cumsum(1)

    lower(
        Net(f, encoder=nn.TransformerEncoderLayer(16, 1, 32), head=nn.Linear(16, 4)),
        torch.randn(5, 2, 16),
        precision=precision,
    )
    assert set(types(*MATMULS)) == {LOW[precision]}
    # Otherwise attention's softmax is no layer of its own.
    in_attention = precision == "fp16" and backend.has(backend.Feature.ATTENTION_MATMULS)
    assert types("NORMALIZATION", "SOFTMAX", "REDUCE", "CUMULATIVE") == ["FLOAT"] * (5 + in_attention)
    results = {layer.output for layer in layers("CAST")}
    assert not any(layer.input() in results for layer in layers("CAST"))


def test_only_a_small_average_pool_goes_low(lower, types):
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.AvgPool2d(2), nn.AvgPool2d(8))
    lower(model, torch.randn(1, 1, 32, 32))
    assert types("POOLING") == ["HALF", "FLOAT"]


def test_weights_and_tables_are_stored_low(lower):
    model, ids = nn.Sequential(nn.Embedding(4000, 512), nn.LayerNorm(512), mlp(512)), torch.randint(4000, (2, 5))
    full, half = (len(lower(model, ids, precision=precision).engine.plan) for precision in (None, "fp16"))
    assert half < 0.55 * full


@pytest.mark.skipif(backend.flavour != "rtx", reason="it reads the log of TensorRT-RTX")
def test_attention_written_out_still_fuses(lower, kernels):
    def f(m, x):
        q, k, v = m.mix(x).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        return m.out(((q @ k.mT * 0.125).softmax(-1) @ v).transpose(1, 2).flatten(2))

    lower(Net(f, mix=nn.Linear(128, 384), out=nn.Linear(128, 8)), torch.randn(2, 64, 128), verbose_log=True)
    assert any("mha" in name for _, name, _ in kernels())


@both
@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (nn.LSTM(4, 3, bidirectional=True), (5, 2, 4)),
        (
            nn.Sequential(
                nn.ConvTranspose2d(2, 2, 2, 2),
                nn.Conv2d(2, 2, 1),
                nn.PReLU(),
                nn.Upsample(scale_factor=2),
                nn.AvgPool2d(3),
            ),
            (2, 2, 3, 3),
        ),
        (Net(lambda m, x: (m.a(x).topk(2), m.a(x).split(2, 1), m.a(x) > 9, m.a(x).half()), a=nn.Linear(4, 4)), (2, 4)),
        (Net(lambda m, x: torch.einsum("ab,cb->ac", m.a(x), x) / x.shape[0], a=nn.Linear(4, 4)), (2, 4)),
    ],
    ids=["lstm", "decoder", "tuples", "einsum"],
)
def test_other_ops(lower, model, shape, precision):
    assert 1e-5 < lower(model, torch.randn(shape), precision=precision, max_batch_size=6).verified_error < 3e-2


@both
def test_verification_catches_a_broken_layer(lower, registries, precision):
    tensorrt_converter(acc_ops.relu)(lambda net, *, input, inplace: net.maximum(input, input * 0.5))
    with pytest.raises(AccuracyError, match=r"(?s)'relu'.*in module '1'.*check its converter"):
        lower(mlp(), torch.randn(4, 16), precision=precision)


def test_the_models_own_casts_hold(lower, types):
    def f(m, x):
        y = m.first(x)
        scores = F.linear(y.float(), m.router.weight.float())
        return scores, F.linear(y, m.router.weight2.to(y.dtype))

    router = nn.Linear(4, 4)
    router.weight2 = nn.Parameter(torch.randn(4, 4))
    lowered = lower(Net(f, first=nn.Linear(4, 4), router=router), torch.randn(2, 4))
    assert types("MATRIX_MULTIPLY") == ["HALF", "FLOAT", "HALF"]
    assert kept(lowered) == [("linear", "the model casts its operands to float32")]


@both
def test_positions_are_not_rounded(lower, precision):
    def f(m, x, positions):
        return m.a(x), (positions[:, None].to(x.dtype) @ m.rates).sin()

    model, inputs = Net(f, a=nn.Linear(2, 2), rates=torch.rand(1, 4)), (torch.randn(2), torch.tensor([3001, 4097]))
    assert_close(
        lower(model, *inputs, precision=precision, tf32=False)(*inputs)[1], model(*inputs)[1], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
@pytest.mark.parametrize("asks", [False, True])
def test_a_16_bit_model_lowers_as_it_is(lower, types, precision, dtype, asks):
    model = Net(lambda m, x: m.head(m.body(x).float()), body=mlp().to(dtype), head=nn.Linear(16, 2))
    lower(model, torch.randn(2, 16).to(dtype), precision=precision if asks else None)
    assert types("MATRIX_MULTIPLY") == [LOW[precision]] * 3 + ["FLOAT"]


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_autocast_lowers_as_it_is(lower, types, precision):
    def f(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = m.body(x)
        return y, m.head(y.float())

    lowered = lower(Net(f, body=mlp(), head=nn.Linear(16, 2)), x := torch.randn(2, 16), precision=precision)
    assert types("MATRIX_MULTIPLY") == ["BF16"] * 3 + ["FLOAT"]
    assert [y.dtype for y in lowered(x)] == [torch.bfloat16, torch.float32]


@pytest.mark.parametrize("tf32", [True, False])
def test_tf32_can_be_switched_off(lower, monkeypatch, tf32):
    configs, configure = [], trt_builder._configure
    monkeypatch.setattr(trt_builder, "_configure", lambda *args: configs.append(configure(*args)) or configs[-1])
    lower(mlp(), torch.randn(2, 16), precision=None, tf32=tf32)
    assert configs[0].get_flag(trt.BuilderFlag.TF32) == tf32


@pytest.mark.gpu
def test_without_tf32_a_real_engine_is_exact_to_float32():
    assert lower_to_trt(mlp(512), [torch.randn(256, 512)], tf32=False, device="cuda").verified_error < 2e-5


def test_the_interpreter_lowers_a_copy_of_its_graph(engine_device, types):
    model, x = mlp(), torch.randn(2, 16)
    traced = acc_tracer.trace(model, [x])
    interpreter = TRTInterpreter(traced, InputTensorSpec.from_tensors([x]), True, True)
    for precision, expected in ((LowerPrecision.FP16, "HALF"), (LowerPrecision.FP32, "FLOAT")):
        engine = TRTModule(*interpreter.run(lower_precision=precision, device=engine_device), device=engine_device)
        assert set(types("MATRIX_MULTIPLY")) == {expected}
        assert_close(engine(x.to(engine.device)).cpu(), model(x), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("model", "dtype", "options", "name"),
    [
        (torch.sin, torch.float32, {}, "lower_precision='fp16'"),
        (mlp().half(), torch.float16, {"precision": "bf16"}, "lower_precision='bf16'"),
        (mlp().half(), torch.float16, {"precision": "fp32"}, "lower_precision='fp32'"),
        (mlp(), torch.float32, {"precision": None, "keep_fp32": ["0"]}, "keep_fp32"),
        (mlp(), torch.float32, {"keep_fp32": [nn.Conv2d]}, "Conv2d in keep_fp32"),
        (mlp(), torch.float32, {"precision": "bf16", "overflow_guard": False}, "overflow_guard"),
        (mlp(), torch.float32, {"precision": None, "calibration_inputs": [(torch.ones(16),)]}, "calibration_inputs"),
    ],
)
def test_an_option_without_effect_warns(lower, model, dtype, options, name):
    with pytest.warns(Fx2TrtWarning, match=f"{name} has no effect") as caught:
        lower(model, torch.ones(16, dtype=dtype), **options)
    assert [warning.filename.rpartition("/")[2] for warning in caught] == ["conftest.py"]


class TestOverflowGuard:
    def test_the_handwritten_norm(self, lower, types):
        model, inputs, _ = CASES["fp16_handwritten_norm_overflows"]()
        assert lower(model, *inputs).verified_error < 1e-3
        assert types("MATRIX_MULTIPLY") == ["HALF"]

    def test_the_handwritten_norm_behind_a_product(self, lower):
        norm, (x,), _ = CASES["fp16_handwritten_norm_overflows"]()
        with pytest.warns(
            Fx2TrtWarning, match=r"(?s)mul\): its result reaches \d.*hard_cases.py:\d+.*x \* x"
        ) as caught:
            lowered = lower(nn.Sequential(nn.Linear(16, 16), norm), x)
        assert len(caught) == 1
        assert lowered.verified_error < 2e-3

    def growing(self):
        model = mlp()
        model[2].weight.data *= 3e3
        model[4].weight.data /= 100
        return model

    def test_what_overflows_stays_in_float32_and_is_reported(self, lower, types):
        with pytest.warns(Fx2TrtWarning, match=r"(?s)2 node.*linear_1 .*result reaches.*linear.py:\d+, in module '2'"):
            lowered = lower(self.growing(), torch.randn(4, 16) * 100)
        assert types("MATRIX_MULTIPLY") == ["HALF", "FLOAT", "FLOAT"]
        assert [node.origin.module_path for node in lowered.kept_in_fp32] == ["2", "4"]

    def test_without_it_verification_names_the_overflow(self, lower):
        with pytest.raises(AccuracyError, match="overflow their dtype") as caught:
            lower(self.growing(), torch.randn(4, 16) * 100, overflow_guard=False)
        assert (caught.value.divergence.origin.module_path, caught.value.divergence.cause) == ("2", "overflow")

    @pytest.mark.parametrize("argument", ["additional_inputs", "calibration_inputs"])
    def test_every_given_input_is_measured(self, lower, argument):
        model, x = self.growing(), torch.randn(4, 16)
        assert not lower(model, x).kept_in_fp32
        with pytest.warns(Fx2TrtWarning, match="stay in float32"):
            lowered = lower(model, x, **{argument: [(x * 100,)]})
        assert relative_error(lowered(x * 100), model(x * 100).detach()) < 1e-2

    @pytest.mark.parametrize(("value", "reason"), [(3e4, "reaches 3e"), (1e-6, "reaches only 1e-06")])
    def test_what_comes_near_either_end(self, lower, value, reason):
        with pytest.warns(Fx2TrtWarning, match=reason):
            assert lower(lambda x: x @ torch.eye(2), torch.full((2,), value), tf32=False).verified_error < 1e-6

    def test_attention_scores_are_measured(self, lower):
        with pytest.warns(Fx2TrtWarning, match="its scores reach"):
            lower(lambda x: F.scaled_dot_product_attention(x, x, x), torch.randn(1, 2, 4, 16) * 200)

    def test_an_epsilon_does_not_become_zero(self, lower):
        model = Net(lambda m, x: (y := m.a(x)) / (y.abs() + 1e-12), a=nn.Linear(2, 2, bias=False))
        assert lower(model, torch.ones(2))(torch.zeros(2)).tolist() == [0, 0]


def written_out(q, k, v, mask):
    return (q @ k.mT + mask).softmax(-1) @ v


def filled(q, k, v, mask):
    return (q @ k.mT).masked_fill(mask < 0, LOWEST).softmax(-1) @ v


@both
@pytest.mark.parametrize("attend", [F.scaled_dot_product_attention, written_out, filled])
def test_a_mask_of_the_lowest_float32_gives_no_nan_even_if_the_example_masks_nothing(lower, types, attend, precision):
    q, k, v = torch.randn(3, 2, 2, 5, 16) / 2
    mask = torch.zeros(2, 1, 5, 5)
    lowered = lower(attend, q, k, v, mask, precision=precision, max_batch_size=2)
    assert set(types(*MATMULS)) == {LOW[precision]}
    mask[0, :, :, 3:] = mask[1, :, :2] = LOWEST  # Some keys, and whole rows.
    assert relative_error(lowered(q, k, v, mask), attend(q, k, v, mask)) < {"fp16": 3e-3, "bf16": 2e-2}[precision]


@pytest.mark.parametrize("value", [LOWEST, -1e9, -torch.inf])
def test_a_constant_mask(lower, value):
    mask = torch.full((5, 5), value).triu()
    assert (
        lower(lambda x: F.scaled_dot_product_attention(x, x, x, mask), torch.randn(1, 2, 5, 16)).verified_error < 3e-3
    )


class TestPinning:
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), nn.Linear(4, 4))

    @pytest.mark.parametrize(
        ("pins", "expected"),
        [
            ([model[1]], "HFFH"),
            ([nn.Conv1d], "FHHH"),
            (["1.0", "2"], "HFHF"),
            (["*.1"], "HHFH"),
            ([acc_ops.linear], "HFFF"),
            ([F.conv1d], "FHHH"),
            (["linear_2"], "HHHF"),
            ([model], "FFFF"),
        ],
    )
    def test_modules_ops_and_nodes(self, lower, types, pins, expected):
        lowered = lower(self.model, torch.randn(1, 2, 4), keep_fp32=pins)
        assert "".join(dtype[0] for dtype in types(*MATMULS)) == expected
        assert [reason for _, reason in kept(lowered)] == ["it is pinned"] * expected.count("F")

    @pytest.mark.parametrize(
        ("pins", "message"),
        [("1", "must be a list"), (["head"], "'head', which names no"), ([nn.ReLU()], "a ReLU"), ([3], "it takes")],
    )
    def test_a_pin_that_names_nothing(self, lower, pins, message):
        with pytest.raises(InputError, match=message):
            lower(self.model, torch.randn(1, 2, 4), keep_fp32=pins)

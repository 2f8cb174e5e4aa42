import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close

from fx2trt import (
    CONVERTERS,
    AccuracyError,
    ExecutionError,
    InputError,
    InputTensorSpec,
    UnsupportedError,
    lower_to_trt,
    tensorrt_converter,
)
from fx2trt.core.options import GraphOptions
from fx2trt.lowering.forms import GivenCalls
from fx2trt.lowering.pipeline import prepare
from fx2trt.lowering.traces import trace_calls
from fx2trt.testing import as_module
from fx2trt.tracer import acc_ops
from fx2trt.tracer.ir.graph_utils import random_outputs
from tests.splitting.kit import assert_same, foreign, lower, reasons

FOREIGN = "splitting_tests.foreign.default"


class Sandwich(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4), nn.SiLU())
        self.last = nn.Linear(5, 2)
        self.first[1].running_mean.normal_()

    def forward(self, x):
        return self.last(foreign(self.first(x))).relu()


def test_an_op_without_a_converter_stays_between_engines_and_one_line_says_so(engine_device, caplog):
    lowered = lower(Sandwich(), randn(2, 3, 5), randn(1, 3, 5), randn(7, 3, 5), device=engine_device, engines=2)
    (line,) = [record.getMessage() for record in caplog.records if record.name == "fx2trt"]
    assert line.startswith("1 of 6 ops fall back to PyTorch, alongside 2 engine(s).")
    assert f"{FOREIGN} (test_splitter.py:" in line
    assert "foreign(self.first(x))" in lowered.kept_in_torch[0].origin.text
    assert "_run_on_acc_2" in lowered.summary()
    with pytest.raises(UnsupportedError, match="split into 2"):
        _ = lowered.engine
    with pytest.raises(InputError, match="axis 0 must be 1 to 7"):
        lowered(randn(8, 3, 5))


def test_full_compilation_can_be_required():
    with pytest.raises(UnsupportedError, match=r"(?s)foreign.*no converter.*self.last\(foreign"):
        lower_to_trt(Sandwich().eval(), [randn(2, 3, 5)], require_full_compilation=True, device="cpu")


@pytest.mark.parametrize(
    ("model", "engines"),
    [
        (lambda x: sum(foreign(x * k).exp() for k in (0.1, 0.2, 0.3)), 2),
        (lambda x: x.sin() * 2 + foreign(x), 1),
        (lambda x: foreign(x.sin()) + foreign(x) + x.cos(), 2),
        (lambda x: foreign(foreign(x.sin()).cos()).tanh(), 3),
        (lambda x: foreign(x), 0),
    ],
)
def test_engines_are_as_few_as_the_data_flow_allows(model, engines, engine_device):
    lower(model, randn(3), device=engine_device, engines=engines)


def test_small_engines_stay_in_pytorch_but_give_up_only_what_no_later_one_can_take():
    def model(x):
        return (foreign(x.sin()) * x.cos()).exp().tanh() + 1

    for size in (3, None):
        lowered = lower(model, randn(3), device="cpu", engines=1, min_acc_module_size=size)
        assert list(reasons(lowered)) == ["acc_ops.sin", FOREIGN]
    lower(lambda x: (foreign(x.sin()) * x.cos()).exp(), randn(3), device="cpu", engines=1, min_acc_module_size=3)
    lower(model, randn(3), device="cpu", engines=0, min_acc_module_size=9)
    lower(Sandwich(), randn(2, 3, 5), device="cpu", engines=2, min_acc_module_size=None)
    lower(torch.sin, randn(3), device="cpu", engines=1, min_acc_module_size=9)
    with pytest.raises(InputError, match="min_acc_module_size"):
        lower(model, randn(3), device="cpu", min_acc_module_size="2")


def reshapes_by_an_inner_size(x):
    y = F.avg_pool1d(x, 2)
    return foreign(y.flatten(1)).view(-1, 3, y.shape[2]) * y.shape[2] + x.shape[0]


def pads_to_a_multiple(x):
    return foreign(F.pad(x, (0, -x.shape[2] % 4))).unflatten(2, (-1, 4)).sum(3)


def splits_at_the_border(x):
    values, indices = x.max(2)
    a, b, c = x.unbind(1)
    return foreign(values) + indices, foreign(a) * b, c, x, x.shape[2] * 2


def builds_a_mask(x):
    mask = torch.ones(x.shape[2], x.shape[2]).tril()
    return foreign(x @ mask) @ mask, foreign(mask)


@pytest.mark.parametrize(
    "model",
    [
        reshapes_by_an_inner_size,
        pads_to_a_multiple,
        splits_at_the_border,
        builds_a_mask,
        lambda x: (x.double().cumsum(2) / x.shape[2]).float().sin() * x.shape[2],
        lambda x: (x * 2)[x[:, 0, 0] > 0].sum(0).exp() / (x > 0).nonzero().shape[0],
        lambda x: foreign(x.sin()) * x.sum().item() + x.double().sum().item(),
        lambda x: torch.linalg.eigvals(x[:, :, :3] * 2).abs().sum(1) + 1,
        lambda x: foreign((x * 20).abs().to(torch.uint8) + 200).float() / 2,
        lambda x: foreign(x[:2].sin()).cos(),
        lambda x: foreign(torch.cat([x[:2], x])).sin().cos(),
        lambda x: torch.ones((x > 0).sum().item()).cumsum(0).sum() + x,
    ],
)
@pytest.mark.filterwarnings("ignore:An engine can't check values")
def test_sizes_and_values_cross_the_borders(model, engine_device):
    lowered = lower(model, randn(4, 3, 10), randn(1, 3, 5), randn(6, 3, 17), device=engine_device)
    assert {step.kind for step in lowered.core.steps} <= {"module", "op", "builtin"}
    for length in (8, 9, 16):
        assert_same(lowered, model, randn(3, 3, length))


def test_a_border_may_be_empty_at_the_example():
    lower(lambda x: foreign(x[2:]).sin(), randn(1, 4), randn(6, 4), device="cpu", engines=2)


def test_a_size_that_shrinks_stays_in_pytorch_under_lower_precision():
    model = as_module(lambda x: F.linear(foreign(x[:2]), torch.eye(4)).sum(0))
    lowered = lower_to_trt(model, [randn(3, 4)], max_batch_size=4, lower_precision="fp16", device="cpu")
    assert_close(lowered(torch.ones(1, 4)), torch.full((4,), 3.0))


def test_random_ops_in_pytorch_draw_in_the_models_order():
    def model(x):
        return torch.poisson(foreign(x.abs()).exp()), torch.poisson(x), torch.poisson(x)

    x = torch.rand(30)
    lowered = lower_to_trt(as_module(model), [x], min_acc_module_size=1, device="cpu")
    torch.manual_seed(1)
    expected = model(x)
    torch.manual_seed(1)
    assert_close(lowered(x), expected)


def test_weights_may_have_the_names_of_the_programs_own_attributes():
    model = as_module(lambda x: (foreign(x), model.place, model.freed))
    model.place, model.freed = nn.Parameter(randn(2)), nn.Parameter(randn(2))
    lower(model, randn(2), device="cpu")


def test_each_engine_has_a_profile_for_each_of_the_models(engine_device):
    ranges = [((1, 2), (2, 2), (4, 2)), ((5, 2), (8, 2), (9, 2))]
    specs = [InputTensorSpec((-1, 2), torch.float32, shape_ranges=ranges)]
    lowered = lower(
        lambda x: foreign(x.flatten()).sin(), randn(2, 2), randn(9, 2), device=engine_device, input_specs=specs
    )
    assert lowered.engines[1].profiles == [[((2,), (4,), (8,))], [((10,), (16,), (18,))]]


def test_guards_hold_in_a_split_model():
    lowered = lower(lambda x, y: foreign(x) + y, (randn(2), randn(2)), (randn(5), randn(5)), device="cpu")
    with pytest.raises(InputError, match="traced for sizes"):
        lowered(randn(3), randn(4))


@torch.library.custom_op("splitting_tests::halve_", mutates_args=("x",))
def halve_(x: torch.Tensor) -> None:
    x.mul_(0.5)


class Writes(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        y = x.sin()
        view = y[:, 1:]
        halve_(view)
        x.add_(foreign(y))
        self.total += foreign(x).sum(0)
        return y * self.total, view


def test_mutations_cross_the_borders(engine_device):
    lowered = lower(Writes(), randn(2, 4), randn(5, 4), randn(3, 4), device=engine_device)
    assert any("halve_" in reason for reason in reasons(lowered).values())


@pytest.mark.parametrize("min_size", [1, 9])
def test_a_custom_op_writes_to_the_right_view_whatever_the_strides(min_size):
    def model(x):
        wholes = x.T.sin(), x.T.contiguous(), x[1:].clone()
        for whole in wholes:
            halve_(whole[1:, 1])
        return wholes

    lower(model, randn(3, 4), device="cpu", min_acc_module_size=min_size)


@torch.library.custom_op("splitting_tests::in_memory", mutates_args=())
def in_memory(x: torch.Tensor) -> torch.Tensor:
    """Reads its argument as a kernel does, from its address on."""
    return x.as_strided((x.numel(),), (1,)).clone()


in_memory.register_fake(lambda x: x.new_empty(x.numel()))


def test_a_custom_op_gets_contiguous_tensors():
    def model(x):
        return in_memory(x.contiguous()), in_memory(x.T.clone(memory_format=torch.contiguous_format))

    assert_same(lower(model, randn(3, 4), device="cpu", min_acc_module_size=9), model, randn(4, 3).T)


@pytest.mark.parametrize(
    "read",
    [
        lambda y: y[:, 1:3].as_strided((2, 2), (1, 1)),
        lambda y: y[1:].as_strided((2, 2), (1, 1), 0),
        lambda y: y.split(2, 1)[1].t().as_strided((3,), (1,)),
        lambda y: y[:, 1:3].as_strided_scatter(y[:2, :2], (2, 2), (2, 1), 1),
    ],
)
def test_as_strided_reads_the_memory_around_a_view(read):
    def model(x):
        return read(x * 2) + 1

    assert_same(lower(model, randn(3, 4), device="cpu", min_acc_module_size=1), model, randn(3, 4))


def test_as_strided_around_a_view_of_a_transposed_result_is_refused():
    with pytest.raises(UnsupportedError, match=r"as_strided can't be lowered.*contiguous"):
        lower(lambda x: (x.t() * 2)[:2].as_strided((3,), (1,)), randn(3, 4), device="cpu")


def test_outputs_share_memory_with_nothing():
    model = Sandwich()
    lowered = lower(
        lambda x: (x, foreign(x)[None].expand(2, 3), model.last.bias), randn(3), device="cpu", min_acc_module_size=9
    )
    x = randn(3)
    before = x.clone()
    for output in lowered(x):
        output.zero_()
    assert_close(x, before)
    assert_close(lowered(x)[2], model.last.bias)


@pytest.mark.parametrize(
    ("pick", "ops"),
    [
        (lambda model: [model.last], {"aten.linear.default"}),
        (lambda model: [nn.BatchNorm1d], {"aten.batch_norm.default"}),
        (lambda model: ["first.0"], {"aten.conv1d.default"}),
        (lambda model: [acc_ops.relu], {"aten.relu.default"}),
        (lambda model: [F.silu], {"aten.sigmoid.default", "aten.mul.Tensor"}),
        (lambda model: [torch.ops.aten.linear, "aten.relu"], {"aten.linear.default", "aten.relu.default"}),
    ],
)
def test_modules_and_ops_can_be_kept_in_pytorch(pick, ops):
    model = Sandwich()
    lowered = lower(model, randn(2, 3, 5), randn(4, 3, 5), device="cpu", keep_in_torch=pick(model))
    assert {op for op, reason in reasons(lowered).items() if "keep_in_torch" in reason} == ops
    with torch.no_grad():
        x = randn(2, 3, 5)
        before = lowered(x)
        model.last.weight.zero_()
    assert_close(lowered(x), before)


def test_a_name_that_matches_nothing_is_an_error():
    with pytest.raises(InputError, match="keep_in_torch contains 'frist'"):
        lower(Sandwich(), randn(2, 3, 5), device="cpu", keep_in_torch=["frist"])


def test_an_op_whose_converter_is_popped_stays(registries):
    CONVERTERS.pop(acc_ops.linear)
    lowered = lower(Sandwich(), randn(2, 3, 5), device="cpu")
    assert reasons(lowered)["acc_ops.linear"] == "it has no converter"


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_precision_reaches_every_engine(precision, engine_device, networks):
    model, x = Sandwich().eval(), randn(8, 3, 5)
    calibration = [(x,)] if precision == "int8" else None
    lowered = lower_to_trt(model, [x], lower_precision=precision, calibration_inputs=calibration, device=engine_device)
    assert 0 < lowered.verified_error < 0.05
    for network in networks:
        layers = [network.definition.get_layer(index) for index in range(network.definition.num_layers)]
        assert {"fp16": "HALF", "int8": "INT8"}[precision] in {layer.get_output(0).dtype.name for layer in layers}


def test_a_wrong_converter_is_found_in_a_later_engine(registries):
    tensorrt_converter(acc_ops.relu)(lambda net, *, input, inplace: input + 1)
    with pytest.raises(AccuracyError) as caught:
        lower(Sandwich(), randn(2, 3, 5), device="cpu")
    assert (caught.value.divergence.node, caught.value.divergence.cause) == ("relu", "converter")


def test_a_failure_in_pytorch_names_the_line():
    lowered = lower(lambda x: torch.linalg.cholesky(x * 2), torch.eye(2), device="cpu")
    with pytest.raises(ExecutionError, match=r"(?s)positive-definite.*test_splitter.py:\d+"):
        lowered(-torch.eye(2))


def test_the_callers_autocast_and_grad_mode_change_nothing():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    lowered, x = lower(model, randn(2, 3), device="cpu", keep_in_torch=["0"]), randn(2, 3, requires_grad=True)
    with torch.autocast("cpu"):
        result = lowered(x)
    assert_close(result, model(x))
    assert not result.requires_grad


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs(seed):
    chooser = random.Random(seed)
    ops = [torch.add, torch.mul, lambda a, b: foreign(a).tanh(), lambda a, b: (a.T @ b).sum() / a.shape[0] + a]
    plan = [(chooser.choice(ops), chooser.randrange(n), chooser.randrange(n)) for n in range(1, 14)]

    def model(x):
        values = [x.tanh()]
        for op, a, b in plan:
            values.append(op(values[a], values[b]).sin())
        return values[-5:]

    lower(as_module(model), randn(3, 2), randn(1, 2), randn(5, 2), device="cpu", min_acc_module_size=seed * 2)


def test_attention_in_pytorch_is_verified_unless_it_drops_out():
    def model(x, p):
        return F.scaled_dot_product_attention(x.sin(), x, x, dropout_p=p)

    for p in (0.0, 0.5):
        options = GraphOptions(keep_in_torch=[F.scaled_dot_product_attention])
        prepared = prepare(
            *trace_calls(GivenCalls(as_module(model), [randn(1, 2, 3, 8), p], options), options), options
        )
        assert random_outputs(prepared.module.graph) == [p > 0]
    assert lower_to_trt(as_module(model), [randn(1, 2, 3, 8), 0.5], device="cpu").kept_in_torch


def test_a_sparse_result_is_refused():
    with pytest.raises(UnsupportedError, match="output is a sparse tensor"):
        lower(lambda x: x.to_sparse(), randn(2, 2), device="cpu")

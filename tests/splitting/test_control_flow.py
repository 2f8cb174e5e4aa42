import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from fx2trt import load, lower_to_trt, save, tensorrt_converter, trt
from fx2trt.testing import as_module
from tests.splitting.kit import assert_same, foreign, lower, reasons


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.high, self.low = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Linear(4, 4)

    def forward(self, x):
        a, b = torch.cond(
            x.sum() > 0, lambda x: (self.high(x), x.sum(1)), lambda x: (self.low(x).relu(), x[:, 0] * x.shape[0]), (x,)
        )
        return a + b[:, None]


def nested(x):
    def inner(x):
        return torch.cond(x.max() > 3, torch.exp, torch.tanh, (x,)) + 1

    return torch.cond(x.sum() > 0, inner, torch.cos, (x,))


def on_a_size(x):
    return torch.cond(x.shape[0] > 3, torch.sin, torch.cos, (x,))


def guards_an_index(x):
    index = (x[0, :1] > 0).long() * 99
    return torch.cond(index < 4, lambda x, index: x[:, index], lambda x, index: x[:, :1] * 2, (x, index))


@pytest.mark.parametrize("make", [Gated, lambda: on_a_size, lambda: guards_an_index])
def test_cond_becomes_a_conditional(make, engine_device, networks):
    calls = randn(2, 4) + 5, randn(5, 4) - 5, randn(1, 4).abs() / 9, randn(3, 4) - 5
    lower(make(), *calls, device=engine_device, require_full_compilation=True)
    definition = networks[0].definition
    assert trt.LayerType.CONDITION in {definition.get_layer(index).type for index in range(definition.num_layers)}


def test_branches_may_read_the_same_size_derive_theirs_from_other_inputs_and_pass_an_operand_on(engine_device):
    def model(x, y):
        def if_true(x, y):
            return x.flatten() * x.shape[0], x.clone(), x.clone()

        return torch.cond(x.sum() > 0, if_true, lambda x, y: (y.flatten() / x.shape[0], y + 1, y * 2), (x, y)), x + y

    calls = (randn(3, 4) + 5, randn(3, 4)), (randn(2, 4) - 5, randn(2, 4))
    lower(model, *calls, device=engine_device, require_full_compilation=True)


def test_a_branch_may_hold_attention(engine_device):
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: F.scaled_dot_product_attention(x, x, x).clone(), torch.cos, (x,))

    lower(model, randn(1, 1, 3, 8) + 1, device=engine_device, require_full_compilation=True)


def test_conds_nest(engine_device):
    calls = randn(2, 4) + 5, randn(2, 4) - 5, randn(2, 4).abs() / 9
    lower(nested, *calls, device=engine_device, require_full_compilation=True)
    assert "nested torch.cond" in reasons(lower(nested, *calls, randn(3, 4), device=engine_device))["torch.cond"]


def test_size_one_is_tried_in_the_branch_that_the_example_does_not_take():
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x.sum(0), lambda x: x[:2].mean(0), (x,))

    def asks_for_size_one(x):
        return torch.cond(x.sum() > 0, torch.sin, lambda x: x * (2 if x.shape[0] == 1 else 3), (x,))

    lower(model, randn(3, 4) + 5, randn(1, 4) - 5, device="cpu", require_full_compilation=True)
    lowered = lower(asks_for_size_one, randn(3, 4) + 5, randn(1, 4) - 5, device="cpu", verify=False)
    assert [lowered(-torch.ones(n, 4))[0, 0].item() for n in (1, 2)] == [-2, -3]


def test_a_mapping_fires_within_a_branch(registries):
    tensorrt_converter(torch.sin)(lambda net, x: x + 100)
    lowered = lower_to_trt(
        as_module(on_a_size), [randn(4)], additional_inputs=[(randn(2),)], verify=False, device="cpu"
    )
    assert lowered(torch.zeros(4)).tolist() == [100] * 4


def test_branches_are_reported_to_stay_in_float32(engine_device):
    model = Gated().eval()
    calls = [(randn(2, 4) + 5,), (randn(2, 4) - 5,)]
    lowered = lower_to_trt(model, calls[0], additional_inputs=calls[1:], lower_precision="fp16", device=engine_device)
    assert [kept.op for kept in lowered.kept_in_fp32] == ["torch.cond"]
    assert lowered.verified_error < 5e-3


@pytest.mark.parametrize(
    ("if_true", "reason"),
    [
        (lambda x: foreign(x), "a branch has splitting_tests.foreign"),
        (lambda x: x[:, :2] * 2, "different shapes"),
        (lambda x: x.cummax(1).values * x.shape[0], "converts to a loop"),
    ],
)
def test_a_cond_that_tensorrt_cannot_take_stays_in_pytorch(if_true, reason, engine_device):
    def model(x):
        return torch.cond(x.sum() > 0, if_true, torch.cos, (x * 2,)).sum(1)

    lowered = lower(model, randn(2, 4) + 5, randn(5, 4) - 5, device=engine_device)
    assert reason in reasons(lowered)["torch.cond"]


def test_a_cond_in_pytorch_cites_its_line_skips_the_other_branch_and_can_be_stored(tmp_path):
    def solved(x):
        return torch.cond(x[0, 0] > 2, lambda x: torch.linalg.cholesky(x).contiguous(), torch.cos, (x,)) + 1

    def model(x):
        return torch.cond(x[0, 0] > 0, solved, torch.sin, (x * 2,))

    lowered = lower(model, torch.eye(2) * 3, device="cpu")
    assert "solved, torch.sin" in lowered.kept_in_torch[0].origin.text
    save(lowered, tmp_path / "model.fx2trt", with_reference=True)
    loaded = load(tmp_path / "model.fx2trt", device="cpu")
    for x in (torch.eye(2) * 3, torch.ones(2, 2) / 2, -torch.eye(2)):  # Only the first has a Cholesky factor.
        assert_same(loaded, model, x)


def test_a_while_loop_stays_in_pytorch(engine_device):
    def model(x):
        return torch.while_loop(lambda x: x.sum() < 100, lambda x: (x * 2,), (x.abs() + 1,))[0].sqrt()

    lowered = lower(model, randn(3), device=engine_device, engines=2)
    assert list(reasons(lowered)) == ["torch's while_loop"]
    assert lowered.kept_in_torch[0].origin.text.startswith("return torch.while_loop(")
    assert_same(lowered, model, randn(3) * 50)

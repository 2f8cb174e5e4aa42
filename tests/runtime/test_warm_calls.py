"""Calls that follow others with the same shapes take shortcuts, which must still notice anything that differs."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fx2trt import InputError, TRTModule, lower_to_trt


class Stateless(nn.Module):
    def forward(self, x, by):
        return x * by


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(3, 3))

    def forward(self, x, by):
        self.total = self.total + x * by
        return self.total, self.total.relu()


class Summing(Stateful):
    def forward(self, x, by):
        return self.total.add_(x) * by


class Twice(Stateful):
    def forward(self, x, by):
        return self.total.add_(x * by).clone(), self.total.clone()


class Writing(nn.Module):
    def forward(self, x, by):
        return x.mul_(by), by.sin()


def square():
    return torch.randn(3, 3)


@pytest.fixture(scope="module")
def originals():
    kinds = Stateless, Stateful, Summing, Twice, Writing
    return {kind: lower_to_trt(kind().eval(), [square(), square()], device="cpu") for kind in kinds}


def warmed_up(originals, kind):
    lowered, model = copy.deepcopy(originals[kind]), kind()
    assert lowered.signature.is_direct or lowered.signature.only_writes
    for _ in range(2):
        assert_agree(lowered, model, square(), square())
    return lowered, model


@pytest.fixture(params=[Stateless, Stateful, Summing])
def warm(request, originals):
    return warmed_up(originals, request.param)


def assert_agree(lowered, model, *args, **kwargs):
    expected = model(*[x.detach().clone() for x in args], **kwargs)
    assert_close(lowered(*args, **kwargs), expected)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (square().half(), "is torch.float16, but must be torch.float32"),
        (square().int(), "is torch.int32, but must be torch.float32"),
        (torch.ones(3, 4), "x"),
        (torch.ones(9), "x"),
        (torch.ones(0, 3), "x"),
        (square().to("meta"), "is on meta"),
        (square().to_sparse(), "must be a dense tensor"),
        (square().numpy(), "x must be a tensor, not ndarray"),
        (None, "x must be a tensor, not NoneType"),
    ],
)
def test_another_kind_of_input_is_rejected_and_changes_no_state(warm, x, message):
    lowered, model = warm
    for call in (lambda: lowered(x, square()), lambda: lowered(by=square(), x=x)):
        with pytest.raises(InputError, match=message):
            call()
    assert_agree(lowered, model, square(), square())


def test_other_strides_and_lazy_signs_are_followed(warm):
    negated = torch.randn(3, 3, dtype=torch.complex64).conj().imag
    views = [square().T, torch.randn(3).expand(3, 3), torch.randn(3, 6)[:, ::2], torch.randn(4, 3)[1:], negated]
    for x in (*views, square().requires_grad_()):
        assert_agree(*warm, x, square())


def test_keywords_are_matched_by_name(warm):
    lowered, model = warm
    assert_agree(lowered, model, by=square(), x=square())
    assert_agree(lowered, model, square(), by=square())
    for args, names, message in [
        ([square()], ["x"], "'x' was given both by position and by keyword"),
        ([square(), square()], ["other"], "'other' was not part of the example"),
        ([], ["x", "other"], "'by' is missing"),
        ([square()] * 3, [], "Got 3 positional arguments"),
    ]:
        with pytest.raises(InputError, match=message):
            lowered(*args, **dict.fromkeys(names, square()))


def test_hooks_that_are_added_later_run_until_they_are_removed(warm):
    lowered, model = warm
    seen = []
    with contextlib.ExitStack() as hooks:
        for module in (lowered, lowered.engine):
            hooks.enter_context(module.register_forward_pre_hook(lambda module, args: seen.append(module)))
        assert_agree(lowered, model, square(), square())
    assert_agree(lowered, model, square(), square())
    assert seen == [lowered, lowered.engine]


def test_a_global_hook_sees_the_engine_of_a_model_with_state(originals):
    (lowered, _), seen = warmed_up(originals, Stateful), []
    with nn.modules.module.register_module_forward_hook(lambda module, args, result: seen.append(type(module))):
        lowered(square(), square())
    assert seen == [TRTModule, type(lowered)]


def test_state_can_be_reset_loaded_and_copied(originals):
    lowered, model = warmed_up(originals, Stateful)
    saved, twin = copy.deepcopy(lowered.state_dict()), pickle.loads(pickle.dumps(lowered))
    earlier = copy.deepcopy(model)
    lowered.reset_state()
    assert_agree(lowered, Stateful(), square(), square())
    lowered.load_state_dict(saved)
    assert_agree(lowered, model, square(), square())
    assert_agree(twin, earlier, square(), square())


def test_a_result_is_not_the_state_and_the_state_is_no_argument(originals):
    lowered, model = warmed_up(originals, Stateful)
    x, by = square(), square()
    model(x, by)
    lowered(x, by)[0].zero_()
    with pytest.raises(InputError, match="writes to total_state, which shares memory with by"):
        lowered(x, lowered.state[0])
    assert_agree(lowered, model, x, by)


def test_two_results_with_the_value_of_the_state_are_separate_tensors(originals):
    lowered, _ = warmed_up(originals, Twice)
    first, second = lowered(square(), square())
    first.zero_()
    assert len(lowered.signature.repeats) == 2
    assert_close(second, lowered.state[0])


def test_a_written_argument_is_updated_and_returned_itself(originals):
    lowered, _ = warmed_up(originals, Writing)
    by = square()
    for x in (square(), square().T, square().requires_grad_()):
        expected = x.detach() * by
        assert lowered(x, by)[0] is x
        assert_close(x, expected)
    with pytest.raises(InputError, match="writes to x, which shares memory with by"):
        lowered(by, by)


def test_new_weights_are_used_by_the_next_call():
    model, other, x = nn.Linear(3, 3).eval(), nn.Linear(3, 3), square()
    lowered = lower_to_trt(model, [x], device="cpu", mutable_weights=True)
    assert_close([lowered(x), lowered(x)], [model(x)] * 2)
    lowered.update_weights(other)
    assert_close(lowered(x), other(x))

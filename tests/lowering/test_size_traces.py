"""Models that take another path at some sizes, and so need several traces for one range."""

import pytest
import torch
from torch import nn, randn

from fx2trt import InputError, InputTensorSpec, ProfileClampedWarning, UnsupportedError, lower_to_trt
from tests.lowering.test_forms import Net, assert_agree, reloaded

pytestmark = pytest.mark.filterwarnings("error::fx2trt.Fx2TrtWarning")


def lower(function, example, *profiles, **options):
    specs = [InputTensorSpec.from_ranges([(low, low, high) for low, high in profiles], torch.float32)]
    model = Net(lambda _, x: function(x))
    options = {"require_full_compilation": True, "device": "cpu", **options}
    return lower_to_trt(model, [randn(example)], input_specs=specs, **options), model


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: x * 2 if x.shape[0] > 4 else x + 1, 2),
        (lambda x: x * 2 if x.shape[0] % 2 else x + 1, 2),
        (lambda x: x * 2 if x.shape[0] == 3 else x + 1, 2),
        (lambda x: x * 2 if x.shape[0] == 5 else x + 1, 2),
        (lambda x: x.squeeze() + 1, 2),
        (lambda x: sum(row * index for index, row in enumerate(x)), 6),
    ],
    ids=["above", "parity", "the example", "another", "squeeze", "loop"],
)
def test_every_size_of_the_range_is_answered(function, count):
    lowered, model = lower(function, (3, 2), ((1, 2), (6, 2)))
    assert len(lowered.engines) == count
    assert_agree(reloaded(lowered), model, *((randn(size, 2),) for size in range(1, 7)))
    with pytest.raises(InputError, match="must be"):
        lowered(randn(7, 2))


def test_only_the_first_length_of_a_loop_is_exported_twice(monkeypatch):
    def scan(_, x, mask):
        try:
            total = sum(x[index] for index in range(x.shape[0]))
        except Exception:
            raise AssertionError("The model must not see that its export is stopped.") from None
        return total + (x * mask).sum()

    programs, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *a, **k: programs.append(export(*a, **k)) or programs[-1])
    model, calls = Net(scan), [(randn(size), randn(size)) for size in (2, 3, 4)]
    lowered = lower_to_trt(model, calls[0], additional_inputs=calls[2:], require_full_compilation=True, device="cpu")
    assert (len(lowered.engines), len(programs)) == (3, 4)
    assert_agree(lowered, model, *calls)


def test_sizes_beyond_a_loop_share_one_trace():
    lowered, model = lower(
        lambda x: sum(x[i] for i in range(x.shape[0])) if x.shape[0] < 4 else -x[0], (2,), ((2,), (99,))
    )
    assert len(lowered.engines) == 3
    assert_agree(lowered, model, *((randn(size),) for size in (2, 3, 4, 99)))


def test_the_example_may_be_the_exception():
    lowered, model = lower(lambda x: x.squeeze() + 1, (1, 2), ((1, 2), (6, 2)))
    assert len(lowered.engines) == 2
    assert_agree(lowered, model, *((randn(size, 2),) for size in (1, 2, 6)))


def test_a_branch_on_two_sizes_in_a_wide_range():
    lowered, model = lower(lambda x: x.sum(0) if x.shape[0] > x.shape[1] else x.sum(1), (3, 5), ((2, 2), (900, 700)))
    assert len(lowered.engines) == 2
    assert_agree(lowered, model, *((randn(shape),) for shape in ((900, 700), (2, 700), (3, 2), (700, 700), (2, 2))))


def test_a_branch_for_sizes_that_are_equal_in_the_example():
    lowered, model = lower(lambda x: x + x.T if x.shape[0] == x.shape[1] else x * 2, (4, 4), ((2, 2), (9, 9)))
    assert len(lowered.engines) == 2
    assert_agree(lowered, model, *((randn(shape),) for shape in ((9, 9), (2, 9), (3, 2), (2, 3), (8, 9), (9, 8))))


def test_a_mask_of_another_batch_size_gets_no_trace():
    model = Net(lambda _, x, mask: x * (mask if mask.shape[0] == x.shape[0] else 2))
    lowered = lower_to_trt(model, [randn(3, 2), randn(3, 2) > 0], max_batch_size=8, device="cpu")
    assert len(lowered.engines) == 1


def test_a_branch_is_found_although_the_mask_has_sizes_of_its_own():
    model = Net(lambda _, x, mask: (x * 2 if x.shape[1] > 700 else x).sum(1) + mask.sum(1))
    calls = [(randn(batch, length), randn(batch, length) > 0) for batch, length in ((2, 5), (3, 9), (2, 701))]
    specs = [InputTensorSpec.from_ranges([((2, 2), (2, 5), (50, 900))], x.dtype) for x in calls[0]]
    lowered = lower_to_trt(model, calls[0], input_specs=specs, device="cpu")
    assert len(lowered.engines) == 2
    assert_agree(lowered, model, *calls)


def test_a_mask_of_another_length_than_two_inputs_together_gets_no_trace():
    def function(_, new, past, mask):
        x = torch.cat([past, new])
        return x if mask.shape[0] < x.shape[0] else x * mask[: x.shape[0]]

    first, *others = ((randn(new), randn(past), randn(new + past) > 0) for new, past in ((3, 4), (2, 2), (9, 12)))
    assert len(lower_to_trt(Net(function), first, additional_inputs=others, device="cpu").engines) == 1


def test_profiles_on_either_side_of_a_branch():
    lowered, model = lower(lambda x: x * 2 if x.shape[0] > 4 else x + 1, (3,), ((2,), (4,)), ((10,), (20,)))
    assert_agree(lowered, model, *((randn(size),) for size in (2, 4, 10, 20)))


def test_sizes_that_the_model_rejects_get_no_trace_and_no_warning():
    lowered, _ = lower(lambda x: x.view(-1, 4).sum(1), (8,), ((8,), (400,)))
    assert len(lowered.engines) == 1


def test_lost_sizes_are_listed_while_lowering():
    def function(x):
        return x * 2 if x.shape[0] not in (4, 7, 8) else x + torch.linalg.matrix_exp(x.diag()).sum()

    with pytest.warns(ProfileClampedWarning, match=r"(?s)rejects some requested sizes.*matrix_exp") as caught:
        lowered, model = lower(function, (3,), ((2,), (10,)))
    assert all(any(f"in [{size}]" in str(each.message) for each in caught) for size in (4, 7, 8))
    assert_agree(lowered, model, (randn(5),), (randn(10),))
    with pytest.raises(InputError):
        lowered(randn(7))


def test_sizes_that_need_too_many_traces_are_listed():
    def function(x):
        length = x.shape[0]
        while length > 30:
            x, length = x * 2, length - 1
        return x + 1

    with pytest.warns(ProfileClampedWarning) as caught:
        lowered, _ = lower(function, (3,), ((2,), (90,)))
    assert "more than 16 traces.\n  inputs_0.shape[0] = 31 to 90" in str(caught[0].message)
    assert len(lowered.engines) == 1


def test_too_many_branches_are_not_traced_one_by_one():
    def function(x):
        for bit in (1, 2, 4, 8, 16):
            x = x * 2 if x.shape[0] // bit % 2 else x + 1
        return x

    with pytest.warns(ProfileClampedWarning) as caught:
        lowered, _ = lower(function, (32,), ((32,), (64,)))
    assert "inputs_0.shape[0] = 33 to 63" in str(caught[0].message)
    assert len(lowered.engines) == 1


def test_a_search_that_ends_early_gets_a_warning(monkeypatch):
    def function(x):
        for length in range(4, 8):
            assert x.shape[0] != length
        return x * 2 if x.shape[0] in (3, 8) else x + 1

    monkeypatch.setattr("fx2trt.lowering.traces._MAX_FAILED_PROBES", 2)
    with pytest.warns(ProfileClampedWarning, match=r"such as \[\(6,\)\]. The search for them ended"):
        lowered, model = lower(function, (2,), ((2,), (10,)))
    assert_agree(lowered, model, (randn(3),), (randn(10),))


def test_further_traces_can_be_declined():
    with pytest.warns(ProfileClampedWarning, match=r"trace_all_sizes is False.\n  inputs_0.shape\[0\] = 3, 5, 7:"):
        lowered, _ = lower(lambda x: x * 2 if x.shape[0] % 2 else x + 1, (4,), ((2,), (8,)), trace_all_sizes=False)
    assert len(lowered.engines) == 1


def test_a_loop_over_too_many_sizes_is_not_captured():
    with pytest.raises(UnsupportedError, match=r"(?s)fix it at 3.*more than 16 traces"):
        lower(lambda x: sum(x[index] for index in range(x.shape[0])), (3,), ((2,), (90,)))


def test_a_size_that_the_weights_fix_is_an_error():
    with pytest.raises(UnsupportedError, match="should range from 2 to 6"):
        lower(nn.Linear(4, 2).requires_grad_(False), (4,), ((2,), (6,)))

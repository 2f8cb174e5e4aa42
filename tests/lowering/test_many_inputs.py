"""Many inputs are probed in groups, and what one of them changes is still found."""

import itertools
from unittest import mock

import pytest
import torch

from fx2trt import InputError, InputTensorSpec
from fx2trt.testing import as_module
from fx2trt.tracer import size_probing
from fx2trt.tracer.eager.example import Example
from fx2trt.tracer.group_testing import FEW, culprits, failing_sets
from fx2trt.tracer.trace import trace_example

COUNT = FEW + 2


def count_trials(count, fails):
    trial = mock.Mock(side_effect=fails)
    return failing_sets(range(count), trial), trial.call_count


def test_the_number_of_trials_does_not_grow():
    assert count_trials(50, lambda group: False) == count_trials(5000, lambda group: False) == ([], 41)
    found, trials = count_trials(5000, lambda group: 4321 in group)
    assert found == [[4321]]
    assert trials < 70


def test_no_two_items_hide_a_third():
    for item in (0, 173):
        for others in itertools.combinations({*range(0, 174, 6), 143, 8, 41} - {item}, 2):
            assert culprits(range(174), lambda x, a=item, b=frozenset(others): a in x and b.isdisjoint(x)) == [item]


def test_items_that_fail_only_together_are_found():
    assert failing_sets(range(100), lambda group: {10, 70} <= {*group} or 5 in group) == [[10, 70], [5]]


def test_too_many_failures_implicate_all():
    assert culprits(range(100), lambda group: any(item % 2 for item in group)) == list(range(100))


def trace_batches(function):
    tensors = [torch.randn(3) for _ in range(COUNT)]
    specs = [InputTensorSpec.from_ranges([((1,), (3,), (4,))], torch.float32)] * COUNT
    with mock.patch.object(size_probing, "_mismatch_at", wraps=size_probing._mismatch_at) as probe:
        return trace_example(Example(as_module(function), tensors), specs).sizes, probe.call_count


def test_sizes_of_one_that_change_the_result_are_rejected():
    def model(*tensors):
        # No group of sizes would show this branch, since any other size of 1 hides it.
        is_alone = bool(tensors[7].shape[0] == 1) and sum(len(x) == 1 for x in tensors) == 1
        return tensors[20].squeeze(0), tensors[0] + is_alone

    sizes, probes = trace_batches(model)
    rejected = [at for at in range(COUNT) if sizes.rejection_reason([(1 if i == at else 3,) for i in range(COUNT)])]
    assert rejected == [7, 20]
    assert probes < 2 * COUNT


@pytest.mark.parametrize("hide", [lambda x: x.var(), lambda x: x[1:].sum() + x.new_zeros(len(x) - 1, 1)[:1]])
def test_a_nan_or_empty_result_hides_no_other_size(hide):
    def model(*tensors):
        return bool(tensors[5].shape[0] == 1) + sum(hide(x) for x in tensors if x is not tensors[5])

    sizes, _ = trace_batches(model)
    assert sizes.rejection_reason([(1 if i == 5 else 3,) for i in range(COUNT)])


def signature_of(function, *inputs):
    return trace_example(Example(as_module(function), inputs)).signature


def test_only_the_arguments_that_the_model_inspects_get_conditions():
    def model(*lists):
        factor = 1 + isinstance(lists[5], list) + 2 * (lists[8] is lists[9])
        return torch.cat([each[0] for each in lists]) * factor

    lists = [[torch.randn(2)] for _ in range(COUNT)]
    signature = signature_of(model, *lists)
    assert sorted(condition[0] for condition in signature.conditions) == ["separate", "type"]
    signature.check_call([tuple(lists[0]), lists[2], *lists[2:]], {})
    for changed in ([*lists[:5], tuple(lists[5]), *lists[6:]], [*lists[:9], lists[8], *lists[10:]]):
        with pytest.raises(InputError):
            signature.check_call(changed, {})


def test_only_the_keys_whose_order_matters_are_held_to_it():
    def model(given):
        return torch.cat([x for key, x in given.items() if key in ("k3", "k17", "k30")])

    signature = signature_of(model, {f"k{index}": torch.randn(2) for index in range(COUNT)})
    assert [condition[2] for condition in signature.conditions] == [("k3", "k17", "k30")]


def test_the_two_inputs_that_must_differ_are_found():
    signature = signature_of(lambda *x: torch.cat(x) * (2 if x[4] is x[21] else 1), *torch.randn(COUNT, 2).clone())
    assert [condition[:2] for condition in signature.conditions] == [("identity", (4, 21))]

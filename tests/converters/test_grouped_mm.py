"""Grouped matmuls."""

import pytest
import torch
import torch.nn.functional as F

from fx2trt import lower_to_trt, trt
from fx2trt.converters import experts
from fx2trt.converters.helpers import all_pairs
from fx2trt.testing import as_module, assert_converts, dynamic
from fx2trt.tracer import acc_ops
from tests.converters.layers import layers_of

ROWS = (1, 7, 40)


def offsets(scores):
    """The ends of the groups, for a routing that depends on the data."""
    return F.one_hot(scores.argmax(1), scores.shape[1]).sum(0).cumsum(0).int()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_groups_of_rows(dtype):
    weight = torch.randn(5, 16, 8).to(dtype) / 4
    assert_converts(
        lambda x: torch._grouped_mm(x, weight.mT, offsets(x[:, :5].float())),
        dynamic(ROWS, 8, dtype=dtype),
        ops={acc_ops.expert_matmul},
    )


@pytest.mark.parametrize(("limit", "loops"), [(5 * 4 * 8 * 4, 0), (5 * 4 * 8 * 4 - 1, 1)])
def test_only_large_weights_take_a_loop(monkeypatch, networks, limit, loops):
    monkeypatch.setattr(experts, "MOST_GATHERED_BYTES", limit)
    weight = torch.randn(3, 4, 8)
    model = as_module(lambda x: torch._grouped_mm(x, weight, offsets(x[:, :3])))
    rows = dynamic(ROWS, 4)
    lowered = lower_to_trt(model, [rows.sample(1)], input_specs=[rows.spec], device="cpu", verify=False)
    torch.testing.assert_close(lowered(x := rows.sample(2)), model(x))
    assert len(layers_of(networks[0], trt.LayerType.TRIP_LIMIT)) == loops


@pytest.mark.parametrize("most_pairs", [0, all_pairs.MOST_PAIRS], ids=["by scans", "by comparison"])
def test_unsorted_rows_and_repeated_writes(monkeypatch, most_pairs):
    monkeypatch.setattr(all_pairs, "MOST_PAIRS", most_pairs)
    weight = torch.randn(4, 64, 64) / 8

    def model(x, choice):
        products = (x.unsqueeze(1) @ weight[choice]).squeeze(1)
        return products, torch.ones(5, 64).index_copy(0, choice, products)

    choice = torch.tensor([3, 0, 3, 3, 1, 3, 0, 3, 3])
    assert_converts(model, torch.randn(9, 64), choice, ops={acc_ops.expert_matmul}, implicit_batch=False)


@pytest.mark.parametrize("ends", [[0, 0, 9], [9, 9, 9], [1, 5, 9], [4, 8, 9]])
def test_uneven_groups(ends):
    ends = torch.tensor(ends, dtype=torch.int32)
    assert_converts(torch._grouped_mm, torch.randn(9, 4), torch.randn(3, 4, 8), ends, implicit_batch=False)


def test_mixed_precision_lowers_the_product():
    weight, x = torch.randn(3, 8, 8) / 3, torch.randn(6, 8)
    model = as_module(lambda x, scores: torch._grouped_mm(x, weight, offsets(scores)))
    lowered = lower_to_trt(model, [x, torch.eye(6, 3)], lower_precision="fp16", device="cpu")
    assert 0 < (lowered(x, torch.eye(6, 3)) - model(x, torch.eye(6, 3))).abs().max() < 1e-2


def test_other_forms():
    def forms(x, stack):
        ends = offsets(x[:, :3])
        grouped_mm = torch._grouped_mm
        return grouped_mm(stack, x.T, ends), grouped_mm(x.T, x, ends), grouped_mm(stack, stack.mT)

    assert_converts(forms, dynamic((2, 7, 40), 4), torch.randn(3, 8, 4))


def test_infinity_stays_in_its_group():
    x, ends = torch.randn(8, 4), torch.tensor([3, 8], dtype=torch.int32)
    x[0, 0] = torch.inf
    assert_converts(
        lambda x, w: (torch._grouped_mm(x, w, ends), torch._grouped_mm(x.T, x, ends)), x, torch.randn(2, 4, 4)
    )

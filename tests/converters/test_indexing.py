import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fx2trt import Fx2TrtWarning
from fx2trt.testing import assert_converts, assert_refuses, dynamic
from fx2trt.tracer import acc_ops

COUNT, LENGTH = (1, 3, 7), (4, 5, 6)
MASK = torch.tensor([True, False, True, True])


def indices(*sizes, low=0, high=4, dtype=torch.int64):
    return dynamic(*sizes, dtype=dtype, values=lambda shape: torch.randint(low, high, shape))


def test_gather_with_a_smaller_index():
    assert_converts(torch.gather, dynamic(LENGTH, LENGTH), -1, indices(3, COUNT), ops={acc_ops.gather})


def test_index_select():
    assert_converts(
        torch.index_select, dynamic(2, LENGTH), 1, indices(COUNT, dtype=torch.int32), ops={acc_ops.index_select}
    )


def test_take():
    assert_converts(torch.take, dynamic(2, LENGTH), indices(COUNT, 2, low=-8, high=8))
    assert_converts(torch.take_along_dim, dynamic(2, LENGTH), indices(1, COUNT), 1)


INDEXINGS = {
    "list": lambda x, i: x[[0, 2]],
    "negative list": lambda x, i: x[:, [-1, 0], [1, -2]],
    "one tensor": lambda x, i: x[:, i],
    "adjacent": lambda x, i: x[:, i[:, None], i],
    "separated": lambda x, i: x[i, :, i[:, None]],
    "beside slices": lambda x, i: x[None, i, 1:, -1],
    "constant mask": lambda x, i: x[..., MASK] + 1,
}


@pytest.mark.parametrize("name", INDEXINGS)
def test_advanced_indexing(name):
    assert_converts(INDEXINGS[name], dynamic(LENGTH, LENGTH, 4), indices(COUNT, low=-4), ops={acc_ops.index})


def test_export_refuses_a_mask_beside_a_list():
    assert_refuses(lambda x: x[[0, 1, -1], :, MASK], torch.randn(4, 5, 4), match="can't capture")


def test_constants_may_decide_sizes():
    def select(x):
        return x.masked_select(MASK), x[MASK.nonzero()[:, 0]], x.repeat_interleave(MASK.long() * 2, 0)

    assert_converts(select, torch.randn(4, 4))


@pytest.mark.parametrize(
    "function",
    [
        torch.nonzero,
        torch.unique,
        torch.unique_consecutive,
        torch.repeat_interleave,
        F.one_hot,
        lambda x: torch.where(x > 1),
        lambda x: x[x > 1],
        lambda x: x.masked_select(x > 1),
        lambda x: x[: x[0].item()],
        lambda x: torch.zeros(x[1].item()),
        lambda x: torch.arange(x[0].item(), x[0].item() + 2),
    ],
)
@pytest.mark.filterwarnings("ignore:An engine can't check values")
def test_data_may_not_decide_sizes(function):
    assert_refuses(function, torch.tensor([1, 2, 2]), match="depends on the values in a tensor")


def test_a_given_size_lets_data_decide_the_rest():
    repeats = torch.tensor([0, 3, 0, 1, 2, 0])
    assert_converts(lambda x, n: x.repeat_interleave(n, 0, output_size=6), torch.randn(6, 2), repeats)
    assert_converts(lambda x: torch.nonzero_static(x, size=4), dynamic(COUNT, 2, dtype=torch.bool))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32])
def test_item_is_a_number(dtype):
    assert_converts(lambda x: x * (x.max().item() + 1), dynamic(COUNT, dtype=dtype), ops={acc_ops.item})


def test_item_as_a_position():
    assert_converts(lambda x, at: (x[at.item()], x.roll(at.item(), 0)), dynamic(LENGTH, 2), torch.tensor(-3))


def test_item_as_the_start_of_a_slice_of_known_length():
    def read(cache, at):
        start = at.item()
        torch._check(start >= 0)
        torch._check(start + 2 <= cache.shape[0])
        return cache[start : start + 2] * 2

    with pytest.warns(Fx2TrtWarning, match="can't check values"):
        assert_converts(read, torch.randn(6, 2), torch.tensor(3))


def test_one_hot():
    assert_converts(F.one_hot, indices(COUNT, 2), 5)


def test_embedding():
    assert_converts(nn.Embedding(4, 3, padding_idx=1), indices(COUNT, 2), ops={acc_ops.embedding})


def test_embedding_with_max_norm_rewrites_its_table():
    assert_converts(lambda at, table: F.embedding(at, table, max_norm=1.0), indices(COUNT), torch.randn(6, 3))


@pytest.mark.parametrize("padding_idx", [None, 1])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(mode, padding_idx):
    bag = nn.EmbeddingBag.from_pretrained(torch.randn(4, 3), mode=mode, padding_idx=padding_idx)
    offsets = torch.tensor([0, 0, 1, 4, 4])
    assert_converts(bag, indices((4, 6, 11)), offsets, ops={acc_ops.embedding_bag})


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_of_rows(mode):
    assert_converts(nn.EmbeddingBag(4, 3, mode=mode), indices(COUNT, 3))


def test_embedding_bag_with_weights_and_a_last_offset():
    bag = nn.EmbeddingBag(4, 3, mode="sum", include_last_offset=True)
    assert_converts(bag, torch.tensor([3, 0, 3, 1]).int(), torch.tensor([0, 3, 3, 4]).int(), torch.randn(4))

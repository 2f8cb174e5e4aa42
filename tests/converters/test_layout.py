import pytest
import torch
import torch.nn.functional as F

from fx2trt.testing import assert_converts, assert_refuses, dynamic
from fx2trt.tracer import acc_ops

ROWS, COLUMNS = (1, 3, 5), (1, 4, 6)

REARRANGEMENTS = {
    "view": (lambda x: x.view(-1, 2), acc_ops.reshape),
    "unflatten": (lambda x: x.unflatten(-1, (-1, 2)), acc_ops.reshape),
    "flatten": (lambda x: x.flatten(1), acc_ops.flatten),
    "squeeze": (lambda x: x[:, :, :1].squeeze(-1), acc_ops.squeeze),
    "unsqueeze": (lambda x: x.unsqueeze(-2), acc_ops.unsqueeze),
    "transpose": (lambda x: x.transpose(0, -1), acc_ops.permute),
    "contiguous": (lambda x: x.mT.contiguous(), acc_ops.contiguous),
    "expand": (lambda x: x[:, None].expand(2, -1, x.shape[1], -1, -1), acc_ops.expand),
    "tile": (lambda x: x.tile(2, 3), acc_ops.tile),
    "repeat": (lambda x: x.repeat(2, 1, x.shape[0], 1), acc_ops.tile),
    "repeat_interleave": (lambda x: x.repeat_interleave(3, dim=1), acc_ops.expand),
    "flip": (lambda x: x.flip(0, -2), acc_ops.flip),
    "rot90": (lambda x: x.rot90(3), acc_ops.flip),
    "roll": (lambda x: x.roll((7, -1), (0, 1)), acc_ops.roll),
    "roll flat": (lambda x: x.roll(5), acc_ops.roll),
    "roll by a size": (lambda x: x.roll(x.shape[0], 1), acc_ops.roll),
    "cat": (lambda x: torch.cat([x, x.long(), torch.empty(0)], -2), acc_ops.cat),
    "stack": (lambda x: torch.stack([x, -x], -1), acc_ops.cat),
    "meshgrid": (lambda x: torch.meshgrid(x[:, 0, 0], x[0, :, 0], indexing="xy"), acc_ops.expand),
    "tril": (lambda x: x.movedim(-1, 0).tril(1), acc_ops.where),
    "triu": (lambda x: x.movedim(-1, 0).triu(-1), acc_ops.where),
    "diagonal": (lambda x: x.diagonal(0, 1, 0), acc_ops.index_select),
    "diag_embed": (lambda x: torch.diag_embed(x.mT, -1, 0, 2), acc_ops.where),
    "block_diag": (lambda x: torch.block_diag(x[..., 0], x[0]), acc_ops.cat),
}


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_rearrangements(name):
    function, op = REARRANGEMENTS[name]
    assert_converts(function, dynamic(ROWS, COLUMNS, 4), ops={op})


@pytest.mark.parametrize(
    "function",
    [lambda x: F.pixel_shuffle(x, 2), lambda x: F.pixel_unshuffle(x, 2), lambda x: F.channel_shuffle(x, 4)],
)
def test_shuffles(function):
    assert_converts(function, dynamic(ROWS, 8, 4, 6))


def test_copies_are_the_same_ops():
    def copies(x):
        swapped = torch.permute_copy(torch.transpose_copy(torch.unsqueeze_copy(x, 0), 0, 1), (2, 1, 0))
        row = torch.select_copy(torch.slice_copy(torch.alias_copy(x), 1, 1), 0, -1)
        return torch.expand_copy(swapped, (-1, 2, -1)), torch.view_copy(row, (-1, 1)), *torch.split_copy(x, 3, 1)

    assert_converts(copies, dynamic(ROWS, 4), ops={acc_ops.permute, acc_ops.expand, acc_ops.reshape, acc_ops.split})


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)], ids=str)
def test_rank_0_and_empty_tensors(shape):
    assert_converts(lambda x: (x.flip(0), x.roll(1), x.tile(2, 1), x.flatten(), x.squeeze()), torch.randn(shape))


def test_a_dynamic_size_may_be_0():
    assert_converts(lambda x: (x.flip(0), x.roll(2, 0), x.repeat(2, 2), torch.cat([x, x])), dynamic((0, 3, 4), 2))


@pytest.mark.parametrize(
    "x", [torch.tensor([[2**53 + 1, -(2**62)]]), torch.tensor([[True, False]])], ids=["int", "bool"]
)
def test_values_are_moved_exactly(x):
    assert_converts(lambda x: (x.flip(1), x.roll(1), x.tile(2, 2), x[0].diag(1), x.tril()), x)


def test_diagonals_keep_nan_to_themselves():
    x = torch.tensor([[1.0, torch.nan], [torch.inf, 2.0]])
    assert_converts(lambda x: (x.diagonal(), x.diag_embed(), x.tril(-1), x.diagonal(5)), x)


def test_reading_bits_as_another_dtype_is_refused():
    assert_refuses(lambda x: x.view(torch.int32), torch.randn(3), match="bits")

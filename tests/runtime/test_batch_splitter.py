import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fx2trt
from fx2trt import BatchSplitter, InputError, UnsupportedError
from fx2trt.testing import as_module
from tests.archive.files import SPLIT


class Tagger(nn.Module):
    """The hidden state has the batch in dimension 1, `scale` has none, and `seen` is updated in place."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 2, batch_first=True)

    def forward(self, x, scale, *, seen):
        assert (x < 100).all()
        seen += x[:, 0, 0]
        steps, hidden = self.gru(x * scale)
        return {"steps": steps, "hidden": hidden}


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def lower(model, *inputs, **options):
    return fx2trt.lower_to_trt(model, inputs, **{"max_batch_size": 4, "device": "cpu", "verify": False, **options})


def test_a_loaded_model_takes_any_batch(tmp_path):
    model, scale = Tagger().eval(), torch.tensor(0.5)
    lowered = lower(model, torch.randn(2, 5, 3), scale, kwarg_inputs={"seen": torch.zeros(2)})
    fx2trt.save(lowered, tmp_path / "model.fx2trt", with_reference=True)
    splitter, sizes = BatchSplitter(fx2trt.load(tmp_path / "model.fx2trt", "cpu")), []
    splitter.module.engine.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    for batch in (1, 4, 8, 9):
        x, ours, theirs = torch.randn(batch, 5, 3), torch.ones(batch), torch.ones(batch)
        assert_close(splitter(x, scale, seen=ours), model(x, scale, seen=theirs))
        assert_close(ours, theirs)
    assert sizes == [1, 4, 4, 4, 3, 3, 3]

    x[-1] = 200
    with pytest.raises(fx2trt.PathError, match="fail a check"):
        splitter(x, scale, seen=ours)
    assert_close(ours, theirs)  # The pieces before the bad one have written nothing.
    for arguments, seen in [((x, scale), ours[:8]), ((x[:, :4], scale), ours), ((x[:0], scale), ours[:0])]:
        with pytest.raises(InputError, match=r"however the batch is split: x has .* must be \[1..4, 5, 3\]"):
            splitter(*arguments, seen=seen)


def test_each_form_of_call_is_split():
    def model(x, bias=None):
        return x.relu() if bias is None else x + bias

    x = torch.randn(11, 3)
    splitter = BatchSplitter(lower(model, x[:2], additional_inputs=[(x[:2], x[2:4])]))
    assert_close((splitter(x), splitter(x, bias=-x)), (model(x), model(x, -x)))


def test_the_pieces_respect_the_smallest_batch():
    def splitter(*batches):
        ranges = [((low, 3), (high, 3), (high, 3)) for low, high in batches]
        specs = [fx2trt.InputTensorSpec.from_ranges(ranges, torch.float32)]
        return BatchSplitter(lower(nn.ReLU(), x[:8], input_specs=specs, max_batch_size=None))

    x = torch.randn(9, 3)
    assert_close(splitter((2, 3), (6, 8))(x), x.relu())
    with pytest.raises(InputError, match=r"has shape \(9, 3\), and a piece must be \[5..8, 3\]"):
        splitter((5, 8))(x)


def test_a_trace_for_one_sample_gets_no_piece():
    def model(x):
        return x * 2 if x.shape[0] == 1 else x + 1

    x = torch.randn(4, 3)
    splitter = BatchSplitter(lower(model, x[:2], max_batch_size=2))
    assert_close((splitter(x), splitter(x[:1])), (model(x), model(x[:1])))
    with pytest.raises(InputError, match=r"a piece must be \[2, 3\]"):
        splitter(x[:3])


def test_an_unknown_op_needs_the_users_word(split):
    with pytest.raises(UnsupportedError, match=r"(?s)can't tell how aten.*solve.*engines.py.*assume_independent=True"):
        BatchSplitter(split)
    x = torch.randn(7, 2)
    assert_close(
        BatchSplitter(split, assume_independent=True)(x), torch.cat([split(x[:2]), split(x[2:6]), split(x[6:])])
    )


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (Counter(), {}, r"keeps state \(calls\)"),
        (as_module(lambda x: (x + 1, x.sum(0))), {}, r"output\[1\] has no dimension of the batch's size"),
        (nn.ReLU(), {"max_batch_size": None}, "Lower it with max_batch_size"),
    ],
)
def test_no_assumption_helps_against(model, options, reason):
    with pytest.raises(UnsupportedError, match=reason):
        BatchSplitter(lower(model, torch.randn(2, 3), **options), assume_independent=True)


def test_an_older_archive_is_refused():
    with pytest.raises(UnsupportedError, match="older release"):
        BatchSplitter(fx2trt.load(SPLIT, "cpu"))

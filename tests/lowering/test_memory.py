"""Lowering a large model makes no needless copy of its weights."""

import copy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fx2trt import lower_to_trt
from fx2trt.engine import worker
from fx2trt.lowering import derived_weights
from fx2trt.reference.layers import products
from fx2trt.tracer.eager import example, model_copy, shared_weights
from tests.helpers.one_engine import Net


@pytest.fixture
def cloned_shapes(monkeypatch):
    """Treats any model as large, and collects the shapes of the tensors that eager runs copy."""
    shapes, cloned = set(), model_copy.cloned
    monkeypatch.setattr(shared_weights, "_MIN_BYTES", 0)
    for module in (example, model_copy):
        monkeypatch.setattr(module, "cloned", lambda tensor: shapes.add(tensor.shape) or cloned(tensor))
    return shapes


def with_total(function):
    model = Net(function, linear=nn.Linear(3, 5))
    model.register_buffer("total", torch.zeros(2, 5))
    return model


def test_a_written_buffer_costs_no_copy_of_the_weights(cloned_shapes):
    model, x = with_total(lambda self, x: self.total.add_(self.linear(x)) * 2), torch.randn(2, 3)
    assert_close(lower_to_trt(model, [x], device="cpu")(x), model(x))
    assert cloned_shapes == {(2, 5)}


def test_a_written_parameter_is_still_copied(cloned_shapes):
    def forward(self, x):
        self.total.add_(1)
        self.linear.weight.data.mul_(0.5)
        return self.linear(x) + self.total

    model, x = with_total(forward), torch.randn(2, 3)
    before = copy.deepcopy(model.state_dict())
    lowered = lower_to_trt(model, [x], device="cpu")
    assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert (5, 3) in cloned_shapes
    for _ in range(2):
        assert_close(lowered(x), model(x))


def test_the_evaluator_widens_a_large_matrix_in_blocks(monkeypatch):
    monkeypatch.setattr(products, "_WIDENED_ELEMENTS", 40)
    model, x = nn.Linear(8, 23, bias=False).bfloat16(), torch.randn(2, 3, 8).bfloat16()
    lowered = lower_to_trt(model, [x], device="cpu")
    with mock.patch.object(products, "widen", wraps=products.widen) as widen:
        assert_close(lowered(x), model(x))
    assert [call.args[0].numel() for call in widen.call_args_list] == [48, 40, 40, 40, 40, 24]


@pytest.mark.skipif(sys.platform != "linux", reason="the worker process needs Linux")
def test_the_worker_keeps_large_weights_in_an_unnamed_file(monkeypatch, tmp_path):
    monkeypatch.setattr(worker, "MAX_WEIGHT_BYTES_IN_MEMORY", 1000)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    worker.stop_idle()
    mapped, outcome = [], worker.Worker.outcome

    def watched(self, progress):
        mapped.append(Path(f"/proc/{self.process.pid}/maps").read_text())
        return outcome(self, progress)

    monkeypatch.setattr(worker.Worker, "outcome", watched)
    model = nn.Linear(1024, 1024, bias=False)
    model.weight.data.fill_(0.5)[-1, -1] = 1234.5678
    lowered = lower_to_trt(model, [torch.randn(2, 1024)], device="cpu")
    worker.stop_idle()
    assert str(tmp_path) in mapped[0]
    assert not list(tmp_path.iterdir())
    assert model.weight[-1, -1].detach().numpy().tobytes() in lowered.engines[0].engine.serialize()


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_weights_that_passes_compute_move_to_a_file_and_the_models_own_stay(monkeypatch, precision):
    monkeypatch.setattr(worker, "MAX_WEIGHT_BYTES_IN_MEMORY", 100)
    weights = {name: nn.Parameter(torch.randn(8, 8) / 4) for name in "ab"}
    model, x = Net(lambda self, x: x @ (self.a * 2) @ self.b.view(1, 8, 8), **weights), torch.randn(2, 8)
    addresses = [weight.data_ptr() for weight in model.parameters()]
    with mock.patch.object(derived_weights, "allocate_in_file", wraps=derived_weights.allocate_in_file) as allocate:
        lowered = lower_to_trt(model, [x], device="cpu", lower_precision=precision, build_in_process=True)
    allocate.assert_called_once_with(256 + 2 * 128 * bool(precision))
    assert addresses == [weight.data_ptr() for weight in model.parameters()]
    assert_close(lowered(x), model(x), atol=2e-2 if precision else 1e-5, rtol=0)

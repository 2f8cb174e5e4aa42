"""The trial runs of a large model skip repeated matmuls, and still detect eager errors and size-1 branches."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fx2trt import InputTensorSpec, UnsupportedError
from fx2trt.accuracy.consecutive import ContinuingModel
from fx2trt.accuracy.verifier import Verifier
from fx2trt.tracer.eager import matmul_reuse
from fx2trt.tracer.eager.example import Example
from fx2trt.tracer.eager.matmul_reuse import reuse_matmuls, skip_repeated_matmuls
from fx2trt.tracer.trace import trace_example

WIDTH = 512
MATMUL_FLOPS = 2 * WIDTH * WIDTH


class Stack(nn.Module):
    def __init__(self, between=torch.relu_):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.between = between

    def forward(self, x):
        for layer in self.layers:
            x = layer(self.between(x + 0))
        return x


@torch.no_grad()
def test_a_repeated_matmul_shape_is_computed_once_and_for_one_row():
    model = Stack()
    with FlopCounterMode(display=False) as counter, skip_repeated_matmuls(model):
        assert model(torch.randn(3, WIDTH)).shape == (3, WIDTH)
    assert counter.get_total_flops() == MATMUL_FLOPS


@torch.no_grad()
def test_cached_matmuls_keep_their_values():
    model, x, y = Stack(), torch.randn(1, WIDTH), torch.randn(1, WIDTH)
    expected = [model(x), model(x), model(y)]
    with FlopCounterMode(display=False) as counter, reuse_matmuls(model):
        model(x).zero_()
        actual = [model(x), model(x), model(y)]
    assert all(map(torch.equal, actual, expected))
    assert counter.get_total_flops() == 8 * MATMUL_FLOPS


def test_a_consecutive_call_computes_only_the_matmuls_whose_operands_have_changed():
    scales, x = iter([1] * 8 + [1, 1, 1, 2]), torch.randn(1, WIDTH)
    example = Example(Stack(lambda x: x * next(scales)), [x])
    model, verifier = ContinuingModel(example, copy_parameters=False), Verifier(example, None, 0.0)
    counts, results = [], []
    for _ in range(3):
        with FlopCounterMode(display=False) as counter:
            results += model.call([x], verifier).outputs
        counts.append(counter.get_total_flops() // MATMUL_FLOPS)
    assert counts == [4, 0, 1]
    assert [torch.equal(results[0], result) for result in results] == [True, True, False]


@torch.no_grad()
def test_a_write_to_a_weight_empties_the_cache():
    model, x = Stack(), torch.randn(1, WIDTH)
    with reuse_matmuls(model):
        model(x)
        model.layers[0].weight.data[:9] += 1
        actual = model(x)
    assert torch.equal(actual, model(x))


def test_a_last_layer_that_eager_rejects_is_refused():
    model = Stack()
    model.layers[-1].double()
    with pytest.raises(UnsupportedError, match="fails in plain PyTorch"):
        trace_example(Example(model, [torch.randn(2, WIDTH)]))


@pytest.mark.parametrize("factor", [1, 2])
def test_a_branch_at_size_1_is_found(factor):
    model = Stack(lambda x: x * (factor if x.shape[0] == 1 else 1))
    spec = InputTensorSpec.from_ranges([((1, WIDTH), (2, WIDTH), (4, WIDTH))], torch.float32)
    sizes = trace_example(Example(model, [torch.randn(2, WIDTH)]), [spec]).sizes
    assert (sizes.rejection_reason([(1, WIDTH)]) is None) == (factor == 1)


def test_a_stateless_model_runs_once_in_eager(capsys):
    trace_example(Example(Stack(lambda x: print(type(x).__name__) or x), [torch.randn(2, WIDTH)]))
    assert capsys.readouterr().out.split().count("Tensor") == 4


def test_state_is_found_in_a_model_that_fails_if_matmuls_are_skipped():
    class Counting(Stack):
        steps = 0

        def forward(self, x):
            result = super().forward(x)
            if not torch.compiler.is_exporting():
                torch.multinomial(result.abs(), 1)  # It rejects zeros.
            self.steps += 1
            return result * self.steps

    with pytest.raises(UnsupportedError, match="steps"):
        trace_example(Example(Counting(), [torch.randn(2, WIDTH)]))


class Pair(Stack):
    """Adds `same` to a late layer's input if its arguments are one tensor. It reads them, as if for a padding mask."""

    def __init__(self, same):
        super().__init__()
        self.same = same

    def forward(self, x, y):
        if not torch.compiler.is_exporting():
            bool(y.all())
        hidden = self.layers[1](self.layers[0](x + y))
        return self.layers[3](self.layers[2](self.same(hidden) if x is y else hidden))


@pytest.mark.parametrize(
    ("same", "matters", "needs_values"),
    [
        (lambda x: x, False, False),
        (lambda x: x * 1, False, True),
        (lambda x: x * 2, True, True),
        (lambda x: x * 2 if x.any() else x, True, True),
        (lambda x: x * 2 if any(x.flatten().tolist()) else x, True, True),
        (lambda x: x * 2 if len(x.nonzero()) else x, True, True),
    ],
)
def test_whether_one_tensor_may_be_passed_twice_is_first_tried_without_matmuls(same, matters, needs_values):
    with mock.patch.object(matmul_reuse._MatmulCacheMode, "call", autospec=True) as call:
        call.side_effect = lambda _, op, args, kwargs: op(*args, **kwargs)
        module = trace_example(Example(Pair(same), [torch.randn(2, WIDTH), torch.randn(2, WIDTH)]))
    assert any(condition[0] == "identity" for condition in module.signature.conditions) == matters
    assert any(each.args[1] in matmul_reuse.MATMULS for each in call.call_args_list) == needs_values

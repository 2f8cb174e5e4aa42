import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fx2trt
from fx2trt import AccuracyError, InputError, InputTensorSpec, tensorrt_converter
from fx2trt.runtime import LoweredModule
from fx2trt.testing import as_module
from fx2trt.tracer import acc_ops
from fx2trt.tracer.eager.input_copies import copies_as_given


def lower(model, *inputs, **options):
    return fx2trt.lower_to_trt(as_module(model), inputs, device="cpu", **options)


@pytest.fixture
def calls(monkeypatch):
    """The inputs of each call that verification makes."""
    seen, run = [], LoweredModule.run_flat
    monkeypatch.setattr(LoweredModule, "run_flat", lambda self, tensors: seen.append(tensors) or run(self, tensors))
    return seen


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        return self.total.copy_(self.total.abs() + x) * 1


class TestConsecutiveCalls:
    def test_they_leave_the_state_as_it_was(self):
        model, x = Accumulator(), torch.ones(3)
        lowered = lower(model, x)
        assert "3 consecutive calls" in lowered.summary()
        assert [lowered(x)[0], lowered(x)[0], model.total[0]] == [1, 2, 0]

    def test_a_fault_that_the_initial_state_hides_is_found(self, registries):
        tensorrt_converter(acc_ops.abs)(lambda network, target, args, kwargs, name: kwargs["input"])
        with pytest.raises(AccuracyError, match="Consecutive call 2"):
            lower(Accumulator(), -torch.ones(3))

    def test_a_model_that_fails_on_a_later_call_is_lowered(self):
        class Log(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("row", torch.zeros(1, dtype=torch.int64))

            def forward(self, x):
                self.row.add_(1)
                return x[self.row]

        assert "Left out: consecutive call 2" in lower(Log(), torch.randn(2, 3)).summary()


class TestInputsAsGiven:
    def test_copies_keep_strides_and_shared_memory(self):
        base = torch.arange(400.0).view(20, 20)
        given = [a := base[5:7].T, a, base[6, 1::2], base[0, :1].expand(4), base[:0]]
        copies = copies_as_given(given)
        assert_close(copies, given, check_stride=True)
        copies[0].zero_()
        assert copies[0] is copies[1] and not copies[2].any() and given[2].all()

    def test_the_engine_gets_them(self, calls):
        x = torch.randn(4, 6)[:, ::2]
        lower(torch.add, x, x)
        assert calls[0][0] is calls[0][1] and calls[0][0].stride() == (6, 2)

    def test_a_branch_on_shared_memory_is_not_verified_on_clones(self):
        def model(a, b):
            return a * 2 if not torch.compiler.is_exporting() and a.data_ptr() == b.data_ptr() else a - b

        x = torch.randn(4)
        with pytest.raises(fx2trt.Fx2TrtError):
            lower(model, x, x[:])

    def test_the_users_tensors_are_not_written(self):
        x = torch.ones(2, 3)
        lower(lambda a: a.add_(1) * 2, x.T)
        assert (x == 1).all()


class TestSizes:
    @pytest.mark.parametrize("is_taken", [lambda n: n > 4, lambda n: 4 < n < 8, lambda n: n == 8, lambda n: n == 3])
    def test_a_branch_that_tracing_cannot_see_is_refused(self, is_taken):
        def model(x):
            return x * 5 if isinstance(x.shape[0], int) and is_taken(x.shape[0]) else x + 1

        with pytest.raises(AccuracyError, match="a branch that tracing can't see"):
            lower(model, torch.randn(2), max_batch_size=8)

    def test_they_cover_each_profile_and_obey_its_guards(self, calls):
        spec = InputTensorSpec((-1,), torch.float32, shape_ranges=[((4,), (8,), (40,)), ((100,), (120,), (400,))])
        for _ in range(2):
            lower(lambda x: x.view(-1, 4).tanh(), torch.randn(8), input_specs=[spec])
        sizes = [len(x) for (x,) in calls]
        assert sizes[: len(sizes) // 2] == sizes[len(sizes) // 2 :]
        assert {4, 40, 100, 120, 400} < set(sizes) and len(set(sizes)) > 12 and not any(n % 4 for n in sizes)

    def test_the_budget_limits_them_and_the_summary_says_so(self, calls, monkeypatch, tmp_path):
        monkeypatch.setattr("fx2trt.lowering.verification.EVALUATOR_BUDGET", 10**8)
        lowered = lower(nn.Linear(500, 500), torch.randn(2, 500), max_batch_size=4096)
        assert max(len(x) for (x,) in calls) == 128 and sum(len(x) for (x,) in calls) * 500 * 500 < 10**8
        assert "up to [(128, 500)]" in lowered.summary()
        assert "Left out: the largest shapes, [(4096, 500)]: they exceed the evaluator's budget" in lowered.summary()
        fx2trt.save(lowered, tmp_path / "model", with_reference=True)
        for restored in (fx2trt.load(tmp_path / "model", "cpu"), pickle.loads(pickle.dumps(lowered))):
            assert restored.summary() == lowered.summary()

    def test_overflow_from_repeating_the_example_is_no_fault(self):
        lowered = lower(lambda x: x.T @ x, torch.full((2, 4), 30.0), max_batch_size=512, lower_precision="fp16")
        assert "explain a mismatch" in lowered.summary()

    def test_a_threshold_that_rounding_crosses_on_generated_values_is_no_fault(self):
        x = torch.tensor([[0.1], [2.0], [1.00001 / 0.75]])
        lowered = lower(lambda x: x[(x @ torch.ones(1, 4))[:, 0] > 1], x, lower_precision="fp16", min_acc_module_size=0)
        assert "explain a mismatch" in lowered.summary()

    def test_indices_that_other_sizes_put_out_of_range_are_no_fault(self):
        x, rows = torch.randn(9, 3), torch.tensor([8, 7])
        lowered = lower(lambda x, rows: x[rows], x, rows, additional_inputs=[(x[:3], rows % 3)])
        assert "other size(s)" in lowered.summary() and "Left out" not in lowered.summary()

    def test_a_short_mask_that_only_the_trace_reads_does_not_reach_the_engine(self, calls, caplog):
        def model(x, mask):
            if not torch.compiler.is_exporting() and mask.all():  # As transformers does.
                return x * 2
            return x * 2 * mask[torch.arange(x.shape[0])]

        lowered = lower(model, torch.randn(2, 3), torch.ones(2, 1, dtype=torch.bool), max_batch_size=64)
        assert "take another path" in lowered.summary() and "out of range" not in caplog.text
        assert all(len(x) <= len(mask) for x, mask in calls) and any(len(x) < len(mask) for x, mask in calls)

    @pytest.mark.parametrize("include_last_offset", [False, True])
    def test_offsets_that_other_sizes_make_invalid_are_no_fault(self, include_last_offset):
        bag = nn.EmbeddingBag(10, 3, mode="sum", include_last_offset=include_last_offset)
        larger = (torch.arange(20) % 10, torch.tensor([0, 3, 4, 9, 9, 15, 20]))
        lowered = lower(bag, torch.arange(6), torch.tensor([0, 2, 6]), additional_inputs=[larger])
        assert lowered.verified_error < 1e-5

    def test_python_code_gets_no_larger_inputs(self, calls):
        lowered = lower(
            nn.Sequential(nn.Tanh()), torch.randn(2, 3), max_batch_size=64, leaf_module_list=[nn.Sequential]
        )
        assert max(len(x) for (x,) in calls) == 2 and "might not end" in lowered.summary()


class TestCompare:
    X = torch.randn(4, 3)

    def test_it_gets_both_results_and_can_accept_more(self, registries):
        tensorrt_converter(acc_ops.abs)(lambda network, target, args, kwargs, name: kwargs["input"])
        lowered = lower(lambda x: {"y": x.abs()}, self.X, compare=lambda a, b: (a["y"].abs() == b["y"]).all())
        assert lowered.verified_error > 0.5 and "with the compare function" in lowered.summary()
        assert "can't store a function" in lowered.self_check

    def test_it_gets_only_the_result_of_a_model_that_updates_its_arguments(self):
        def model(x, cache):
            cache["sum"] = cache["sum"] + x
            return x.tanh(), cache

        seen = []
        lower(model, self.X, {"sum": self.X * 2}, compare=lambda *results: seen.extend(results))
        assert_close(seen[:2], [(self.X.tanh(), {"sum": self.X * 3})] * 2)

    def test_results_within_the_tolerance_keep_the_self_check(self):
        assert not isinstance(lower(torch.tanh, self.X, compare=assert_close).self_check, str)

    @pytest.mark.parametrize("compare", [lambda a, b: len(a) < 8, lambda a, b: assert_close(a, b + 1)])
    def test_it_can_reject(self, compare):
        with pytest.raises(AccuracyError, match="compare rejects the result"):
            lower(torch.tanh, self.X, max_batch_size=8, compare=compare)

    @pytest.mark.parametrize("compare", ["close", lambda a, b: (a - b).abs().max(), torch.eq])
    def test_it_must_be_a_function_that_decides(self, compare):
        with pytest.raises(InputError, match="compare"):
            lower(torch.tanh, self.X, compare=compare)

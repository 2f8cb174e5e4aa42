"""Calls that differ in more than their sizes: a None, a flag, a dtype, a list's length, or a number."""

import copy
import io
import pickle
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import fx2trt
from fx2trt import Fx2TrtWarning, InputError, InputTensorSpec, UnsupportedError, lower_to_trt

pytestmark = pytest.mark.filterwarnings("error::fx2trt.Fx2TrtWarning")


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.mix = function, nn.Linear(4, 4)
        self.register_buffer("table", randn(10, 4))

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Pooling(nn.Module):
    def forward(self, x, mask=None, *, normalize=False, scale=1.0):
        x = x.mean(1) if mask is None else (x * mask[..., None]).sum(1)
        return x.softmax(-1) * scale if normalize else x * scale


def lower(model, example, *others, **options):
    options = {"require_full_compilation": True, "device": "cpu", **options}
    return lower_to_trt(model.eval(), example, additional_inputs=others, **options)


def assert_agree(lowered, model, *calls):
    for call in calls:
        args, kwargs = ((), call) if isinstance(call, dict) else (call, {})
        with torch.no_grad():
            assert_close(lowered(*args, **kwargs), model(*args, **kwargs), rtol=1e-4, atol=1e-4)


def reloaded(lowered):
    fx2trt.save(lowered, file := io.BytesIO(), with_reference=True)
    return fx2trt.load(io.BytesIO(file.getvalue()), device="cpu")


def masked(batch, length):
    return randn(batch, length, 4), randn(batch, length) > 0


def test_each_form_gets_an_engine_for_the_sizes_of_all_forms():
    model = Pooling()
    lowered = lower(model, masked(2, 5), (randn(4, 9, 4), None), {"x": randn(3, 6, 4), "normalize": True})
    assert len(lowered.engines) == 3
    assert "Trace 2, for (x, mask=None)" in lowered.summary()
    calls = masked(3, 7), (randn(2, 5, 4),), (randn(3, 8, 4), None), {"x": randn(4, 9, 4), "normalize": True}
    for module in (lowered, reloaded(lowered), pickle.loads(pickle.dumps(lowered)), copy.deepcopy(lowered)):
        assert_agree(module, model, *calls)
        with pytest.raises(InputError, match=r"(?s)None of the model's 3 traces.*normalize"):
            module(*masked(2, 5), normalize=True)
    with pytest.warns(Fx2TrtWarning, match="only calls like the example"):
        assert lowered.engine is lowered.engines[0]
    report = fx2trt.explain(model, masked(2, 5), additional_inputs=[(randn(4, 9, 4), None)])
    assert len(report.engines) == 2


def test_dtypes_ranks_and_list_lengths_are_forms():
    model = Net(lambda _, parts: torch.stack(parts).sum(0) * 2)
    calls = [([randn(2, 3)],), ([randn(2, 3)] * 3,), ([torch.arange(6).view(2, 3)],), ([randn(3)],)]
    lowered = lower(model, *calls, max_batch_size=4)
    assert len(lowered.engines) == 4
    assert_agree(lowered, model, *calls, ([randn(4, 3) for _ in range(3)],))


def test_other_forms_take_the_profiles_of_input_specs():
    ranges = [((1, 2, 4), (2, 5, 4), (3, 6, 4)), ((1, 7, 4), (1, 8, 4), (1, 20, 4))]
    specs = [InputTensorSpec.from_ranges(ranges, torch.float32)]
    lowered = lower(Pooling(), (randn(2, 5, 4),), masked(3, 6), input_specs=specs)
    assert_agree(lowered, Pooling(), masked(1, 20), masked(2, 2), (randn(1, 20, 4),))
    with pytest.raises(InputError, match=r"additional_inputs\[0\] contradicts input_specs"):
        lower(Pooling(), (randn(2, 5, 4),), masked(4, 6), input_specs=specs)


def test_a_size_that_one_form_needs_stays_static_there():
    model = Net(lambda m, x, project: m.mix(x) if project else x + 1)
    lowered = lower(model, (randn(2, 4), True), (randn(2, 7), False))
    assert_agree(lowered, model, (randn(2, 4), True), (randn(2, 5), False))


def test_a_call_that_fails_in_eager_is_named():
    with pytest.raises(InputError, match=r"additional_inputs\[1\]: The model fails in plain PyTorch"):
        lower(Pooling(), masked(2, 5), masked(3, 5), (randn(2, 5, 4), "mask"))


def test_numbers_that_vary_become_inputs():
    model = Net(lambda m, x, step, strength: x + strength * m.mix(x + m.table[step]) / (1 + strength**2))
    x = randn(2, 4)
    lowered = lower(model, (x, 9, 7.5), (x, 2, 3), max_batch_size=4)
    assert len(lowered.engines) == 1
    for module in (lowered, reloaded(lowered)):
        assert_agree(module, model, (x, 0, 0.1), (randn(4, 4), -1, 5), (x, np.int64(4), np.float64(-2)))
        with pytest.raises(InputError, match="inputs_1 must be an int"):
            module(x, 2.0, 1.0)
        with pytest.raises(InputError, match="float32"):
            module(x, 2, 1e60)


def test_a_number_that_is_left_to_its_default_varies_too():
    lowered = lower(Pooling(), masked(2, 5), {"x": randn(2, 5, 4), "mask": randn(2, 5) > 0, "scale": 0.5})
    assert len(lowered.engines) == 1
    assert_agree(lowered, Pooling(), masked(2, 5), {"x": randn(2, 5, 4), "mask": randn(2, 5) > 0, "scale": -3.25})


def test_an_int_is_no_float_where_that_changes_the_result():
    model, x = Net(lambda _, x, factor: x * factor), torch.arange(4)
    lowered = lower(model, (x, 1.5), (x, 2.5))
    assert_agree(lowered, model, (x, 0.25))
    with pytest.raises(InputError, match="must be a float"):
        lowered(x, 2)


def test_an_int_that_is_a_size_has_the_range_that_was_seen():
    model, x = Net(lambda m, x, count: m.mix(x)[:count] + torch.arange(count)[:, None]), randn(8, 4)
    lowered = lower(model, (x, 3), (x, 7), (x, 1))
    assert len(lowered.engines) == 1
    assert_agree(reloaded(lowered), model, *((x, count) for count in range(1, 8)))
    with pytest.raises(InputError, match="inputs_1 is 8, but the model was lowered for 1 to 7"):
        lowered(x, 8)


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x, value: x * value if isinstance(value, float) else x,
        lambda _, x, value: x + int(value * 10),
        lambda _, x, value: x * {0.7: 2, 0.2: 3}[value],
    ],
    ids=["type", "rounded", "key"],
)
def test_a_float_that_can_not_be_an_input_gets_an_engine_for_each_value(function):
    model, x = Net(function), randn(2, 4)
    with pytest.warns(Fx2TrtWarning, match="only the given values of inputs_1"):
        lowered = lower(model, (x, 0.7), (x, 0.2))
    assert_agree(lowered, model, (x, 0.7), (x, 0.2))
    with pytest.raises(InputError, match=r"is 0\.5 now"):
        lowered(x, 0.5)


def test_too_many_forms_are_refused():
    with pytest.raises(UnsupportedError, match="17 forms"):
        lower(Net(lambda _, x, name: x + len(name)), *((randn(2), "a" * count) for count in range(17)))


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(4))
        self.register_buffer("negatives", torch.zeros(4))

    def forward(self, x, mode):
        if mode == "subtract":
            self.negatives += x
            self.total -= self.negatives
        elif mode == "add":
            self.total += x
        elif mode == "assign":
            self.total = self.total * 2 + x
        return self.total * x


def test_forms_share_their_state():
    x = randn(4)
    lowered = lower(Accumulator(), (x, "add"), (x, "subtract"))
    calls = [(randn(4), mode) for mode in ("add", "subtract", "subtract", "add")]
    for module in (reloaded(lowered), copy.deepcopy(lowered).to("cpu"), lowered):
        assert_agree(module, Accumulator(), *calls)
        module.reset_state()
        assert_agree(module, Accumulator(), *calls)


@pytest.mark.parametrize("write", ["add", "assign"])
def test_a_form_that_only_reads_the_state_of_another_sees_it(write):
    x, model = randn(4), Accumulator()
    lowered = lower(model, (x, "read"), (x, write))
    assert_agree(lowered, model, *[(randn(4), mode) for mode in ("read", write, "read", write)])


def test_a_value_that_one_form_leaves_for_another_is_not_lost():
    def remember(m, x, stores):
        if stores:
            m.kept = x * 2
            return x + 1
        return x + m.kept

    model = Net(remember)
    model.kept = torch.zeros(4)
    lowered = lower(model, (randn(4), True), (randn(4), False))
    assert_agree(lowered, model, *[(randn(4), stores) for stores in (False, True, False, True, False)])


def test_a_flag_can_reset_state_that_starts_as_none():
    def step(m, x, reset):
        if reset:
            m.hidden = None
        m.hidden = m.cell(x, m.hidden)
        return m.hidden

    model = Net(step)
    model.cell, model.hidden = nn.GRUCell(4, 4), None
    lowered = lower(model, (randn(1, 4), False), (randn(1, 4), True))
    assert_agree(lowered, model, *[(randn(1, 4), reset) for reset in (True, False, False, True, False)])


def counts_for_another_form(m, x, final):
    if final:
        return x * (2 if m.value > 500 else 1)
    m.value += 1
    return x + 1


def ends_the_stream(m, x, last):
    average = x if m.last is None else (m.last + x) / 2
    m.last = None if last else average
    return average


def remembers_a_number(m, x, time):
    elapsed, m.value = time - m.value, time
    return x * elapsed


def sets_a_mode(m, x, mode):
    if mode == "loud":
        m.value = 1.0
        return x + 1
    m.value = 0.0 if mode == "quiet" else m.value
    return x * m.value + 1e-3 * torch.rand_like(x)


@pytest.mark.parametrize(
    ("function", "options", "name"),
    [
        (counts_for_another_form, [False, True], "value"),
        (ends_the_stream, [False, True], "last"),
        (remembers_a_number, [0.0, 1.0], "value"),
        (sets_a_mode, ["read", "quiet", "loud"], "value"),
    ],
)
def test_a_python_value_that_one_call_leaves_for_another_is_refused(function, options, name):
    model, x = Net(function), randn(4)
    model.value, model.last = 0.0, None
    warnings.filterwarnings("ignore", "The lowered model accepts only the given values")  # pytest undoes this.
    with pytest.raises(UnsupportedError, match=rf"(?s)leaves in the model, such as `{name}`.*m\.{name}"):
        lower(model, *[(x, option) for option in options])


def test_an_argument_may_have_a_shape_that_is_a_list():
    x, image = randn(4), types.SimpleNamespace(shape=[2, 3])
    model = Net(lambda _, x, image, axis: x * image.shape[axis == "width"])
    assert_agree(lower(model, (x, image, "height"), (x, image, "width")), model, (x, image, "width"))


def test_each_form_is_calibrated_on_its_own_calls():
    model = Net(lambda m, x, shift: m.mix(x if shift is None else x + shift))
    plain, shifted = (randn(8, 4), None), (randn(8, 4), randn(4) * 50)
    lowered = lower(model, plain, shifted, lower_precision="int8", calibration_inputs=[plain, shifted])
    assert lowered.verified_error < 0.05
    with pytest.raises(InputError, match=r"None of calibration_inputs .* additional_inputs\[0\]"):
        lower(model, plain, shifted, lower_precision="int8", calibration_inputs=[plain])


@pytest.mark.parametrize("use", [lambda x, gap: x / gap, lambda x, gap: x * gap**-0.5, lambda x, gap: x * (1 / gap)])
def test_a_tiny_error_counts_where_it_is_magnified(use):
    x, model = randn(4), Net(lambda _, x, beta: use(x, 1 - beta))
    lowered = lower(model, (x, 0.5), (x, 0.75))
    assert_agree(lowered, model, (x, 0.9))
    with pytest.raises(InputError, match="engine's float32"):
        lowered(x, 0.999999)


def test_a_call_is_rejected_if_float32_loses_the_difference_of_its_numbers():
    x, model = randn(4), Net(lambda _, x, start, end: x * (end - start) + (1 - end))
    lowered = lower(model, (x, 0.0, 1.0), (x, 1.0, 3.0))
    for module in (lowered, reloaded(lowered)):
        assert_agree(module, model, (x, 2.0, 2.5), (x, 0.3, 0.1 * 3), (x, 0.5, 0.9999999))
        with pytest.raises(InputError, match=r"computes 0.5 from .*1700000000\.5.* which would be 0 "):
            module(x, 1.7e9, 1.7e9 + 0.5)
    with pytest.warns(Fx2TrtWarning, match="only the given values .* engine's float32"):
        lowered = lower(model, (x, 0.0, 1.0), (x, 1.7e9, 1.7e9 + 0.5))
    assert_agree(lowered, model, (x, 1.7e9, 1.7e9 + 0.5))


def test_a_difference_is_followed_through_a_long_chain_of_reused_scalars():
    def chain(_, x, start, end):
        total = x.sum() * (end - start)
        for _ in range(40):  # Each step doubles the number of paths.
            total = total + total.sin()
        return total

    x = randn(4)
    assert not fx2trt.explain(Net(chain), (x, 0.0, 1.0), additional_inputs=[(x, 1.0, 3.0)]).in_pytorch


@pytest.mark.parametrize("low", [0.1, 0.3])
def test_a_float_that_equals_a_threshold_takes_the_path_that_it_takes_in_python(low):
    x, model = randn(4), Net(lambda _, x, rate: x * 2 if rate > 0.3 else x * rate)
    assert_agree(lower(model, (x, low), (x, 0.5)), model, (x, 0.2), (x, 0.3), (x, 0.31))


@pytest.mark.parametrize(("seen", "unseen"), [((1.0, 0.5), 2.5), ((1, 2), 70)])
def test_a_model_with_state_takes_any_number(seen, unseen):
    x, model = randn(4), Net(lambda m, x, gain: m.table.add_(x * gain).sum(0))
    assert_agree(lower(model, *[(x, gain) for gain in seen]), model, (x, unseen), (x, unseen))


def test_a_given_order_of_a_dict_gets_a_form_only_if_the_model_depends_on_it():
    calls = ({"a": randn(4), "b": randn(4)},), ({"b": randn(4), "a": randn(4)},)
    for function, count in ((lambda _, d: torch.cat(list(d.values())), 2), (lambda _, d: d["a"] - d["b"], 1)):
        lowered = lower(model := Net(function), *calls)
        assert len(lowered.engines) == count
        assert_agree(lowered, model, *calls)

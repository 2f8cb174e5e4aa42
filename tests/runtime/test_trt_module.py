import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from fx2trt import BackendError, InputError, TRTModule, UnsupportedError, backend, lower_to_trt
from fx2trt.testing import as_module


def model(a, b):
    return a * 2 + b, a.sum(1)


@pytest.fixture
def module(engine_device):
    inputs = [torch.randn(2, 3), torch.randn(3)]
    return lower_to_trt(as_module(model), inputs, max_batch_size=8, device=engine_device).engine


def inputs_for(module, batch=4):
    return torch.randn(batch, 3, device=module.device), torch.randn(3, device=module.device)


def test_it_describes_its_engine(module):
    assert (module.input_names, module.output_names) == (["args_0", "args_1"], ["output0", "output1"])
    assert (module.input_shapes, module.output_dtypes) == ([(-1, 3), (3,)], [torch.float32] * 2)


def test_it_outlives_the_network_and_gives_fresh_outputs(module, networks):
    networks.clear()
    gc.collect()
    first, second = inputs_for(module), inputs_for(module)
    assert_close([module(*first), module(*second)], [model(*first), model(*second)])


def test_inputs_of_any_strides_and_offset(module):
    memory = torch.randn(40, device=module.device, requires_grad=True)
    for a, b in [(memory[:12].view(3, 4).t(), memory[1:4]), (memory[:3].expand(5, 3), memory[:6:2])]:
        assert_close(module(a, b), model(a, b))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda a, b: (a,), "takes 2 inputs"),
        (lambda a, b: (a, 1.0), "args_1 must be a dense tensor, not float"),
        (lambda a, b: (a.double(), b), "args_0 is torch.float64"),
        (lambda a, b: (a[0], b), "must have rank 2"),
        (lambda a, b: (a.repeat(3, 1), b), "axis 0 must be 1 to 8"),
        (lambda a, b: (a, b[:2]), "args_1 .* axis 0 must be 3"),
        (lambda a, b: (a.to("meta"), b), "args_0 is on meta"),
    ],
)
def test_a_bad_call_is_refused_and_the_next_is_served(module, spoil, message):
    inputs = inputs_for(module)
    with pytest.raises(InputError, match=message):
        module(*spoil(*inputs))
    assert_close(module(*inputs), model(*inputs))


def test_threads_get_their_own_answers(module):
    calls = [inputs_for(module, 1 + index % 8) for index in range(64)]
    with ThreadPoolExecutor(8) as pool:
        assert_close(list(pool.map(lambda inputs: module(*inputs), calls)), [model(*inputs) for inputs in calls])


def test_names_give_the_order(module):
    a, b = inputs_for(module)
    swapped = TRTModule(module.engine, module.input_names[::-1], module.output_names[::-1])
    assert_close(swapped(b, a), model(a, b)[::-1])
    with pytest.raises(InputError, match="inputs are"):
        TRTModule(module.engine, ["args_0"])


def test_a_copy_has_its_own_context(module):
    twin, inputs = copy.deepcopy(module), inputs_for(module)
    assert twin.context is not module.context
    assert_close(twin(*inputs), model(*inputs))


def test_the_state_dict_holds_the_plan_and_pickling_is_refused(module):
    assert module.state_dict()["engine"] == module.plan
    with pytest.raises(UnsupportedError, match="state_dict"):
        pickle.dumps(module)


def test_an_empty_module_says_so():
    with pytest.raises(InputError, match="no engine"):
        TRTModule()(torch.ones(1))


def test_a_plan_never_falls_back_to_the_evaluator(monkeypatch):
    state = lower_to_trt(torch.nn.ReLU(), [torch.ones(1)], device="cpu").engine.state_dict()
    monkeypatch.setattr(backend, "has_gpu", lambda: False)
    with pytest.raises(BackendError, match="no usable NVIDIA GPU"):
        TRTModule().load_state_dict(state)


@pytest.mark.gpu
def test_a_stored_plan_loads_again():
    built = lower_to_trt(as_module(model), [torch.randn(4, 3), torch.randn(3)], device="cuda").engine
    loaded, inputs = TRTModule(), inputs_for(built)
    loaded.load_state_dict(built.state_dict())
    assert_close([loaded(*inputs), TRTModule(built.plan)(*inputs)], [model(*inputs)] * 2)


@pytest.mark.gpu
def test_work_is_ordered_with_the_callers_stream():
    module = lower_to_trt(torch.nn.ReLU(), [torch.ones(2048, 2048)], device="cuda").engine
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.eye(2048, device="cuda")
        for _ in range(50):  # Still running when the engine is enqueued.
            x = x @ torch.eye(2048, device="cuda")
        assert module(x * 2).sum().item() == 4096

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fx2trt
from fx2trt import Fx2TrtWarning, InputError, tensorrt_converter
from fx2trt.core import digests
from fx2trt.torch_compile import engines
from fx2trt.tracer import acc_ops

pytestmark = pytest.mark.filterwarnings("error::fx2trt.Fx2TrtWarning")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    with torch.no_grad():
        yield
    torch.compiler.reset()


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="fx2trt", dynamic=dynamic, options={"device": "cpu", **options})


def input_counts(networks):
    return [network.definition.num_inputs for network in networks]


def small():
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.ReLU()).eval()


def test_weights_become_constants_and_writes_to_them_are_seen(engine_device, networks):
    model, x = small().to(engine_device), torch.randn(2, 4, device=engine_device)
    fast = compiled(model, device=engine_device, tf32=False)
    for _ in range(2):
        assert_close(fast(x), model(x))
    assert input_counts(networks) == [1]
    model[0].bias.data.add_(1)
    assert_close(fast(x), model(x))
    assert input_counts(networks) == [1, 1]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].weight.neg_(),
        lambda model: model[0].weight.data[1, 2].add_(5),
        lambda model: setattr(model[0].weight, "data", torch.randn(3, 4)),
        lambda model: setattr(model[0], "weight", nn.Parameter(torch.randn(3, 4))),
        lambda model: model.load_state_dict(small().state_dict()),
        lambda model: model[1].running_mean.sub_(1),
        lambda model: model[0].bias.detach().numpy().fill(2),
    ],
)
def test_changed_weights_are_never_stale(change):
    model, x = small(), torch.randn(8, 4)
    fast = compiled(model)
    before = fast(x)
    change(model)
    assert_close(fast(x), model(x))
    assert not torch.allclose(before, model(x))


@pytest.mark.parametrize("kind", ["numpy", "from_numpy", "shared", "inference", "plain"])
def test_a_fingerprint_follows_any_memory(kind):
    with torch.inference_mode(kind == "inference"):
        array = np.zeros(4, np.float32)
        tensor = torch.from_numpy(array) if kind == "from_numpy" else torch.zeros(4)
        writer = {"numpy": tensor.numpy, "from_numpy": lambda: array, "shared": tensor.share_memory_}.get(kind)
        writer, address = writer() if writer else tensor.data, tensor.data_ptr()
        first, other = digests.weight_digest(tensor), digests.weight_digest(tensor[1:])
        writer[3] = 1
        assert digests.weight_digest(tensor[1:]) != other
        assert digests.weight_digest(tensor) != first
        writer[3] = 0
        assert (digests.weight_digest(tensor), tensor.data_ptr()) == (first, address)


def test_untouched_weights_are_not_read_again(monkeypatch):
    model, x = small(), torch.randn(2, 4)
    fast = compiled(model)
    fast(x), fast(x)
    monkeypatch.setattr(digests, "hashlib", None)
    assert_close(fast(x), model(x))


def test_each_instance_has_its_own_engine_which_goes_with_it(networks, monkeypatch):
    lowered, lower = [], engines.lower_whole

    def watched(*args, **kwargs):
        lowered.append(weakref.ref(result := lower(*args, **kwargs)))
        return result

    monkeypatch.setattr(engines, "lower_whole", watched)
    models, x = [small(), small()], torch.randn(2, 4)
    for index in (0, 1, 0, 1):
        assert_close(compiled(models[index])(x), models[index](x))
    assert input_counts(networks) == [1, 1]
    networks.clear()
    models.pop()
    gc.collect()
    assert [model() is None for model in lowered] == [False, True]


def test_a_twin_keeps_its_values_when_the_first_model_changes():
    first, x = small(), torch.randn(2, 4)
    twin = copy.deepcopy(first)
    compiled(first)(x)
    first[0].weight.zero_()
    assert_close(compiled(twin)(x), twin(x))


def test_a_weight_that_keeps_changing_becomes_an_input(networks):
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    fast = compiled(model)
    for _ in range(7):
        model.bias.add_(1)
        assert_close(fast(x), model(x))
    assert input_counts(networks) == [1, 1, 1, 2]


def test_new_batch_sizes_share_engines(networks):
    model = small()
    fast = compiled(model)
    for batch, builds in [(2, 1), (3, 2), (5, 2), (16, 2), (17, 3), (4, 3), (68, 3), (1, 4), (2, 4)]:
        x = torch.randn(batch, 4)
        assert_close(fast(x), model(x))
        assert len(networks) == builds


@pytest.mark.parametrize("options", [{}, {"max_batch_size": 100}])
def test_the_largest_size_can_be_named(networks, options):
    fast, x = compiled(lambda x: x.sin(), **options), torch.randn(2)
    torch._dynamo.mark_dynamic(x, 0, **({} if options else {"min": 2, "max": 100}))
    for given in (x, torch.randn(100)):
        assert_close(fast(given), given.sin())
    assert len(networks) == 1


def test_sizes_cross_a_graph_break(networks):
    def model(x, shift):
        rows, y = x.shape[0] * 2, x.cos()
        torch._dynamo.graph_break()
        return y.reshape(rows, -1) + shift, rows + 1, x.shape[0] / 3

    fast = compiled(model, dynamic=True)
    for batch, shift in [(3, 5), (5, 7), (7, 2)]:
        x = torch.randn(batch, 4)
        assert_close(fast(x, shift), model(x, shift), rtol=1e-6, atol=1e-6)
    assert len(networks) == 2
    for shift in (-3, 0, 1):
        assert_close(fast(x, shift), model(x, shift))


def test_tied_sizes_grow_together(networks):
    def model(past, new, mask):
        return torch.cat([past, new]) * mask

    fast = compiled(model, dynamic=True)
    for length in range(2, 40):
        args = torch.randn(length), torch.randn(1), torch.randn(length + 1)
        assert_close(fast(*args), model(*args))
    assert len(networks) == 2


def test_a_float_that_keeps_changing_becomes_an_input(networks):
    fast, x = compiled(lambda x, heat: (x / heat).softmax(0), dynamic=True), torch.randn(5)
    for heat in (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7):
        assert_close(fast(x, heat), (x / heat).softmax(0))
    assert len(networks) == 4


def test_a_branch_on_data_is_a_graph_break(networks):
    def model(x):
        y = x.exp()
        return y * 2 if y.sum() > 3 else y - 1

    fast = compiled(model)
    for x in (torch.ones(2), -torch.ones(2), torch.ones(2)):
        assert_close(fast(x), model(x))
    assert len(networks) == 3


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total += x
        x.mul_(2)
        return self.total * x


def test_writes_reach_the_callers_inputs_and_the_models_own_buffers(networks):
    model, eager = Counting(), Counting()
    fast, x, y = compiled(model), torch.ones(3), torch.ones(3)
    for _ in range(3):
        assert_close((fast(x), x, model.total), (eager(y), y, eager.total))
    assert len(networks) == 1


def test_a_graph_that_only_writes(networks):
    def model(x):
        x[0] = 7

    x = torch.zeros(2)
    compiled(model)(x)
    assert (x.tolist(), len(networks)) == ([7, 0], 1)


def test_writing_to_arguments_that_overlap_is_left_to_pytorch():
    def model(a, b):
        a.add_(1)
        return a * b

    x = torch.zeros(3)
    with pytest.warns(Fx2TrtWarning, match="shares memory"):
        assert compiled(model)(x[:2], x[1:]).tolist() == [1, 0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_alias_and_lie_in_memory_as_in_eager(networks, dynamic):
    def model(x):
        y = x.sin()
        row, flat = y[0], x.view(x.shape[0] * 3)
        y.mul_(2)
        return y, row, flat, x.add_(1), x.t().cos(), *y.chunk(3, 1)

    x = torch.randn(2, 3)
    twin = x.clone()
    ours, theirs = compiled(model, dynamic)(x), model(twin)
    for results in (ours, theirs):
        results[1].zero_()
        results[2].add_(5)
    assert_close((x, *ours), (twin, *theirs), check_stride=True)
    assert ours[3] is x
    assert len(networks) == 1


def test_a_graph_of_views_alone_needs_no_engine(networks):
    x = torch.randn(2, 3)
    assert compiled(lambda x: x.t()[1:])(x).data_ptr() == x.t()[1:].data_ptr()
    assert not networks


def test_gradients_are_those_of_eager(networks):
    linear = nn.Linear(4, 4)

    def model(x, y):
        with torch.no_grad():
            scale = x.abs().sum()
        return linear(x).tanh() * y * scale, scale, x.argmax()

    def gradients(function):
        x = torch.linspace(-1, 1, 8).reshape(2, 4).requires_grad_()
        result, scale, _ = function(x, x * 3)
        assert not scale.requires_grad
        first = torch.autograd.grad(result.mul_(2).sum(), [x, linear.weight], create_graph=True)
        return result, first, torch.autograd.grad(first[0].square().sum(), linear.weight)

    with torch.enable_grad():
        assert_close(gradients(compiled(model)), gradients(model), rtol=1e-4, atol=1e-4)
    assert len(networks) == 1


@pytest.mark.parametrize(("model", "reason"), [(nn.Dropout(), "random numbers"), (nn.BatchNorm1d(4), "writes")])
def test_training_with_effects_is_left_to_pytorch(networks, model, reason):
    eager, x = copy.deepcopy(model), torch.randn(6, 4, requires_grad=True)
    with torch.enable_grad(), pytest.warns(Fx2TrtWarning, match=reason):
        torch.manual_seed(1)
        result = compiled(lambda x: model(x))(x)
    torch.manual_seed(1)
    assert_close((result, model.state_dict()), (eager(x), eager.state_dict()))
    assert result.requires_grad
    assert not networks


def test_training_mode_is_kept_without_gradients():
    model, x = small().train(), torch.randn(6, 4)
    eager, fast = copy.deepcopy(model), compiled(model)
    for trains in (True, True, False):
        model.train(trains), eager.train(trains)
        assert_close((fast(x), model.state_dict()), (eager(x), eager.state_dict()))


def test_inference_mode_and_autocast(networks):
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        model, x = nn.Sequential(nn.Linear(4, 3), nn.ReLU()), torch.randn(2, 4)
        assert_close(compiled(model)(x), model(x), rtol=2e-2, atol=2e-2)
    assert len(networks) == 1


def test_checkpoints_and_assertions(networks):
    def model(x):
        torch._assert_async(x.sum() > 0, "no sum")  # What Dynamo makes of an `assert` that pytest has not rewritten.
        return checkpoint(torch.sin, x, use_reentrant=False)

    fast, x = compiled(model), torch.rand(3, 2)
    assert_close(fast(x), model(x))
    with pytest.raises(RuntimeError, match="no sum"):
        fast(-x)
    assert len(networks) == 1


def test_weights_inside_the_graph_are_left_to_pytorch():
    model, x = small(), torch.randn(2, 4)
    with torch._dynamo.config.patch(install_free_tensors=True), pytest.warns(Fx2TrtWarning, match="inside the graph"):
        assert_close(compiled(model)(x), model(x))


def test_threads_share_one_build(networks):
    fast, x = compiled(lambda x: x.sin(), dynamic=True), torch.randn(40)
    fast(x[:2].clone())
    with ThreadPoolExecutor(3, initializer=torch.set_grad_enabled, initargs=(False,)) as pool:
        assert_close(list(pool.map(fast, [x] * 3)), [x.sin()] * 3)
    assert len(networks) == 2


def test_a_graph_that_no_range_serves_gets_an_engine_for_each_shape(networks, registries, monkeypatch):
    def static_only(*, input):
        return None if isinstance(input.shape[0], int) else "it is dynamic"

    tensorrt_converter(acc_ops.sin, unless=static_only)(fx2trt.CONVERTERS[acc_ops.sin].build)
    monkeypatch.setattr(engines, "MOST_BUILDS", 2)
    fast = compiled(lambda x: x.sin(), dynamic=True, require_full_compilation=True)
    with pytest.warns(Fx2TrtWarning, match="an engine for each shape"):
        for x in map(torch.randn, (2, 3, 2)):
            assert_close(fast(x), x.sin())
    assert len(networks) == 2
    with pytest.raises(fx2trt.UnsupportedError, match="built for 2 shapes"):
        fast(torch.randn(4))


@pytest.fixture
def broken_sine(registries):
    tensorrt_converter(acc_ops.sin)(lambda net, *, input: {}["missing"])


def test_a_failed_build_warns_once_and_runs_in_pytorch(broken_sine):
    def model(x):
        return x.sin()

    fast, x = compiled(model), torch.randn(3)
    with pytest.warns(Fx2TrtWarning, match=r"(?s)runs in PyTorch.*KeyError.*return x\.sin\(\)"):
        assert_close(fast(x), x.sin())
    assert_close(fast(x), x.sin())


def test_a_failed_build_can_raise(broken_sine):
    with pytest.raises(fx2trt.BuildError, match="KeyError"):
        compiled(lambda x: x.sin(), pass_through_build_failures=True)(torch.randn(3))


def test_a_faulty_call_raises_as_in_eager_and_spoils_nothing(networks):
    table = torch.randn(3, 2)
    fast = compiled(lambda ids: F.embedding(ids, table))
    with pytest.raises(IndexError):
        fast(torch.tensor([5]))
    assert_close(fast(torch.tensor([1])), table[1:2])
    assert len(networks) == 1


def test_torch_tensorrts_options(networks):
    model, x = small(), torch.randn(2, 4)
    assert_close(compiled(model, min_block_size=4)(x), model(x))
    assert not networks
    fast = compiled(model, min_block_size=3, enabled_precisions={torch.float, torch.half}, workspace_size=0)
    assert_close(fast(x), model(x), rtol=1e-2, atol=1e-2)
    definition = networks[0].definition
    assert fx2trt.trt.float16 in {definition.get_layer(i).get_output(0).dtype for i in range(definition.num_layers)}
    with pytest.warns(Fx2TrtWarning, match="use_python_runtime has no effect"):
        compiled(model, use_python_runtime=True)(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lower_presicion": "fp16"}, "Did you mean 'lower_precision'"),
        ({"lower_precision": "fp17"}, "must be one of"),
        ({"enabled_precisions": {torch.float64}}, "must be a set"),
        ({"enabled_precisions": {torch.half}, "lower_precision": "bf16"}, "given twice"),
        ({"min_block_size": "3"}, "must be an int"),
    ],
)
def test_a_bad_option_raises(options, message):
    with pytest.raises(Exception, match=f"InputError: .*{message}"):
        compiled(lambda x: x + 1, **options)(torch.randn(3))


def test_input_makes_a_spec():
    spec = fx2trt.Input((1, 4), (2, 4), (8, 4), torch.half)
    assert spec == fx2trt.InputTensorSpec((-1, 4), torch.half, shape_ranges=[((1, 4), (2, 4), (8, 4))])
    assert fx2trt.Input((2, 4)) == fx2trt.Input(shape=[2, 4]) == fx2trt.InputTensorSpec((2, 4), torch.float32)


@pytest.mark.parametrize("shapes", [(), ((1,), (2,)), ((1,), (2,), (3, 3)), ((3,), (2,), (4,)), ((-1, 3),), (3,)])
def test_a_malformed_input_raises(shapes):
    with pytest.raises(InputError):
        fx2trt.Input(*shapes)

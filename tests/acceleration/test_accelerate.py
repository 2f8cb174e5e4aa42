"""`accelerate` and `attach` on small pipelines."""

import copy
import inspect
import pickle
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fx2trt
from fx2trt.acceleration.builder import SAMPLE_SIZE
from fx2trt.acceleration.recorder import Call, Sample
from fx2trt.core import object_graph
from fx2trt.lowering.partial import runs
from fx2trt.runtime.self_check import SelfCheck


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gain = nn.Linear(8, 4), 2.0

    def decode(self, z):
        return self.up(z / self.gain).tanh()


class Pipeline:
    def __init__(self):
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.5), nn.Linear(8, 8)).eval()
        self.parts = {"codec": Codec().eval(), "spare": nn.Linear(2, 2)}

    @torch.no_grad()
    def __call__(self, length=3, batch=1):
        torch.manual_seed(length)
        return self.parts["codec"].decode(self.net(torch.randn(batch, length, 4).to(self.net[0].weight)))


def accelerated(**options):
    pipe = Pipeline()
    return pipe, fx2trt.accelerate(pipe, lambda: (pipe(2), pipe(5)), device="cpu", progress=False, **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("accelerate") / "pipe.fx2trt"
    accelerated(max_batch_size=3)[1].save(path)
    return path


def test_the_same_object_runs_on_engines_until_it_is_restored(capsys):
    pipe, eager = Pipeline(), Pipeline()
    before = dict(vars(pipe.net))
    acc = fx2trt.accelerate(pipe, lambda: (pipe(2), pipe(5)), device="cpu", max_batch_size=3)
    assert "Lowering parts.codec.decode (Codec)" in capsys.readouterr().err
    assert (acc.modules, len(acc.engines)) == (["net", "parts.codec.decode"], 2)
    assert list(inspect.signature(pipe.parts["codec"].decode).parameters) == ["z"]
    torch.testing.assert_close(pipe(4, 3), eager(4, 3))
    for twin in (copy.deepcopy(pipe.net), pickle.loads(pickle.dumps(pipe.net))):
        nn.init.zeros_(twin[3].weight)
        torch.testing.assert_close(twin(torch.ones(1, 3, 4))[0, 0], twin[3].bias)
    assert acc.fallback_calls == 0
    with pytest.warns(fx2trt.FallbackWarning) as caught:
        results = pipe(6), pipe(7)
    torch.testing.assert_close(results, (eager(6), eager(7)))
    assert (len(caught), acc.fallback_calls) == (2, 4)
    for text in ("[1..3, 2..5, 4]", "2 call(s) ran in PyTorch", "parts.spare (Linear): run does not call it"):
        assert text in acc.summary()
    acc.restore()
    assert vars(pipe.net) == before


def test_ranges_too_large_to_run_in_eager_are_still_those_requested(monkeypatch):
    monkeypatch.setattr(runs, "MAX_TENSOR_BYTES", 1024)
    pipe = Pipeline()
    acc = fx2trt.accelerate(pipe, lambda: (pipe(2), pipe(100)), device="cpu", progress=False, max_batch_size=32)
    assert [engine.profiles[0][0][2] for engine in acc.engines] == [(32, 100, 4), (32, 100, 8)]
    torch.testing.assert_close(pipe(100, 32), Pipeline()(100, 32))
    assert acc.fallback_calls == 0


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages"])
def test_libraries_outside_the_environment_are_not_taken_for_the_users_code(folder, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / folder)
    monkeypatch.syspath_prepend(tmp_path)
    is_library_file = runpy.run_path(object_graph.__file__)["is_library_file"]  # It reads sys.path on import.
    assert is_library_file(str(tmp_path / folder / "library.py"))
    assert not is_library_file(str(tmp_path / "model.py"))


CHANGES = {
    "load_state_dict": lambda net: net.load_state_dict({name: -x for name, x in net.state_dict().items()}),
    "in place": lambda net: nn.init.ones_(net[0].bias),
    "in place through data": lambda net: net[0].weight.data.mul_(2),
    "assignment to data": lambda net: setattr(net[0].bias, "data", net[3].bias.data),
    "transposed data": lambda net: setattr(net[3].weight, "data", net[3].weight.data.t()),
    "train": lambda net: net.train(),
    "inner hook": lambda net: net[0].register_forward_hook(lambda module, args, result: -result),
    "submodule": lambda net: net.__setitem__(1, nn.Tanh()),
    "method": lambda net: setattr(net[1], "forward", torch.sin),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_module_gives_what_eager_does(saved, change):
    pipe, eager = Pipeline(), Pipeline()
    acc = fx2trt.attach(pipe, saved, device="cpu")
    before = pipe()
    change(pipe.net), change(eager.net)
    with pytest.warns(fx2trt.FallbackWarning, match="call of net"):
        torch.testing.assert_close(pipe(), eager())
    assert acc.fallback_calls == 1
    assert not torch.allclose(before, eager())


def test_engines_run_again_when_a_change_is_undone(saved):
    pipe = Pipeline()
    fx2trt.attach(pipe, saved, device="cpu", on_miss="raise")
    expected = pipe()
    with (
        nn.modules.module.register_module_forward_hook(lambda *_: None),
        pytest.raises(fx2trt.InputError, match="global"),
    ):
        pipe()
    pipe.net.double()
    with pytest.raises(fx2trt.InputError, match=r"weights have changed: 0\.weight"):
        pipe()
    pipe.net.float()
    with pipe.net.register_forward_hook(lambda module, args, result: result * 0):  # It runs around the engine.
        assert not torch.allclose(pipe(), expected)
    torch.testing.assert_close(pipe(), expected)


def test_attach_refuses_another_object_and_leaves_it_as_it_was(saved):
    pipe = Pipeline()
    pipe.parts["codec"].gain = 3.0
    with pytest.raises(fx2trt.InputError, match=r"parts\.codec differs .* in gain"):
        fx2trt.attach(pipe, saved, device="cpu")
    pipe.net[0].bias.data[0] += 1
    with pytest.raises(fx2trt.InputError, match=r"other weights .*: 0\.bias"):
        fx2trt.attach(pipe, saved, device="cpu", ignore=["*"])
    assert "forward" not in vars(pipe.net)
    pipe = Pipeline()
    pipe.net.note = "blue"
    assert len(fx2trt.attach(pipe, saved, device="cpu", ignore=["net.note"]).engines) == 2


def test_a_service_attaches_without_the_compiler(saved):
    source = "\n".join(
        ["import sys, torch, fx2trt", "from torch import nn", *map(inspect.getsource, (Codec, Pipeline))]
    )
    source += """
fx2trt.attach(pipe := Pipeline(), sys.argv[1], device="cpu", on_miss="raise")
torch.testing.assert_close(pipe(4, 2), Pipeline()(4, 2))
assert "fx2trt.tracer" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", source, str(saved)], check=True)


def test_threads_share_one_build_for_a_miss():
    pipe, acc = accelerated(on_miss="build", modules=["net"])
    x = torch.randn(1, 9, 4)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(pipe.net, [x] * 3))
    torch.testing.assert_close(results, [Pipeline().net(x)] * 3)
    assert "[1, 2..9, 4]" in acc.summary()
    assert (acc.modules, len(acc.engines), acc.fallback_calls) == (["net"], 1, 0)


def test_mutable_weights_follow_the_module():
    (pipe, acc), eager = accelerated(mutable_weights=True, modules=["net"], on_miss="raise"), Pipeline()
    engines = acc.engines
    for name in ("load_state_dict", "in place through data", "transposed data"):
        CHANGES[name](pipe.net), CHANGES[name](eager.net)
        torch.testing.assert_close(pipe(), eager())
    assert acc.engines == engines


def test_submodules_are_lowered_if_the_module_cannot_be():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(4, 4)

        def forward(self, x):
            return torch.from_numpy(self.inner(x).detach().numpy().cumsum(1))

    model, x = Outer().eval(), torch.randn(2, 4)
    expected = model(x)
    with fx2trt.accelerate(model, lambda: model(x + 1), device="cpu", on_miss="raise") as acc:
        torch.testing.assert_close(model(x), expected)
    assert acc.modules == ["inner"]
    assert "These stay in PyTorch:\n  Outer (Outer)" in acc.summary()


def test_a_failure_leaves_the_object_as_it_was(saved):
    pipe = Pipeline()
    fx2trt.attach(pipe, saved, device="cpu", on_miss="raise")
    with pytest.raises(ZeroDivisionError):
        fx2trt.accelerate(pipe, lambda: (pipe(9), 1 / 0), device="cpu")
    assert "forward" not in vars(pipe.net[0])
    with pytest.raises(fx2trt.InputError, match="No engine fits"):
        pipe(9)
    with pytest.raises(fx2trt.InputError, match="called none"):
        fx2trt.accelerate(Pipeline(), lambda: None, device="cpu")


def test_the_sample_is_bounded_and_has_the_extremes():
    sample = Sample(SAMPLE_SIZE)
    for length in range(1, 200):
        sample.add(Call([torch.empty(length)], {}))
    lengths = [len(call.tensors[0]) for call in sample.calls]
    assert (min(lengths), max(lengths)) == (1, 199)
    assert len(lengths) <= SAMPLE_SIZE + 2


def test_compare_judges_each_module():
    with pytest.raises(fx2trt.AccuracyError, match="compare rejects"):
        accelerated(compare=lambda actual, expected: False)


def test_the_file_has_a_self_check_for_each_module(tmp_path, monkeypatch):
    _, acc = accelerated()
    acc.save(tmp_path / "pipe.fx2trt")
    checked = []
    monkeypatch.setattr(SelfCheck, "run", lambda check, module: checked.append(module) or 0.0)
    fx2trt.attach(Pipeline(), tmp_path / "pipe.fx2trt", device="cpu")
    assert len(checked) == len(acc.modules) == 2

"""A hit in the cache is the engine that a build would give, and trouble with the cache costs only a build."""

import dataclasses
import functools
import os
import re
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fx2trt import Fx2TrtWarning, InputTensorSpec, TRTModule, backend, lower_to_trt, tensorrt_converter
from fx2trt.engine import cache
from fx2trt.engine.build import build_engine
from fx2trt.engine.fingerprint import NotFingerprintable, fingerprint
from fx2trt.engine.network import Network
from fx2trt.engine.settings import BuildSettings
from fx2trt.tracer import acc_ops, acc_tracer

X = torch.tensor([[-1.0, 2.0]])
SPECS = InputTensorSpec.from_tensors([X])


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(2, 2), nn.ReLU())


@pytest.fixture
def traced(model):
    return acc_tracer.trace(model, [X])


@pytest.fixture
def build(tmp_path):
    """Gives the module, and whether it came from the cache."""

    def run(traced, device="cpu", **settings):
        network, device = Network(), torch.empty(0, device=device).device
        result = build_engine(traced, SPECS, device, BuildSettings(**{"cache_dir": tmp_path, **settings}), network)
        return TRTModule(*result, device=device), network.definition.num_layers == 0

    return run


def key_of(traced, specs=SPECS, verbosity=0, **settings):
    build_settings = BuildSettings(cache_dir="x", **settings)
    return cache.entry_for(traced, specs, torch.device("cpu"), build_settings, verbosity, {}).path


def test_the_source_is_hashed_on_demand_and_only_as_it_was_imported(traced, build, monkeypatch):
    cache._own_source.cache_clear()
    monkeypatch.setattr(cache, "_IMPORT_TIME", 0)
    build(traced, cache_dir=None)
    assert not cache._own_source.cache_info().misses
    with pytest.warns(Fx2TrtWarning, match="has changed since fx2trt was imported"):
        assert [build(traced)[1] for _ in range(2)] == [False, False]


def test_a_hit_converts_and_builds_nothing(engine_device, model, build, networks):
    (cold, was_cached), (warm, is_cached) = (build(acc_tracer.trace(model, [X]), engine_device) for _ in range(2))
    assert (was_cached, is_cached, len(networks)) == (False, True, 1)
    assert (warm.engine.name, warm.input_names) == (cold.engine.name, cold.input_names)
    assert_close(warm(X.to(engine_device)).cpu(), model(X), rtol=1e-2, atol=1e-2)


def test_each_engine_of_a_split_model_is_reused_and_verified_again(model, networks, tmp_path):
    model = nn.Sequential(*model, nn.Linear(2, 2))
    options = {"keep_in_torch": ["1"], "min_acc_module_size": 1, "max_batch_size": 4, "device": "cpu"}
    for builds in (2, 3, 4):
        lowered = lower_to_trt(model, [X], cache_dir=tmp_path, **options)
        assert (len(networks), lowered.verified_error is None) == (builds, False)
        assert_close(lowered(X), model(X))
        model[2].bias.data += 1


@pytest.mark.filterwarnings("ignore::fx2trt.NoEffectWarning")
def test_the_key_follows_graph_weights_shapes_settings_and_versions(model, traced, monkeypatch):
    keys = [key_of(traced)]
    assert key_of(traced, cache_size_limit=1) == keys[0]
    keys += [key_of(acc_tracer.trace(nn.Sequential(model[0], nn.LeakyReLU(slope)), [X])) for slope in (0.1, 0.2)]
    keys += [key_of(traced, [InputTensorSpec.from_ranges([((1, 2), (1, 2), (n, 2))], X.dtype)]) for n in (2, 3)]
    changes = {
        "max_workspace_size": 1,
        "tf32": False,
        "optimization_level": 1,
        "sparse_weights": True,
        "tactic_sources": 0,
        "compute_capabilities": ["8.9"],
        **dict.fromkeys(
            ["hardware_compatible", "version_compatible", "weight_streaming", "require_user_allocation"], True
        ),
    }
    keyed = {field.name for field in dataclasses.fields(BuildSettings) if field.compare}
    assert keyed == {*changes, "profiling_verbosity"}
    keys += [*(key_of(traced, **{name: value}) for name, value in changes.items()), key_of(traced, verbosity=2)]
    with backend.without(backend.Feature.CUMULATIVE):
        keys.append(key_of(traced))
    for owner, name, value in [
        (torch, "__version__", "9"),
        (backend.trt, "__version__", "9"),
        (cache, "_own_source", list),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            keys.append(key_of(traced))
    model[0].weight.data.view(torch.int32)[1, 1] ^= 1
    keys.append(key_of(acc_tracer.trace(model, [X])))
    assert len(set(keys)) == len(keys)


@pytest.mark.usefixtures("registries")
def test_the_key_follows_the_branches_of_a_conditional(model):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model

        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: self.inner(x), torch.neg, (x,))

    traced = acc_tracer.trace(Branching(), [X])
    keys = [key_of(traced), key_of(acc_tracer.trace(Branching(), [X]))]
    tensorrt_converter(acc_ops.relu)(lambda net, *, input, inplace: input)
    keys.append(key_of(traced))
    model[0].bias.data += 1
    keys.append(key_of(acc_tracer.trace(Branching(), [X])))
    assert keys[0] == keys[1] and len(set(keys)) == 3


@pytest.mark.usefixtures("registries")
def test_a_users_converter_is_part_of_the_key(traced, build):
    def register(gain):
        tensorrt_converter(acc_ops.relu)(lambda net, *, input, inplace: input * 0 + gain)

    build(traced)
    for gain, is_expected in ((2.0, False), (3.0, False), (2.0, True)):
        register(gain)
        module, is_cached = build(traced)
        assert (module(X).tolist(), is_cached) == ([[gain, gain]], is_expected)

    lock = threading.Lock()
    tensorrt_converter(acc_ops.relu)(lambda net, *, input, inplace: lock and input)
    for _ in range(2):
        with pytest.warns(Fx2TrtWarning, match="converter of acc_ops.relu, it depends on a lock"):
            assert not build(traced)[1]


SOURCE = """
import enum, functools, logging, re, torch
from dataclasses import dataclass
log, pattern, weights = logging.getLogger("a"), re.compile("b1"), torch.ones(2) * 2
class Kind(enum.Enum):
    ONE = 3
@dataclass
class Options:
    size: int = 4
    @property
    def twice(self): return self.size * 5
@functools.cache
def helper(x): return x + 6 if x else helper(x)
options, bound = Options(7), functools.partial(helper, 8)
def convert(x, default=9):
    return log, pattern, weights, Kind.ONE, options, bound, library.value, [torch.add(y, 1.5) for y in x], {"c", "d1"}
"""


def converter_from(source, value=0):
    library = types.ModuleType("library")
    library.value = value
    scope = {"__name__": "__main__", "library": library}
    exec(source, scope)
    return scope["convert"]


def test_a_fingerprint_follows_code_into_all_that_it_reads():
    first = fingerprint(converter_from(SOURCE))
    assert fingerprint(converter_from("# A comment.\n" + SOURCE)) == first
    edits = [SOURCE[: digit.start()] + "0" + SOURCE[digit.end() :] for digit in re.finditer(r"\d", SOURCE)]
    others = [*map(converter_from, [*edits, SOURCE.replace("add", "sub")]), converter_from(SOURCE, 1)]
    assert len({first, *map(fingerprint, others)}) == len(others) + 1


def imports_as_it_runs():
    import transformers

    return transformers


@pytest.mark.parametrize(
    "value", [lambda: os.environ["A"], imports_as_it_runs, functools.partial(print, sys.__stdout__)]
)
def test_what_could_change_unseen_has_no_fingerprint(value):
    with pytest.raises(NotFingerprintable):
        fingerprint(value)


PROGRAM = """
import torch
from fx2trt import CONVERTERS, lower_to_trt
from fx2trt.engine.fingerprint import fingerprint
from fx2trt.tracer import acc_ops
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Flatten(0, 1), torch.nn.Softmax(0))
calls = [(torch.ones(2, 3, 4),), (torch.ones(5, 7, 4),)]
lower_to_trt(model, calls[0], additional_inputs=calls, cache_dir=folder, verify=False, device="cpu")
digest = fingerprint([(op, CONVERTERS[op]) for op in vars(acc_ops).values() if callable(op) and op in CONVERTERS])
"""


def test_another_process_hits_and_has_the_same_fingerprints_of_all_converters(tmp_path, networks):
    code = f"folder = {str(tmp_path)!r}{PROGRAM}print(digest)"
    other, ours = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True), {"folder": tmp_path}
    exec(PROGRAM, ours)
    assert (other.stdout, networks) == (ours["digest"] + "\n", []), other.stderr


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + b"?", lambda data: b""])
def test_a_damaged_entry_is_built_again(damage, model, traced, build, tmp_path):
    build(traced)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    with pytest.warns(Fx2TrtWarning, match="built again"):
        module, is_cached = build(traced)
    assert_close(module(X), model(X))
    assert (is_cached, build(traced)[1]) == (False, True)


def test_the_size_limit_drops_what_was_used_longest_ago(traced, build, tmp_path):
    def use(workspace, **settings):
        return build(traced, max_workspace_size=workspace << 20, **settings)[1]

    use(1), use(2)
    limit = sum(entry.stat().st_size for entry in tmp_path.iterdir()) + 1000
    abandoned = tmp_path / f".{'0' * 64}.fx2trt-cache.1.partial"
    for stranger in (abandoned, tmp_path / "notes.txt"):
        stranger.write_bytes(bytes(limit))
    for path in tmp_path.iterdir():
        os.utime(path, (1, 1))
    assert [use(workspace, cache_size_limit=limit) for workspace in (1, 3, 1, 3, 2)] == [True, False, True, True, False]
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".fx2trt-cache", ".fx2trt-cache", ".txt"]
    with pytest.warns(Fx2TrtWarning, match="cache_size_limit is 10"):
        use(4, cache_size_limit=10)


def test_a_folder_that_cannot_be_made_costs_a_warning(model, traced, build, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(Fx2TrtWarning, match="can't be cached"):
        assert_close(build(traced, cache_dir=tmp_path / "file" / "cache")[0](X), model(X))


@pytest.mark.filterwarnings("error")
def test_readers_never_see_half_an_entry_while_others_write_and_evict(traced, build, tmp_path):
    module = build(traced)[0]
    (path,) = tmp_path.iterdir()
    built, limit = cache.BuiltEngine(module.engine, module.input_names, module.output_names), path.stat().st_size
    entries = [cache.Entry(path.with_stem(digit * 64), limit) for digit in "01"]

    def churn(entry):
        entry.write(built, module.plan, BuildSettings().provenance(module.device))
        found = entry.read(module.device)
        return found and found.engine.serialize()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(churn, entries * 50)) | {None} == {module.plan, None}
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= limit

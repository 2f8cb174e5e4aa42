"""What depends on the GPU that an engine is built for: its index, its compute capability, and compatibility."""

import contextlib
import dataclasses
import logging
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fx2trt
from fx2trt import ArchiveError, BuildError, Fx2TrtWarning, InputError, backend, lower_to_trt, trt
from fx2trt.backend.log import LOGGER
from fx2trt.cli.benchmarking.builds import watch_builds
from fx2trt.core.tolerance import relative_error
from fx2trt.engine import settings as engine_settings
from fx2trt.engine import trt_builder
from fx2trt.engine.network import Network
from fx2trt.engine.progress import Progress
from fx2trt.engine.settings import BuildSettings
from fx2trt.runtime import build_info, engines
from fx2trt.runtime.archive import loading, read_manifest
from fx2trt.runtime.build_info import BuildInfo
from fx2trt.runtime.session import Session
from fx2trt.testing import as_module
from fx2trt.torch_compile.options import CompileOptions

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
only_rtx = pytest.mark.skipif(backend.flavour != "rtx", reason="it concerns TensorRT-RTX")
only_standard = pytest.mark.skipif(backend.flavour == "rtx", reason="it concerns standard TensorRT")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")


def lower_linear(device="cpu", **options):
    return lower_to_trt(nn.Linear(8, 8), [torch.randn(2, 8)], device=device, **options)


def log_error(message):
    LOGGER.log(trt.ILogger.Severity.ERROR, message)


@pytest.fixture
def configs(monkeypatch):
    made, configure = [], trt_builder._configure
    monkeypatch.setattr(trt_builder, "_configure", lambda *args: made.append(configure(*args)) or made[-1])
    return made


def on_gpu_of(monkeypatch, capability, flavour="standard"):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(backend, "flavour", flavour)


class TestLoggedErrors:
    def test_a_skipped_tactic_costs_no_plan(self, monkeypatch, caplog, engine_device):
        monkeypatch.setattr(Progress, "phase_finish", lambda *_: log_error("Error Code 9: Skipping tactic 0x1"))
        with caplog.at_level(logging.WARNING, "fx2trt.tensorrt"):
            assert lower_linear(engine_device).verified_error is not None
        assert sum("Skipping tactic 0x1" in message for message in caplog.messages) == 1

    def test_one_about_the_configuration_is_fatal(self, monkeypatch):
        configure = trt_builder._configure
        monkeypatch.setattr(trt_builder, "_configure", lambda *args: log_error("a bad profile") or configure(*args))
        with pytest.raises(BuildError, match="a bad profile"):
            lower_linear()


class TestWhichGpu:
    @pytest.mark.parametrize(("device", "expected"), [(torch.device("cuda", 1), 1), (CPU, 2), (None, 2)])
    def test_the_builder_is_made_and_run_on_one_gpu(self, monkeypatch, device, expected):
        entered = []
        monkeypatch.setattr(backend, "has_gpu", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 2)
        monkeypatch.setattr(torch.cuda, "device", lambda index: entered.append(index) or contextlib.nullcontext())
        network = Network(device=device)
        tensor = network.definition.add_input("x", trt.float32, (2,))
        network.definition.mark_output(network.definition.add_identity(tensor).get_output(0))
        assert trt_builder.build_plan(network, [], CPU, BuildSettings(build_in_process=True)).nbytes
        assert entered == [expected] * 3

    @pytest.mark.skipif(backend.has_gpu(), reason="it needs a machine without a GPU")
    def test_a_worker_that_cannot_use_the_gpu_leaves_the_build_to_the_caller(self, monkeypatch):
        asked = []
        monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: asked.append(i) or SimpleNamespace(uuid="0"))
        network = Network(device=torch.device("cuda", 1))
        tensor = network.definition.add_input("x", trt.float32, (2,))
        network.definition.mark_output(network.definition.add_identity(tensor).get_output(0))
        with pytest.warns(Fx2TrtWarning, match="worker process can't start: .*(libcuda|cuInit)"):
            assert trt_builder.build_plan(network, [], CPU, BuildSettings()).nbytes
        assert asked == [1]

    @pytest.mark.gpu
    def test_the_worker_builds_after_the_caller_has_initialized_cuda(self):
        torch.ones(1, device="cuda").item()
        with watch_builds() as built:
            assert lower_linear("cuda").verified_error is not None
        assert built.worker_seconds > 0

    @pytest.mark.gpu
    @two_gpus
    def test_the_second_gpu_while_the_first_is_current(self):
        model, x = nn.Linear(8, 8).to("cuda:1"), torch.randn(2, 8, device="cuda:1")
        interpreter = fx2trt.TRTInterpreter(torch.fx.symbolic_trace(model), fx2trt.InputTensorSpec.from_tensors([x]))
        classic = fx2trt.TRTModule(*interpreter.run(tf32=False), device="cuda:1")
        assert_close([lower_to_trt(model, [x], tf32=False)(x), classic(x)], [model(x)] * 2)
        assert torch.cuda.current_device() == 0


@only_rtx
class TestPrecisionsThatAGpuLacks:
    def test_a_float32_matmul_on_a_t4_is_refused_before_the_build(self, configs):
        with pytest.raises(BuildError, match=r'(?s)no float32 matmul.*"fp16".*pip install.*linear'):
            lower_linear(compute_capabilities=["8.6", "7.5"])
        assert not configs

    def test_what_a_t4_has_still_builds(self):
        assert lower_linear(compute_capabilities=["7.5"], lower_precision="fp16").engine.plan
        assert lower_to_trt(
            nn.Conv1d(2, 2, 1), [torch.ones(1, 2, 3)], compute_capabilities=["7.5"], device="cpu"
        ).engine

    def test_bf16_on_a_t4(self):
        with pytest.raises(
            BuildError, match=r"BF16 needs compute capability 8\.0 or newer, but the engine is for 7\.5"
        ):
            lower_linear(compute_capabilities=["7.5"], lower_precision="bf16")

    def test_fp8_is_refused_before_calibration(self):
        def calls():
            pytest.fail("It calibrates first.")
            yield

        with pytest.raises(BuildError, match=r"FP8 needs compute capability 8\.9 or newer, but the engine is for 8\.6"):
            lower_linear(compute_capabilities=["8.6"], lower_precision="fp8", calibration_inputs=calls())

    def test_a_portable_fp8_plan_says_which_gpus_it_needs(self, monkeypatch):
        made = BuildInfo.here(CPU, precision=["float16", "float8_e4m3fn"])
        assert made.gpus == "compute capability 8.9 and later"
        on_gpu_of(monkeypatch, (8, 9), "rtx")
        assert made.rejection_reason(GPU) is None
        on_gpu_of(monkeypatch, (8, 6), "rtx")
        assert "without FP8" in made.rejection_reason(GPU)

    @pytest.mark.gpu
    def test_this_gpu_builds_float32_or_says_what_to_do(self):
        is_turing = torch.cuda.get_device_capability() == (7, 5)
        with pytest.raises(BuildError, match="no float32 matmul") if is_turing else contextlib.nullcontext():
            assert lower_linear("cuda").verified_error is not None


@only_rtx
class TestTheCurrentGpu:
    @staticmethod
    def have(monkeypatch, *capabilities):
        """Only torch's answers about the GPUs are replaced. The builder is the real one."""
        monkeypatch.setattr(engine_settings, "backend", SimpleNamespace(**{**vars(backend), "has_gpu": lambda: True}))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda at: capabilities[getattr(at, "index", at) or 0])

    @pytest.mark.parametrize(
        ("asked", "targets"), [("current", ["8.9"]), (["12.0", "current", "8.9"], ["12.0", "8.9"]), (None, [])]
    )
    def test_it_reaches_the_builder_only_if_asked_for(self, monkeypatch, configs, asked, targets):
        self.have(monkeypatch, (8, 9))
        assert BuildInfo.of(lower_linear(compute_capabilities=asked).engine.engine, CPU).compute_capabilities == targets
        assert configs[0].num_compute_capabilities == len(targets)

    def test_it_is_the_engines_gpu(self, monkeypatch):
        self.have(monkeypatch, (8, 9), (12, 0))
        assert BuildSettings(compute_capabilities=["current"]).targets(torch.device("cuda", 1)) == ["12.0"]

    def test_the_cache_key_follows_it(self, monkeypatch, configs, tmp_path):
        model, x = nn.Linear(8, 8), torch.randn(2, 8)
        for gpu, asked, builds in [((8, 9), "current", 1), ((8, 6), "current", 2), ((8, 6), ["8.9"], 2)]:
            self.have(monkeypatch, gpu)
            lower_to_trt(model, [x], compute_capabilities=asked, cache_dir=tmp_path, device="cpu")
            assert len(configs) == builds

    def test_it_must_exist_and_be_listed(self, monkeypatch):
        monkeypatch.setattr(backend, "has_gpu", lambda: False)
        with pytest.raises(InputError, match=r"there is no GPU.*'8\.9'"):
            lower_linear(compute_capabilities="current")
        self.have(monkeypatch, (9, 0))
        with pytest.raises(InputError, match=r"can't target this GPU's, 9\.0"):
            lower_linear(compute_capabilities="current")

    @pytest.mark.parametrize(
        ("gpus", "options", "asked"),
        [
            ([(8, 9), (12, 0)], {}, ["current"]),
            ([(8, 9)], {"compute_capabilities": []}, []),
            ([(8, 9)], {"device": "cpu"}, None),
            ([(8, 9), (9, 0)], {}, None),
            ([], {}, None),
        ],
    )
    def test_it_is_the_default_of_torch_compile(self, monkeypatch, gpus, options, asked):
        self.have(monkeypatch, *gpus)
        monkeypatch.setattr(backend, "has_gpu", lambda: bool(gpus))
        assert CompileOptions.parse(options).lowering.build.compute_capabilities == asked


class TestCompatibilityOptions:
    def test_they_reach_the_configuration_of_standard_tensorrt(self, monkeypatch):
        builder, levels = Network().builder, []
        # TensorRT-RTX accepts a hardware compatibility level, but always reads it back as NONE.
        setter = property(fset=lambda _, level: levels.append(level))
        monkeypatch.setattr(trt.IBuilderConfig, "hardware_compatibility_level", setter)
        on_gpu_of(monkeypatch, (9, 0))
        with backend.without(backend.Feature.COMPUTE_CAPABILITIES):
            settings = BuildSettings(hardware_compatible=True, version_compatible=True)
            config, made = trt_builder._configure(builder, [], GPU, settings), settings.provenance(GPU)
        assert levels == [trt.HardwareCompatibilityLevel.AMPERE_PLUS]
        assert config.get_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
        assert made.gpus == "compute capability 8.0 and later" and made.version_compatible
        assert BuildInfo.from_json(dataclasses.asdict(made)) == made

    def test_hardware_compatibility_needs_ampere(self, monkeypatch):
        on_gpu_of(monkeypatch, (7, 5))
        with pytest.raises(InputError, match=r"8\.0 or newer, not 7\.5"):
            BuildSettings(hardware_compatible=True).targets(GPU)

    @only_rtx
    @pytest.mark.parametrize("name", ["hardware_compatible", "version_compatible"])
    def test_they_warn_with_rtx(self, name):
        with pytest.warns(Fx2TrtWarning, match=f"{name} has no effect"):
            assert not getattr(BuildInfo.of(lower_linear(**{name: True}).engine.engine, CPU), name)

    @only_rtx
    @pytest.mark.parametrize("name", ["weight_streaming", "require_user_allocation"])
    def test_flags_that_rtx_builds_with(self, configs, name):
        lower_linear()
        lower_linear(**{name: True}, max_batch_size=4)
        assert [config.get_flag(getattr(trt.BuilderFlag, name.upper())) for config in configs] == [False, True]
        assert configs[1].get_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10)

    @pytest.mark.parametrize(
        ("capability", "is_compatible", "loads"),
        [((8, 6), False, True), ((9, 0), False, False), ((9, 0), True, True), ((7, 5), True, False)],
    )
    def test_which_gpus_load_a_plan(self, monkeypatch, capability, is_compatible, loads):
        on_gpu_of(monkeypatch, (8, 6))
        made = BuildInfo.here(GPU, hardware_compatible=is_compatible)
        on_gpu_of(monkeypatch, capability)
        assert (made.rejection_reason(GPU) is None) == loads

    @pytest.mark.parametrize(
        ("installed", "is_compatible", "loads"),
        [
            ("10.9.0.34", False, True),
            ("10.13.0.35", False, False),
            ("10.13.0.35", True, True),
            ("11.4.0.106", True, True),
            ("10.8.0.43", True, False),
            ("12.0.0.1", True, False),
        ],
    )
    def test_which_releases_load_a_plan(self, monkeypatch, installed, is_compatible, loads):
        on_gpu_of(monkeypatch, (8, 6))
        made = BuildInfo.here(GPU, version="10.9.0.34", version_compatible=is_compatible)
        monkeypatch.setattr(build_info.trt, "__version__", installed)
        assert (made.rejection_reason(GPU) is None) == loads

    def test_host_code_runs_only_if_it_is_allowed(self, tmp_path, monkeypatch):
        lowered, path = lower_linear(), tmp_path / "model.fx2trt"
        made = BuildInfo.of(lowered.engine.engine, CPU)
        lowered.engine.engine.name = dataclasses.replace(made, version_compatible=True).as_name()
        fx2trt.save(lowered, path)
        monkeypatch.setattr(loading, "_choose_device", lambda *_: GPU)
        with pytest.raises(ArchiveError, match="If you trust the file, load it with allow_host_code=True"):
            fx2trt.load(path)

    def test_the_engines_of_an_archive_share_the_budget(self, tmp_path):
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1 << 14))
        options = {"keep_in_torch": [nn.Tanh], "min_acc_module_size": 1, "weight_streaming": True}
        fx2trt.save(lower_to_trt(model, [torch.ones(8)], device="cpu", **options), tmp_path / "m", with_reference=True)
        assert all(engine.provenance.weight_streaming for engine in read_manifest(tmp_path / "m").engines.values())
        with pytest.warns(Fx2TrtWarning, match="no effect in the reference evaluator"):
            loaded = fx2trt.load(tmp_path / "m", "cpu", weight_streaming_budget=1000)
        small, large = (engine.options.weight_streaming_budget for engine in loaded.engines)
        assert 999 <= small + large <= 1000 and 0 < small < large

    @pytest.mark.gpu
    @only_standard
    def test_a_compatible_plan_runs_and_can_be_saved_again(self, tmp_path):
        is_ampere = torch.cuda.get_device_capability() >= (8, 0)
        lowered, x = lower_linear("cuda", version_compatible=True, hardware_compatible=is_ampere), torch.ones(2, 8)
        loaded = lowered
        for _ in range(2):
            fx2trt.save(loaded, tmp_path / "model.fx2trt")
            loaded = fx2trt.load(tmp_path / "model.fx2trt", allow_host_code=True)
            assert_close(loaded(x), lowered(x))


@only_rtx
def test_rtx_says_why_a_plan_does_not_load():
    assert "damaged" in engines._diagnose(bytes(4096), "")


class TestTheLargestShapes:
    def verify_largest(self, model, max_batch_size=64):
        return lower_to_trt(model, [torch.randn(2, 3)], max_batch_size, device="cpu").verified_error

    def wrong_when_large(self, monkeypatch, fault):
        run = Session.run
        monkeypatch.setattr(Session, "run", lambda *args: [fault(y) if len(y) > 32 else y for y in run(*args)])

    def test_a_fault_that_only_they_show_is_found(self, monkeypatch):
        self.wrong_when_large(monkeypatch, torch.neg)
        with pytest.raises(fx2trt.AccuracyError, match=r"\(64, 3\)"):
            self.verify_largest(nn.Tanh())

    def test_ties_that_come_from_repeating_the_example_are_no_fault(self):
        assert self.verify_largest(as_module(lambda x: (x.tanh(), x.tanh().topk(2, dim=0).indices * 4 + 1))) < 1e-6

    def test_the_batch_shrinks_until_the_tensors_fit_the_budget(self, monkeypatch):
        monkeypatch.setattr("fx2trt.accuracy.sizes.MAX_TENSOR_BYTES", 100 * 1000 * 4)
        self.wrong_when_large(monkeypatch, torch.neg)
        with pytest.raises(fx2trt.AccuracyError, match=r"\(64, 3\)"):
            self.verify_largest(nn.Sequential(nn.Linear(3, 1000), nn.Tanh(), nn.Linear(1000, 3)), 2048)

    def test_a_lack_of_memory_is_logged(self, monkeypatch, caplog):
        def exhaust(_):
            raise torch.OutOfMemoryError("CUDA out of memory")

        self.wrong_when_large(monkeypatch, exhaust)
        assert self.verify_largest(nn.Tanh()) < 1e-6
        assert "Left out: the shapes [(64, 3)]: CUDA out of memory" in caplog.text

    @pytest.mark.gpu
    def test_lowering_for_a_gpu_verifies_them(self, monkeypatch):
        self.wrong_when_large(monkeypatch, torch.neg)
        with pytest.raises(fx2trt.AccuracyError, match=r"\(64, 3\)"):
            lower_to_trt(nn.Tanh(), [torch.randn(2, 3, device="cuda")], max_batch_size=64)

    def test_large_outputs_are_compared_in_chunks(self):
        expected = torch.ones((1 << 22) + 2)
        expected[0] = 4
        assert relative_error(expected.index_fill(0, torch.tensor(1 << 22), 2), expected) == 0.25

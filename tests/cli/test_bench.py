"""`fx2trt bench`, and the command in benchmarks/."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

from fx2trt import InputTensorSpec, backend
from fx2trt.cli import bench, main
from fx2trt.cli.benchmarking import contenders
from fx2trt.cli.benchmarking.latency import Timing

needs_no_gpu = pytest.mark.skipif(backend.has_gpu(), reason="a GPU would be used")


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x, gain):
        return {"y": self.layer(x).relu() * gain}


GATED = f"{__name__}:Gated -i 1x8 gain=scalar"


@pytest.fixture
def run(capsys):
    def run(arguments, status=0):
        assert main(["bench", *arguments.split()]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


@needs_no_gpu
def test_without_a_gpu_there_are_build_figures_alone(run):
    report = json.loads(run(f"{GATED} --batch-sizes 1 4 --precision fp16 --json"))
    assert report["gpu"] is None and "GPU" in report["not_timed"] and report["peers_dtype"] == "float16"
    assert list(report["routes"]) == ["fx2trt", "ONNX"]
    for figures in report["routes"].values():
        assert list(figures) == ["build"]
        assert all(figure > 0 for figure in figures["build"].values())


@needs_no_gpu
def test_a_peer_that_fails_is_reported(run, monkeypatch, tmp_path):
    def refuse(*args, **kwargs):
        raise RuntimeError("No such op.\nMore.")

    monkeypatch.setattr(torch.onnx, "export", refuse)
    program = torch.export.export(nn.Linear(8, 8), (torch.ones(2, 8),), dynamic_shapes=[{0: Dim("n", max=4)}])
    torch.export.save(program, tmp_path / "model.pt2")
    text = run(str(tmp_path / "model.pt2"))
    assert "Latency and throughput are not measured" in text and " ms" not in text
    assert text.endswith("ONNX lacks figures: RuntimeError: No such op.\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-i 1..4x8 gain=scalar --batch-sizes 8", "1 to 4"),
        ("-i 2x8 gain=scalar --batch-sizes 0", "positive"),
        ("-i 2x8 gain=scalar --iterations 0", "positive"),
        ("-i scalar gain=scalar --batch-sizes 2", "has an axis"),
    ],
)
def test_bad_arguments(run, arguments, message):
    assert message in run(f"{__name__}:Gated {arguments}", status=1)


def test_each_batch_size_reaches_the_model():
    model, x, gain = Gated().eval(), torch.randn(2, 8), torch.tensor(2.0)
    specs, batches = bench._with_batches(InputTensorSpec.from_tensors([x, gain]), [5, 1])
    work = contenders.Workload(model, [x], {"gain": gain}, specs, "int8", torch.device("cpu"))
    ours, eager = contenders.by_fx2trt(work), contenders.by_eager(work)
    for batch in batches:
        tensors = bench._at_batch(work, batch)
        actual, expected = (runner(tensors)()["y"] for runner in (ours, eager))
        assert actual.shape == (batch, 8) and expected.dtype == torch.float16
        torch.testing.assert_close(actual, expected.float(), atol=0.1, rtol=0.1)


def test_percentiles_and_throughput():
    assert Timing.of([float(ms) for ms in range(200, 0, -1)], 400.0, 8) == (100.5, 198.0, 4000.0)


@pytest.mark.gpu
def test_on_a_gpu_every_route_is_timed(run):
    routes = json.loads(run(f"{GATED} --batch-sizes 1 4 --iterations 20 --json"))["routes"]
    for name in ("fx2trt", "ONNX", "eager", "torch.compile"):
        assert [timing["batch"] for timing in routes[name]["timings"]] == [1, 4]
        assert all(0 < timing["median_ms"] <= timing["p99_ms"] for timing in routes[name]["timings"])


@needs_no_gpu  # A process that has used CUDA can't fork.
def test_the_benchmark_measures_each_route_in_a_process_of_its_own(monkeypatch, tmp_path):
    from benchmarks import lowering, models

    monkeypatch.setitem(models.MODELS, "LSTM", lambda small: models.stack(1))
    monkeypatch.setattr(models, "warm_up", lambda: models.stack(1))
    arguments = ["--models", "LSTM", "--measures", "cache", "half", "--no-peers", "--trials", "1"]
    assert lowering.main([*arguments, "--json", str(tmp_path / "out.json")]) is None
    (cold,), (warm,) = json.loads((tmp_path / "out.json").read_text())["cache"]["LSTM"].values()
    assert (cold["conversions"], cold["builds"], warm["conversions"], warm["builds"]) == (1, 1, 0, 0)
    assert cold["kernels"] and cold["peak_bytes"] and 0 < cold["builder_seconds"] < cold["seconds"]


def test_a_ratio_is_the_median_of_its_trials_with_their_spread():
    from benchmarks import tables

    def trials(*seconds):
        return [{"seconds": each, "tracing_seconds": 0} for each in seconds]

    models = {"A": {"cold": trials(2, 4, 10), "warm": trials(1, 1, 1)}, "B": {"cold": trials(2, 4, 10)}}
    models["B"]["warm"] = trials(4, 4, 4)
    *_, first, _, mean = tables.tables({"machine": "", "cache": models})["cache"].splitlines()
    assert first.endswith("| 0.25x (0.10 to 0.50) |") and mean.endswith("| 0.50x (0.20 to 1.00) |")


def test_the_page_shows_the_published_results(monkeypatch, tmp_path):
    from benchmarks import lowering, tables

    published = tables.PAGE.read_text()
    monkeypatch.setattr(tables, "PAGE", Path(shutil.copy(tables.PAGE, tmp_path)))
    tables.write_page(json.loads(lowering.RESULTS.read_text()))
    assert tables.PAGE.read_text() == published

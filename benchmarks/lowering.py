"""Measures the way from a model to its plan, beside both ONNX routes. No engine is run, and no GPU is needed.

time     CPU time and peak memory, and the builder's figures, in float32
cache    CPU time with a warm cache_dir
half     the builder's figures for `model.half()`
mixed    the builder's figures for float16 between float32 inputs and outputs
scaling  100 against 1,000 blocks, whole and split
passes   the builder's figures with and without each graph pass, on a small model that needs it
"""

import argparse
import functools
import json
import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from benchmarks import models, tables
from benchmarks.tables import Results, Routes
from benchmarks.trials import DEFAULTS, LEGACY, ONNX, OURS, ROUTES, Figures, by_fx2trt, trial
from fx2trt import backend, passes
from fx2trt.engine import worker

RESULTS = Path(__file__).with_name("lowering.json")


def measure_time(name: str, options: argparse.Namespace) -> Routes:
    subject = models.make(name, torch.float32, small=options.small)
    return _alternating(options.trials, {route: (ROUTES[route], subject) for route in _routes(options, OURS, DEFAULTS)})


def measure_cache(name: str, options: argparse.Namespace) -> Routes:
    subject, routes = models.make(name, torch.float32, small=options.small), {"cold": [], "warm": []}
    for _ in range(options.trials):
        with tempfile.TemporaryDirectory() as folder:
            for trials in routes.values():
                trials.append(trial(ROUTES[OURS], subject, cache_dir=folder))
    return routes


def measure_half(name: str, options: argparse.Namespace) -> Routes:
    subject = models.make(name, torch.float16, small=options.small)
    return {route: _engine(ROUTES[route], subject) for route in _routes(options, OURS)}


def measure_mixed(name: str, options: argparse.Namespace) -> Routes:
    subject = models.make(name, torch.float32, small=options.small)
    peers = {route: _engine(ROUTES[route], subject, inner=torch.float16) for route in _routes(options)}
    return {OURS: _engine(ROUTES[OURS], subject, lower_precision="fp16"), **peers}


def measure_scaling(name: str, options: argparse.Namespace) -> Routes:
    lower = functools.partial(ROUTES[OURS], **STACKS[name])
    counts = (10, 100) if options.small else (100, 1000)
    return _alternating(options.trials, {str(count): (lower, models.stack(count)) for count in counts})


def measure_pass(name: str, options: argparse.Namespace) -> Routes:
    label, make = models.FOR_PASSES[name]
    subject = make().to(torch.float16)
    with mock.patch.object(passes, name):
        without = trial(by_fx2trt, subject) | {"model": label}
    return {"without": [without], "with": [trial(by_fx2trt, subject)]}


STACKS = {"One engine": {}, "Split": {"keep_in_torch": [nn.Tanh], "min_acc_module_size": 1}}
MEASURES = {
    "time": measure_time,
    "cache": measure_cache,
    "half": measure_half,
    "mixed": measure_mixed,
    "scaling": measure_scaling,
    "passes": measure_pass,
}


def _routes(options: argparse.Namespace, *ours: str) -> list[str]:
    return list(ours) if options.no_peers else [*ours, ONNX, LEGACY]


def _alternating(count: int, sides: dict[str, tuple[Callable[..., Any], models.Subject]]) -> Routes:
    """The sides take turns, so that a drift in the machine's speed hits them all."""
    rounds = [{name: trial(*side) for name, side in sides.items()} for _ in range(count)]
    return {name: [figures[name] for figures in rounds] for name in sides}


def _engine(route: Callable[..., Any], subject: models.Subject, **options: Any) -> list[Figures]:
    """One trial is enough, since TensorRT-RTX's builder times nothing and always reports the same figures."""
    return [trial(route, subject, **options) | {"attentions": subject.attentions}]


def measure(options: argparse.Namespace) -> Results:
    torch.set_num_threads(1)  # Torch's thread pool does not survive a fork.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for route in _routes(options, DEFAULTS):  # Each loads much at its first use.
            ROUTES[route](models.warm_up())
    worker.stop_idle()  # Each trial pays for starting its own.
    names = {"scaling": STACKS, "passes": models.FOR_PASSES}
    results: Results = {"machine": describe_machine()}
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        tasks = {
            (kind, name): pool.submit(MEASURES[kind], name, options)
            for kind in options.measures
            for name in names.get(kind, options.models)
        }
        for (kind, name), task in tasks.items():
            routes = results.setdefault(kind, {})[name] = task.result()
            for route, trials in routes.items():
                outcomes = (figures.get("problem") or f"{figures['seconds']:.1f} s" for figures in trials)
                print(f"{kind}: {name}, {route}: {', '.join(outcomes)}", file=sys.stderr, flush=True)
    return results


def describe_machine() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = f"torch {torch.__version__.partition('+')[0]} and {backend.describe()}"
    return f"{versions}, on {len(os.sched_getaffinity(0))} cores of an {cpu[1] if cpu else 'unknown CPU'}"


def main(argv: Sequence[str] | None = None) -> str | None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=list(models.MODELS), default=list(models.MODELS))
    parser.add_argument("--measures", nargs="+", choices=list(MEASURES), default=list(MEASURES))
    parser.add_argument("--trials", type=int, default=3, help="how often each time is measured")
    parser.add_argument("--jobs", type=int, default=1, help="how many models are measured at once")
    parser.add_argument("--small", action="store_true", help="few layers, short vocabularies, a tenth of the blocks")
    parser.add_argument("--no-peers", action="store_true", help="leave the ONNX routes out")
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to write the results")
    parser.add_argument("--read", type=Path, metavar="FILE", help="take an earlier run's results, and measure nothing")
    parser.add_argument("--write", action="store_true", help=f"rewrite {RESULTS.name} and docs/performance.md")
    options = parser.parse_args(argv)
    is_whole = (set(options.models), set(options.measures)) == (set(models.MODELS), set(MEASURES))
    if options.write and (options.small or options.no_peers or not is_whole):
        parser.error("--write takes every model, measure and peer, at full size")

    results = json.loads(options.read.read_text()) if options.read else measure(options)
    for path in filter(None, (options.json, options.write and RESULTS)):
        path.write_text(json.dumps(results) + "\n")
    if failures := tables.failures(results):
        return "\n".join(failures)
    print("\n\n".join(tables.tables(results).values()))
    if options.write:
        tables.write_page(results)
    return None


if __name__ == "__main__":
    sys.exit(main())

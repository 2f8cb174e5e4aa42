"""Measures one way from a model to a plan, in a process of its own. It needs Linux."""

import contextlib
import ctypes
import functools
import gc
import logging
import multiprocessing
import os
import re
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor

from benchmarks.models import Subject
from fx2trt import lower_to_trt
from fx2trt.cli.benchmarking.builds import watch_builds
from fx2trt.cli.benchmarking.onnx_route import Flat, build_by_onnx
from fx2trt.engine import worker
from fx2trt.engine.network import Network
from fx2trt.lowering import whole

Figures = dict[str, Any]


def by_fx2trt(subject: Subject, **options: Any) -> Any:
    """Unless `options` say otherwise, it builds in process and verifies nothing, as the ONNX routes do."""
    options = {"build_in_process": True, "verify": False, **options}
    return lower_to_trt(subject.model, subject.inputs, input_specs=subject.specs, device="cpu", **options)


class ForOnnx(Flat):
    """Returns the inputs that the model writes to. With `inner`, it computes in that dtype between float32 tensors."""

    def __init__(self, subject: Subject, inner: torch.dtype | None) -> None:
        super().__init__(subject.model.to(inner), subject.inputs, {})
        self.first_written, self.inner = len(subject.inputs) - subject.written, inner

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = [each.to(self.inner) if self.inner and each.is_floating_point() else each for each in tensors]
        written = [each.clone() for each in inputs[self.first_written :]]
        outputs = *super().forward(*inputs[: self.first_written], *written), *written
        return tuple(each.float() if each.dtype == self.inner else each for each in outputs)


def by_onnx(subject: Subject, dynamo: bool = True, inner: torch.dtype | None = None) -> Any:
    for module in subject.model.modules():
        if isinstance(module, transformers.MixtralForCausalLM):
            module.set_experts_implementation("batched_mm")  # Both exporters fail on the default, `grouped_mm`.
    return build_by_onnx(ForOnnx(subject, inner), subject.inputs, subject.specs, dynamo=dynamo)


OURS, DEFAULTS, ONNX, LEGACY = "fx2trt", "fx2trt, verifying", "ONNX", "ONNX, dynamo=False"
ROUTES: dict[str, Callable[..., Any]] = {
    OURS: functools.partial(by_fx2trt, build_in_process=False),
    DEFAULTS: functools.partial(by_fx2trt, build_in_process=False, verify=True),
    ONNX: by_onnx,
    LEGACY: functools.partial(by_onnx, dynamo=False),
}


def trial(route: Callable[..., Any], subject: Subject, **options: Any) -> Figures:
    """The figures of `route`, or under "problem" why it has none. The process is forked, so imports cost nothing."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def report() -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # An exporter that fails prints its whole graph.
        warnings.simplefilter("ignore")
        logging.getLogger("fx2trt").setLevel(logging.ERROR)
        try:
            sender.send(_measure(lambda: route(subject, **options)))
        except Exception as error:
            sender.send({"problem": f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"})

    process = context.Process(target=report)
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return {"problem": "its process died"}
    finally:
        process.join()


def _measure(lower: Callable[[], Any]) -> Figures:
    gc.freeze()  # Collecting among the parent's objects would copy their pages.
    ctypes.CDLL(None).malloc_trim(0)  # Memory that the parent has freed would hide as much of the peak.
    Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
    resident, started = _memory("VmRSS"), time.process_time()
    with (
        watch_builds() as built,
        _timed(whole, "trace_calls") as traces,
        _timed(Network, "convert") as conversions,
        _timed(worker, "build") as transfers,
    ):
        result = lower()
        seconds = time.process_time() - started + built.worker_seconds
    del result  # Only now, since freeing it is no part of the way to it.
    return {
        "seconds": seconds,
        "builder_seconds": built.seconds,
        "isolation_seconds": sum(transfers) + built.worker_seconds - built.seconds if transfers else 0,
        "tracing_seconds": sum(traces),
        "peak_bytes": _memory("VmHWM") - resident + built.worker_peak_bytes,  # The two peaks need not coincide.
        "worker_peak_bytes": built.worker_peak_bytes,
        "conversions": len(conversions),
        "builds": built.count,
        "plan_bytes": built.plan_bytes,
        "kernels": len(built.kernels),
        "activation_bytes": built.activation_bytes,
        "fused_attentions": built.fused_attentions,
    }


@contextlib.contextmanager
def _timed(owner: Any, name: str) -> Iterator[list[float]]:
    """The CPU time of each call of a function."""
    function, seconds = getattr(owner, name), []

    def timed(*args: Any, **kwargs: Any) -> Any:
        started = time.process_time()
        result = function(*args, **kwargs)
        seconds.append(time.process_time() - started)
        return result

    with mock.patch.object(owner, name, timed):
        yield seconds


def _memory(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024

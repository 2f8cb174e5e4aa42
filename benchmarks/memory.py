"""Measures the peak host memory of lowering a bfloat16 decoder, beside the builder's own. It needs Linux and 12 GB."""

import argparse
import contextlib
import ctypes
import multiprocessing
import os
import statistics
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

from benchmarks import models
from benchmarks.trials import by_fx2trt, trial
from fx2trt.backend import trt

SAMPLE_SECONDS = 0.005
ROWS = {
    "In process, `verify=False`": {"build_in_process": True, "verify": False},
    "In process, verifying": {"build_in_process": True, "verify": True},
    "With the worker, `verify=False`": {"build_in_process": False, "verify": False},
    "With the worker, verifying (the defaults)": {"build_in_process": False, "verify": True},
}


def decoder(layers: int, width: int) -> models.Subject:
    """A Llama with TinyLlama's proportions."""
    config = transformers.LlamaConfig(
        vocab_size=width * 125 // 8,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 512,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    for weight in model.parameters():
        # No two weights may be equal, since the builder would store them once.
        weight.detach().uniform_(*((0.5, 1.5) if weight.ndim == 1 else (-0.02, 0.02)))
    tokens = torch.randint(config.vocab_size, (1, 16))
    return models.Subject(models.FirstOutput(model).eval(), [tokens, torch.ones_like(tokens)]).to(torch.bfloat16)


def resident(pid: int) -> int:
    """The resident bytes of a process and of its children."""
    with contextlib.suppress(OSError):  # It has exited.
        children = [int(x) for file in Path(f"/proc/{pid}/task").glob("*/children") for x in file.read_text().split()]
        # Until it starts its own program, a child reports the memory of its parent.
        started = [x for x in children if _command(x) != _command(pid)]
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") + sum(map(resident, started))
    return 0


def _command(pid: int) -> bytes:
    return Path(f"/proc/{pid}/cmdline").read_bytes()


def peak(route: Callable[..., Any], subject: models.Subject, **options: Any) -> int:
    """The peak of the memory of a trial and its worker together, above that when `route` calls its first argument."""
    start, finished, highest = multiprocessing.RawArray("q", 2), threading.Event(), 0

    def mark() -> None:
        ctypes.CDLL(None).malloc_trim(0)
        start[:] = resident(os.getpid()), os.getpid()

    def sample() -> None:
        nonlocal highest
        while not finished.wait(SAMPLE_SECONDS):
            if start[1]:
                highest = max(highest, resident(start[1]) - start[0])

    sampler = threading.Thread(target=sample)
    sampler.start()
    figures = trial(lambda subject: route(mark, subject, **options), subject)
    finished.set()
    sampler.join()
    if "problem" in figures:
        raise SystemExit(figures["problem"])
    return highest


def whole_lowering(mark: Callable[[], None], subject: models.Subject, **options: Any) -> Any:
    mark()
    return by_fx2trt(subject, **options)


def builder_alone(mark: Callable[[], None], subject: models.Subject) -> None:
    """Counts only TensorRT's own call, which finds the network defined and all of its weights in place."""
    build = trt.Builder.build_serialized_network

    def build_and_stop(*args: Any) -> None:
        mark()
        build(*args)
        raise StopIteration

    with mock.patch.object(trt.Builder, "build_serialized_network", build_and_stop), contextlib.suppress(StopIteration):
        by_fx2trt(subject)


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f}x ({min(values):.2f} to {max(values):.2f})"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--trials", type=int, default=3)
    options = parser.parse_args(argv)
    torch.set_num_threads(1)  # Torch's thread pool does not survive a fork.
    by_fx2trt(models.warm_up())
    subject = decoder(options.layers, options.width)
    weights = sum(weight.nbytes for weight in subject.model.parameters())
    print(f"{weights / 2e6:,.0f}M parameters, {weights / 1e6:,.0f} MB\n")
    print("| | Peak, in multiples of the weights | Above the builder |\n| --- | --- | --- |")
    alone = [peak(builder_alone, subject) / weights for _ in range(options.trials)]
    print(f"| The builder by itself | {spread(alone)} | |", flush=True)
    for name, settings in ROWS.items():
        peaks = [peak(whole_lowering, subject, **settings) / weights for _ in range(options.trials)]
        print(f"| {name} | {spread(peaks)} | {statistics.median(peaks) - statistics.median(alone):.2f}x |", flush=True)


if __name__ == "__main__":
    main()

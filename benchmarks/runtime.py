"""Measures the runtime. Nothing here is the time of an engine.

    python -m benchmarks.runtime [host] [evaluator] [soak]

host       what a call of a lowered module costs over an engine that does nothing, against a hand-written loop
evaluator  the reference evaluator against eager PyTorch
soak       memory over 100,000 calls and 200 loads and deletes, on the GPU if there is one
"""

import functools
import gc
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fx2trt
from fx2trt import TRTModule, backend, lower_to_trt, trt
from fx2trt.reference import ReferenceEngine

CALLS = 400
"""The number of calls that are timed together."""

HostCase = tuple[str, str, Callable[[], None], Callable[[], None]]
"""The kind of call, the numbers of the engine's inputs and outputs, our loop and the hand-written one."""


def ratio(ours: Callable[[], object], theirs: Callable[[], object], rounds: int) -> tuple[float, float, float]:
    """The median CPU seconds of each, and the median of their ratios. They take turns, so that noise hits both."""

    def seconds(work: Callable[[], object]) -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    ours(), theirs()
    pairs = [(seconds(ours), seconds(theirs)) for _ in range(rounds)]
    mine, other = (statistics.median(times) for times in zip(*pairs, strict=True))
    return mine, other, statistics.median(a / b for a, b in pairs)


class IdleContext:
    """Accepts every call and does nothing. Each output has `shape`, or that of the last dynamic input."""

    active_optimization_profile = 0

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._dims = {(batch, *shape[1:]): trt.Dims((batch, *shape[1:])) for batch in range(1, 9)}

    def set_input_shape(self, name: str, shape: Sequence[int]) -> bool:
        self._shape = shape
        return True

    def get_tensor_shape(self, name: str) -> Any:
        return self._dims[self._shape]

    def set_tensor_address(self, name: str, memory: int) -> bool:
        return True

    def update_device_memory_size_for_shapes(self) -> int:
        return 0

    def set_device_memory(self, memory: int, size: int) -> None:
        pass

    def infer_shapes(self) -> list[str]:
        return []

    def execute_async_v3(self, stream_handle: int) -> bool:
        return True


class IdleEngine(ReferenceEngine):
    def create_execution_context(self, strategy: Any = None) -> Any:
        shape = tuple(self.get_tensor_shape(self.get_tensor_name(self.num_io_tensors - 1)))
        return IdleContext((4, 16) if -1 in shape else shape)


class ThreeInTwoOut(nn.Module):
    def forward(self, a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        return a + b, b * c


class RunningSum(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.total = nn.Buffer(torch.zeros(4, 16))

    def forward(self, x: Tensor) -> Tensor:
        return self.total.add_(x).relu()


def hand_written(module: TRTModule) -> Callable[..., object]:
    """The least that runs an engine on tensors: it checks nothing, and is safe for one thread only."""
    context = module.engine.create_execution_context()
    inputs, outputs, device = module.input_names, module.output_names, module.device
    dtype, shape = module.output_dtypes[0], module.output_shapes[0]
    is_dynamic = -1 in shape

    def call(*tensors: Tensor) -> list[Tensor]:
        for name, tensor in zip(inputs, tensors):  # noqa: B905
            if is_dynamic:
                context.set_input_shape(name, tensor.shape)
            context.set_tensor_address(name, tensor.data_ptr())
        results = []
        for name in outputs:
            result = torch.empty(
                tuple(context.get_tensor_shape(name)) if is_dynamic else shape, dtype=dtype, device=device
            )
            context.set_tensor_address(name, result.data_ptr())
            results.append(result)
        context.execute_async_v3(0)
        return results

    return call


def make_idle(engine: TRTModule) -> Callable[..., object]:
    """Makes `engine` compute nothing, and returns the hand-written loop for it."""
    TRTModule.__init__(engine, IdleEngine(engine.engine.graph, engine.engine.profiles))
    return hand_written(engine)


def host_cases() -> Iterator[HostCase]:
    for label, model, count in (("1, 1", nn.ReLU(), 1), ("3, 2", ThreeInTwoOut(), 3)):
        for shapes, batches in (("Static", [4]), ("Dynamic, repeated", [4]), ("Dynamic, changing", range(1, 9))):
            example = [torch.ones(4, 16) for _ in range(count)]
            lowered = lower_to_trt(model, example, None if shapes == "Static" else 8, device="cpu")
            calls = [[torch.ones(batch, 16) for _ in range(count)] for batch in batches] * (CALLS // len(batches))
            yield shapes, label, looping(lowered, calls), looping(make_idle(lowered.engine), calls)

    x = torch.ones(4, 16)
    lowered = lower_to_trt(nn.ReLU(), [x], device="cpu")
    by_keyword = looping_by_keyword(lowered, [{"input": x}] * CALLS)
    yield "Static, by keyword", "1, 1", by_keyword, looping(make_idle(lowered.engine), [[x]] * CALLS)

    lowered = lower_to_trt(RunningSum(), [x], device="cpu")
    with_state = looping(make_idle(lowered.engine), [[x, *lowered.state]] * CALLS)
    yield "Static, with state", "2, 2", looping(lowered, [[x]] * CALLS), with_state

    import torchvision

    for name, model, given in (
        ("a linear layer", nn.Linear(16, 16), x),
        ("ResNet-50", torchvision.models.resnet50(), torch.ones(1, 3, 224, 224)),
    ):
        run, calls = functools.partial(model.eval(), given), [[given]] * CALLS
        handle = fx2trt.accelerate(model, run, on_miss="raise", progress=False, device="cpu", verify=False)
        (engine,) = handle.engines
        yield f"`accelerate`, {name}", "1, 1", looping(model, calls), looping(make_idle(engine), calls)


def looping(function: Callable[..., object], calls: Sequence[Sequence[Tensor]]) -> Callable[[], None]:
    def loop() -> None:
        for tensors in calls:
            function(*tensors)

    return loop


def looping_by_keyword(function: Callable[..., object], calls: Sequence[dict[str, Tensor]]) -> Callable[[], None]:
    def loop() -> None:
        for tensors in calls:
            function(**tensors)

    return loop


def host() -> None:
    print("| Call | Inputs, outputs | fx2trt | Hand-written | Ratio |\n| --- | --- | --- | --- | --- |")
    for call, counts, ours, theirs in host_cases():
        mine, other, ratios = map(sorted, zip(*(ratio(ours, theirs, rounds=15) for _ in range(3)), strict=True))
        times = " | ".join(f"{seconds[1] * 1e6 / CALLS:.1f} µs" for seconds in (mine, other))
        print(f"| {call} | {counts} | {times} | {ratios[1]:.2f}x ({ratios[0]:.2f} to {ratios[2]:.2f}) |")


@torch.no_grad()
def evaluator() -> None:
    import torchvision
    import transformers

    cases = {
        "ResNet-50, 1 x 3 x 224 x 224": lambda: (torchvision.models.resnet50(), torch.randn(1, 3, 224, 224)),
        "BERT-base, 1 x 128": lambda: (transformers.BertModel(transformers.BertConfig()), torch.randint(999, (1, 128))),
    }
    print("| Model | Evaluator | Eager | Ratio |\n| --- | --- | --- | --- |")
    for name, make in cases.items():
        model, x = make()
        for parameter in model.eval().parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.002)  # Zeros and ones could be folded away.
        lowered = lower_to_trt(model, [x], max_batch_size=8, device="cpu", verify=False)
        ours, theirs, times = ratio(functools.partial(lowered, x), functools.partial(model, x), rounds=9)
        print(f"| {name} | {ours * 1e3:.0f} ms | {theirs * 1e3:.0f} ms | {times:.2f} |")


def memory() -> tuple[int, int]:
    """The bytes that are resident on the host (Linux only), and in use on the GPU."""
    gc.collect()
    free, total = torch.cuda.mem_get_info() if backend.has_gpu() else (0, 0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"), total - free


def growth(label: str, work: Callable[[int], object], count: int) -> None:
    for number in range(count // 10):
        work(number)
    before = memory()
    for number in range(count):
        work(number)
    on_host, on_gpu = ((after - start) / 2**20 for after, start in zip(memory(), before, strict=True))
    print(f"{count:,} {label}: {on_host:+.2f} MiB on the host" + f", {on_gpu:+.2f} MiB on the GPU" * backend.has_gpu())


def soak() -> None:
    device = "cuda" if backend.has_gpu() else "cpu"
    small = lower_to_trt(nn.ReLU(), [torch.ones(2, 256)], max_batch_size=64, device=device)
    growth("calls of 64 shapes", lambda number: small(torch.ones(1 + number % 64, 256, device=device)), 100_000)
    with tempfile.TemporaryDirectory() as folder:
        path, x = Path(folder, "model.fx2trt"), torch.ones(2, 512, device=device)
        fx2trt.save(lower_to_trt(nn.Linear(512, 512), [x.cpu()], device=device), path, with_reference=device == "cpu")
        growth("loads of 1 MiB of weights, each called and deleted", lambda _: fx2trt.load(path, device=device)(x), 200)


PARTS = {"host": host, "evaluator": evaluator, "soak": soak}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= PARTS.keys():
        sys.exit(__doc__)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
        print()

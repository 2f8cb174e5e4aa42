"""Runs TensorRT's builder in a worker process, so that a crash or a hang can't take the caller with it."""

import atexit
import contextlib
import errno
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from fx2trt.backend import trt
from fx2trt.backend.log import LEVELS, LOGGER
from fx2trt.engine import worker_main
from fx2trt.engine.network import Network
from fx2trt.engine.progress import Progress

_BUILDER_VARIABLES = ("CUDA", "NV", "TRT", "TENSORRT", "LD_", "__")
"""The prefixes of the environment variables that may affect a build."""
_SOCKET_BUFFER_BYTES = 1 << 20
MAX_WEIGHT_BYTES_IN_MEMORY = 512 << 20
"""A worker keeps larger weights in a temporary file. The builder reads them early, and peaks only at its end."""


class Outcome(NamedTuple):
    """The result of a build in a worker process, and what it cost there."""

    plan: Any
    """The serialized engine, or None if the build failed."""
    timings: bytes | None
    builder_seconds: float
    seconds: float
    """The CPU time of the worker, including its startup and the transfer of the network."""
    peak_bytes: int


class Declined(Exception):
    """The network can't be sent to a worker process, for the reason in the message."""


class Unavailable(Declined):
    """No worker process can be started."""


class Died(Exception):
    """The worker process ended during a build. The message says how."""


class Worker:
    """A process that builds one engine at a time. It is a new interpreter, since a forked child can't use CUDA."""

    def __init__(self, key: tuple[Any, ...]) -> None:
        # In an application that embeds Python, `sys.executable` may start that application again.
        if getattr(sys, "frozen", False) or "python" not in os.path.basename(sys.executable or "").lower():
            raise Unavailable(f"sys.executable is {sys.executable!r}, which is not a Python interpreter")
        self.key = key
        try:
            ours, theirs = socket.socketpair()
            with theirs, contextlib.ExitStack() as on_failure:
                on_failure.enter_context(ours)
                for end in (ours, theirs):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
                self.process = subprocess.Popen(
                    [sys.executable, "-S", worker_main.__file__, str(theirs.fileno()), str(os.getpid())],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # The caller decides what Ctrl-C does.
                )
                on_failure.pop_all()
        except OSError as error:
            raise Unavailable(str(error)) from error
        self.channel = worker_main.Channel(ours)
        _running.add(self)

    def set_up(self, gpu: str | None) -> None:
        try:
            self.channel.send(([str(path) for path in sys.path], trt.__name__, trt.__version__, gpu))
            problem = self.channel.receive()
        except ConnectionError:
            problem = f"it {self.describe_exit()}"
        if problem is not None:
            raise Unavailable(problem)

    def submit(self, request: dict[str, Any], weights: list[memoryview]) -> None:
        self.channel.send(request)
        try:
            for memory in weights:
                self.channel.write(memory)
        except OSError as error:
            if error.errno == errno.EFAULT:  # Valid if a converter has since given the layer other weights.
                raise Declined("a layer was given weights whose memory has been freed") from error
            raise
        self.channel.receive()

    def outcome(self, progress: Progress) -> Outcome:
        """Passes on TensorRT's log and progress until the build ends."""
        while True:
            for name, *args in self.channel.receive():
                if name == "log":
                    LOGGER.log(trt.ILogger.Severity(args[0]), args[1])
                elif name == "declined":
                    raise Declined(*args)
                elif name == "finished":
                    size, timings = args
                    plan = None if size is None else np.frombuffer(worker_main.allocate(size), np.uint8)
                    if plan is not None:
                        self.channel.read_into(plan)
                    return Outcome(plan, timings, *self.channel.receive())
                else:
                    getattr(progress, name)(*args)

    def describe_exit(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)  # Its socket closes just before its exit status is known.
        self.stop()
        status = self.process.returncode
        if status >= 0:
            return f"exited with status {status}"
        name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
        return f"was killed by {name}" + (", possibly for lack of memory" if name == "SIGKILL" else "")

    def stop(self) -> None:
        _running.discard(self)
        self.process.kill()
        self.channel.socket.close()
        self.process.wait()


_running: set[Worker] = set()
_idle: list[Worker] = []  # Its `pop` and `append` are atomic, so there is no lock that a fork could leave held.


def build(network: Network, config: Any, progress: Progress, has_timings: bool = False) -> Outcome:
    """Builds `network` in a worker process, and kills that process if `progress.update` or a signal handler raises."""
    recording = network.recording
    if sys.platform != "linux":
        raise Declined("a worker process needs Linux")
    if recording.obstacle:
        raise Declined(recording.obstacle)
    request = {
        "outline": worker_main.outline(network.definition),
        "calls": recording.calls,
        "weight_sizes": [len(memory) for memory in recording.weights],
        "uses_file": sum(map(len, recording.weights)) > MAX_WEIGHT_BYTES_IN_MEMORY,
        "network": recording.number_of(network.definition),
        "config": recording.number_of(config),
        "severities": _severities(network.echo),
        "has_timings": has_timings,
    }
    gpu = None if network.gpu < 0 else str(torch.cuda.get_device_properties(network.gpu).uuid)
    key = gpu, {name: os.environ[name] for name in os.environ if name.startswith(_BUILDER_VARIABLES)}
    while True:
        reused = _take_idle(key)
        worker, is_submitted = reused or Worker(key), False
        try:
            worker.channel.on_wait = progress.update
            if not reused:
                worker.set_up(gpu)
            worker.submit(request, recording.weights)
            is_submitted = True
            outcome = worker.outcome(progress)
        except ConnectionError:
            ending = worker.describe_exit()
            if is_submitted or not reused:  # Otherwise it ended while it was idle.
                raise Died(ending) from None
        except BaseException:
            worker.stop()
            raise
        else:
            if outcome.plan is None:
                worker.stop()  # The failure may have corrupted TensorRT's state.
            else:
                _idle.append(worker)
            return outcome


def _severities(echo: int | None) -> tuple[int, int]:
    """The least severe messages that the worker must send at once, in case it crashes, and that it must send at all."""
    level = min(logging.getLogger("fx2trt.tensorrt").getEffectiveLevel(), echo or logging.WARNING, logging.WARNING)
    prompt = max(int(severity) for severity in LEVELS if LEVELS[severity] >= level)
    # A handler that reads the INFO messages may turn on DEBUG during the build.
    return prompt, prompt if level > logging.INFO else int(trt.ILogger.Severity.VERBOSE)


def _drain_idle() -> Iterator[Worker]:
    with contextlib.suppress(IndexError):
        while True:
            yield _idle.pop()


def _take_idle(key: tuple[Any, ...]) -> Worker | None:
    for worker in _drain_idle():
        if worker.key == key and worker.process.poll() is None:
            return worker
        worker.stop()
    return None


@atexit.register
def stop_idle() -> None:
    """Ends the workers that wait for a build. Each would otherwise exit by itself after a few seconds."""
    for worker in _drain_idle():
        worker.stop()


def _disown() -> None:
    """Leaves the workers to the parent, after a fork."""
    for worker in _running:
        worker.channel.socket.close()
        worker.process.returncode = 0  # Popen then neither signals it nor waits for it.
    _running.clear()
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)

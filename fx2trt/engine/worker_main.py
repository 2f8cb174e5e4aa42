"""The program of the worker process, which replays a recorded network and runs TensorRT's builder on it.

It runs as a script, and imports neither fx2trt nor torch, so that it starts quickly and stays small.
"""

import contextlib
import ctypes
import importlib
import itertools
import mmap
import os
import pickle
import select
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

IDLE_SECONDS = 5
"""How long a worker waits for another build before it exits, which frees its memory and its CUDA context."""
POLL_SECONDS = 0.1

Call = tuple[int, str, str, list[Any], dict[str, Any], bool]
"""The number of an object, a class, its method or property, the arguments, and whether the result is a new object."""


class Channel:
    """Sends messages and raw memory over a socket. It calls `on_wait` regularly during a transfer."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.setblocking(False)  # The TimeoutError of a socket could not be told from that of a signal handler.
        self.on_wait: Callable[[], None] = lambda: None

    def send(self, message: Any) -> None:
        data = pickle.dumps(message)
        self.write(len(data).to_bytes(8, "little") + data)

    def receive(self) -> Any:
        size = int.from_bytes(self.read_into(bytearray(8)), "little")
        return pickle.loads(self.read_into(bytearray(size)))

    def write(self, data: Any) -> None:
        self._transfer(data, lambda rest: self.socket.send(rest, socket.MSG_NOSIGNAL), select.POLLOUT)

    def read_into(self, buffer: Any) -> Any:
        self._transfer(buffer, self.socket.recv_into, select.POLLIN)
        return buffer

    def wait(self, event: int, seconds: float) -> bool:
        """Returns whether the socket became ready for the `select.poll` event, or was closed, within `seconds`."""
        poll = select.poll()
        poll.register(self.socket, event)
        return bool(poll.poll(seconds * 1000))

    def _transfer(self, buffer: Any, move: Callable[[memoryview], int], event: int) -> None:
        rest = memoryview(buffer).cast("B")
        while rest:
            self.on_wait()
            try:
                count = move(rest)
            except BlockingIOError:
                self.wait(event, POLL_SECONDS)
                continue
            if not count:
                raise ConnectionResetError
            rest = rest[count:]


def allocate(size: int) -> mmap.mmap:
    """Returns memory in huge pages, since mapping small ones would cost more than the copy into them."""
    memory = mmap.mmap(-1, size or 1, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A kernel without huge pages rejects the advice.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def allocate_in_file(size: int) -> mmap.mmap | None:
    """Returns memory that the system can move to an unnamed temporary file, or None if there is no room for one."""
    import tempfile  # Few builds need it, and it would slow the start of all.

    with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
        os.posix_fallocate(file.fileno(), 0, size)  # Otherwise a full disk would be a SIGBUS later.
        return mmap.mmap(file.fileno(), size)
    return None


def replay(trt: Any, builder: Any, calls: list[Call], addresses: list[int]) -> list[Any]:
    """Makes the recorded `calls`, and returns `builder` followed by the objects that they return."""
    objects = [builder]

    def decode(value: Any) -> Any:
        if type(value) is not tuple:
            return value
        match value:
            case "object", number:
                return objects[number]
            case "new", name, argument:
                return getattr(trt, name)(argument)
            case "weights", dtype, count, number:
                return trt.Weights(trt.DataType(dtype), *([addresses[number], count] if count else []))
        return (list if value[0] == "list" else tuple)(map(decode, value[1]))

    for number, class_name, name, args, kwargs, is_new in calls:
        target, owner = objects[number], getattr(trt, class_name)
        if not isinstance(target, owner):
            target.__class__ = owner  # The bindings' way to downcast a layer from `get_layer`.
        if name == "set_input" and isinstance(target, trt.IRecurrenceLayer):
            # Once a loop is closed, TensorRT may fail to infer the types in it. A query makes it infer them now.
            _ = [tensor.dtype for tensor in map(decode, (*args, *kwargs.values())) if isinstance(tensor, trt.ITensor)]
        member = getattr(owner, name)
        function: Any = member.fset if isinstance(member, property) else member
        result = function(target, *map(decode, args), **{key: decode(value) for key, value in kwargs.items()})
        if is_new:
            if result is None:
                raise RuntimeError(f"{class_name}.{name} failed")
            objects.append(result)
    return objects


def outline(network: Any) -> list[Any]:
    """Summarizes `network` for the check of a replay, which can't include layers that native code has added."""
    inputs = map(network.get_input, range(network.num_inputs))
    outputs = map(network.get_output, range(network.num_outputs))
    return [network.num_layers, [tensor.name for tensor in inputs], [tensor.name for tensor in outputs]]


def peak_memory() -> int:
    """The peak resident memory of this process in bytes, or 0 if the system does not report it."""
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        return sum(int(line.split()[1]) * 1024 for line in status if line.startswith(b"VmHWM:"))
    return 0


def _use_gpu(uuid: str) -> None:
    """Makes a GPU current. Its index may differ from the caller's, who may have changed CUDA_VISIBLE_DEVICES."""
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *args: Any) -> None:
        if status := getattr(driver, name)(*args):
            raise RuntimeError(f"{name} failed with CUDA error {status}")

    count, device, context, found = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p(), ctypes.create_string_buffer(16)
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    # The two functions differ for a MIG instance.
    for getter, index in itertools.product(("cuDeviceGetUuid_v2", "cuDeviceGetUuid"), range(count.value)):
        call("cuDeviceGet", ctypes.byref(device), index)
        call(getter, found, device)
        if found.raw.hex() == uuid.replace("-", ""):
            call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
            call("cuCtxSetCurrent", context)
            return
    raise RuntimeError(f"the GPU {uuid} is not visible")


class _Server:
    """Serves builds. Log messages and progress go to the caller as batches of events."""

    def __init__(self, channel: Channel, trt: Any) -> None:
        self._channel, self._trt = channel, trt
        self._events: list[tuple[Any, ...]] = []
        self._lock = threading.RLock()
        self.prompt_severity = self.kept_severity = -1
        self._reported_seconds = 0.0
        self._file: mmap.mmap | None = None
        server = self

        class Logger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                if (number := int(severity)) <= server.kept_severity:
                    server.post(("log", number, message), at_once=number <= server.prompt_severity)

        class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
            def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
                server.post(("phase_start", phase_name, parent_phase, num_steps), at_once=parent_phase is None)

            def step_complete(self, phase_name: str, step: int) -> bool:
                server.post(("step_complete", phase_name, step))
                return True

            def phase_finish(self, phase_name: str) -> None:
                server.post(("phase_finish", phase_name))

        self._logger, self._monitor = Logger(), Monitor()

    def post(self, event: tuple[Any, ...], at_once: bool = False) -> None:
        with self._lock:
            self._events.append(event)
            if at_once:
                self._flush()

    def _flush(self) -> None:
        with self._lock:
            if self._events:
                events, self._events = self._events, []
                self._channel.send(events)

    def flush_regularly(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                time.sleep(POLL_SECONDS)
                self._flush()
                with self._lock:
                    if self._file is not None and not self._file.closed:
                        self._file.madvise(mmap.MADV_DONTNEED)  # The pages stay in the file, and in the page cache.

    def serve(self) -> None:
        request = self._channel.receive()
        with contextlib.suppress(OSError), open("/proc/self/clear_refs", "w") as file:
            file.write("5")  # Resets the peak memory.
        memory, addresses = self._receive_weights(request["weight_sizes"], request["uses_file"])
        self.post(("received",), at_once=True)
        try:
            objects = replay(self._trt, self._trt.Builder(self._logger), request["calls"], addresses)
            network, config = objects[request["network"]], objects[request["config"]]
            if outline(network) != request["outline"]:
                raise RuntimeError("it has layers, inputs or outputs that were not added from Python")
        except Exception as error:
            self.post(("declined", f"the network can't be replayed: {error}"), at_once=True)
            return
        config.progress_monitor = self._monitor
        # The log starts only now, since the caller has seen the messages of the replayed calls.
        self.prompt_severity, self.kept_severity = request["severities"]
        started = time.process_time()
        plan = objects[0].build_serialized_network(network, config)
        finished = time.process_time()
        self.kept_severity = -1
        cache = config.get_timing_cache() if request["has_timings"] and plan is not None else None
        timings = None if cache is None else bytes(cache.serialize())
        with self._lock:
            memory.close()  # Before the caller allocates the plan.
            self.post(("finished", None if plan is None else plan.nbytes, timings), at_once=True)
            if plan is not None:
                self._channel.write(plan)
            reported, self._reported_seconds = self._reported_seconds, time.process_time()
            self._channel.send((finished - started, self._reported_seconds - reported, peak_memory()))

    def _receive_weights(self, sizes: list[int], uses_file: bool) -> tuple[mmap.mmap, list[int]]:
        *offsets, total = itertools.accumulate((size + -size % 64 for size in sizes), initial=0)
        self._file = allocate_in_file(total) if uses_file else None
        memory = allocate(total) if self._file is None else self._file
        for offset, size in zip(offsets, sizes, strict=True):
            self._channel.read_into(memoryview(memory)[offset : offset + size])
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        return memory, [start + offset for offset in offsets]


def _exit_with(parent: int) -> None:
    # PR_SET_PDEATHSIG would not do: it fires when the thread that started this process ends.
    while os.getppid() == parent:
        time.sleep(POLL_SECONDS)
    os._exit(0)


def main(descriptor: int, parent: int) -> None:
    threading.Thread(target=_exit_with, args=[parent], daemon=True).start()
    channel = Channel(socket.socket(fileno=descriptor))
    sys.path[:], module, version, gpu = channel.receive()
    try:
        trt = importlib.import_module(module)
        if trt.__version__ != version:
            raise RuntimeError(f"it finds {module} {trt.__version__} instead of {version}")
        if gpu:
            _use_gpu(gpu)
    except Exception as error:
        channel.send(str(error))
        return
    channel.send(None)
    server = _Server(channel, trt)
    threading.Thread(target=server.flush_regularly, daemon=True).start()
    release_memory = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)
    while True:
        server.serve()
        if not channel.wait(select.POLLIN, POLL_SECONDS):
            release_memory(0)
            if not channel.wait(select.POLLIN, IDLE_SECONDS):
                return


if __name__ == "__main__":
    try:
        main(*map(int, sys.argv[1:]))
    except ConnectionError:
        pass  # The caller has exited.
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # Skips TensorRT's teardown, which other threads could race with.

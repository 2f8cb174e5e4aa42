"""Keeps the weights that passes have computed for a large model, such as fused projections, out of the build's peak."""

import contextlib
import itertools
import mmap
import sys
import threading
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from fx2trt.engine import worker
from fx2trt.engine.worker_main import POLL_SECONDS, allocate_in_file
from fx2trt.passes.constant_folding import is_added_constant
from fx2trt.tracer.eager.reference import is_dense


@contextlib.contextmanager
def in_temporary_file(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Moves those weights of `modules` to a temporary file for good. Within the block, they don't stay resident."""
    if (memory := _move_to_file(_derived_weights(modules))) is None:
        yield
        return
    finished = threading.Event()

    def release() -> None:
        while not finished.wait(POLL_SECONDS):
            memory.madvise(mmap.MADV_DONTNEED)
        memory.madvise(mmap.MADV_DONTNEED)

    thread = threading.Thread(target=release, name="fx2trt-weights")
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _derived_weights(modules: Sequence[nn.Module]) -> list[Tensor]:
    """The constants that passes have added in memory of their own, if the model is large."""
    tensors = dict.fromkeys(x for module in modules for x in (*module.parameters(), *module.buffers()) if is_dense(x))
    given = {x.untyped_storage() for x in tensors if not is_added_constant(x)}
    if sys.platform != "linux" or sum(x.nbytes() for x in given) <= worker.MAX_WEIGHT_BYTES_IN_MEMORY:
        return []
    owned = [x for x in tensors if x.untyped_storage() not in given and x.is_cpu and x.numel()]
    return [x for x in owned if x.is_contiguous() and not x.is_quantized]


def _move_to_file(tensors: Sequence[Tensor]) -> mmap.mmap | None:
    *offsets, total = itertools.accumulate((x.nbytes + -x.nbytes % 64 for x in tensors), initial=0)
    if not tensors or (memory := allocate_in_file(total)) is None:
        return None
    for tensor, offset in zip(tensors, offsets, strict=True):
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            flat = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
            tensor.data = flat.view(tensor.shape).copy_(tensor)
    return memory

"""Digests of tensor values. Files store both kinds, so neither may change."""

import hashlib
import threading
import weakref

import torch

from fx2trt.core import torch_compat

# Shared by all callers, since the first one to notice a write marks the storage copy-on-write again.
_digests: "weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, bytes]]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()
_marks = 0


def digest(tensor: torch.Tensor) -> str:
    """A digest of the shape, dtype and values of `tensor`, whatever its device and strides."""
    tensor = tensor.detach()
    if hasattr(tensor, "__tensor_flatten__"):  # A subclass that keeps its data in other tensors.
        parts = [digest(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
        return hashlib.sha256(f"{type(tensor).__name__} {tuple(tensor.shape)} {parts}".encode()).hexdigest()
    values = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return _hashed(values, f"{tuple(tensor.shape)} {tensor.dtype}").hex()


def weight_digest(tensor: torch.Tensor) -> bytes:
    """A digest of the values of a tensor that `is_plain`, which are read again only after a write.

    A version counter would miss writes through `.data`, and inference tensors have none. So the storage is marked
    copy-on-write. Memory that can't be marked, such as numpy's, is read every time.
    """
    global _marks
    storage, view = tensor.untyped_storage(), (tensor.storage_offset(), tensor.shape, tensor.stride())
    with _lock:
        known = _digests.get(storage)
        if known is None or not torch_compat.is_untouched(tensor):
            known = _digests[storage] = {}
        if view not in known:
            known[view] = _hashed(tensor.detach())
            torch_compat.watch_memory(tensor)
            _marks += torch_compat.is_untouched(tensor)
        return known[view]


def count_marks() -> int:
    """How often a storage has been marked, which hides an earlier write from those who look at the mark alone."""
    with _lock:
        return _marks


def is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_dense and type(tensor.detach()) is torch.Tensor


def _hashed(values: torch.Tensor, header: str = "") -> bytes:
    copy = torch.empty(values.numel(), dtype=values.dtype, device="cpu")
    copy.view(values.shape).copy_(values)
    result = hashlib.sha256(header.encode())
    result.update(copy.view(torch.uint8).numpy().data)
    return result.digest()

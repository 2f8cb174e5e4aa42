"""Selects standard TensorRT or TensorRT-RTX, and reports which features it supports.

Every other module imports `trt` from here, and checks for a `Feature` instead of comparing versions.
"""

import contextlib
import ctypes
import enum
import importlib
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from fx2trt.core import installation
from fx2trt.errors import BackendError

Layout = TypeVar("Layout", bound=ctypes.Structure)

_MODULES = {"standard": "tensorrt", "rtx": "tensorrt_rtx"}


def has_gpu() -> bool:
    """Whether torch can use an NVIDIA GPU."""
    return torch.version.cuda is not None and torch.cuda.is_available()


def _candidates() -> list[str]:
    forced = os.environ.get("FX2TRT_TENSORRT")
    if not forced:
        # Standard TensorRT can't even create a builder without a GPU.
        return ["standard", "rtx"] if has_gpu() else ["rtx", "standard"]
    if forced not in _MODULES:
        raise BackendError(f"FX2TRT_TENSORRT is {forced!r}; it must be 'standard' or 'rtx'.")
    return [forced]


def _choose() -> tuple[str, Any]:
    problems = []
    for candidate in _candidates():
        try:
            module = importlib.import_module(_MODULES[candidate])
        except (ImportError, OSError) as error:
            problem = f"can't be imported ({error})"
        else:
            version = getattr(module, "__version__", "unknown")
            if tuple(map(int, re.findall(r"\d+", version))) >= installation.OLDEST_VERSIONS[candidate]:
                return candidate, module
            problem = f"is too old (version {version})"
        problems.append(f"  {_MODULES[candidate]} {problem}. To fix that, {installation.advice(candidate)}.")
    raise BackendError(
        "fx2trt found no TensorRT that it can use.\n"
        + "\n".join(problems)
        + "\nTensorRT-RTX supports RTX GPUs and builds without a GPU. Data center GPUs need standard TensorRT."
    )


trt: Any
"""The TensorRT module in use: `tensorrt` or `tensorrt_rtx`."""
flavour, trt = _choose()


def describe() -> str:
    """Returns the name and version of the TensorRT in use, such as 'TensorRT-RTX 1.7.1'."""
    return f"{'TensorRT-RTX' if flavour == 'rtx' else 'TensorRT'} {trt.__version__}"


def gpu_problem(device: torch.device) -> str | None:
    """Explains why the TensorRT in use can't run engines on `device`, and how to fix that. Returns None if it can."""
    if not has_gpu():
        return "torch finds no usable NVIDIA GPU. Install NVIDIA's driver and a CUDA build of torch."
    if (device.index or 0) >= torch.cuda.device_count():
        return f"torch finds only {torch.cuda.device_count()} GPU(s)."
    major, minor = torch.cuda.get_device_capability(device)
    gpu = f"{torch.cuda.get_device_name(device)} (compute capability {major}.{minor})"
    if (major, minor) < (7, 5):
        return f"{describe()} needs compute capability 7.5 or newer, and this GPU is {gpu}."
    # Checked before the driver, because another build of TensorRT-RTX would not help such a GPU.
    if is_unlisted(device) and not os.environ.get("FX2TRT_TENSORRT"):
        return (
            f"{describe()} does not list {gpu}. For standard TensorRT, {installation.advice('standard')}. "
            "To try TensorRT-RTX anyway, set FX2TRT_TENSORRT=rtx."
        )
    return installation.driver_problem(flavour)


def is_unlisted(device: torch.device) -> bool:
    """Whether TensorRT-RTX is in use and does not list the compute capability of the GPU `device`."""
    name = "SM{}{}".format(*torch.cuda.get_device_capability(device))
    return flavour == "rtx" and not hasattr(trt.ComputeCapability, name)


def lacks_float32_matmul(target: torch.device | str) -> bool:
    """Whether TensorRT-RTX is in use and `target`, a device or a compute capability, is 7.5 (T4 and RTX 20 series)."""
    if isinstance(target, torch.device) and target.type == "cuda":
        target = "{}.{}".format(*torch.cuda.get_device_capability(target))
    return flavour == "rtx" and target == "7.5"


def require_builder() -> None:
    """Raises unless the TensorRT in use can build on this machine. TensorRT-RTX needs neither a GPU nor a driver."""
    if flavour == "rtx":
        return
    if not has_gpu():
        raise BackendError(
            f"{describe()} needs a GPU to build, and torch finds none. "
            f"TensorRT-RTX builds without one: {installation.advice('rtx')}."
        )
    if problem := installation.driver_problem(flavour):
        raise BackendError(problem)


class Feature(enum.Enum):
    """An optional feature that only some TensorRT releases have. Code that checks for one must also work without it."""

    ACTIVATION_RESIZE = enum.auto()
    """The scratch memory inside fused layers can shrink with the input shapes."""
    ATTENTION = enum.auto()
    """The fused attention layer, `add_attention`."""
    ATTENTION_MATMULS = enum.auto()
    """Float16 attention needs fewer copies as matmuls and a softmax than as the attention layer."""
    ATTENTION_V2 = enum.auto()
    """The newer attention layer API, `add_attention_v2`."""
    COMPUTE_CAPABILITIES = enum.auto()
    """The builder can target compute capabilities other than the current GPU's."""
    CUMULATIVE = enum.auto()
    """The cumulative sum layer, `add_cumulative`."""
    JIT_RUNTIME = enum.auto()
    """Kernels are compiled when an execution context is created, with a runtime cache and built-in CUDA graphs."""
    KV_CACHE_UPDATE = enum.auto()
    """The layer that writes into an input in place, `add_kv_cache_update`."""
    NORMALIZATION_V2 = enum.auto()
    """The newer normalization layer API, `add_normalization_v2`."""
    PLUGINS = enum.auto()
    """Networks can contain plugin layers. The plugin registry and base classes exist in every release."""
    TIMING_CACHE = enum.auto()
    """The builder reads and updates a timing cache."""


_PRESENT = {
    Feature.ACTIVATION_RESIZE: hasattr(getattr(trt, "PreviewFeature", None), "RUNTIME_ACTIVATION_RESIZE_10_10"),
    Feature.ATTENTION: hasattr(trt.INetworkDefinition, "add_attention"),
    Feature.ATTENTION_MATMULS: flavour == "rtx",  # NVIDIA recommends the layer, and only RTX was measured.
    Feature.ATTENTION_V2: hasattr(trt.INetworkDefinition, "add_attention_v2"),
    Feature.COMPUTE_CAPABILITIES: hasattr(trt, "ComputeCapability"),
    Feature.CUMULATIVE: hasattr(trt.INetworkDefinition, "add_cumulative"),
    Feature.JIT_RUNTIME: hasattr(trt, "CudaGraphStrategy"),
    Feature.KV_CACHE_UPDATE: hasattr(trt.INetworkDefinition, "add_kv_cache_update"),
    Feature.NORMALIZATION_V2: hasattr(trt.INetworkDefinition, "add_normalization_v2"),
    Feature.PLUGINS: hasattr(trt.INetworkDefinition, "add_plugin_v3"),
    Feature.TIMING_CACHE: flavour == "standard",  # RTX accepts one and ignores it.
}
_switched_off: ContextVar[frozenset[Feature]] = ContextVar("switched_off", default=frozenset())


def has(feature: Feature) -> bool:
    """Whether the TensorRT in use supports `feature`, and `without` has not disabled it."""
    return _PRESENT[feature] and feature not in _switched_off.get()


@contextlib.contextmanager
def without(*features: Feature) -> Iterator[None]:
    """Disables `features` within the `with` block, as if the TensorRT in use did not have them."""
    token = _switched_off.set(_switched_off.get() | set(features))
    try:
        yield
    finally:
        _switched_off.reset(token)


def native(instance: Any, layout: type[Layout]) -> Layout | None:
    """Returns the C++ struct behind a binding object, to read unexposed fields. Validate it against exposed ones."""
    # pybind11 keeps the address just after Python's object header.
    address = ctypes.c_size_t.from_address(id(instance) + object.__basicsize__).value
    return layout.from_address(address) if address and not address % ctypes.alignment(layout) else None


TRT_DTYPES: dict[torch.dtype, Any] = {
    torch.float32: trt.DataType.FLOAT,
    torch.float16: trt.DataType.HALF,
    torch.bfloat16: trt.DataType.BF16,
    torch.float8_e4m3fn: trt.DataType.FP8,
    torch.int64: trt.DataType.INT64,
    torch.int32: trt.DataType.INT32,
    torch.int8: trt.DataType.INT8,
    torch.uint8: trt.DataType.UINT8,
    torch.bool: trt.DataType.BOOL,
}
TORCH_DTYPES: dict[Any, torch.dtype] = {trt_dtype: dtype for dtype, trt_dtype in TRT_DTYPES.items()}

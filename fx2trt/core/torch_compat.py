"""The private torch APIs that the runtime uses. The tracer and the torch.compile backend have their own modules."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as nn_module
from torch.utils import _python_dispatch

FORWARD_HOOK_ATTRIBUTES = ("_forward_pre_hooks", "_forward_hooks")
"""The attributes in which a module holds its forward hooks."""
MEMBER_ATTRIBUTES = ("_parameters", "_buffers", "_modules")
"""The attributes in which a module holds its parameters, buffers and submodules."""
WRAPPER_ATTRIBUTES = ("_compiled_call_impl", "_c", "_concrete_type")
"""The attributes that `Module.compile` and TorchScript add to a module."""
GENERATED_FILE_PREFIX = "<eval_with_key>"
"""The file name prefix of a GraphModule's generated code."""
PRIVATE_MODULE_PREFIX = "torch._"


def label_of(code: object) -> str:
    """Returns the display name of a module, a function or a string, for use in messages."""
    return str(code._get_name() if isinstance(code, nn.Module) else getattr(code, "__name__", code))


def assert_on_device(condition: torch.Tensor) -> None:
    """Enqueues a device-side assertion, which needs no wait for the GPU and so can be part of a CUDA graph."""
    torch._assert_async(condition)


def submodules_of(module: nn.Module) -> dict[str, Any]:
    """The dict in which `module` holds its children. It is empty until the module has been initialized."""
    children: dict[str, Any] = vars(module).get("_modules", {})
    return children


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """The dict in which `module` holds its own buffers."""
    return module._buffers


def convert_tensors(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool) -> None:
    """Applies `convert` to the parameters and buffers of `module`, as `to` does."""
    module._apply(convert, recurse)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def version_of(tensor: torch.Tensor) -> int | None:
    """Returns the version counter of `tensor`, which counts in-place writes, or None for an inference tensor."""
    return None if tensor.is_inference() else tensor._version


read_version = operator.attrgetter("_version")
"""A faster `version_of`, for a tensor that is not an inference tensor."""


def has_global_hooks() -> bool:
    return bool(nn_module._global_forward_hooks or nn_module._global_forward_pre_hooks)


is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
"""Whether autocast is on for any device type. It is several times as fast as asking for each."""


def can_watch_memory(tensor: torch.Tensor) -> bool:
    """Whether PyTorch allocated the storage, and neither a numpy array nor another process shares it."""
    return tensor.untyped_storage().resizable() and not (tensor.is_cpu and tensor.is_shared())


def watch_memory(tensor: torch.Tensor) -> None:
    """Marks the storage copy-on-write to detect writes, if it can be watched.

    The lazy clone is dropped immediately, so a write copies nothing and only clears the mark.
    """
    if can_watch_memory(tensor):
        try:
            torch._lazy_clone(tensor.detach())
        except RuntimeError:  # The allocator does not support copy-on-write.
            return


is_untouched: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
"""Whether no write access to a tensor's storage has been requested since `watch_memory`."""

storage_address: Callable[[torch.Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
"""Identifies a tensor's storage. Unlike `data_ptr`, it does not count as a write access."""


def define_quantized_ops() -> None:
    """Defines `torch.ops.quantized_decomposed`, the Q/DQ ops of PT2E, unless torch has removed them with torch.ao."""
    with contextlib.suppress(ImportError):
        from torch.ao.quantization.fx import _decomposed  # noqa: F401


def argument_types(op: Any) -> dict[str, str]:
    """The type of each argument of an op, by name and in order."""
    return {argument.name: str(argument.type) for argument in op._schema.arguments}


def composite_kernel(op: Any) -> Callable[..., Any] | None:
    """The C++ kernel that computes `op` by calling other ops, if it has one."""
    key = torch.DispatchKey.CompositeImplicitAutograd
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    return functools.partial(op._op_dk, key) if has_kernel else None


_modes = threading.local()


class ThreadSafeMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode that sets no process-wide flag.

    Torch's base class saves and restores some. Two threads can leave them set, which disables `torch.compile`.
    """

    def __enter__(self) -> Any:
        self._count(1)
        _python_dispatch._push_mode(self)
        return self

    def __exit__(self, *error: object) -> None:
        _python_dispatch._pop_mode()
        self._count(-1)

    def _count(self, change: int) -> None:
        _modes.depth = getattr(_modes, "depth", 0) + (0 if self.ignore_compile_internals() else change)
        others = _python_dispatch._get_current_dispatch_mode_stack()
        skips_compiled = _modes.depth > 0 or not all(mode.ignore_compile_internals() for mode in others)
        torch._C._dynamo.guards.set_is_in_mode_without_ignore_compile_internals(skips_compiled)


class CallingMode(ThreadSafeMode):
    """Computes each op with `call(mode, op, args, kwargs)`. Unlike other modes, it needs no slow import."""

    def __init__(self, call: Callable[..., Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._call = call

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(self, func, args, kwargs or {})

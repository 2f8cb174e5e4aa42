"""The converter registry: maps each op to its converter and to the conditions under which it is supported."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fx2trt.errors import InputError
from fx2trt.tracer import mappings
from fx2trt.tracer.registry import ACC_OPS

Function = TypeVar("Function", bound=Callable[..., Any])

FLOATS = frozenset({torch.float32, torch.float16, torch.bfloat16})
"""The float dtypes that TensorRT supports, for the `dtypes` of a converter."""
INTS = frozenset({torch.int32, torch.int64})
"""The integer dtypes that TensorRT computes with, for the `dtypes` of a converter."""
BOOL = frozenset({torch.bool})
"""The boolean dtype as a set, for the `dtypes` of a converter."""
NUMBERS = FLOATS | INTS
"""The union of `FLOATS` and `INTS`, for the `dtypes` of a converter."""
ORDINARY = NUMBERS | BOOL
"""The dtypes that TensorRT supports anywhere in a network."""


@dataclass(frozen=True)
class Converter:
    """A converter function and the conditions under which it applies; see `tensorrt_converter`."""

    build: Callable[..., Any]
    dtypes: Collection[torch.dtype] = ORDINARY
    unless: Callable[..., str | None] | None = None
    no_implicit_batch_dim: bool = False
    no_explicit_batch_dim: bool = False
    takes_node: bool = False
    """Whether `build` and `unless` receive the FX node before the op's arguments, to read its symbolic shapes."""

    @functools.cached_property
    def is_classic(self) -> bool:
        """Whether the function has the classic signature `fn(network, target, args, kwargs, name)`."""
        kinds = [parameter.kind for parameter in inspect.signature(self.build).parameters.values()]
        positional = [kind for kind in kinds if kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
        return len(positional) == 5

    def __call__(self, network: Any, target: Any, args: Any, kwargs: Any, name: str) -> Any:
        """Calls this converter with the classic signature, so that a classic converter can delegate to it."""
        from fx2trt.converters.invoke import delegate  # Avoids a circular import.

        return delegate(self, network, target, args, kwargs, name)


CONVERTERS: dict[Any, Converter | Callable[..., Any]] = {}
"""The registered converters, keyed by acc_op, function, method name, module class or torch op."""
mappings.PRESERVED_TARGETS.append(CONVERTERS)
FIRST_CONVERTERS: dict[Any, Converter] = {}
"""The original converter of each built-in acc_op, even if it has been replaced or removed in `CONVERTERS`."""


def tensorrt_converter(
    *keys: Any,
    dtypes: Collection[torch.dtype] = ORDINARY,
    unless: Callable[..., str | None] | None = None,
    no_implicit_batch_dim: bool = False,
    no_explicit_batch_dim: bool = False,
    enabled: bool = True,
) -> Callable[[Function], Function]:
    """Registers the decorated function as the converter for `keys`, replacing any earlier one.

    The function receives a `Builder`, followed by the op's arguments with a `Value` in place of each tensor, and
    returns a Value for each output. The classic signature `fn(network, target, args, kwargs, name)` also works.

    Args:
        keys: The ops to convert: acc_ops, functions, method names, module classes or torch ops. The tracer
            records each call to them as a single node. The three flags below may follow them positionally.
        dtypes: The supported dtypes of the op's first tensor argument.
        unless: A function that receives the op's arguments, with fake tensors, and returns the reason why
            the call can't be converted, or None if it can.
        no_implicit_batch_dim: If True, the op falls back to PyTorch when `explicit_batch_dimension=False`.
        no_explicit_batch_dim: If True, the op falls back to PyTorch when `explicit_batch_dimension=True`.
        enabled: If False, nothing is registered.
    """
    flags = [key for key in keys if isinstance(key, bool)]
    keys = keys[: len(keys) - len(flags)]
    by_keyword = [no_implicit_batch_dim, no_explicit_batch_dim, enabled]
    if not keys or len(flags) > len(by_keyword) or any(isinstance(key, bool) for key in keys):
        raise InputError("tensorrt_converter takes one or more keys, and then up to three flags.")
    no_implicit_batch_dim, no_explicit_batch_dim, enabled = *flags, *by_keyword[len(flags) :]

    def register(function: Function) -> Function:
        converter = Converter(function, dtypes, unless, no_implicit_batch_dim, no_explicit_batch_dim)
        for key in keys if enabled else ():
            if key not in ACC_OPS:
                mappings.require_interceptable(key)
            elif not converter.is_classic:
                _require_same_keywords(function, key)
            if key in ACC_OPS and ACC_OPS[key].is_builtin:
                FIRST_CONVERTERS.setdefault(key, converter)
            CONVERTERS[key] = converter
        return function

    return register


def _require_same_keywords(function: Callable[..., Any], op: Callable[..., Any]) -> None:
    """Raises InputError unless `function` takes exactly the arguments of `op`, so that none is silently ignored."""
    taken, given = list(inspect.signature(function).parameters)[1:], list(inspect.signature(op).parameters)
    if set(taken) != set(given):
        raise InputError(f"A converter of {op.__name__} takes (net, *, {', '.join(given)}), not ({', '.join(taken)}).")

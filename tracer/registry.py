"""The registry of acc_ops, and of the decomposition rules that rewrite ATen ops as acc_ops."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch

from fx2trt.errors import InputError
from fx2trt.tracer.torch_compat.api import OpOverload, OpOverloadPacket, as_overloads, schema_of

P = ParamSpec("P")
R = TypeVar("R")
Function = Callable[..., Any]
TorchOp = OpOverload | OpOverloadPacket

aten: Any = torch.ops.aten
prims: Any = torch.ops.prims
SUBSTITUTES: dict[Any, Callable[..., Any]] = {}
"""Functions to trace in place of torch's. Each takes a `Hide` and the call's arguments, and returns None to decline."""


class NoRule(Exception):
    """Raised by a rule, with the reason, to leave a torch op in the graph unchanged."""


class NeedsFunctionalization(NoRule):
    """Raised at a mutation that can't be removed just by substituting the out-of-place op."""


@dataclass(frozen=True)
class AccOp:
    """The properties of an acc_op. `body` is its eager implementation."""

    body: Function
    is_builtin: bool
    is_random: bool = False
    """Whether the result is random or uninitialized, so that only its shape and dtype can be verified."""
    picks: Callable[..., torch.Tensor] | None = None
    """For an op that returns indices: `picks(indices, **kwargs)` returns the values they select."""


ACC_OPS: dict[Any, AccOp] = {}
RULES: dict[OpOverload, Function] = {}
"""The decomposition rules. Each takes its op's arguments in schema order, with defaults filled in."""
RULES_BY_NAME: dict[str, Function] = {}
"""The rules for custom ops of other libraries, which may not be imported yet."""
SUBCLASS_RULES: dict[tuple[OpOverload, str], Function] = {}
"""The rules for an op on a tensor subclass of another library, by the name of that class."""
ARGUMENT_MAPPINGS: set[OpOverload] = set()
"""The ops whose rule is a single acc_op call, so that its fake result can be reused from export."""

acc_op_listener: ContextVar[Callable[[Function, dict[str, Any]], Any] | None] = ContextVar(
    "acc_op_listener", default=None
)
"""A callback that, while set, receives each acc_op call in place of the op's body."""
converts_torchvision: ContextVar[bool] = ContextVar("converts_torchvision", default=True)
"""False while a trace leaves torchvision's ops as they are, to repeat what earlier releases made of a model."""
repeats_release: ContextVar[bool] = ContextVar("repeats_release", default=False)
"""True while rules and passes skip newer rewrites, to repeat how earlier releases split a model."""
constant_test: ContextVar[Callable[[torch.Tensor], bool]] = ContextVar("constant_test")


def rule_by_name(op: OpOverload) -> Function | None:
    return RULES_BY_NAME.get(op.name()) if op.namespace != "torchvision" or converts_torchvision.get() else None


def is_known_constant(tensor: torch.Tensor) -> bool:
    """Within a rule: whether `tensor` is computed from weights alone."""
    return constant_test.get()(tensor)


def _declare(description: AccOp) -> Function:
    body = description.body
    signature = inspect.signature(body)
    if any(parameter.kind is not parameter.KEYWORD_ONLY for parameter in signature.parameters.values()):
        raise InputError(f"An acc_op is keyword-only, as in `def {body.__name__}(*, input): ...`.")

    defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
    required = {name for name, default in defaults.items() if default is inspect.Parameter.empty}

    @functools.wraps(body)
    def op(**kwargs: Any) -> Any:
        listener = acc_op_listener.get()
        if listener is None:
            return body(**kwargs)
        if not required <= kwargs.keys() <= defaults.keys():
            signature.bind(**kwargs)  # It raises the TypeError.
        return listener(op, {**defaults, **kwargs})

    ACC_OPS[op] = description
    return op


def register_acc_op(function: Callable[P, R]) -> Callable[P, R]:
    """Registers a keyword-only function as an acc_op. Each call of it is traced as one node."""
    return function if function in ACC_OPS else _declare(AccOp(function, is_builtin=False))


def acc_op(
    *absorbs: TorchOp,
    renamed: Mapping[str, str] | None = None,
    is_random: bool = False,
    picks: Callable[..., torch.Tensor] | None = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Declares a built-in acc_op, and the torch ops that map directly to it.

    Their arguments are matched by name; `self` is `input`, and `renamed` lists other differences.
    """

    def declare(body: Callable[P, R]) -> Callable[P, R]:
        op = _declare(AccOp(body, True, is_random, picks))
        op.__module__ = "fx2trt.tracer.acc_ops"  # Generated code and pickles refer to this public path.
        keywords = inspect.signature(body).parameters
        for overload in _functional_overloads(absorbs):
            maps_arguments(overload)(_by_name(overload, op, keywords, {"self": "input", **(renamed or {})}))
        return op

    return declare


def decomposes(*ops: TorchOp) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Declares a rule: a function that computes `ops` with acc_ops and simpler torch calls."""

    def declare(rule: Callable[P, R]) -> Callable[P, R]:
        for overload in _functional_overloads(ops):
            _add_rule(overload, rule)
        return rule

    return declare


def maps_arguments(*ops: TorchOp) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Declares a rule that only rearranges its arguments and returns the result of a single acc_op call."""
    ARGUMENT_MAPPINGS.update(_functional_overloads(ops))
    return decomposes(*ops)


def _add_rule(op: OpOverload, rule: Function) -> None:
    if op in RULES:
        raise ValueError(f"{op} already has a rule.")
    RULES[op] = rule


def _functional_overloads(ops: tuple[TorchOp, ...]) -> list[OpOverload]:
    return [overload for op in ops for overload in as_overloads(op) if not schema_of(overload).is_mutable]


def _by_name(overload: OpOverload, op: Function, keywords: Collection[str], renamed: Mapping[str, str]) -> Function:
    def rule(*args: Any, **kwargs: Any) -> Any:
        schema = {argument.name: argument for argument in schema_of(overload).arguments}
        accepted = {}
        for name, value in {**dict(zip(schema, args, strict=False)), **kwargs}.items():
            if renamed.get(name, name) in keywords:
                accepted[renamed.get(name, name)] = value
            elif name not in _IGNORED_ARGUMENTS and not _is_default(value, schema[name]):
                raise NoRule(f"its argument {name!r} has no counterpart in acc_ops.{op.__name__}")
        return op(**accepted)

    return rule


def _is_default(value: object, argument: torch.Argument) -> bool:
    default = argument.default_value
    return argument.has_default_value() and type(value) is type(default) and value == default


# These arguments affect where and how a result is stored or computed, but not its values.
_IGNORED_ARGUMENTS = ("layout", "memory_format", "pin_memory", "non_blocking", "cudnn_enable", "cudnn_enabled")


def rule_arguments(
    op: OpOverload, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Returns the arguments of a call of `op` with defaults filled in, and without the memory layout keywords."""
    positional, keywords = [], {}
    for index, argument in enumerate(schema_of(op).arguments):
        value = args[index] if index < len(args) else kwargs.get(argument.name, argument.default_value)
        if argument.name == "dtype" and type(value) is int:
            value = _DTYPE_DEFAULTS[value]
        if not argument.kwarg_only:
            positional.append(value)
        elif argument.name == "generator":
            if value is not None:
                raise NoRule("an engine can't draw from a torch.Generator")
        elif argument.name not in _IGNORED_ARGUMENTS:
            keywords[argument.name] = value
    return positional, keywords


# Schemas store a default dtype as its ScalarType enum value.
_DTYPE_DEFAULTS = {4: torch.int64, 6: torch.float32}


Hide = Callable[[Function, dict[str, Any]], Any]
"""A callback that hides an acc_op call from torch.export, so that it is traced as a single node."""

"""Observes leaf modules on real data, since they may not run on fake tensors."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fx2trt.core import structure
from fx2trt.core.leaf_wrappers import FlatLeaf, flatten_value
from fx2trt.core.structure import Constant, Container, Slot, Structure
from fx2trt.core.tolerance import layout_difference, relative_error
from fx2trt.core.torch_compat import version_of
from fx2trt.errors import Fx2TrtError, InputError, NoEffectWarning, UnsupportedError, warn
from fx2trt.tracer.eager.example import EagerRun, Example, temporary_eval
from fx2trt.tracer.eager.reference import gpus_of, reference_kernels
from fx2trt.tracer.mappings import MAPPINGS, is_module_class, preserved_targets
from fx2trt.tracer.torch_compat.api import FORWARD_HOOK_ATTRIBUTES
from fx2trt.tracer.torch_compat.eager_mode import is_in_subgraph

Invoke = Callable[[nn.Module, tuple[Any, ...], dict[str, Any], list[torch.Tensor | None]], Any]
"""Calls a module on args and kwargs. The last argument has a real sample of each input tensor, or None."""

_TOLERANCE = 1e-4


@dataclass(frozen=True)
class LeafCall:
    """The inputs, result and mutations of one call of a leaf module on the model's example inputs."""

    tensors: dict[str, torch.Tensor]
    """The tensor arguments, by path. Tracing may see others: Hugging Face models then add a mask."""
    written: list[str]
    buffers: dict[str, torch.Tensor]
    """The buffers that the call mutated, with their values before the call."""
    result: Structure
    returned: dict[int, str]
    """Maps the position of each result that is itself a mutated argument to the path of that argument."""


@dataclass(frozen=True)
class Leaf:
    module: nn.Module
    copy: nn.Module
    calls: list[LeafCall] = field(default_factory=list)

    def functional_forward(self, invoke: Invoke) -> Callable[..., Any]:
        """Returns a `forward` that calls the copy as a pure function, then applies its mutations visibly to export."""
        observed = itertools.cycle(self.calls)  # Assume that the nth call behaves like the nth call on the example.
        return lambda *args, **kwargs: self._call(next(observed), invoke, args, kwargs)

    def _call(self, seen: LeafCall, invoke: Invoke, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments, given = _by_path(args, kwargs)
        sample = [seen.tensors.get(path) for path, leaf in given.items() if isinstance(leaf, torch.Tensor)]
        is_pure = not (seen.written or seen.buffers)
        if is_pure and sample and structure.slots(seen.result) and _is_plain(arguments) and _is_plain(seen.result):
            return invoke(self.copy, args, kwargs, sample)

        buffers = [self.module.get_buffer(name) for name in seen.buffers]
        written = [list(given).index(path) for path in seen.written]
        flat = FlatLeaf(self.copy, arguments, seen.result, written, list(seen.buffers))
        dummy = torch.zeros(0)
        results = invoke(flat, (*given.values(), *buffers, dummy), {}, [*sample, *seen.buffers.values(), None])
        count = len(structure.slots(seen.result))
        for tensor, value in zip([*(given[path] for path in seen.written), *buffers], results[count:-1], strict=True):
            tensor.copy_(value)
        aliases = {place: given[path] for place, path in seen.returned.items()}
        return structure.rebuild(seen.result, (aliases.get(place, results[place]) for place in range(count)))


@dataclass(frozen=True)
class Leaves:
    """The classes in `leaf_module_list`, and the calls of their instances that have no converter."""

    classes: tuple[type, ...]
    observed: Mapping[nn.Module, Leaf]


NO_LEAVES = Leaves((), {})


def observe_leaves(example: Example, classes: Collection[type]) -> Leaves:
    """Runs the example to record the calls of modules of these `classes`, and warns of a class that has no effect."""
    if not (isinstance(classes, list | tuple | set | frozenset) and all(map(is_module_class, classes))):
        raise InputError(
            "leaf_module_list must be a list of nn.Module classes. keep_in_torch takes single modules and ops."
        )
    unconverted = set(classes) - {*MAPPINGS, *preserved_targets()} if example.has_data else set()
    modules = [module for module in example.model.modules() if type(module) in unconverted]
    observed = _observe(example, modules) if modules else {}
    present = {type(module) for module in example.model.modules()}
    for name in sorted(kind.__name__ for kind in set(classes) - present):
        warn(f"{name} in leaf_module_list has no effect: no module has exactly that class.", NoEffectWarning)
    called = {type(part) for module in observed for part in module.modules()}
    for name in sorted(kind.__name__ for kind in (unconverted & present) - called):
        warn(f"{name} in leaf_module_list has no effect: it is never called outside torch.cond.", NoEffectWarning)
    return Leaves(tuple(classes), observed)


def eval_copy(module: nn.Module, memo: dict[int, Any] | None = None) -> nn.Module:
    """A copy of `module` in eval mode, without its own forward hooks, which the trace already includes."""
    memo = {} if memo is None else memo
    memo.update({id(vars(module)[name]): {} for name in FORWARD_HOOK_ATTRIBUTES})
    try:
        with torch.inference_mode(False):
            for attribute in (value for part in module.modules() for value in vars(part).values()):
                if isinstance(attribute, torch.Tensor) and not attribute.is_leaf:  # As after weight_norm.
                    memo[id(attribute)] = attribute.detach().clone()
            result = copy.deepcopy(module, memo)
    except Exception as error:
        raise UnsupportedError(
            f"{type(module).__name__} falls back to PyTorch, so the lowered model needs a copy, but copying fails: "
            f"{error}. Give it a __deepcopy__ method."
        ) from error
    for part in result.modules():
        part.training = False
    return result


@contextlib.contextmanager
def restoring_state(module: nn.Module) -> Iterator[None]:
    """Restores the attributes and buffer values of `module` on exit."""
    with temporary_eval(module), reference_kernels(gpus_of([], module)):
        for part in module.modules():
            for name, buffer in list(part.named_buffers(recurse=False)):
                setattr(part, name, buffer.clone())
        yield


def _observe(example: Example, modules: list[nn.Module]) -> dict[nn.Module, Leaf]:
    """Records the calls of `modules` on the example, except calls from inside one of them or a `torch.cond`."""
    calls: dict[nn.Module, list[LeafCall]] = {}
    is_in_leaf = False

    def watched(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_in_leaf
        if is_in_subgraph() or is_in_leaf:
            return forward(*args, **kwargs)
        is_in_leaf = True
        try:
            result, call = _observe_call(module, forward, args, kwargs)
        finally:
            is_in_leaf = False
        calls.setdefault(module, []).append(call)
        return result

    eager = _run_with(example, {module: functools.partial(watched, module, module.forward) for module in modules})
    leaves = [Leaf(module, eval_copy(module), seen) for module, seen in calls.items()]
    for kind in dict.fromkeys(type(module) for module in calls):
        _check_isolation(example, [leaf for leaf in leaves if type(leaf.module) is kind], eager)
    return {leaf.module: leaf for leaf in leaves}


def _observe_call(
    module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, LeafCall]:
    _, tensors = _by_path(args, kwargs)
    arguments = {path: _Snapshot(tensor) for path, tensor in tensors.items()}
    buffers = {name: _Snapshot(tensor) for name, tensor in module.named_buffers()}
    returned = forward(*args, **kwargs)

    result, results = flatten_value(returned, "result")
    for part in structure.terminals(result):
        if isinstance(part, Constant) and not isinstance(part.value, str | None):
            raise UnsupportedError(
                f"The {part.path} of {type(module).__name__} is a {type(part.value).__name__}, which would be fixed at "
                "the example's value. A leaf module must return it as a tensor."
            )
    written = [path for path, before in arguments.items() if before.differs_from(tensors[path])]
    changed = {name: before.values for name, before in buffers.items() if before.differs_from(module.get_buffer(name))}
    aliases = {place: path for place, tensor in enumerate(results) for path in written if tensor is tensors[path]}
    return returned, LeafCall({path: x.values for path, x in arguments.items()}, written, changed, result, aliases)


def _check_isolation(example: Example, leaves: list[Leaf], eager: EagerRun) -> None:
    """Runs the model twice with `leaves` isolated as they will be after lowering, and raises if its result changes."""

    def invoke(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> Any:
        result, tensors = flatten_value(module(*args, **kwargs), "result")
        return structure.rebuild(result, (tensor.clone() for tensor in tensors))

    def agrees() -> bool:
        with contextlib.suppress(Fx2TrtError):
            return _agree(_run_with(example, forwards), eager)
        return False

    forwards = {
        leaf.module: Leaf(leaf.module, eval_copy(leaf.module), leaf.calls).functional_forward(invoke) for leaf in leaves
    }
    for problem in (
        "The model relies on sharing memory or attributes with it, as when it returns a view of its argument and "
        "one of the two is then written to. Pass it all that it needs, and have it return copies.",
        "Its result depends on what an earlier call left in its attributes. Keep that in a buffer.",
    ):
        if not agrees():
            if not _agree(example.run(example.tensors), eager):
                return  # The model uses an RNG other than torch's, so the comparison is inconclusive.
            raise UnsupportedError(f"{type(leaves[0].module).__name__} can't be a leaf module. {problem}")


def _run_with(example: Example, forwards: Mapping[nn.Module, Callable[..., Any]]) -> EagerRun:
    with temporary_eval(example.model):
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        return example.run(example.tensors)


def _agree(first: EagerRun, second: EagerRun) -> bool:
    actual, expected = ([*run.outputs, *run.after.values()] for run in (first, second))
    return len(actual) == len(expected) and all(
        a is b or (not layout_difference(a, b) and relative_error(a, b) <= _TOLERANCE)
        for a, b in zip(actual, expected, strict=True)
    )


def _by_path(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Structure, dict[str, Any]]:
    arguments, leaves = flatten_value((args, kwargs), "arguments")
    return arguments, {slot.path: leaf for slot, leaf in zip(structure.slots(arguments), leaves, strict=True)}


def _is_plain(part: Structure) -> bool:
    """Whether an FX graph can hold `part` directly, without flattening."""
    if isinstance(part, Container):
        return part.type in (tuple, list, dict) and all(map(_is_plain, part.children.values()))
    return isinstance(part, Slot) or isinstance(part.value, bool | int | float | str | None)


class _Snapshot:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._version, self.values = tensor, version_of(tensor), tensor.clone()

    def differs_from(self, tensor: torch.Tensor) -> bool:
        """Compares both version and values: a write may keep the values, and a NumPy write keeps the version."""
        if tensor is not self._tensor or version_of(tensor) != self._version:
            return True
        return not bool(((tensor == self.values) | (tensor != tensor)).all())

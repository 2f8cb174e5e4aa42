"""Preserves selected calls as single nodes by hiding each in an opaque custom op, which torch.export can't inline."""

import contextlib
import functools
import inspect
import itertools
import traceback
import types
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from fx2trt.core import structure
from fx2trt.core.structure import Structure
from fx2trt.core.torch_compat import label_of, version_of
from fx2trt.errors import UnsupportedError
from fx2trt.tracer.eager import data_attribute
from fx2trt.tracer.eager.example import eager_reference
from fx2trt.tracer.eager.leaf_modules import Leaves, restoring_state
from fx2trt.tracer.eager.leaf_shapes import LeafTrials
from fx2trt.tracer.export import legacy_tensors, substitutes  # noqa: F401 - importing them fills SUBSTITUTES
from fx2trt.tracer.export.casts import CAST_KEY, asks_for_float32
from fx2trt.tracer.export.leaks import note_running_code
from fx2trt.tracer.export.module_casts import skipping_idle_casts
from fx2trt.tracer.export.packed_sequences import PackedSequences
from fx2trt.tracer.export.recurrent_layers import recurrent_call, recurrent_shapes
from fx2trt.tracer.export.redirection import redirected
from fx2trt.tracer.export.size_keys import sizes_as_keys
from fx2trt.tracer.ir.control_flow import forced_branch, is_true
from fx2trt.tracer.ir.origin import origin_in_frames
from fx2trt.tracer.mappings import MAPPINGS, preserved_targets
from fx2trt.tracer.registry import ACC_OPS, SUBSTITUTES, Function, acc_op_listener
from fx2trt.tracer.torch_compat.api import (
    HigherOrderOperator,
    WriteWatcher,
    as_overloads,
    graph_being_traced,
    unset_fake_temporarily,
)
from fx2trt.tracer.torch_compat.threads import exclusive
from fx2trt.tracer.torchscript.modules import interpreting_functions

ORIGIN_KEY = "fx2trt_origin"


@dataclass
class OpaqueCall:
    """One intercepted call. Its tensors and run-time sizes are the opaque op's arguments."""

    target: Any
    """An acc_op, or the function, method name or module that the node is to call."""
    function: Function
    arguments: Structure
    result: Structure | None = None
    sample: Sequence[torch.Tensor | None] | None = None
    """For a leaf module, the real tensors that it received on the example inputs."""
    aliases: list[tuple[int, int]] = field(default_factory=list)
    """The (result, argument) index pairs that share memory. The opaque op itself returns copies."""
    watched: list[tuple[torch.Tensor, int | None]] = field(default_factory=list)
    """The aliased tensors, each with its version counter at the time of the call."""

    def rebuild_arguments(self, tensors: Sequence[Any], sizes: Sequence[Any]) -> tuple[Any, Any]:
        sources = {False: iter(tensors), True: iter(sizes)}
        leaves = (next(sources[slot.is_number]) for slot in structure.slots(self.arguments))
        args, kwargs = structure.rebuild(self.arguments, leaves)
        return args, kwargs

    @property
    def name(self) -> str:
        return label_of(self.target)


_calls: ContextVar[list[OpaqueCall]] = ContextVar("calls")
_interceptor: ContextVar["Interceptor | None"] = ContextVar("interceptor", default=None)


@contextlib.contextmanager
def _set(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def opaque_call_table(calls: list[OpaqueCall]) -> contextlib.AbstractContextManager[None]:
    """Makes `calls` available to the opaque ops. It must be active whenever they are traced."""
    return _set(_calls, calls)


@contextlib.contextmanager
def force_branch(branch: bool) -> Iterator[None]:
    """Makes each `torch.cond` on a tensor take `branch`, in models and in traced graphs alike."""

    def cond(real: Function, _: None, /, pred: Any, true_fn: Function, false_fn: Function, operands: Any = ()) -> Any:
        if forced_branch.get() is None:  # Another thread.
            return real(pred, true_fn, false_fn, operands)
        return (true_fn if is_true(pred) else false_fn)(*operands)

    with exclusive(), _set(forced_branch, branch), redirected(torch.cond, cond):  # type: ignore[arg-type]
        yield


def _run(tensors: list[torch.Tensor], sizes: list[int], index: int) -> list[torch.Tensor]:
    call = _calls.get()[index]
    with _set(_interceptor, None), _set(acc_op_listener, None):
        args, kwargs = call.rebuild_arguments(tensors, sizes)
        results: list[Any] = []
        with WriteWatcher() as watcher:  # type: ignore[no-untyped-call]
            call.result = structure.flatten(call.function(*args, **kwargs), "result", results)
    if any(a.untyped_storage() is b.untyped_storage() for a in tensors for b in watcher.written):
        raise UnsupportedError(f"{call.name} writes to its argument, so it can't be kept as one node.")
    if not results or not all(isinstance(result, torch.Tensor) for result in results):
        raise UnsupportedError(f"{call.name} can be kept as one node only if it returns tensors.")
    pairs = itertools.product(enumerate(results), enumerate(tensors))
    call.aliases = [(i, j) for (i, result), (j, x) in pairs if result.untyped_storage() is x.untyped_storage()]
    return [result.clone() for result in results]


_opaque = torch.library.custom_op("fx2trt::opaque", _run, mutates_args=())


@_opaque.register_fake
def _opaque_shapes(tensors: list[torch.Tensor], sizes: list[int], index: int) -> list[torch.Tensor]:
    call = _calls.get()[index]
    if call.sample is not None:

        def run(tensors: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
            with restoring_state(call.target):
                return _run(tensors, sizes, index)

        return LeafTrials(call.name, run, tensors, sizes, call.sample).infer_results()
    try:
        return _run(tensors, sizes, index)
    except UnsupportedError:
        raise
    except Exception as error:
        # Code that needs real data, such as NumPy calls, can run on dummy tensors if the shapes are static.
        if sizes or not all(isinstance(size, int) for tensor in tensors for size in tensor.shape):
            raise UnsupportedError(
                f"{call.name} can't run on tensors without data ({error}), so its output "
                "shapes are unknown for dynamic inputs. Make it a torch.library custom op with a fake kernel."
            ) from error
    with unset_fake_temporarily(), eager_reference(tensors):
        results = _run([torch.ones(t.shape, dtype=t.dtype, device=t.device) for t in tensors], sizes, index)
    return [torch.empty(result.shape, dtype=result.dtype, device=result.device) for result in results]


OPAQUE_OP = as_overloads(_opaque)[0]
fx.node.has_side_effect(OPAQUE_OP)  # A leaf runs even if its result is not used.


def run_node(node: fx.Node, args: Any, kwargs: Any) -> Any:
    """Computes a node of the exported graph on real tensors, without changing the state of a leaf module."""
    if node.target is not OPAQUE_OP:
        return node.target(*args, **kwargs)  # type: ignore[operator]
    call = _calls.get()[args[2]]
    with restoring_state(call.target) if call.sample is not None else contextlib.nullcontext():
        return _run(*args)


class Interceptor(TorchFunctionMode):
    """Intercepts calls while the model runs under torch.export, and tags each op with its source line."""

    def __init__(self, model: nn.Module, leaf_modules: Leaves) -> None:
        super().__init__()
        self._model = model
        self._targets = {*MAPPINGS, *preserved_targets(), *leaf_modules.classes}
        self._leaf_classes = set(leaf_modules.classes) - {*MAPPINGS, *preserved_targets()}
        self._leaves = {module: leaf.functional_forward(_hide_leaf) for module, leaf in leaf_modules.observed.items()}
        self._packed = PackedSequences(_hide, lambda: _interceptor.get() is self)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Starts intercepting. Use it inside `temporary_eval`, which removes the patched `forward` methods."""
        for module in self._model.modules():
            if type(module) in self._targets:
                forward = functools.partial(self._call, type(module), module.forward, module)
                vars(module)["forward"] = forward
        with self._packed.installed(), interpreting_functions(), sizes_as_keys(), contextlib.ExitStack() as stack:
            for target in self._targets:
                if isinstance(target, types.FunctionType):
                    stack.enter_context(redirected(target, functools.partial(self._call, target)))
            stack.enter_context(skipping_idle_casts(lambda: _interceptor.get() is self))
            stack.enter_context(_set(_interceptor, self))
            stack.enter_context(_set(acc_op_listener, self._call_acc_op))
            stack.enter_context(self)
            yield
        for call in _calls.get():
            if any(version_of(tensor) != version for tensor, version in call.watched):
                raise UnsupportedError(
                    f"{call.name} returns a view of its argument, and the model then writes to one of the two, so it "
                    "can't be kept as one node. Have it return a copy."
                )

    def __torch_function__(
        self, func: Function, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Dynamo reads the branches of a `torch.cond` first.
            return func(*args, **(kwargs or {}))
        if data_attribute.is_data_access(func):
            func = data_attribute.access_data
        else:
            args, kwargs = data_attribute.current((args, kwargs))
        if func is torch.ops.higher_order.cond:
            args = (args[0], *map(self._with_mode, args[1:3]), *args[3:])
        name = getattr(func, "__name__", "")
        is_method = name in self._targets and getattr(torch.Tensor, name) is func
        if is_method or (func in self._targets and _is_builtin(func)):
            return self._call(name if is_method else func, func, None, *args, **(kwargs or {}))
        if _interceptor.get() is self and (recurrent := recurrent_call(func, args, kwargs or {}, self._targets)):
            return _hide(recurrent[0], recurrent_shapes, (), recurrent[1])
        result = None
        if func in SUBSTITUTES and func not in self._targets and _interceptor.get() is self:
            result = SUBSTITUTES[func](lambda op, keywords: _hide(op, op, (), keywords), *args, **(kwargs or {}))
        result = func(*args, **(kwargs or {})) if result is None else result
        self._packed.follow(func, args, kwargs or {}, result)
        is_cast = asks_for_float32(func, args, kwargs or {})
        mark_new_nodes(
            callee=name.removesuffix("_impl") if isinstance(func, HigherOrderOperator) else None, is_cast=is_cast
        )
        return result

    def _with_mode(self, branch: Function) -> Function:
        """Wraps a `torch.cond` branch to re-enter this mode, which torch disables while the mode handles a call."""

        def watched(*operands: Any) -> Any:
            with self:
                return branch(*operands)

        return watched

    def _call(self, target: Any, function: Function, module: nn.Module | None, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and target in self._leaf_classes:  # In a branch of a `torch.cond`.
            return function(*args, **kwargs)
        if _interceptor.get() is not self:  # Another thread, or the inside of an opaque call.
            return function(*args, **kwargs)
        if target in MAPPINGS:
            mapping = MAPPINGS[target]
            keywords = mapping.keywords(args, kwargs, module)
            if not mapping.is_inlined:
                return _hide(mapping.op, mapping.op, (), keywords)
            result = mapping.op(**keywords)
            mark_new_nodes()
            return result
        if module in self._leaves:
            return self._leaves[module](*args, **kwargs)
        return _hide(target if module is None else module, function, args, kwargs)

    def _call_acc_op(self, op: Function, kwargs: dict[str, Any]) -> Any:
        return ACC_OPS[op].body(**kwargs) if ACC_OPS[op].is_builtin else _hide(op, op, (), kwargs)


def _is_builtin(function: object) -> bool:
    """Whether `function` is a C++ builtin. Python functions are redirected, and torch ops are single nodes already."""
    return not isinstance(function, types.FunctionType) and not as_overloads(function)


def mark_new_nodes(callee: str | None = None, is_cast: bool = False) -> None:
    """Tags new nodes with their source line, since export's stack traces omit functions not named `forward`.

    If torch's function named `callee` is running, such as `cond`, the line that called it is used.
    """
    note_running_code()
    graph = graph_being_traced()
    nodes = reversed(graph.nodes) if graph else ()
    if fresh := list(itertools.takewhile(lambda node: ORIGIN_KEY not in node.meta.get("custom", ()), nodes)):
        frames: Iterable[Any] = traceback.walk_stack(inspect.currentframe())
        if callee:
            frames = list(frames)
            frames = list(itertools.dropwhile(lambda frame: frame[0].f_code.co_name != callee, frames)) or frames
        origin = origin_in_frames(frames)
        for node in fresh:
            node.meta["custom"] = {**node.meta.get("custom", {}), ORIGIN_KEY: origin, CAST_KEY: is_cast}


def _hide_leaf(leaf: nn.Module, args: Sequence[Any], kwargs: dict[str, Any], sample: list[torch.Tensor | None]) -> Any:
    return _hide(leaf, leaf, args, kwargs, sample)


def _hide(
    target: Any,
    function: Function,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    sample: Sequence[torch.Tensor | None] | None = None,
) -> Any:
    leaves: list[Any] = []
    call = OpaqueCall(target, function, structure.flatten((args, kwargs), "arguments", leaves), sample=sample)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    sizes = [leaf for leaf in leaves if isinstance(leaf, torch.SymInt)]
    if not tensors or len(tensors) + len(sizes) < len(leaves):
        raise UnsupportedError(
            f"{call.name} can be kept as one node only if it takes a tensor, and no float or bool "
            "that is computed from a dynamic size."
        )
    calls = _calls.get()
    calls.append(call)
    results = OPAQUE_OP(tensors, sizes, len(calls) - 1)
    mark_new_nodes()
    if sample is None:  # Leaf modules are checked on real data instead.
        call.watched = [(x, version_of(x)) for i, j in call.aliases for x in (results[i], tensors[j])]
    assert call.result is not None
    return structure.rebuild(call.result, iter(results))

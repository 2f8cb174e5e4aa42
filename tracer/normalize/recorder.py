"""Turns calls of torch ops on fake tensors into a graph of acc_ops, by applying rules."""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.fx.node import map_aggregate

from fx2trt.core.origin import Origin
from fx2trt.core.structure import SYMBOLIC
from fx2trt.tracer import acc_ops
from fx2trt.tracer.complex_numbers.parts import COMPLEX_RULES, JOIN, PARTS, involves_complex
from fx2trt.tracer.ir.graph_utils import leaves, tensors_in
from fx2trt.tracer.ir.meta import describe
from fx2trt.tracer.ir.origin import origin_of
from fx2trt.tracer.ir.size_nodes import Ranges, SizeWriter
from fx2trt.tracer.mappings import MAPPINGS, preserved_targets
from fx2trt.tracer.normalize.subclasses import subclass_rule
from fx2trt.tracer.registry import (
    ACC_OPS,
    ARGUMENT_MAPPINGS,
    RULES,
    Function,
    NeedsFunctionalization,
    NoRule,
    acc_op_listener,
    aten,
    constant_test,
    rule_arguments,
    rule_by_name,
)
from fx2trt.tracer.torch_compat.api import (
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    TorchDispatchMode,
    as_overloads,
    expression_of,
    hint_of,
    schema_of,
    shape_env_of,
    snapshot,
    torch_decomposition,
)
from fx2trt.tracer.torch_compat.elementwise import elementwise_result
from fx2trt.tracer.torch_compat.subclasses import inner_tensors, is_wrapper

_MAX_RULE_DEPTH = 30
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_VIEW_SCATTERS: dict[OpOverload, Function] = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.alias.default: lambda base, view: view,
}
"""For each view op whose mutations are tracked, the op that scatters the view's new value back into its base."""


@dataclass(frozen=True)
class _Binding:
    """The node that computes a fake tensor. It is valid until the tensor's storage is next mutated."""

    tensor: torch.Tensor  # Kept alive so that its id is not reused.
    node: fx.Node | None
    writes: int


class Recorder(TorchDispatchMode):
    """A dispatch mode that builds the graph of acc_ops.

    Rules are plain torch code. They run under this mode, so each op that they call comes back to
    `call`, until only acc_ops are left.
    """

    def __init__(self, fake_mode: FakeTensorMode, ranges: Ranges) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = fx.Graph()
        self.attributes: dict[str, torch.Tensor | nn.Module] = {}
        self.origin = Origin()
        self.sizes = SizeWriter(self.add_call, shape_env_of(fake_mode), ranges)
        self.same_numbers: list[tuple[Any, Any]] = []
        """Pairs of equal data-dependent numbers. An op makes up a new symbol each time it runs, and rules rerun it."""
        self._fake_mode = fake_mode
        self._bindings: dict[int, _Binding] = {}
        self._constants: set[fx.Node] = set()
        self._writes: Counter[int] = Counter()
        self._views: dict[int, tuple[OpOverload, tuple[Any, ...]]] = {}
        self._sources: set[int] = set()
        """The storages of the inputs and constants."""
        self._writable: set[int] = set()
        self._preserved_ops = {op for target in preserved_targets() for op in as_overloads(target)}
        self._is_recording = False
        self._depth = 0
        self._known_result: torch.Tensor | None = None

    # Nodes

    def add_inputs(self, names: Sequence[str], fakes: Sequence[torch.Tensor]) -> None:
        for node, fake in zip([self.graph.placeholder(name) for name in names], fakes, strict=True):
            self._add_source(node, fake)

    def add_constant(self, name: str, value: torch.Tensor, fake: torch.Tensor, subclass: str | None = None) -> None:
        """Adds a constant. If `fake` is complex, `value` is its real view, with a last axis of size 2."""
        node = self.graph.get_attr(self._store(name, value))
        node.meta["path"] = name
        if subclass:
            node.meta["subclass"] = subclass
        self._add_source(node, fake)
        for key, part in inner_tensors(value).items() if is_wrapper(fake) else ():
            self.add_constant(f"{name}.{key}", part, getattr(fake, key), subclass or type(value).__name__)

    def _add_source(self, node: fx.Node, fake: torch.Tensor) -> None:
        """Binds an input or constant `node` to `fake` or, if that is complex, to its real view."""
        given = fake.new_empty((*fake.shape, 2), dtype=fake.dtype.to_real()) if fake.is_complex() else fake
        self._bind(given, self._describe(node, given))
        if fake.is_complex():
            self.call(aten.view_as_complex.default, (given,), {}, fake)
        self._sources.add(_storage_id(fake))

    def allow_writes(self, inputs: Sequence[torch.Tensor]) -> None:
        """Lets in-place ops write to those of `inputs` that are plain tensors. `output` then gives their new values."""
        self._writable = {_storage_id(x) for x in inputs if type(x) is FakeTensor and not x.is_complex()}

    def was_written(self, input: torch.Tensor) -> bool:
        storage = _storage_id(input)
        if not self._writes[storage]:
            return False
        if storage not in self._writable:
            raise NeedsFunctionalization("it changes both the values and the shape of an input")
        if self.argument(input).meta.get("is_cast"):  # That would keep a KV cache from being updated in place.
            raise NeedsFunctionalization("it casts an input that it has written to")
        return True

    def output(self, tensor: torch.Tensor) -> fx.Node:
        """Returns the node of `tensor` or, if that is complex, of its real view."""
        node: fx.Node = self.argument(tensor)
        if tensor.is_complex():
            self.origin = origin_of(node)
            with self._recording():
                node = self.argument(torch.stack([tensor.real, tensor.imag], -1))
        return node

    def add_call(self, op: Function, kwargs: dict[str, Any], value: Any) -> fx.Node:
        return self._describe(self.graph.call_function(op, (), kwargs), value)

    def keep(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], value: Any) -> fx.Node:
        """Adds one node for a call of a function, a method or a module, whose result is `value`."""
        arguments = self.argument(tuple(args)), self.argument(dict(kwargs))
        if isinstance(target, nn.Module):
            node = self.graph.call_module(self._store(self.origin.module_path or "leaf", target), *arguments)
        elif isinstance(target, str):
            node = self.graph.call_method(target, *arguments)
        else:
            node = self.graph.call_function(target, *arguments)
        self._bind_result(self._describe(node, value), value)
        return node

    def argument(self, value: Any) -> Any:
        """Returns `value` with nodes in place of its tensors and symbolic numbers."""
        return map_aggregate(value, self._leaf_argument)

    def _leaf_argument(self, leaf: Any) -> Any:
        if isinstance(leaf, SYMBOLIC):
            return self.sizes.write(expression_of(leaf))
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if id(leaf) not in self._bindings and not isinstance(leaf, FakeTensor):
            return self._describe(
                self.graph.get_attr(self._store("constant", leaf)),
                self._fake_mode.from_tensor(leaf, static_shapes=True),
            )
        binding = self._bindings.get(id(leaf))
        if binding is None or binding.node is None:
            raise NoRule("it needs an auxiliary result that is not computed")
        if binding.writes != self._writes[_storage_id(leaf)]:
            raise NeedsFunctionalization("it reads a tensor after a write to one of its views")
        return binding.node

    def _store(self, name: str, value: torch.Tensor | nn.Module) -> str:
        name = "_" + re.sub(r"\W", "_", name)
        if name in self.attributes or hasattr(fx.GraphModule, name) or name in _MODULE_ATTRIBUTES:
            name = f"{name}_{len(self.attributes)}"
        self.attributes[name] = value
        return name

    def _describe(self, node: fx.Node, value: Any) -> fx.Node:
        describe(node, value, self.origin)
        if node.op == "get_attr" or (node.target in ACC_OPS and self._constants.issuperset(node.all_input_nodes)):
            self._constants.add(node)
        return node

    def _is_constant(self, tensor: torch.Tensor) -> bool:
        return self.argument(tensor) in self._constants

    def _bind(self, tensor: torch.Tensor, node: fx.Node | None) -> None:
        self._bindings[id(tensor)] = _Binding(tensor, node, self._writes[_storage_id(tensor)])
        if node is not None:
            self.sizes.learn_shape(node, tensor.shape)

    def _bind_result(self, node: fx.Node, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self._bind(value, node)
        elif isinstance(value, SYMBOLIC):
            self.sizes.learn_number(node, value)
        elif isinstance(value, list | tuple | dict):
            for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                self._bind_result(self.add_call(acc_ops.getitem, {"input": node, "idx": key}, part), part)

    # Rules

    def call(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], expected: Any) -> None:
        """Records `op`, whose fake result from torch is `expected`. Raises NoRule if it can't."""
        is_preserved = op in self._preserved_ops and op not in MAPPINGS and not schema_of(op).is_mutable
        if is_preserved or (op in PARTS and args[0].is_complex()):
            self.keep(op, args, kwargs, expected)
        elif op is JOIN:
            with self._recording():  # The real and imaginary parts must each have the result's shape.
                args = tuple(part if _has_shape(part, expected) else part.expand(expected.shape) for part in args)
            self.keep(op, args, kwargs, expected)
        elif schema_of(op).is_mutable:
            self._call_in_place(op, args, kwargs, expected)
        else:
            self._bind_rule_result(expected, self._apply_rule(op, args, kwargs, expected))
            if op in _VIEW_SCATTERS and not kwargs:
                self._views[id(expected)] = op, args

    def _apply_rule(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], expected: Any) -> Any:
        if self._depth > _MAX_RULE_DEPTH:
            raise NoRule(f"the rules for {op} recurse without end")
        if wrapper_rule := subclass_rule(op, args, kwargs):
            rule = wrapper_rule
        elif op in MAPPINGS:
            rule, args, kwargs = MAPPINGS[op].op, (), MAPPINGS[op].keywords(args, kwargs, None)
        elif own_rule := _complex_rule(op, (args, kwargs), expected) or RULES.get(op) or rule_by_name(op):
            rule, (positional, kwargs) = own_rule, rule_arguments(op, args, kwargs)
            args = tuple(positional)
        elif decomposition := torch_decomposition(op):
            rule, args = decomposition, tuple(list(arg) if isinstance(arg, list) else arg for arg in args)  # Mutable.
        else:
            raise NoRule(f"it needs {op}, which has no converter" if self._depth else "it has no converter")
        is_known = op in ARGUMENT_MAPPINGS and rule is RULES[op] and isinstance(expected, FakeTensor)
        self._known_result = snapshot(expected) if is_known else None
        with self._recording():
            try:
                result = rule(*args, **kwargs)
            except NoRule:
                raise
            except Exception as error:
                # Torch's decompositions are not all written for fake tensors or symbolic sizes.
                first_line = str(error).strip().partition("\n")[0]
                raise NoRule(f"rewriting {op} failed with {type(error).__name__}: {first_line}") from error
            finally:
                self._known_result = None
        if result is NotImplemented:
            raise NoRule(f"this form of {op} has no converter")
        return result

    def _call_in_place(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], expected: Any) -> None:
        """Records the out-of-place op. Views that the write can't be propagated to go stale, and reading one raises."""
        functional, target = _out_of_place(op), args[0]
        if functional is None:
            raise NeedsFunctionalization(f"{op} writes to several tensors")
        changes_data, storage = torch.Tag.inplace_view not in op.tags, _storage_id(target)
        if changes_data and storage in self._sources and (self._depth or storage not in self._writable):
            raise NeedsFunctionalization(f"{op} writes to an input or a buffer")
        with self._recording():
            result = functional(*args, **kwargs)
            if result.dtype != target.dtype:
                result = result.to(target.dtype)
        if not changes_data:
            self._writable.discard(storage)
            self._views.clear()  # A base may have changed shape, which invalidates the tracked views.
            self._bind(expected, self.argument(result))
            return
        written = [(expected, self.argument(result)), *self._propagate_write(target, result)]
        self._writes[storage] += 1
        for tensor, node in written:
            self._bind(tensor, node)
        if expected is not target:
            self._views[id(expected)] = aten.alias.default, (target,)

    def _propagate_write(self, tensor: torch.Tensor, value: torch.Tensor) -> Iterator[tuple[torch.Tensor, fx.Node]]:
        """Writes `value` to `tensor`, and yields the new nodes of `tensor` and of each base that it is a view of."""
        yield tensor, self.argument(value)
        while id(tensor) in self._views:
            view, (tensor, *place) = self._views[id(tensor)]
            if view is aten.select.int and _storage_id(tensor) in self._sources:
                # The passes for KV caches recognize this write by the op that export makes of it.
                raise NeedsFunctionalization("it writes to one position of an input")
            with self._recording():
                value = _VIEW_SCATTERS[view](tensor, value, *place)
            yield tensor, self.argument(value)

    def _bind_rule_result(self, expected: Any, actual: Any) -> None:
        """Binds torch's fake result, which has the true strides and aliasing, to the nodes of a rule's result."""
        if isinstance(expected, list | tuple):
            if not isinstance(actual, list | tuple) or len(actual) != len(expected):
                raise NoRule("its rule returns a different number of results than torch does")
            for wanted, given in zip(expected, actual, strict=True):
                self._bind_rule_result(wanted, given)
        elif isinstance(expected, SYMBOLIC):
            self.sizes.learn_number(self.argument(actual), expected)
            self._note_same([actual], [expected])
        elif is_wrapper(expected):
            if type(actual) is not type(expected):
                raise NoRule(f"its rule returns {_format_value(actual)}, but torch returns a {type(expected).__name__}")
            for key, part in inner_tensors(expected).items():
                self._bind_rule_result(part, getattr(actual, key))
        elif isinstance(expected, torch.Tensor):
            if actual is not None and not _agree(expected, actual):
                raise NoRule(f"its rule returns {_format_value(actual)}, but torch returns {_format_value(expected)}")
            self._bind(expected, self.argument(actual))
            self._note_same(() if actual is None else actual.shape, expected.shape)

    def _note_same(self, actual: Sequence[Any], expected: Sequence[Any]) -> None:
        self.same_numbers += [pair for pair in zip(actual, expected, strict=False) if hint_of(pair[0]) is None]

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        was_recording, self._is_recording = self._is_recording, True
        token, test_token = acc_op_listener.set(self._on_acc_op), constant_test.set(self._is_constant)
        self._depth += 1
        try:
            with self:
                yield
        finally:
            self._depth -= 1
            acc_op_listener.reset(token)
            constant_test.reset(test_token)
            self._is_recording = was_recording

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        was_recording, self._is_recording = self._is_recording, False
        try:
            yield
        finally:
            self._is_recording = was_recording

    def _on_acc_op(self, op: Function, kwargs: dict[str, Any]) -> Any:
        if not self._is_recording:
            return ACC_OPS[op].body(**kwargs)
        with self._paused():
            value, self._known_result = self._known_result, None
            if value is None:
                value = map_aggregate(ACC_OPS[op].body(**kwargs), self._detach_if_bound)
        if rule := _complex_rule(op, kwargs, value):
            self._bind_rule_result(value, rule(**kwargs))
        elif ACC_OPS[op].is_builtin and involves_complex(kwargs, value):
            raise NoRule(f"acc_ops.{op.__name__} has no rule for complex numbers")
        else:
            with self._paused():
                self.keep(op, (), kwargs, value)
        return value

    def _detach_if_bound(self, leaf: Any) -> Any:
        """Detaches a result that is one of the op's arguments, so that the argument keeps its own binding."""
        return leaf.detach() if id(leaf) in self._bindings else leaf

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if not self._is_recording:
            return _fake_result(func, args, kwargs)
        if any(map(is_wrapper, tensors_in((args, kwargs)))):
            return NotImplemented  # The subclass runs next, and its own ops come back here.
        with self._paused():
            if torch.Tag.inplace_view in func.tags and func is not aten.lift_fresh.default:
                # Recorded first, since running it changes the argument's shape.
                self.call(func, args, kwargs, args[0])
                return func(*args, **kwargs)
            expected = _fake_result(func, args, kwargs)
            if needs_node(func, expected):
                self.call(func, args, kwargs, expected)
        return expected


def needs_node(op: object, result: Any) -> bool:
    """Whether a call needs a node. Metadata reads and size arithmetic don't, since those are emitted on demand."""
    if tensors_in(result):
        return True
    reads_data = op in (aten.item.default, aten._local_scalar_dense.default, aten.is_nonzero.default)
    return reads_data and any(isinstance(leaf, SYMBOLIC) for leaf in leaves(result))


def _fake_result(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = elementwise_result(op, args, kwargs)
    return op(*args, **kwargs) if result is None else result


def _complex_rule(op: object, arguments: Any, result: Any) -> Function | None:
    if op in COMPLEX_RULES and involves_complex(arguments, result):
        return functools.partial(COMPLEX_RULES[op], tensors_in(result)[0].dtype)
    return None


def _has_shape(tensor: torch.Tensor, like: torch.Tensor) -> bool:
    return list(map(expression_of, tensor.shape)) == list(map(expression_of, like.shape))


def _storage_id(tensor: torch.Tensor) -> int:
    return id(tensor.untyped_storage()) if tensor.layout == torch.strided else id(tensor)


@functools.cache
def _out_of_place(op: OpOverload) -> OpOverload | None:
    """The op that returns what `op` writes to its first argument."""
    schema = schema_of(op)
    written = [argument.name for argument in schema.arguments if argument.is_write]
    if written != [schema.arguments[0].name] or len(schema.returns) != 1:
        return None
    name = schema.name.partition("::")[2]
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    wanted = [(str(argument.type), argument.kwarg_only) for argument in schema.arguments]
    for candidate_name in (f"{name}_functional", name):
        for candidate in as_overloads(getattr(getattr(torch.ops, op.namespace), candidate_name, None)):
            offered = schema_of(candidate)
            if not offered.is_mutable and [(str(a.type), a.kwarg_only) for a in offered.arguments] == wanted:
                return candidate
    return None


def _agree(expected: torch.Tensor, actual: object) -> bool:
    if not isinstance(actual, torch.Tensor) or actual.dtype != expected.dtype or actual.ndim != expected.ndim:
        return False
    pairs = zip(map(hint_of, actual.shape), map(hint_of, expected.shape), strict=True)
    return all(size == wanted or None in (size, wanted) for size, wanted in pairs)


def _format_value(value: object) -> str:
    return f"{value.dtype} {tuple(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)

"""Answers the model's Python code when it reads the values of a tensor during export.

A read of a constant gets the real value. A condition on anything else gets the outcome that it has on the example, and
becomes a check that the graph computes and each call must pass. Other reads are refused.
"""

import contextlib
import inspect
import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from fx2trt.core.origin import Origin
from fx2trt.tracer.eager.example import Example
from fx2trt.tracer.export.assumptions import assumed
from fx2trt.tracer.export.graph_values import INPUT, RANDOM, VARYING, GraphValues, NoValue
from fx2trt.tracer.export.interception import mark_new_nodes, run_node
from fx2trt.tracer.export.number_conditions import as_tensor, tensor_operands
from fx2trt.tracer.export.statements import Role, role_of
from fx2trt.tracer.ir.origin import origin_in_frames
from fx2trt.tracer.registry import Function, aten
from fx2trt.tracer.torch_compat import live_graph
from fx2trt.tracer.torch_compat.api import TENSOR_MODULE, graph_being_traced, statically_known_true

_NUMBERS = (Tensor.item, Tensor.tolist, Tensor.__float__, Tensor.__complex__, Tensor.__int__, Tensor.__index__)
_ARRAYS = (Tensor.numpy, Tensor.__array__)
FAILED_ASSERTION = "The values in this call fail a check in the model, which would raise an exception in PyTorch too."
_CONDITIONS: dict[Function, Function] = {
    Tensor.__bool__: lambda input: input,
    Tensor.is_nonzero: lambda input: input,
    torch.is_nonzero: lambda input: input,
    Tensor.equal: lambda input, other: input.shape == other.shape and (input == other).all(),
    torch.equal: lambda input, other: input.shape == other.shape and (input == other).all(),
    Tensor.allclose: lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
    torch.allclose: lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
    Tensor.__contains__: lambda input, element: (input == element).any(),
}
"""For each function that returns a Python bool, the same as a tensor."""
_PLUMBING = ("torch", "torch.overrides", TENSOR_MODULE)


class DataDependentRead(RuntimeError):
    """The model reads tensor values in a way that one checked path would serve badly."""


class ValueReads(TorchFunctionMode):
    """Handles the reads of one export. `state` holds the storages that the model is known to write to."""

    def __init__(self, example: Example, state: frozenset[Hashable] = frozenset()) -> None:
        super().__init__()
        self._example, self.state = example, state
        self._held = _tensors_of(example.model)
        self.messages: list[str] = []
        """For each check, the message for a call that fails it."""
        self.outcomes: defaultdict[Origin, list[int]] = defaultdict(list)
        """What the checked reads at each line returned, in order."""
        self.missed_state = False
        """Whether a tensor was taken for a constant and written to later, so that the export must be repeated."""
        self._holds: list[Tensor] = []
        self._items: dict[fx.Node, Tensor] = {}
        self._arrays: list[tuple[fx.Node, fx.Node, Any, Any]] = []
        self._branches: dict[tuple[FrameType, int], int] = {}
        self._trusted = 0

    @contextlib.contextmanager
    def installed(self, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Handles reads while the model runs on the fake `inputs`. Then fills the list with the checks' output."""
        outputs: list[Tensor] = []
        self._graph = graph_being_traced()
        if self._graph is None or not self._example.reads_values:
            yield outputs
            return
        held = [
            (fake, self._held[name]) for name, fake in _tensors_of(self._example.model).items() if name in self._held
        ]
        given, weights = (
            {node: real for fake, real in pairs if (node := live_graph.node_of(fake))}
            for pairs in (zip(inputs, self._example.tensors, strict=True), held)
        )
        slots = zip(inputs, self._example.parameters.slots, strict=True)
        self._numbers = {live_graph.node_of(fake) for fake, slot in slots if slot.is_number}
        self._values = GraphValues(self._graph, given, weights, run_node)
        token = live_graph.number_reader.set(self._read_number)
        try:
            with self:
                yield outputs
        finally:
            live_graph.number_reader.reset(token)
            self._branches.clear()
        if self._trusted:
            written = frozenset(self._values.written())
            self.missed_state = bool(self._trusted & self._values.bits_of(written))
            if self.missed_state and self.state:
                _refuse("it reads a tensor and then writes to it")
            self.state = written
        for node, last, array, copy in self._arrays:
            if self._values.diverges_from_copy(node, last, is_changed=array.tobytes() != copy):
                raise DataDependentRead("it writes to memory that a tensor shares with a numpy array")
        if self._holds:
            device = next((holds.device for holds in self._holds if not holds.is_cpu), "cpu")
            outputs.append(torch.cat([holds.to(device) for holds in self._holds]))

    def __torch_function__(self, func: Function, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if func in (Tensor.__iter__, Tensor.unbind) and args[0].ndim and graph_being_traced() is self._graph:
            self._fix_constant_length(args[0])
        if func is assumed and graph_being_traced() is self._graph:
            with contextlib.suppress(DataDependentRead):
                return bool(self._value_of(self._node_of(args[0]))) and self._read_condition(args[0], "branch")
        is_read = func in _CONDITIONS or func in _NUMBERS or func in _ARRAYS or func is live_graph.ASSERT
        if not is_read or graph_being_traced() is not self._graph:  # A branch of `torch.cond` has another graph.
            return func(*args, **kwargs)
        if func is live_graph.ASSERT:
            return func(self._read_condition(args[0], "assertion"), *args[1:], **kwargs)
        if func in _CONDITIONS:
            return self._read_condition(_CONDITIONS[func](*args, **kwargs))
        return self._read_tensor(func, args[0], args[1:], kwargs)

    def _fix_constant_length(self, tensor: Tensor) -> None:
        """Lets the model iterate over the result of an op such as `nonzero` on a constant."""
        if live_graph.is_unbacked(tensor.shape[0]) and self._is_constant(node := self._node_of(tensor)):
            with contextlib.suppress(NoValue):
                live_graph.CHECK(tensor.shape[0] == self._values.value_of(node).shape[0])

    def _read_tensor(self, func: Function, tensor: Tensor, args: Any, kwargs: Any) -> Any:
        node = self._node_of(tensor)
        if self._is_constant(node):
            with contextlib.suppress(NoValue):
                value = self._values.value_of(node)
                with live_graph.outside_of_trace():
                    result = func(value.clone(), *args, **kwargs)
                if isinstance(result, np.ndarray):
                    self._arrays.append((node, next(iter(reversed(node.graph.nodes))), result, result.tobytes()))
                return result
        if func in _ARRAYS:
            raise DataDependentRead("it passes values that depend on the inputs or on state to numpy")
        if func is Tensor.__index__ and self._example.fixes_counts:  # `int(tensor)` is traced again as `item()`.
            return int(self._read_tensor(Tensor.item, tensor, (), {}))
        result = func(tensor, *args, **kwargs)
        if func is Tensor.item and isinstance(result, torch.SymInt | torch.SymFloat | torch.SymBool):
            self._items[self._node_of(result)] = tensor.clone()  # The model may write to it before the comparison.
        return result

    def _read_condition(self, condition: Any, role: Role | None = None) -> bool:
        if isinstance(condition, torch.SymBool) and role and live_graph.is_unbacked(condition):
            outcome = self._read_number(condition, bool, role)
            return bool(condition if outcome is None else outcome)
        if not isinstance(condition, Tensor) or condition.numel() != 1:
            return bool(condition)
        if self._is_constant(node := self._node_of(condition)):
            return bool(self._value_of(node))
        outcome = self._decide(node, bool, role)
        self._add_check(condition.reshape(1).bool() if outcome else condition.reshape(1).logical_not())
        return bool(outcome)

    def _read_number(self, number: Any, kind: type, role: Role | None = None) -> Any:
        """The `kind` that a data-dependent `number` becomes, or None to leave it to torch."""
        if graph_being_traced() is not self._graph or (node := live_graph.node_of(number)) is None:
            return None
        if self._is_constant(node):
            with contextlib.suppress(NoValue):
                return kind(self._values.value_of(node))
        if kind is float or (kind is int and not self._example.fixes_counts):
            return None
        if kind is bool and not isinstance(number, torch.SymBool):
            return bool(number != 0)
        if kind is bool and (statically_known_true(number) or statically_known_true(torch.sym_not(number))):
            return None
        frame = _deciding_frame()
        role = "result" if kind is int else role or role_of(frame)
        is_size = any(part.target in (aten.sym_size.int, aten.sym_numel.default) for part in tensor_operands(node))
        is_torch = frame.f_globals.get("__name__", "").startswith("torch.")
        if (is_size and role != "assertion") or (is_torch and role in ("branch", "loop", "item")):
            return None
        is_given = all(self._numbers.issuperset(part.all_input_nodes) for part in tensor_operands(node))
        computed = as_tensor(node, self._items, rounds_limits=is_given).reshape(1)
        outcome = self._decide(self._node_of(computed) if is_given else node, kind, role)
        self._add_check(computed == outcome if kind is int else computed if outcome else ~computed)
        if kind is int and node in self._items:
            live_graph.CHECK(number == outcome)
        elif node.target is (operator.eq if outcome else operator.ne) and self._equates_item_with_size(node):
            live_graph.CHECK(number if outcome else torch.sym_not(number))  # It can now be used as a size.
        return outcome

    def _equates_item_with_size(self, node: fx.Node) -> bool:
        operands = list(tensor_operands(node))
        are_ints = all(
            isinstance(x.meta["val"] if isinstance(x, fx.Node) else x, int | torch.SymInt) for x in node.args
        )
        return are_ints and len(operands) == 1 and operands[0] in self._items and operands[0] in node.args

    def _decide(self, node: fx.Node, kind: type, role: Role | None) -> Any:
        """Returns what `node` is on the traced path, and adds the message of its check."""
        frame, sources = _deciding_frame(), self._values.sources_of(node)
        role, example = role or role_of(frame), self._example
        origin = origin_in_frames((each, each.f_lineno) for each in _frames(frame))
        if role != "assertion":
            if sources & RANDOM:
                _refuse("it branches on random numbers")
            if not sources & INPUT:
                if sources & self._values.bits_of(self.state | self._values.written()):
                    _refuse("it branches on state, so later calls would take another path")
                self._trusted |= sources & ~VARYING
            if role == "item":  # One path would fit few calls. `tracer/experts/loops.py` tries to trace them all.
                _refuse("they decide which iterations of a loop do their work")
            if role != "branch" and not example.fixes_counts:
                _refuse("they decide how often a loop runs" if role == "loop" else "it returns them as a Python bool")
        given = example.outcomes.get(origin, ())[len(self.outcomes[origin]) :]
        outcome = kind(given[0] if given else self._value_of(node))
        is_mixed = role == "branch" and self._branches.setdefault((frame, frame.f_lasti), outcome) != outcome
        if is_mixed and not example.fixes_counts:
            _refuse("each iteration of a loop takes a branch of its own, so few calls would share one path")
        self.outcomes[origin].append(outcome)
        has_weights = sources & self._values.bits_of(example.mutable_weights) and not sources & VARYING
        cause = (
            " It depends only on mutable weights, so lower the model again with the new ones." if has_weights else ""
        )
        self.messages.append(_message(role, outcome) + cause + origin.cite())
        return outcome

    def _add_check(self, holds: Tensor) -> None:
        self._holds.append(holds.clone())
        mark_new_nodes()

    def _is_constant(self, node: fx.Node) -> bool:
        sources = self._values.sources_of(node)
        if sources & (VARYING | self._values.bits_of(self.state)):
            return False
        if sources & self._values.bits_of(mutable := self._example.mutable_weights):
            self._example.read_weights.update(weight for weight in mutable if sources & self._values.bits_of([weight]))
            return False
        self._trusted |= sources
        return True

    def _value_of(self, node: fx.Node) -> Any:
        try:
            value = self._values.value_of(node)
        except NoValue:
            _refuse("they can't be computed for the example inputs")
        with live_graph.outside_of_trace():
            return value.item() if isinstance(value, Tensor) else value

    def _node_of(self, value: Any) -> fx.Node:
        node = live_graph.node_of(value) or live_graph.node_of(aten.alias.default(value))
        assert node is not None
        return node


def _tensors_of(model: torch.nn.Module) -> dict[str, Tensor]:
    named = (model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    return dict(itertools.chain(*named))


def _refuse(reason: str) -> NoReturn:
    raise DataDependentRead(reason)


def _message(role: Role, outcome: int) -> str:
    if role == "assertion":
        return FAILED_ASSERTION
    subject = "A condition on tensor values" if isinstance(outcome, bool) else "A number that is read from a tensor"
    return (
        f"This call takes a path through the model that was not lowered. {subject} was {outcome} when the model was "
        "traced, and is not now. To lower this path too, add such a call to additional_inputs."
    )


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _deciding_frame() -> FrameType:
    """The innermost frame that is not just passing a read on."""
    modules = ((frame, frame.f_globals.get("__name__", "")) for frame in _frames(inspect.currentframe()))
    return next(frame for frame, name in modules if name not in _PLUMBING and not name.startswith("fx2trt."))

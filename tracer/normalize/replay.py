"""Replays an exported program into a Recorder, which converts it to acc_ops."""

import functools
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from keyword import iskeyword
from typing import Any

import sympy
import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind

from fx2trt.core import structure
from fx2trt.core.origin import Origin
from fx2trt.core.signature import Parameters, Signature, as_pairs
from fx2trt.errors import UnsupportedError, warn
from fx2trt.tracer import acc_ops
from fx2trt.tracer.complex_numbers.parts import cancel_parts
from fx2trt.tracer.export.capture import MODEL_PREFIX, Captured
from fx2trt.tracer.export.casts import CAST_KEY
from fx2trt.tracer.export.interception import OPAQUE_OP, ORIGIN_KEY
from fx2trt.tracer.ir.control_flow import Conditional, HigherOrderCall
from fx2trt.tracer.ir.data_flow import is_data_dependent
from fx2trt.tracer.ir.graph_utils import (
    SOURCE_KEY,
    attribute_of,
    fake_mode_of,
    inputs_of,
    remove_dead_code,
    tensors_in,
    with_values,
)
from fx2trt.tracer.ir.meta import describe
from fx2trt.tracer.ir.origin import origin_of
from fx2trt.tracer.ir.placement import output_placement
from fx2trt.tracer.ir.size_nodes import Ranges
from fx2trt.tracer.normalize.recorder import Recorder, needs_node
from fx2trt.tracer.normalize.subclasses import require_readable
from fx2trt.tracer.registry import NeedsFunctionalization, NoRule, aten
from fx2trt.tracer.torch_compat.api import (
    BASES_KEYWORD,
    HigherOrderOperator,
    OpOverload,
    enable_python_dispatcher,
    expression_of,
    hint_of,
    is_differentiated,
    is_function_transform,
    schema_of,
    shape_env_of,
    statically_known_true,
)
from fx2trt.tracer.torch_compat.symbolic_results import inferring_results

# For each region that can simply be inlined, the position of its subgraph among the arguments.
_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
_IGNORED_OPS = ("aten::_assert_tensor_metadata", "aten::sym_constrain_range", "profiler::")
_DATA_ASSERTIONS = ("aten::_assert_async", "aten::_linalg_check_errors")


@dataclass(frozen=True)
class Normalized:
    recorder: Recorder
    signature: Signature
    state: list[torch.Tensor]
    """The initial values of the buffers that the model mutates."""


def normalize(captured: Captured, parameters: Parameters, ranges: Ranges) -> Normalized:
    """Converts `captured` to acc_ops. The program is functionalized only if a mutation requires it."""
    try:
        return _Replay(captured, ranges).run(parameters)
    except NeedsFunctionalization:
        pass
    try:
        return _Replay(captured.functionalized(), ranges).run(parameters)
    except NeedsFunctionalization as error:
        raise UnsupportedError(f"An in-place op can't be lowered: {error}.") from error


class _Replay:
    def __init__(self, captured: Captured, ranges: Ranges) -> None:
        self._captured = captured
        self._ranges = ranges
        self._fake_mode = fake_mode_of(captured.program.graph)
        if shape_env_of(self._fake_mode) is None:
            raise UnsupportedError("The model neither takes nor returns a tensor, so there is nothing to lower.")
        self._recorder = Recorder(self._fake_mode, ranges)
        self._data_dependent_symbols: set[sympy.Symbol] = set()
        self._values: dict[fx.Node, Any] = {}

    def run(self, parameters: Parameters) -> Normalized:
        program, recorder = self._captured.program, self._recorder
        tensors = {**program.state_dict, **program.constants}
        specs = program.graph_signature
        fakes: dict[str, Any] = {node.name: node.meta.get("val") for node in inputs_of(program.graph)}
        written = {spec.target for spec in specs.output_specs if spec.kind is not OutputKind.USER_OUTPUT}
        inputs = [spec for spec in specs.input_specs if spec.kind is InputKind.USER_INPUT]
        state = [spec for spec in specs.input_specs if spec.target and spec.target in written]
        state_names = tuple(str(spec.target).removeprefix(MODEL_PREFIX) for spec in state)

        given = [fakes[spec.arg.name] for spec in inputs + state]
        constants = [spec for spec in specs.input_specs if spec.kind is not InputKind.USER_INPUT and spec not in state]
        used = {node.name for node in inputs_of(program.graph) if node.users}
        for spec in constants:
            if not isinstance(tensors.get(spec.target or ""), torch.Tensor):
                raise UnsupportedError(f"The model uses {spec.target or 'an op with side effects'}, not a tensor.")
            if spec.arg.name in used:
                require_readable(str(spec.target).removeprefix(MODEL_PREFIX), tensors[str(spec.target)])
        weights = {spec.target: as_pairs(tensors[str(spec.target)].detach()) for spec in constants}

        # In inference mode, composite ops such as linear reach the recorder undecomposed. Many ops find
        # symbolic shapes only through their Python kernels.
        with torch.inference_mode(), enable_python_dispatcher(), self._fake_mode, inferring_results(given):
            recorder.add_inputs(_identifiers([*parameters.paths, *state_names]), given)
            if not self._data_dependent_sizes:  # A second export resolves those that a write equates.
                recorder.allow_writes(given[: len(inputs)])
            for spec in constants:
                name = str(spec.target).removeprefix(MODEL_PREFIX)
                recorder.add_constant(name, weights[spec.target], fakes[spec.arg.name])
            values = self._replay(program.graph, list(fakes.values()))
            positions = {spec.target or spec.arg.name: index for index, spec in enumerate(inputs + state)}
            paired = list(zip(specs.output_specs, values, strict=True))
            results = [value for spec, value in paired if spec.kind is OutputKind.USER_OUTPUT]
            writes = {positions[spec.target]: value for spec, value in paired if spec.target}
            writes |= {index: fake for index, fake in enumerate(given) if recorder.was_written(fake)}
            results += writes.values()
            self._argument(results)
            outputs = tuple(map(recorder.output, results))
        result, numbers = self._captured.result, list[torch.Tensor]()
        if not outputs:  # An engine needs an output, so static sizes and booleans become constant ones.
            result = _with_number_slots(result, numbers)
            outputs = tuple(map(recorder.output, numbers))
        if not outputs:
            raise UnsupportedError("The model returns no tensor, so there is nothing to lower.")
        recorder.graph.output(outputs[0] if len(outputs) == 1 else outputs)
        cancel_parts(recorder.graph)
        signature = Signature(
            parameters,
            result,
            state_names,
            tuple(writes),
            complex_inputs=tuple((index, fake.dtype) for index, fake in enumerate(given) if fake.is_complex()),
            complex_outputs=tuple(index for index, fake in enumerate(results) if fake.is_complex()),
            addressed_inputs=_stride_dependent_inputs(program.graph, given[: len(inputs)]),
            value_checks=self._captured.value_checks,
            returned_inputs=tuple(pair for pair in self._captured.returned_inputs.items() if pair[1] in writes),
        )
        placement = output_placement(recorder.graph, signature, [fake.device for fake in results])
        signature = replace(signature, placement=placement)
        return Normalized(recorder, signature, [tensors[str(spec.target)].detach().clone() for spec in state])

    def _replay(self, graph: fx.Graph, inputs: Sequence[Any]) -> Any:
        values = self._values
        values.update(zip(inputs_of(graph), inputs, strict=True))
        for node in graph.nodes:
            if node.op == "get_attr":
                values[node] = attribute_of(node)
            elif node.op == "call_function":
                self._recorder.origin = _origin(node)
                values[node] = self._call(node, *with_values((node.args, node.kwargs), values.__getitem__))
                self._tag_source_op(node)
        return with_values(graph.output_node().args[0], values.__getitem__)

    def _tag_source_op(self, exported: fx.Node) -> None:
        """Tags the new nodes with the exported op that they came from, so that users can select them by its name."""
        for node in reversed(self._recorder.graph.nodes):
            if SOURCE_KEY in node.meta:
                break
            node.meta[SOURCE_KEY] = str(exported.target)

    def _call(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op, recorder = node.target, self._recorder
        expected: Any = node.meta.get("val")
        if op is operator.getitem:
            return args[0][args[1]]
        if _is_int8_matmul(op, args):
            op, args = aten._int_mm.default, args[2:]
        if is_function_transform(op):
            raise NeedsFunctionalization("the ops under torch.vmap see one sample, not the batch")
        if any(map(is_differentiated, tensors_in(expected))):
            raise UnsupportedError(f"torch.func.grad and similar transforms can't be lowered.{recorder.origin.cite()}")
        if isinstance(op, HigherOrderOperator) and op.name() in _REGIONS:
            return self._inline(op.name(), args)
        if isinstance(op, HigherOrderOperator):
            self._keep_higher_order(op.name(), args, kwargs, expected)
        elif op is OPAQUE_OP:
            call = self._captured.opaque_calls[args[2]]
            assert call.result is not None
            call_args, call_kwargs = call.rebuild_arguments(args[0], args[1])
            kept = self._keep(call.target, call_args, call_kwargs, structure.rebuild(call.result, iter(expected)))
            if call.sample is not None:
                kept.meta.update(is_guessed=True, has_effect=True, refusal="leaf_module_list names its class")
        elif isinstance(op, OpOverload) and expected is None:
            if not (_asserts_range_of_bool(node) or self._bounds_a_size(node)):
                self._call_for_effect(op, args, kwargs)
        elif isinstance(op, OpOverload) and needs_node(op, expected):
            try:
                recorder.call(op, args, dict(kwargs), expected)
                if isinstance(expected, structure.SYMBOLIC) and is_data_dependent(recorder.argument(expected)):
                    self._data_dependent_symbols |= expression_of(expected).free_symbols
                if node.meta.get("custom", {}).get(CAST_KEY):
                    recorder.argument(expected).meta["is_cast"] = True
            except NoRule as refusal:
                writes = isinstance(refusal, NeedsFunctionalization) or schema_of(op).is_mutable
                if writes and not self._captured.is_functional:
                    raise NeedsFunctionalization(str(refusal)) from refusal
                if _addresses_memory(node):
                    args = (self._view_in_pytorch(node.all_input_nodes[0], str(refusal)), *args[1:])
                self._keep(op, args, kwargs, expected).meta["refusal"] = str(refusal)
        elif needs_node(op, expected):
            self._keep(op, args, kwargs, expected)
        return expected

    def _view_in_pytorch(self, view: fx.Node, refusal: str) -> torch.Tensor:
        """Takes `view` again as a fallback op, since an engine would return it without the memory around it."""
        owner, value = view, self._values[view]
        while owner.all_input_nodes and _shares_memory(self._values[owner.all_input_nodes[0]], value):
            owner = owner.all_input_nodes[0]
        if not isinstance(whole := self._values[owner], torch.Tensor) or not whole.is_contiguous():
            raise UnsupportedError(f"as_strided can't be lowered: {refusal}.{self._recorder.origin.cite()}")
        layout = list(value.shape), list(value.stride()), value.storage_offset()
        again = whole.as_strided(*layout)
        self._keep(aten.as_strided.default, (whole, *layout), {}, again).meta["refusal"] = refusal
        return again

    def _bounds_a_size(self, node: fx.Node) -> bool:
        """Whether `node` asserts a range for an `item()` that becomes a size. Engines are built for that range."""
        match node.args:
            case (fx.Node(target=order, args=(fx.Node(meta={"val": torch.SymInt() as count}), bound)), str()):
                is_range = order in (operator.le, operator.lt) or (order is operator.ge and bound == 0)
                return bool(is_range) and type(bound) is int and expression_of(count) in self._data_dependent_sizes
        return False

    @functools.cached_property
    def _data_dependent_sizes(self) -> set[sympy.Basic]:
        tensors = tensors_in([node.meta.get("val") for node in self._captured.program.graph.nodes])
        return {expression_of(size) for tensor in tensors for size in tensor.shape if hint_of(size) is None}

    def _inline(self, name: str, args: tuple[Any, ...]) -> Any:
        if name == "wrap_with_autocast" and args[2]:
            raise NeedsFunctionalization("the casts of an autocast region are not in the graph")
        return self._replay(args[_REGIONS[name]].graph, args[_REGIONS[name] + 1 :])

    def _keep_higher_order(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], expected: Any) -> None:
        if name == "cond" and not any(tensor.is_complex() for tensor in tensors_in((args[3], expected))):
            condition, if_true, if_false, operands = args
            sources = self._argument(operands)
            branches = [self._branch(branch.graph, sources) for branch in (if_true, if_false)]
            passed = [operand for operand, source in zip(operands, sources, strict=True) if _is_runtime_value(source)]
            self._keep(Conditional(*branches), (condition, *passed), {}, expected)
            return
        subgraphs = {position: part for position, part in enumerate(args) if isinstance(part, fx.GraphModule)}
        others = [None if position in subgraphs else part for position, part in enumerate(args)]
        kept = self._keep(HigherOrderCall(name, subgraphs, kwargs.get(BASES_KEYWORD, ())), others, kwargs, expected)
        if name.startswith("auto_functionalized"):
            kept.meta["refusal"] = f"it calls {args[0]}, which writes to its arguments"

    def _branch(self, graph: fx.Graph, sources: Sequence[Any]) -> fx.GraphModule:
        """Converts a `torch.cond` branch to acc_ops. It holds its weights itself, so converters see constants."""
        outer, inner = self._recorder, Recorder(self._fake_mode, self._ranges)
        operands = [(node.name, node.meta.get("val"), x) for node, x in zip(inputs_of(graph), sources, strict=True)]
        for name, fake, source in operands:
            if _is_runtime_value(source) and isinstance(fake, torch.Tensor):
                inner.add_inputs([name], [fake])
            elif _is_runtime_value(source):
                number = inner.graph.placeholder(name)
                describe(number, fake, outer.origin)
                inner.sizes.learn_number(number, fake)
        for name, fake, source in operands:
            if isinstance(source, fx.Node) and not _is_runtime_value(source):
                inner.add_constant(name, outer.attributes[str(source.target)], fake)  # type: ignore[arg-type]
        self._recorder = inner
        try:
            results = self._replay(graph, [fake if isinstance(x, fx.Node) else x for _, fake, x in operands])
            inner.graph.output(tuple(self._argument(results)))
        finally:
            self._recorder = outer
        remove_dead_code(inner.graph)
        return fx.GraphModule(inner.attributes, inner.graph)

    def _call_for_effect(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name = schema_of(op).name
        is_check = op is aten._assert_scalar.default
        # Export assumes that a data-dependent check holds once it is made, so it also looks statically true.
        checks_data = is_check and bool(expression_of(args[0]).free_symbols & self._data_dependent_symbols)
        if is_check and not checks_data and (statically_known_true(args[0]) or expression_of(args[0]) is sympy.true):
            return
        if is_check and not checks_data and not is_data_dependent(self._argument(args[0])):
            self._keep(acc_ops.check, (), {"condition": args[0], "message": args[1]}, None)
        elif is_check or name in _DATA_ASSERTIONS:
            message = f"An engine can't check values, so an assertion is left out.{self._recorder.origin.cite()}"
            warn(message)
        elif schema_of(op).is_mutable:
            raise NeedsFunctionalization(f"{op} writes to its arguments")
        elif not (name.startswith(_IGNORED_OPS) or (op.namespace == "aten" and schema_of(op).returns)):
            self._keep(op, args, kwargs, None).meta["has_effect"] = True

    def _keep(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any], value: Any) -> fx.Node:
        self._argument((tuple(args), kwargs))
        return self._recorder.keep(target, args, kwargs, value)

    def _argument(self, value: Any) -> Any:
        try:
            return self._recorder.argument(value)
        except NeedsFunctionalization:
            raise
        except NoRule as refusal:
            raise UnsupportedError(f"The model can't be lowered: {refusal}.{self._recorder.origin.cite()}") from None


def _is_int8_matmul(op: object, args: tuple[Any, ...]) -> bool:
    """Whether this is `_int_mm` written with the higher-order op `out_dtype`, as torchao does on a GPU."""
    is_mm = isinstance(op, HigherOrderOperator) and (op.name(), *args[:1]) == ("out_dtype", aten.mm.default)
    return bool(is_mm) and (args[1], args[2].dtype, args[3].dtype) == (torch.int32, torch.int8, torch.int8)


def _with_number_slots(part: structure.Structure, numbers: list[torch.Tensor]) -> structure.Structure:
    """Returns `part` with a slot for each constant int or bool, whose value is appended to `numbers`."""
    if isinstance(part, structure.Container):
        return replace(part, children={key: _with_number_slots(child, numbers) for key, child in part.children.items()})
    if isinstance(part, structure.Constant) and type(part.value) in (bool, int):
        numbers.append(torch.tensor(part.value, device="cpu"))
        return structure.Slot(part.path, is_number=True)
    return part


def _asserts_range_of_bool(node: fx.Node) -> bool:
    """Whether `node` is export's own assertion that the `item()` of a boolean tensor is 0 or 1."""
    match node.args:
        case (fx.Node(args=(fx.Node(target=torch.sym_ite, args=(_, 1, 0)), bound)) as condition, str()):
            return (condition.target, bound) in ((operator.ge, 0), (operator.le, 1))
    return False


def _is_runtime_value(source: object) -> bool:
    return isinstance(source, fx.Node) and source.op != "get_attr"


def _stride_dependent_inputs(graph: fx.Graph, inputs: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """The positions of the inputs on whose strides the result depends."""
    views = [node.all_input_nodes[0].meta["val"] for node in graph.nodes if _addresses_memory(node)]
    return tuple(index for index, x in enumerate(inputs) if any(_shares_memory(view, x) for view in views))


def _addresses_memory(node: fx.Node) -> bool:
    return node.op == "call_function" and str(node.target).startswith("aten.as_strided")


def _shares_memory(value: Any, tensor: torch.Tensor) -> bool:
    """Whether `value`, a tensor or the list that `split` returns, has the storage of `tensor`."""
    return any(x.untyped_storage() is tensor.untyped_storage() for x in tensors_in(value))


def _origin(node: fx.Node) -> Origin:
    exported = origin_of(node)
    marked: Origin = node.meta.get("custom", {}).get(ORIGIN_KEY) or exported
    path = f"{exported.module_path}.".removeprefix(MODEL_PREFIX).rstrip(".")
    return replace(marked, module_path=path or (marked.module_path if marked is not exported else ""))


def _identifiers(paths: Sequence[str]) -> list[str]:
    """A distinct Python name for each input, avoiding the names of an engine's outputs."""
    names: list[str] = []
    for path in paths:
        name = re.sub(r"\W+", "_", path).strip("_")
        name = name if name.isidentifier() else f"input_{name}"
        while name in names or iskeyword(name) or re.fullmatch(r"self|torch|output\d+", name):
            name += "_"
        names.append(name)
    return names

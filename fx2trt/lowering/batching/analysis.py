"""Follows the batch from a graph's inputs to its outputs, through transposes and reshapes."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import sympy
import torch
from torch import fx

from fx2trt.converters import support
from fx2trt.core.interface import Batching
from fx2trt.lowering.batching.rules import Operand, rule_for
from fx2trt.passes.op_classes import VIEWS
from fx2trt.tracer import acc_ops
from fx2trt.tracer.export.value_reads import FAILED_ASSERTION
from fx2trt.tracer.ir.branches import check_nodes
from fx2trt.tracer.ir.graph_utils import (
    fake_mode_of,
    inputs_of,
    is_part_of_tuple,
    leaves,
    name_of,
    outputs_of,
    tensors_in,
    with_values,
)
from fx2trt.tracer.ir.module import AccModule
from fx2trt.tracer.ir.origin import origin_of, origin_of_summary
from fx2trt.tracer.torch_compat import api
from fx2trt.tracer.torch_compat.api import expression_of
from fx2trt.tracer.torch_compat.size_ranges import always_holds

_RESHAPES = (acc_ops.reshape, acc_ops.flatten)
_INDEXING = (acc_ops.index, acc_ops.index_put)
_KEEP_VALUES = {*VIEWS, acc_ops.to_dtype}
_SHAPE_PARAMETERS: dict[Any, str] = {
    **dict.fromkeys((acc_ops.full, acc_ops.empty, acc_ops.rand, acc_ops.randn), "size"),
    acc_ops.reshape: "acc_out_ty",
    acc_ops.expand: "sizes",
    acc_ops.tile: "dims",
}
"""The only arguments that may hold the batch size."""
_BATCH_RANGE = (2, 2**16)  # At 1, size probing has already compared the graph with the model.


class _Layout(NamedTuple):
    """Where a tensor has the batch: index `i` of `axis` belongs to sample `i // run % batch_size`."""

    axis: int
    length: int
    """The size of the axis, divided by the batch size."""
    run: int
    is_arange: bool = False
    """Whether each element is the index of its own sample, as in `x[torch.arange(len(x)), columns]`."""


class _Dependence(NamedTuple):
    is_certain: bool
    reason: str


class _Mixes(Exception):
    """Raised with what an op does that makes a sample's result depend on the rest of its batch."""


class _Unknown(Exception):
    pass


def find_batching(module: AccModule) -> Batching:
    """Returns the batch dimension of each flat input and output, and whether the samples are independent."""
    analysis, signature = _Analysis(module), module.signature
    inputs, outputs = inputs_of(module.graph), outputs_of(module.graph)
    if not analysis.symbols:
        return Batching([None] * len(inputs), [None] * len(outputs))
    for node in module.graph.nodes:
        if node.op != "output":
            analysis.visit(node)
    results, checks = signature.without_checks(outputs), check_nodes(module)
    # An assertion changes no result, so it may look at the whole batch.
    messages = signature.value_checks[: len(signature.value_checks) - signature.capacity_checks]
    branches = [node for node, text in zip(checks, messages, strict=False) if not text.startswith(FAILED_ASSERTION)]
    found = [analysis.dependences[node] for node in (*results, *branches)]
    for node in results:
        if (layout := analysis.layouts[node][0]) and layout.is_arange:
            found.append(_Dependence(True, f"it returns the positions of the samples{origin_of(node).cite()}"))
    worst = _worst([*found, *analysis.branches_on_size()]) or _Dependence(False, "")
    return Batching(analysis.axes_of(inputs), analysis.axes_of(outputs), worst.reason, worst.is_certain)


def _worst(dependences: Iterable[_Dependence | None]) -> _Dependence | None:
    return max(filter(None, dependences), key=lambda each: each.is_certain, default=None)


def _batch_symbols(shapes: Sequence[Sequence[sympy.Basic]]) -> set[sympy.Basic]:
    """The first dynamic dimension 0, and those of other inputs unless they are a length, as for positions."""
    leading = [shape[0] for shape in shapes if shape and shape[0].is_Symbol]
    return {*leading[:1], *set(leading).difference(size for shape in shapes for size in shape[1:])}


class _Analysis:
    def __init__(self, module: AccModule) -> None:
        self._module = module
        self.symbols = _batch_symbols(module.sizes.shapes)
        self.layouts: dict[fx.Node, list[_Layout | None]] = {}
        """The layout of each of a node's results, or None for one without the batch."""
        self.dependences: dict[fx.Node, _Dependence | None] = {}
        self._per_sample = functools.cache(self._divide_by_batch)

    def axes_of(self, nodes: Iterable[fx.Node]) -> list[int | None]:
        layouts = (self.layouts[node][0] for node in nodes)
        return [layout.axis if layout and layout.length == 1 else None for layout in layouts]

    def branches_on_size(self) -> Iterable[_Dependence]:
        """The guards that a larger batch could fail. The module itself has only those that matter in its profiles."""
        sizes, shape_env = self._module.sizes, api.shape_env_of(fake_mode_of(self._module.graph))
        ranges = {symbol: _BATCH_RANGE if symbol in self.symbols else (x, x) for symbol, x in sizes.traced.items()}
        for condition, frame in api.assumptions(shape_env):
            origin, symbols = origin_of_summary(frame), condition.free_symbols
            is_about_batch = origin.file and symbols & self.symbols and symbols <= ranges.keys()
            if is_about_batch and not always_holds(condition, ranges):
                yield _Dependence(True, f"it branches on whether {sizes.show(condition)}{origin.cite()}")

    def visit(self, node: fx.Node) -> None:
        value: Any = node.meta.get("val")
        own = None
        inherited = [self.dependences[source] for source in node.all_input_nodes]
        self.layouts[node] = [None] * max(len(leaves(value)), 1)
        if node.target is acc_ops.size:
            inherited = [] if all(map(self._follows_from_inputs, map(expression_of, value))) else inherited
        elif is_part_of_tuple(node):
            if isinstance(value, torch.Tensor):
                self.layouts[node] = [self.layouts[node.all_input_nodes[0]][cast(int, node.kwargs["idx"])]]
        else:
            try:
                self.layouts[node] = list(map(self._layout_in_shape, leaves(value))) or [None]
                self._follow(node)
            except _Mixes as error:
                is_known = node.op == "placeholder" or node.target in _INDEXING or rule_for(node) is not None
                own = _Dependence(is_known, f"{name_of(node)} {error}{origin_of(node).cite()}")
            except _Unknown:
                own = _Dependence(False, f"fx2trt can't tell how {name_of(node)} treats them{origin_of(node).cite()}")
        self.dependences[node] = _worst([*inherited, own])

    def _follow(self, node: fx.Node) -> None:
        """Sets the layouts of the results from those of the operands, or raises if the op mixes samples."""
        if node.op == "placeholder":
            if any(layout and layout.length != 1 for layout in self.layouts[node]):
                raise _Mixes("has a multiple of the batch size in its shape")
            return
        operands, numbers = self._operands(node)
        results = [layout for layout in self.layouts[node] if layout]
        tensors = tensors_in(node.meta.get("val"))
        if not (operands or results or (numbers and tensors)):
            return
        if node.target is acc_ops.arange:
            if [x.length for x in results] != [1] or (node.kwargs["start"], node.kwargs["step"]) != (0, 1):
                raise _Unknown
            self.layouts[node] = [results[0]._replace(is_arange=True)]
            return
        self._require_apart(node, operands)
        if numbers - {_SHAPE_PARAMETERS.get(node.target)}:
            raise _Mixes("uses the batch size as a number")
        if not operands:  # It fills a tensor, or repeats one, so its samples are all alike.
            return
        if not results or len(results) < len(tensors):
            raise _Mixes("works across the batch dimension")
        layouts = set(operands.values())
        if node.target in _RESHAPES:
            ((operand, layout),) = operands.items()
            self.layouts[node] = [self._reshaped(operand.tensor, layout, tensors[0], results[0])]
            return
        if len(sizes := {(x.length, x.run) for x in layouts}) > 1 or {x.length for x in results} != {min(sizes)[0]}:
            raise _Mixes("pairs elements of different samples")
        run, is_arange = min(sizes)[1], node.target in _KEEP_VALUES and all(x.is_arange for x in layouts)
        self.layouts[node] = [x and x._replace(run=run, is_arange=is_arange) for x in self.layouts[node]]

    def _operands(self, node: fx.Node) -> tuple[dict[Operand, _Layout], set[str]]:
        """The tensor arguments that have the batch, and the names of the arguments that hold its size."""
        operands, numbers = {}, set()
        for name, argument in (*enumerate(node.args), *node.kwargs.items()):
            for position, source in enumerate(leaves(argument)):
                if not isinstance(source, fx.Node):
                    continue
                for value, layout in zip(leaves(source.meta.get("val")), self.layouts[source], strict=False):
                    if layout:
                        operands[Operand(str(name), position, value, layout.axis)] = layout
                    elif isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) and self._has_batch(value):
                        numbers.add(str(name))
        return operands, numbers

    def _require_apart(self, node: fx.Node, operands: dict[Operand, _Layout]) -> None:
        kwargs = with_values(support.arguments_of(node)[1], lambda source: source.meta.get("val"))
        if node.target in _INDEXING:
            _require_own_samples(operands, kwargs["indices"], writes=node.target is acc_ops.index_put)
        elif (rule := rule_for(node)) is None:
            raise _Unknown
        elif any(rule(operand, **kwargs) for operand in operands):
            raise _Mixes("works across the batch dimension")
        elif node.target not in _KEEP_VALUES and any(x.is_arange for x in operands.values()):
            raise _Mixes("uses the positions of the samples in the batch")

    def _reshaped(self, source: torch.Tensor, old: _Layout, result: torch.Tensor, new: _Layout) -> _Layout:
        stride, after = (math.prod(map(self._hint, x.shape[at.axis + 1 :])) for x, at in ((source, old), (result, new)))
        run, rest = divmod(old.run * stride, max(after, 1))
        if rest or not run or new.length % run:
            raise _Mixes("spreads the samples over several dimensions")
        return new._replace(run=run, is_arange=old.is_arange)

    def _layout_in_shape(self, value: Any) -> _Layout | None:
        """The layout of a tensor if the batch is outermost in its axis."""
        shape = value.shape if isinstance(value, torch.Tensor) else ()
        axes = [axis for axis, size in enumerate(shape) if self._has_batch(size)]
        if len(axes) > 1:
            raise _Mixes("has the batch size in several dimensions")
        if not axes:
            return None
        length = self._per_sample(expression_of(shape[axes[0]]))
        return _Layout(axes[0], length, length)

    def _has_batch(self, size: Any) -> bool:
        return not (isinstance(size, int) or self.symbols.isdisjoint(expression_of(size).free_symbols))

    def _follows_from_inputs(self, size: sympy.Basic) -> bool:
        return bool(size.free_symbols <= self._module.sizes.traced.keys())

    def _hint(self, size: Any) -> int:
        if (hint := api.hint_of(size)) is None:
            raise _Unknown
        return int(hint)

    def _divide_by_batch(self, size: sympy.Basic) -> int:
        """Other dynamic sizes take their traced values, since the samples are laid out alike at any."""
        traced = self._module.sizes.traced
        if not self._follows_from_inputs(size):
            raise _Unknown
        two, three = (
            int(size.xreplace({x: sympy.Integer(batch if x in self.symbols else traced[x]) for x in size.free_symbols}))
            for batch in (2, 3)
        )
        if two * 3 != three * 2:
            raise _Mixes("works across the batch dimension")
        return three - two


def _require_own_samples(operands: dict[Operand, _Layout], indices: Sequence[Any], *, writes: bool) -> None:
    """Advanced indexing may leave the batch dimension alone, or index it with `torch.arange`."""
    if any(index is not None and index.dtype == torch.bool for index in indices):
        raise _Unknown
    axis = next((operand.axis for operand in operands if operand.name == "input"), None)
    batched = {operand.position: layout for operand, layout in operands.items() if operand.name == "indices"}
    if any(x.is_arange and (operand.name, operand.position) != ("indices", axis) for operand, x in operands.items()):
        raise _Mixes("uses the positions of the samples in the batch")
    is_indexed = axis is not None and axis < len(indices) and indices[axis] is not None
    if not (axis in batched and batched[axis].is_arange) if is_indexed else writes and batched:
        raise _Mixes("works across the batch dimension")

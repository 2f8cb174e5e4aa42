"""Chooses the input shapes at which to verify an engine, within a budget that counts work instead of time."""

import functools
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import sympy
from torch import Tensor, fx

from fx2trt.core.specs import InputTensorSpec, Shape, ShapeRange, count_profiles
from fx2trt.passes.op_classes import CONVOLUTIONS, RECURRENT, TRANSPOSED_CONVOLUTIONS
from fx2trt.tracer import acc_ops
from fx2trt.tracer.ir.graph_utils import tensors_in, with_values
from fx2trt.tracer.ir.guards import Sizes
from fx2trt.tracer.ir.module import AccModule
from fx2trt.tracer.torch_compat.api import expression_of

Shapes = tuple[Shape, ...]

EVALUATOR_BUDGET = 4 * 10**9
"""The multiply-adds that the evaluator may spend on shapes other than the examples' and the smallest."""
MAX_TENSOR_BYTES = 512 << 20
"""The largest tensor at a generated shape. Running out of host memory can't be caught."""
_SEEDED_SIZES = 6
# The multiply-adds that take about as long in the evaluator as one element of a result, and as one op or loop step.
_ELEMENT, _STEP = 50, 4 * 10**6


def shapes_of(tensors: Sequence[Tensor]) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors)


def separates_equal_sizes(example: Shapes, shapes: Shapes) -> bool:
    """Whether two inputs that have the same size along an axis in `example` differ there in `shapes`."""
    sizes: dict[tuple[int, int], int] = {}
    return any(
        sizes.setdefault((axis, before), after) != after
        for pair in zip(example, shapes, strict=True)
        for axis, (before, after) in enumerate(zip(*pair, strict=True))
    )


class SizePlan:
    """The shapes to verify in each optimization profile of `specs`. Without a `budget`, only memory limits them."""

    def __init__(
        self, traced: AccModule, specs: Sequence[InputTensorSpec], tried: Collection[Shapes], budget: int | None
    ) -> None:
        self._traced, self._constraints, self._budget = traced, traced.sizes, budget
        self._profiles = [[spec.range_in(index) for spec in specs] for index in range(count_profiles(specs))]
        self._tried = set(tried)
        self._spent = 0
        self.smallest = [shapes for shapes in self._corners(0) if shapes not in self._tried]
        self.largest = self._corners(2)
        self._tried.update(self.smallest)

    def _corners(self, corner: int) -> list[Shapes]:
        return list(dict.fromkeys(tuple(tuple(bounds[corner]) for bounds in ranges) for ranges in self._profiles))

    def is_cheap(self, shapes: Shapes) -> bool:
        """Whether two more calls at `shapes` would fit the budget."""
        return self._fits(self._constraints.sizes_of(shapes), 2)

    def others(self) -> Iterator[Shapes]:
        """Yields the largest shapes that fit the budget, then the optimal ones and seeded ones while it lasts."""
        generator = random.Random(0)
        reached = []
        for ranges in self._profiles:
            low, opt, high = (self._constraints.sizes_of([bounds[i] for bounds in ranges]) for i in range(3))
            # If the sizes are too large together, each is tried alone.
            share = 2 * len(self._profiles)
            if self._fits(high, share):
                goals = [high]
            else:
                alone = high if self._fits(low, share * len(high)) else ()
                goals = [{**low, symbol: high[symbol]} for symbol in alone]
            for goal in goals:
                if sizes := self._halved_to_fit(goal, low, opt, ranges, share * len(goals)):
                    yield from self._spend(sizes)
                    reached.append((ranges, low, opt, sizes))
        for _, _, opt, _ in reached:
            yield from self._spend(opt)
        for step in generator.sample(range(_SEEDED_SIZES), _SEEDED_SIZES):
            for ranges, low, opt, top in reached:
                # The first size visits each part of its range once.
                parts = [step, *(generator.randrange(_SEEDED_SIZES) for _ in top)]
                goal = {
                    symbol: low[symbol] + 1 + int((part + generator.random()) / _SEEDED_SIZES * (span - 1))
                    if (span := top[symbol] - low[symbol])
                    else low[symbol]
                    for symbol, part in zip(top, parts, strict=False)
                }
                yield from self._spend(self._constraints.nearest_valid(goal, opt, ranges))

    def _halved_to_fit(
        self, goal: Sizes, low: Sizes, opt: Sizes, ranges: Sequence[ShapeRange], share: int
    ) -> Sizes | None:
        while not self._fits(sizes := self._constraints.nearest_valid(goal, opt, ranges), share):
            if goal == low:
                return None
            goal = {symbol: max(size // 2, low[symbol]) for symbol, size in goal.items()}
        return sizes

    def _fits(self, sizes: Sizes, share: int) -> bool:
        """Whether a call at `sizes` fits in memory, and takes at most the budget divided by `share`."""
        shapes = self._constraints.shapes_at(sizes)
        is_small = all(self._value(size, shapes) <= MAX_TENSOR_BYTES for size in self._tensor_bytes)
        return is_small and (self._budget is None or self._value(self._work, shapes) * share <= self._budget)

    def _spend(self, sizes: Sizes) -> Iterator[Shapes]:
        shapes = tuple(self._constraints.shapes_at(sizes))
        if shapes not in self._tried and self._fits(sizes, 1):
            spent = self._spent + self._value(self._work, shapes)
            if self._budget is None or spent <= self._budget:
                self._spent = spent
                self._tried.add(shapes)
                yield shapes

    def _value(self, expression: sympy.Basic, shapes: Sequence[Shape]) -> int:
        return int(self._constraints.value_at(expression, shapes))

    @functools.cached_property
    def _nodes(self) -> list[fx.Node]:
        graphs = [module.graph for module in self._traced.modules() if isinstance(module, fx.GraphModule)]
        return [node for graph in graphs for node in graph.nodes if node.op not in ("get_attr", "output")]

    @functools.cached_property
    def _tensor_bytes(self) -> set[sympy.Basic]:
        tensors = tensors_in([node.meta.get("val") for node in self._nodes])
        sizes = {self._product(tensor.shape) * tensor.itemsize for tensor in tensors}
        return {size for size in sizes if size.free_symbols}

    @functools.cached_property
    def _work(self) -> sympy.Basic:
        return sympy.Add(*(_work_of(node, self._product) for node in self._nodes))

    def _product(self, sizes: Sequence[Any]) -> sympy.Expr:
        """The product of `sizes`, without those that depend on data."""
        places = self._constraints.places.keys()
        return sympy.Mul(*(size for size in map(expression_of, sizes) if size.free_symbols <= places))


def _work_of(node: fx.Node, product: Callable[[Sequence[Any]], sympy.Expr]) -> Any:
    """Estimates the cost of `node` in the evaluator, in multiply-adds."""
    if not (results := tensors_in(node.meta.get("val"))):
        return 0
    given: Any = with_values(node.kwargs, lambda source: source.meta.get("val"))
    elements, steps, depth = product(results[0].shape), sympy.Integer(1), sympy.Integer(0)
    if node.target in (acc_ops.linear, *CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS):
        depth = product(given["weight"].shape[1:])
    elif node.target is acc_ops.matmul:
        depth = product(given["input"].shape[-1:])
    elif node.target is acc_ops.einsum:
        depth = max((n for x in tensors_in(given) for n in x.shape if isinstance(n, int)), default=1)
    elif node.target is acc_ops.scaled_dot_product_attention:
        depth = 4 * product(given["key"].shape[-2:-1])
    elif node.target in RECURRENT:
        length = results[0].shape[1 if given.get("batch_first") else 0]
        steps, depth = 8 * product([length]), 8 * product(results[0].shape[-1:])
    elif node.target in (acc_ops.sort, acc_ops.topk):
        elements, depth = product(given["input"].shape), 20 * _ELEMENT
    return elements * (depth + _ELEMENT) + steps * _STEP

"""Checks whether a trace is also valid at sizes 0 and 1.

Export assumes that dynamic sizes are at least 2, and records no guard where that decides a branch or a `squeeze()`.
Tracing assumes the same of derived sizes, such as `n - 1`. The graph is therefore compared with the model at those
sizes.
"""

import contextlib
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
from torch import fx

from fx2trt.core.specs import Shape
from fx2trt.core.tolerance import TOLERANCES, layout_difference, relative_error
from fx2trt.tracer.eager.example import Example, eager_reference, run_at
from fx2trt.tracer.eager.matmul_reuse import reuse_matmuls
from fx2trt.tracer.export.interception import force_branch
from fx2trt.tracer.group_testing import FEW, failing_sets
from fx2trt.tracer.ir.control_flow import Conditional, is_true
from fx2trt.tracer.ir.graph_utils import lowest_precision, random_outputs, tensors_in
from fx2trt.tracer.ir.guards import Guard, ShapeConstraints, Sizes
from fx2trt.tracer.ir.module import AccModule
from fx2trt.tracer.path_probing import Reference, leaves_path, outputs_on_path
from fx2trt.tracer.torch_compat.size_ranges import MAX_SEARCH_STEPS, compiled

_MAX_PROBES = 32
_FAILS = "it fails in plain PyTorch"


def guard_small_sizes(example: Example, module: AccModule) -> None:
    """Adds guards to `module.sizes` that exclude the sizes 0 and 1 wherever the graph mismatches the model."""
    _lift_assumptions(example, module)
    constraints = module.sizes
    passed: list[Sizes] = []
    failed: list[tuple[Sizes, Sizes, str]] = []
    options = {symbol: range(low, 2) for symbol, (low, _) in constraints.ranges.items() if low < 2}
    cleared, suspected = _probe_in_groups(example, module, options) if len(options) > FEW else ([], [])
    for change in itertools.chain(_small_sizes(options, cleared), suspected):
        if (sizes := _sizes_with(constraints, change)) is None:
            continue
        violated = list(constraints.failed_guards(sizes))
        if reason := _mismatch_at(example, module, constraints.shapes_at(sizes)):
            failed.append((change, sizes, reason))
        else:
            passed.append(change)
            constraints.guards = [
                _also_allowing(guard, change) if guard in violated else guard for guard in constraints.guards
            ]

    for change, sizes, reason in failed:
        if not constraints.first_failed_guard(sizes):
            # A size may fail alone but pass in combination, as when two lengths must be equal.
            differs = [sympy.Ne(symbol, size, evaluate=False) for symbol, size in change.items()]
            others = [other.items() - change.items() for other in passed if change.items() <= other.items()]
            exceptions = [_sizes_equal(dict(other)) for other in others if not any(fewer < other for fewer in others)]
            constraints.guards.append(Guard(sympy.Or(*differs, *exceptions), reason=f", because otherwise {reason}"))


def shapes_without(restrictions: Collection[sympy.Basic], constraints: ShapeConstraints) -> list[list[Shape]]:
    """Shapes at which a guard among `restrictions` is false and all other guards hold, if one size can get there."""
    for guard in constraints.guards:
        if guard.condition in restrictions and len(guard.condition.free_symbols) == 1:
            (symbol,) = guard.condition.free_symbols
            low, high = constraints.ranges[symbol]
            for size in range(max(low, 2), high + 1)[:MAX_SEARCH_STEPS]:
                sizes = {**constraints.traced, symbol: size}
                failed = {each.condition for each in constraints.failed_guards(sizes)}
                if guard.condition in failed and failed.issubset(restrictions):
                    return [constraints.shapes_at(sizes)]
    return []


def move_to_example(example: Example, module: AccModule) -> bool:
    """Makes the probes of a trace at other sizes start from the example. Returns whether the trace is valid there."""
    constraints, shapes = module.sizes, [tuple(tensor.shape) for tensor in example.tensors]
    sizes = constraints.sizes_of(shapes)
    if _is_only_assumed_away(constraints, raised := {symbol: max(size, 2) for symbol, size in sizes.items()}):
        constraints.traced = raised
    is_allowed = constraints.shapes_at(sizes) == shapes and _is_only_assumed_away(constraints, sizes)
    return is_allowed and not _mismatch_at(example, module, shapes)


def _mismatch_at(
    example: Example, module: AccModule, shapes: Sequence[Sequence[int]], *, needs_values: bool = False
) -> str | None:
    """How the model differs from its graph for inputs of `shapes`, or None if they agree.

    With `needs_values`, a result that is empty or not finite counts as a difference, since it could hide one.
    """
    reference = outputs_on_path if leaves_path(example, module, shapes) else _outputs_in_eager
    with reuse_matmuls(example.model) if reference is _outputs_in_eager else contextlib.nullcontext():
        reason = _mismatch(module, reference(example, module, shapes), needs_values)
    # Other data may take either branch of a `torch.cond`. One in which the model itself fails is ignored.
    for branch in (True, False) if not reason and any(isinstance(x, Conditional) for x in module.modules()) else ():
        with force_branch(branch):
            if (other := _mismatch(module, reference(example, module, shapes), needs_values)) not in (None, _FAILS):
                return other
    return reason


def _lift_assumptions(example: Example, module: AccModule) -> None:
    """Removes each assumption about a derived size if the graph matches the model at sizes that violate it."""
    constraints = module.sizes
    lifted: set[Guard] = set()
    outcomes: dict[frozenset[tuple[Guard, int]], str | None] = {}
    assumed = [guard for guard in constraints.guards if guard.is_assumed]
    for guard in sorted(assumed, key=lambda guard: len(guard.condition.free_symbols)):
        if guard in lifted and len(guard.condition.free_symbols) > 1:
            continue
        for shapes in _violating_shapes(constraints, guard):
            failing = constraints.failed_guards(constraints.sizes_of(shapes))
            case = frozenset((each, constraints.value_at(each.condition.lhs, shapes)) for each in failing)
            if case not in outcomes:
                is_affordable = len(outcomes) < _MAX_PROBES
                outcomes[case] = _mismatch_at(example, module, shapes) if is_affordable else "it is not tested"
            if outcomes[case] is None:
                lifted |= {each for each, _ in case}

    constraints.guards = [guard for guard in constraints.guards if guard not in lifted]
    for case, reason in outcomes.items():
        if reason and all(guard in lifted for guard, _ in case):
            differs = (_differs(guard.condition.lhs, value) for guard, value in case)
            constraints.guards.append(Guard(sympy.Or(*differs), reason=f", because otherwise {reason}"))


def _differs(size: sympy.Expr, value: int) -> sympy.Basic:
    return sympy.Ge(size, 0, evaluate=False) if value < 0 else sympy.Ne(size, value, evaluate=False)


def _violating_shapes(constraints: ShapeConstraints, guard: Guard) -> list[list[Shape]]:
    """Shapes near the traced ones that only assumptions exclude: one each at which `guard`'s size is 1, 0 or less."""
    symbols = tuple(symbol for symbol in constraints.places if symbol in guard.condition.free_symbols)
    start = [constraints.traced[symbol] for symbol in symbols]
    spans = [_from_two(constraints, symbol) for symbol in symbols]
    alone = (
        (*start[:axis], size, *start[axis + 1 :])
        for axis, span in enumerate(spans)
        for size in _nearest_first(span, start[axis])
    )
    ends = ([*span[:6], *span[-1:], size] for span, size in zip(spans, start, strict=True))
    together = itertools.product(*ends)
    holds, size_at = compiled(guard.condition, symbols), compiled(guard.condition.lhs, symbols)
    found: dict[int, list[Shape]] = {}
    for point in itertools.chain(alone, itertools.islice(together, MAX_SEARCH_STEPS)):
        with contextlib.suppress(ZeroDivisionError):
            if not holds(*point) and (value := max(size_at(*point), -1)) not in found:
                sizes = {**constraints.traced, **dict(zip(symbols, point, strict=True))}
                if _is_only_assumed_away(constraints, sizes):
                    found[value] = constraints.shapes_at(sizes)
    return list(found.values())


def _is_only_assumed_away(constraints: ShapeConstraints, sizes: Sizes) -> bool:
    is_allowed = all(guard.is_assumed for guard in constraints.failed_guards(sizes))
    return is_allowed and min(itertools.chain(*constraints.shapes_at(sizes))) >= 0


def _sizes_with(constraints: ShapeConstraints, change: Sizes) -> Sizes | None:
    """The traced sizes with `change`. If a guard ties one more size to those, as a mask to its tokens, it follows."""

    def obstacles(sizes: Sizes) -> list[Guard]:
        return [guard for guard in constraints.failed_guards(sizes) if not _excludes_only_one(guard)]

    start = {**constraints.traced, **change}
    named = [guard.condition.free_symbols for guard in obstacles(start)]
    tied = (symbol for symbol in constraints.places if symbol not in change and all(symbol in x for x in named))
    moved = (
        {**start, symbol: size}
        for symbol in tied
        for size in _nearest_first(_from_two(constraints, symbol), start[symbol])
    )
    sizes = next(itertools.filterfalse(obstacles, itertools.chain([start], moved)), None)
    return sizes if sizes and min(itertools.chain(*constraints.shapes_at(sizes))) >= 0 else None


def _nearest_first(sizes: range, origin: int) -> list[int]:
    return sorted(sizes, key=lambda size: abs(size - origin))


def _from_two(constraints: ShapeConstraints, symbol: sympy.Symbol) -> range:
    low, high = constraints.ranges[symbol]
    return range(max(low, 2), high + 1)[:MAX_SEARCH_STEPS]


def _excludes_only_one(guard: Guard) -> bool:
    """Whether `guard` just repeats export's `size != 1` assumption for a derived size, such as half of two batches."""
    parts = sympy.Or.make_args(guard.condition)
    return guard.is_assumed or any(isinstance(part, sympy.Ne) and 1 in part.args for part in parts)


def _also_allowing(guard: Guard, sizes: Sizes) -> Guard:
    return replace(guard, condition=sympy.Or(guard.condition, _sizes_equal(sizes)))


def _sizes_equal(sizes: Sizes) -> sympy.Basic:
    return sympy.And(*(sympy.Eq(symbol, size, evaluate=False) for symbol, size in sizes.items()))


def _probe_in_groups(
    example: Example, module: AccModule, options: Mapping[sympy.Symbol, range]
) -> tuple[list[sympy.Symbol], list[Sizes]]:
    """Probes many sizes at once. Returns those that need no probe of their own, and the combinations that fail."""
    constraints = module.sizes
    guarded = {symbol for guard in constraints.guards for symbol in guard.condition.free_symbols}
    symbols = [symbol for symbol in options if symbol not in constraints.compared]
    symbols = [x for x in symbols if x not in guarded or all(_is_allowed(constraints, {x: n}) for n in options[x])]

    def fails(size: int, group: Sequence[sympy.Symbol]) -> bool:
        change = dict.fromkeys(group, size)
        shapes = constraints.shapes_at({**constraints.traced, **change})
        # One size may make a result NaN or empty, as the variance of one row does, whatever the others do to it.
        return not _is_allowed(constraints, change) or bool(_mismatch_at(example, module, shapes, needs_values=True))

    failing: list[Sizes] = []
    for size in (0, 1):
        found = failing_sets([symbol for symbol in symbols if size in options[symbol]], functools.partial(fails, size))
        if found is None:
            return [], []
        failing += [dict.fromkeys(group, size) for group in found]
    cleared = [symbol for symbol in symbols if not any(symbol in change for change in failing)]
    return cleared, [change for change in failing if len(change) > 1]


def _is_allowed(constraints: ShapeConstraints, change: Sizes) -> bool:
    sizes = {**constraints.traced, **change}
    return not constraints.first_failed_guard(sizes) and min(itertools.chain(*constraints.shapes_at(sizes))) >= 0


def _small_sizes(options: Mapping[sympy.Symbol, range], cleared: Collection[sympy.Symbol]) -> Iterator[Sizes]:
    """Yields the probes: each size that is not `cleared` alone, then some combinations, and all at their minimum."""
    skipped = set(cleared)
    rest = [symbol for symbol in options if symbol not in skipped]
    changes = (
        dict(zip(symbols, sizes, strict=True))
        for count in range(1, len(rest) + 1)
        for symbols in itertools.combinations(rest, count)
        for sizes in itertools.product(*(options[symbol] for symbol in symbols))
    )
    yield from itertools.islice(changes, max(_MAX_PROBES, 2 * len(rest)))
    if skipped or any(changes):
        yield {symbol: sizes[0] for symbol, sizes in options.items()}


def _outputs_in_eager(example: Example, module: AccModule, shapes: Sequence[Sequence[int]]) -> Reference:
    outcome = run_at(example, shapes, copy_parameters=bool(module.signature.state))
    return None if outcome is None else (outcome[0], outcome[1].flat_outputs(module.signature))


def _mismatch(module: AccModule, outcome: Reference, needs_values: bool) -> str | None:
    if outcome is None:
        return _FAILS
    tensors, expected = outcome
    if expected is None:
        return "its result has a different structure"
    if needs_values and not all(x.numel() and x.isfinite().all() for x in tensors_in(expected)):
        return "its result is empty or not finite"
    try:
        with eager_reference(tensors, module):
            watcher = _SizeWatcher(module)
            actual = module.signature.call_unchecked(watcher.run, [*tensors, *module.state])
    except Exception:  # The model ran at these shapes, so any failure of the graph is a mismatch.
        return "it computes something else"
    tolerance = TOLERANCES[lowest_precision(module.graph)]
    for output, reference, is_random in zip(actual, expected, random_outputs(module.graph), strict=True):
        if layout_difference(output, reference) or not (is_random or relative_error(output, reference) <= tolerance):
            return "it computes something else"
    for node in watcher.mismatches:
        node.meta["may_be_smaller"] = True
    return None


class _SizeWatcher(fx.Interpreter):
    """Finds nodes with a size that was traced as static but is smaller at run time, as in `x[:2]`."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.mismatches: list[fx.Node] = []

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(module := self.fetch_attr(target), Conditional):
            return super().call_module(target, args, kwargs)
        inner = _SizeWatcher(module.if_true if is_true(args[0]) else module.if_false)
        inner.mismatches = self.mismatches
        return inner.run(*args[1:])

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        for real, traced in zip(tensors_in(value), tensors_in(n.meta.get("val")), strict=False):
            if any(isinstance(size, int) and size != seen for size, seen in zip(traced.shape, real.shape, strict=True)):
                self.mismatches.append(n)
        return value

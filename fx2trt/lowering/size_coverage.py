"""Finds the requested sizes that no trace accepts, because the model takes another path at them."""

import contextlib
import functools
import itertools
import math
import operator
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy

from fx2trt.core.specs import InputTensorSpec, Shape, count_profiles, within
from fx2trt.tracer.group_testing import FEW
from fx2trt.tracer.ir.guards import ShapeConstraints, size_range

Shapes = tuple[Shape, ...]
Axis = tuple[int, int]
"""The position of a flat input, and one of its dimensions."""

_MAX_POINTS = 4096
"""Up to this many combinations of sizes are all tried. Beyond it, each size is varied alone, and some together."""
_SEEDED_POINTS = 512
_MAX_RUNS_SHOWN = 12


def fits(shapes: Sequence[Shape], specs: Sequence[InputTensorSpec]) -> bool:
    """Whether an optimization profile of `specs` contains `shapes`."""
    profiles = range(count_profiles(specs) or 1)
    return any(all(within(x, spec.range_in(at)) for x, spec in zip(shapes, specs, strict=True)) for at in profiles)


def static_axes(specs: Sequence[InputTensorSpec], requested: Sequence[InputTensorSpec]) -> list[Axis]:
    """The axes that are static in `specs`, although they are dynamic in `requested`."""
    return [
        (index, axis)
        for index, (spec, wanted) in enumerate(zip(specs, requested, strict=True))
        for axis, size in enumerate(spec.shape)
        if size != -1 and len(set(size_range(wanted, axis))) > 1
    ]


class SizeSpace:
    """The shapes of `specs` whose sizes have the same relations as in `first`, such as a common batch size."""

    def __init__(self, first: ShapeConstraints, specs: Sequence[InputTensorSpec], calls: Sequence[Shapes]) -> None:
        """`calls` has the shapes that `first` was traced on, and then those of the given calls."""
        self._first, self._specs, example = first, specs, calls[0]
        self._relations = _relations_kept(specs, calls)
        self._axes: dict[Any, list[Axis]] = {symbol: [place] for symbol, place in first.places.items()}
        repeats = Counter[Any]()
        for index, axis in static_axes(first.specs, specs):
            # The trace can't say which of its static sizes are equal, so those that look alike vary together.
            key = example[index][axis], size_range(specs[index], axis)
            repeats[index, key] += 1
            self._axes.setdefault((key, repeats[index, key]), []).append((index, axis))
        self._ranges = {name: size_range(specs[index], axis) for name, [(index, axis), *_] in self._axes.items()}
        self._start = {name: example[index][axis] for name, [(index, axis), *_] in self._axes.items()}

    def gaps(self, traces: Sequence[ShapeConstraints], is_accepted: Callable[[Shapes], bool]) -> list[list[Shapes]]:
        """The shapes that are not accepted, in groups that `traces` can't tell apart, each nearest first."""
        fixed = sorted({axis for trace in traces for axis in static_axes(trace.specs, self._specs)})
        groups: defaultdict[tuple[Any, ...], list[Shapes]] = defaultdict(list)
        for shapes in self._shapes:
            if not is_accepted(shapes):
                failed = [_failed_conditions(trace, shapes) for trace in traces]
                small = [size for shape in shapes for size in shape if size < 2]
                groups[(*failed, *(shapes[index][axis] for index, axis in fixed), *small, len(small))].append(shapes)
        # Sizes above 1 come first, since their traces are dynamic and may cover other groups.
        return [groups[key] for key in sorted(groups, key=lambda key: key[-1])]

    @functools.cached_property
    def _shapes(self) -> list[Shapes]:
        points = sorted(self._points(), key=lambda sizes: sum(abs(sizes[x] - self._start[x]) for x in sizes))
        found = list(filter(None, map(self._shapes_at, points)))
        if self._first.model_equates_sizes:
            found += [other for shapes in (*found[:1], *found[-1:]) for other in self._made_unequal(shapes)]
        found = [shapes for each in found for shapes in (each, self._as_in_calls(each))]
        return [x for x in dict.fromkeys(found) if fits(x, self._specs) and self._is_plausible(x)]

    def _as_in_calls(self, shapes: Shapes) -> Shapes:
        changed = [list(shape) for shape in shapes]
        for (index, axis), terms in self._relations.items():
            changed[index][axis] = sum(changed[other][at] for other, at in terms)
        return tuple(map(tuple, changed))

    def _is_plausible(self, shapes: Shapes) -> bool:
        """A model often runs on a mask of the wrong size, or broadcasts an input, but no caller means it to."""
        for (index, axis), terms in self._relations.items():
            size, total = shapes[index][axis], sum(shapes[other][at] for other, at in terms)
            are_floats = all(self._specs[x].dtype.is_floating_point for x in (index, *dict(terms)))
            if size != total and (min(size, total) < 2 or not are_floats):
                return False
        return True

    def _made_unequal(self, shapes: Shapes) -> Iterator[Shapes]:
        """Changes a size that the trace has found equal to another, in one input or in all that have it there."""
        derived = [(i, axis, size) for i, axis, size in self._first.axes() if size.free_symbols]
        if len(derived) > FEW:  # No more than a few of these shapes are ever run.
            counts = Counter(size for _, _, size in derived)
            derived_only = [each for each in derived if counts[each[2]] > 1 or not each[2].is_Symbol]
            chosen = derived_only[:: len(derived_only) // FEW + 1]
        else:
            chosen = derived
        for index, axis, size in chosen:
            same = {other for other, at, expression in derived if (at, expression) == (axis, size)}
            now, (low, high) = shapes[index][axis], size_range(self._specs[index], axis)
            for changed, new in itertools.product(({index}, same), (now + 1, now - 1, high, low)):
                if new > 1:
                    yield tuple((*x[:axis], new, *x[axis + 1 :]) if i in changed else x for i, x in enumerate(shapes))

    def _shapes_at(self, sizes: dict[Any, int]) -> Shapes | None:
        with contextlib.suppress(ZeroDivisionError):
            shapes = [list(shape) for shape in self._first.shapes_at(sizes)]
            for name, axes in self._axes.items():
                for index, axis in axes:
                    shapes[index][axis] = sizes[name]
            return tuple(map(tuple, shapes))
        return None

    def _points(self) -> Iterator[dict[Any, int]]:
        spans = {name: range(low, high + 1) for name, (low, high) in self._ranges.items()}
        if math.prod(map(len, spans.values())) <= _MAX_POINTS:
            yield from (dict(zip(spans, sizes, strict=True)) for sizes in itertools.product(*spans.values()))
            return
        named = {abs(int(x)) for guard in self._first.guards for x in guard.condition.atoms(sympy.Integer)}
        anchors = [self._start]
        for profile, corner in itertools.product(range(count_profiles(self._specs)), (0, 2)):
            ranges = [spec.range_in(profile) for spec in self._specs]
            anchors.append({name: ranges[index][corner][axis] for name, [(index, axis), *_] in self._axes.items()})
        count, generator = max(_MAX_POINTS // (len(anchors) * len(spans)) // 2, 2), random.Random(0)
        alone = spans
        if len(spans) > FEW:  # Sizes that the trace has no condition on are left to the seeded points.
            free = self._first.places.keys() - {x for guard in self._first.guards for x in guard.condition.free_symbols}
            alone = {name: span for name, span in spans.items() if name not in free}
        for anchor, (name, span) in itertools.product(anchors, alone.items()):
            near = [size + step for size in (*named, *anchor.values()) for step in (-1, 0, 1)]
            sizes = {*span[:count], *span[:: len(span) // count | 1], *filter(span.__contains__, near)}
            yield from ({**anchor, name: size} for size in sorted(sizes))
        for _ in range(_SEEDED_POINTS):
            yield {name: generator.choice([span[0], *generator.choices(span, k=3)]) for name, span in spans.items()}

    def describe(self, lost: Sequence[Shapes], is_accepted: Callable[[Shapes], bool]) -> list[str]:
        """Says which sizes are lost: by value if one size decides it, and otherwise by the condition that they fail."""
        lines: dict[str, str] = {}
        for shapes in lost:
            guard = self._first.first_failed_guard(self._first.sizes_of(shapes))
            symbols = guard.condition.free_symbols if guard else set()
            where = f"the shapes {list(shapes)}"
            if len(symbols) == 1 or (len(self._axes) == 1 and not self._first.model_equates_sizes):
                name = next(iter(symbols or self._axes))
                where = f"{self._first.name(*self._axes[name][0])} = {self._lost_values(name, shapes, is_accepted)}"
            elif guard:
                where = f"sizes at which {self._first.show(guard.condition)} is false"
            reason = self._first.explain(guard) if guard else self._first.rejection_reason(shapes)
            lines.setdefault(where, f"{where}: {reason}" if reason else where)
        return list(lines.values())

    def _lost_values(self, name: Any, shapes: Shapes, is_accepted: Callable[[Shapes], bool]) -> str:
        point = {name: shapes[index][axis] for name, [(index, axis), *_] in self._axes.items()}
        point = min(({**self._start, name: point[name]}, point), key=lambda sizes: self._is_kept(sizes, is_accepted))
        (low, high), runs = self._ranges[name], []
        span = range(low, min(high, low + 16 * _MAX_POINTS) + 1)
        for is_kept, sizes in itertools.groupby(span, lambda size: self._is_kept({**point, name: size}, is_accepted)):
            first, *rest = sizes
            runs += [] if is_kept else [f"{first} to {rest[-1]}" if rest else f"{first}"]
            if len(runs) == _MAX_RUNS_SHOWN:
                break
        return ", ".join(runs or [str(point[name])]) + " and so on" * (len(runs) == _MAX_RUNS_SHOWN or high > span[-1])

    def _is_kept(self, sizes: dict[Any, int], is_accepted: Callable[[Shapes], bool]) -> bool:
        shapes = self._shapes_at(sizes)
        return shapes is None or not fits(shapes, self._specs) or is_accepted(shapes)


def _relations_kept(specs: Sequence[InputTensorSpec], calls: Sequence[Shapes]) -> dict[Axis, tuple[Axis, ...]]:
    """For an axis, the axes of other inputs that it equals or is the sum of in all `calls`, as with a mask."""
    spans = {(i, axis): size_range(spec, axis) for i, spec in enumerate(specs) for axis in range(len(spec.shape))}
    free: dict[Axis, tuple[int, ...]] = {}
    found: dict[Axis, tuple[Axis, ...]] = {}
    for (index, axis), span in spans.items():
        if span[0] < span[1]:
            sizes = tuple(shapes[index][axis] for shapes in calls)
            twins = (x for x in free if x[0] != index and (spans[x], free[x]) == (span, sizes))
            if twin := min(twins, key=lambda x: x[1] != axis, default=None):
                found[index, axis] = (twin,)
            else:
                free[index, axis] = sizes
    by_sizes = {sizes: axis for axis, sizes in free.items()}
    sums: dict[Axis, tuple[Axis, ...]] = {}
    for total, first in itertools.permutations(free, 2):
        second = by_sizes.get(tuple(map(operator.sub, free[total], free[first])))
        if second and len({total[0], first[0], second[0]}) == 3 and not specs[total[0]].dtype.is_floating_point:
            sums[total] = first, second
    return {**sums, **found}


def _failed_conditions(trace: ShapeConstraints, shapes: Shapes) -> tuple[Any, ...]:
    """Identifies the guards that `shapes` violate, and the axes that lack the size which the trace derives for them."""
    sizes = trace.sizes_of(shapes)
    implied = trace.shapes_at(sizes) if trace.model_equates_sizes else shapes
    unequal = [(index, axis) for index, axis, _ in trace.axes() if shapes[index][axis] != implied[index][axis]]
    return *map(id, trace.failed_guards(sizes)), *unequal

"""Shape guards: the conditions on input sizes under which a trace is valid."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import sympy
import torch

from fx2trt.core.origin import Origin
from fx2trt.core.specs import InputTensorSpec, Shape, ShapeRange, count_profiles, within
from fx2trt.errors import ProfileClampedWarning, UnsupportedError, warn
from fx2trt.tracer.ir.origin import origin_of_summary
from fx2trt.tracer.torch_compat import api
from fx2trt.tracer.torch_compat.api import ShapeEnv, as_python, expression_of
from fx2trt.tracer.torch_compat.size_ranges import MAX_SEARCH_STEPS, always_holds, compiled

Sizes = dict[sympy.Symbol, int]


@dataclass(frozen=True)
class Guard:
    condition: sympy.Basic
    origin: Origin = field(default_factory=Origin, compare=False)
    reason: str = field(default="", compare=False)
    is_assumed: bool = field(default=False, compare=False)
    """Whether it only assumes that a derived size is not 0 or 1, so that size probing may lift it."""


class StaticSizeError(UnsupportedError):
    """A trace holds only if some dynamic sizes are static. `axes` has the flat input and the dimension of each."""

    def __init__(self, message: str, axes: Sequence[tuple[int, int]] = ()) -> None:
        super().__init__(message)
        self.axes = axes


class StoppedEarly(StaticSizeError):
    """The export ended at the first such size, so `axes` lacks those that the rest of the model would specialize."""


class ShapeConstraints:
    """Holds each input's symbolic shape in terms of a few free sizes, and the guards on those sizes."""

    model_equates_sizes = False
    """Whether the model's own code found two sizes equal, so that it may have another branch for unequal ones."""
    compared: Collection[sympy.Basic] = ()
    """The free sizes that the model's own code has tested, so that it may have a branch for 0 or 1."""
    aliases: Mapping[sympy.Symbol, sympy.Basic] = MappingProxyType({})
    """For each data-dependent size that a rule has named again, the name that export gave it."""

    def __init__(self, paths: Sequence[str], inputs: Sequence[torch.Tensor], specs: Sequence[InputTensorSpec]) -> None:
        self.paths = list(paths)
        self.specs = list(specs)
        self.shapes = [[expression_of(size) for size in tensor.shape] for tensor in inputs]
        self.guards: list[Guard] = []
        self.places: dict[sympy.Symbol, tuple[int, int]] = {}
        """For each free size, the first input and axis that has it."""
        self.traced: Sizes = {}
        for index, axis, size in self.axes():
            if size.is_Symbol and size not in self.places:
                self.places[size] = index, axis
                self.traced[size] = api.hint_of(inputs[index].shape[axis])
        for index, axis, size in self.axes():
            if not size.free_symbols <= self.places.keys():
                raise UnsupportedError(f"{self.name(index, axis)} is {size}, which no input's size determines.")
        self.ranges = {symbol: size_range(specs[index], axis) for symbol, (index, axis) in self.places.items()}

    def axes(self) -> Iterator[tuple[int, int, sympy.Expr]]:
        return ((index, axis, size) for index, shape in enumerate(self.shapes) for axis, size in enumerate(shape))

    def canonical(self, number: Any) -> sympy.Basic:
        """The expression of a traced number, in which each data-dependent size has only one name."""
        expression = expression_of(number)
        return expression.xreplace(self.aliases) if self.aliases else expression

    def add_aliases(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        """Takes each data-dependent number of a rule's result, with the same number in the result that export saw."""
        self.aliases = {}
        for own, exported in reversed(pairs):  # An outer rule comes after the inner ones whose results it renames.
            symbol, target = expression_of(own), self.canonical(exported)
            if symbol.is_Symbol and symbol not in (*self.places, *target.free_symbols):
                renamed = {old: new.xreplace({symbol: target}) for old, new in self.aliases.items()}
                self.aliases = {symbol: target, **renamed}

    def name(self, index: int, axis: int) -> str:
        return f"{self.paths[index]}.shape[{axis}]"

    def reject_specialized_sizes(self, shape_env: ShapeEnv) -> None:
        """Raises if the model specializes a dimension that the specs declare dynamic."""
        fixed = [(i, axis) for i, axis, size in self.axes() if size.is_number and self._is_dynamic(i, axis)]
        for index, axis in fixed[:1]:
            size, (low, high) = int(self.shapes[index][axis]), size_range(self.specs[index], axis)
            where = origin_of_summary(api.specialization_frame(shape_env, size)).cite()
            raise StaticSizeError(
                f"{self.name(index, axis)} should range from {low} to {high}, but the model's code or weights fix it "
                f"at {size}. Make it static with input_specs, or keep the model from using it as a Python int, as "
                f"range() does.{where}",
                fixed,
            )

    def _is_dynamic(self, index: int, axis: int) -> bool:
        low, high = size_range(self.specs[index], axis)
        return low < high

    def reject_example(self, shapes: Sequence[Shape]) -> None:
        """Raises if the trace excludes the example's `shapes`, as it can if their sizes were raised to 2 for export."""
        if rejection := self.rejection_reason(shapes):
            small = [(i, axis) for i, axis, _ in self.axes() if shapes[i][axis] < 2 and self._is_dynamic(i, axis)]
            guard = self.first_failed_guard(self.sizes_of(shapes))
            named = [
                (i, x) for i, x in small if guard and self.shapes[i][x].free_symbols & guard.condition.free_symbols
            ]
            raise StaticSizeError(
                f"One graph can't support both the example inputs and larger ones: {rejection}. "
                "Lower the model for these sizes separately.",
                named or small,
            )

    def add_assumptions(self, shape_env: ShapeEnv) -> None:
        """Adds the guards from `shape_env`. Export's assumption that no size is 0 or 1 is left to size probing.

        So are the ranges that torch infers with it, such as `mask >= 4` from `mask >= past + new`.
        """
        found = [Guard(condition, origin_of_summary(frame)) for condition, frame in api.assumptions(shape_env)]
        for guard in dict.fromkeys(found):
            symbols = guard.condition.free_symbols
            is_about_inputs = symbols and symbols <= self.places.keys()
            if is_about_inputs and not always_holds(guard.condition, self.ranges):
                self.guards.append(guard)

    def add_assumed(self, shape_env: ShapeEnv, assumptions: Mapping[sympy.Basic, object]) -> None:
        """Adds the assumptions that derived sizes are not 0 or 1, unless they follow from export's or from a guard."""
        from_two = {symbol: (max(low, 2), max(high, 2)) for symbol, (low, high) in self.ranges.items()}
        for assumption, frame in assumptions.items():
            guard = Guard(api.with_replacements(shape_env, assumption), origin_of_summary(frame), is_assumed=True)
            symbols = guard.condition.free_symbols
            is_new = symbols and symbols <= self.places.keys() and guard not in self.guards
            if is_new and not (always_holds(guard.condition, from_two) or api.is_implied(shape_env, guard.condition)):
                self.guards.append(guard)

    def explain(self, guard: Guard) -> str:
        """The explanation for inputs that violate `guard`."""
        where = f" (see {guard.origin})" if str(guard.origin) else ""
        return f"the model was traced for sizes at which {self.show(guard.condition)}{guard.reason}{where}"

    def explain_derived_size(self, index: int, axis: int) -> str:
        """The explanation for an input whose size along `axis` does not match its formula in the free sizes."""
        size = self.show(self.shapes[index][axis])
        return f"the model was traced for sizes at which {self.name(index, axis)} == {size}"

    def show(self, expression: sympy.Basic) -> str:
        text = as_python(expression)
        for symbol in sorted(expression.free_symbols & self.places.keys(), key=lambda symbol: -len(str(symbol))):
            text = text.replace(str(symbol), self.name(*self.places[symbol]))
        return text

    def shapes_at(self, sizes: Sizes) -> list[Shape]:
        return [tuple(self._evaluate(size, sizes) for size in shape) for shape in self.shapes]

    def failed_guards(self, sizes: Sizes) -> Iterator[Guard]:
        for guard in self.guards:
            try:
                if not self._evaluate(guard.condition, sizes):
                    yield guard
            except ZeroDivisionError:
                yield guard

    def first_failed_guard(self, sizes: Sizes) -> Guard | None:
        return next(self.failed_guards(sizes), None)

    def _evaluate(self, expression: sympy.Basic, sizes: Sizes) -> Any:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            return sizes[expression]
        symbols = _symbols_in(expression)
        return compiled(expression, symbols)(*(sizes[symbol] for symbol in symbols))

    def value_at(self, expression: sympy.Basic, shapes: Sequence[Shape]) -> Any:
        """Evaluates an expression of the free sizes for inputs of `shapes`."""
        places = ((symbol, *self.places[symbol]) for symbol in _symbols_in(expression))
        return self._evaluate(expression, {symbol: shapes[index][axis] for symbol, index, axis in places})

    def sizes_of(self, shapes: Sequence[Shape]) -> Sizes:
        return {symbol: shapes[index][axis] for symbol, (index, axis) in self.places.items()}

    def rejection_reason(self, shapes: Sequence[Shape]) -> str | None:
        """Why the trace is not valid for inputs of `shapes`, or None if it is valid."""
        sizes = self.sizes_of(shapes)
        implied = self.shapes_at(sizes)
        for index, axis, _ in self.axes():
            if shapes[index][axis] != implied[index][axis]:
                return self.explain_derived_size(index, axis)
        guard = self.first_failed_guard(sizes)
        return self.explain(guard) if guard else None

    def fit(self, specs: Sequence[InputTensorSpec]) -> list[InputTensorSpec]:
        """Clamps the min, opt and max shapes of each optimization profile to valid ones, as the builder requires."""
        profiles = [self._fit_profile([spec.range_in(p) for spec in specs]) for p in range(count_profiles(specs))]
        return [
            spec._replace(shape_ranges=[ranges[index] for ranges in profiles]) if -1 in spec.shape else spec
            for index, spec in enumerate(specs)
        ]

    def nearest_valid(self, goal: Sizes, start: Sizes, ranges: Sequence[ShapeRange]) -> Sizes:
        """Sizes near `goal` that satisfy the guards and the profile `ranges`, as `start` must."""
        return _approach(goal, start, functools.partial(self._is_valid, ranges))

    def _is_valid(self, ranges: Sequence[ShapeRange], sizes: Sizes) -> bool:
        return not self.first_failed_guard(sizes) and all(map(within, self.shapes_at(sizes), ranges))

    def _fit_profile(self, ranges: Sequence[ShapeRange]) -> list[ShapeRange]:
        is_valid = functools.partial(self._is_valid, ranges)
        corners = [[tuple(bounds[corner]) for bounds in ranges] for corner in range(3)]
        low, opt, high = map(self.sizes_of, corners)
        nearby = (
            {**start, symbol: start[symbol] + step}
            for step in sorted(range(-64, 65), key=abs)
            for start in (opt, self.traced, low, high)
            for symbol in self.places
        )
        anchor = opt if is_valid(opt) else next(filter(is_valid, nearby), None)
        if anchor is None:
            raise UnsupportedError(
                f"The optimization profile around {corners[1]} has no valid shapes: "
                f"{self.rejection_reason(corners[1])}."
            )
        fitted = [self.shapes_at(_approach(goal, anchor, is_valid)) for goal in (low, anchor, high)]
        for corner, label in ((0, "smallest"), (2, "largest")):
            if fitted[corner] != corners[corner]:
                warn(
                    f"The {label} shapes of an optimization profile are {fitted[corner]} instead of {corners[corner]}: "
                    f"{self.rejection_reason(corners[corner])}.",
                    ProfileClampedWarning,
                )
        return list(zip(*fitted, strict=True))


def size_range(spec: InputTensorSpec, axis: int) -> tuple[int, int]:
    """The minimum and maximum size of `axis` over all optimization profiles."""
    ranges = [spec.range_in(profile) for profile in range(count_profiles([spec]) or 1)]
    return min(low[axis] for low, _, _ in ranges), max(high[axis] for _, _, high in ranges)


@functools.lru_cache(maxsize=4096)
def _symbols_in(expression: sympy.Basic) -> tuple[sympy.Symbol, ...]:
    return tuple(sorted(expression.free_symbols, key=str))


def _approach(goal: Sizes, start: Sizes, is_valid: Callable[[Sizes], bool]) -> Sizes:
    """Valid sizes near `goal`, reached from the valid `start` one size at a time."""
    if is_valid(goal):
        return goal
    sizes = dict(start)
    for symbol in [*goal, *goal]:  # Twice, since moving one size can make room for another.
        step = 1 if goal[symbol] < sizes[symbol] else -1
        first = sizes[symbol] - step * min(abs(goal[symbol] - sizes[symbol]), MAX_SEARCH_STEPS)
        sizes[symbol] = next(
            size for size in range(first, sizes[symbol] + step, step) if is_valid({**sizes, symbol: size})
        )
    return sizes


SizeRules = ShapeConstraints  # Pickles of earlier releases use this name.

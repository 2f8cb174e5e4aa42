"""Finds the properties of a call, other than its shapes and values, that the model depends on.

A trace takes one path through the model's Python code, which can observe a dict's order, whether a sequence is a list,
or whether two arguments are one tensor. The model runs in eager with each of these varied. Those that change its
results become conditions, which every call is checked against.
"""

import contextlib
import copy
import functools
import inspect
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import fx

from fx2trt.core import structure, updates
from fx2trt.core.conditions import KEYWORDS, Condition, identity_pattern, in_order_of, key_names
from fx2trt.core.signature import Signature
from fx2trt.core.specs import count_profiles, within
from fx2trt.core.structure import Attribute, Constant, Container, Slot, Structure
from fx2trt.core.tolerance import TOLERANCES, layout_difference, magnitude_of, relative_error
from fx2trt.errors import Fx2TrtError
from fx2trt.tracer.eager.example import Example
from fx2trt.tracer.eager.matmul_reuse import reuse_matmuls
from fx2trt.tracer.group_testing import culprits
from fx2trt.tracer.ir.branches import other_path
from fx2trt.tracer.ir.control_flow import Conditional
from fx2trt.tracer.ir.graph_utils import attribute_of, lowest_precision
from fx2trt.tracer.ir.module import AccModule
from fx2trt.tracer.state.data_flow import NeedsValues
from fx2trt.tracer.state.dry_runs import DryRuns

_SMALL_GROUP = 4
"""Up to this many inputs, every way in which they can be the same tensor is tried."""
_Ties = Mapping[int, int]
_Orders = Mapping[int, list[Any]]


@dataclass(frozen=True)
class _Variation:
    """How a call differs from the traced one."""

    orders: _Orders = field(default_factory=dict)
    retyped: Collection[int] = ()
    """The lists that are passed as tuples, and the reverse."""
    ties: _Ties | None = None
    """Maps an input to the one that is passed in its place. None stands for the ties of the trace."""
    shared: Mapping[int, int] = field(default_factory=dict)
    """Maps a container to an earlier one that is passed in its place."""
    constants: Mapping[int, Any] = field(default_factory=dict)
    converted: Mapping[int, Callable[[torch.Tensor], torch.Tensor]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Outcome:
    values: dict[str, Any]
    """The tensors and constants of the result, the arguments and the state after a call, by path."""
    keys: dict[str, list[Any]]
    """The keys of each container in the result, by path."""


def probe_calls(example: Example, module: AccModule, properties: Collection[str]) -> Signature | None:
    """Returns the signature of `module` with its conditions on calls. The model reads the tensor `properties`.

    If the example passes one tensor twice and that matters, it sets `example.ties` and returns None instead. The
    model must then be traced again.
    """
    if example.program or (isinstance(example.model, fx.GraphModule) and example.parameters.bare_count >= 0):
        return module.signature  # A graph has no Python branches left.
    prober = _Prober(example, module)
    identity = list(prober.identity_conditions())
    for _, group, allowed in identity if not example.ties else ():
        if (pattern := identity_pattern(example.given[index] for index in group)) not in allowed:
            example.ties = {**example.ties, **_ties(group, pattern)}
    if example.ties != prober.ties:
        return None
    conditions = (
        *identity,
        *prober.order_conditions(),
        *prober.type_conditions(),
        *prober.sharing_conditions(),
        *prober.constant_conditions(),
        *prober.tensor_conditions(properties),
    )
    return replace(module.signature, conditions=conditions, result_order=tuple(prober.result_order()))


class _Prober:
    def __init__(self, example: Example, module: AccModule) -> None:
        self._example, self._signature, self._specs = example, module.signature, module.sizes.specs
        self._module = module
        self._tolerance = TOLERANCES[lowest_precision(module.graph)]
        self._nodes = example.parameters.nodes
        self._reordered: list[tuple[_Orders, _Outcome]] = []
        self.ties = example.ties
        # A loop in a leaf module might never end on generated values.
        leaves = (attribute_of(node) for node in module.graph.find_nodes(op="call_module"))
        self._may_generate = all(isinstance(leaf, Conditional) for leaf in leaves)
        named = inspect.signature(example.model.forward).parameters
        keywords = [name for name in example.keywords_missing_from((), {}) if name not in named]
        self._keys: dict[int, list[Any]] = {KEYWORDS: keywords}
        for index, part in enumerate(self._nodes):
            if isinstance(part, Container) and not issubclass(part.type, list | tuple):
                self._keys[index] = list(part.children)

    def _call(self, variation: _Variation, tensors: Sequence[torch.Tensor]) -> tuple[Structure, list[Any]]:
        example, positions = self._example, itertools.count()
        tensors = [variation.converted.get(index, lambda x: x)(tensor) for index, tensor in enumerate(tensors)]
        ties = self.ties if variation.ties is None else variation.ties
        leaves = (tensors[ties.get(index, index)] for index in range(len(tensors)))

        built: dict[int, Any] = {}

        def build(part: Structure) -> Any:
            position = next(positions)
            if not isinstance(part, Container):
                return (
                    copy.copy(variation.constants[position])
                    if position in variation.constants
                    else structure.rebuild(part, leaves)
                )
            parts = {key: build(child) for key, child in part.children.items()}
            if position in variation.retyped:
                return (tuple if part.type is list else list)(parts.values())
            built[position] = part.assemble({key: parts[key] for key in variation.orders.get(position, parts)})
            return built[variation.shared.get(position, position)]

        values = {name: build(part) for name, part in example.parameters.arguments.items()}
        order = in_order_of(values, variation.orders.get(KEYWORDS, ()))
        found: list[Any] = []
        result = structure.flatten(example.invoke({name: values[name] for name in order}), "output", found)
        after = structure.flatten(values, "arguments", found)
        return Container("", tuple, {0: result, 1: after}), found

    def _run(self, tensors: Sequence[torch.Tensor], variation: _Variation) -> _Outcome | None:
        """Runs the model, and returns None if it fails."""
        varied = copy.copy(self._example)
        vars(varied)["call_once"] = functools.partial(self._call, variation)
        try:
            run = varied.run(tensors, copy_parameters=bool(self._signature.state))
        except Fx2TrtError:
            return None
        outputs = iter(run.outputs)
        terminals = structure.terminals(run.result)
        values: dict[str, Any] = {x.path: next(outputs) if isinstance(x, Slot) else x for x in terminals}
        values.update({f"state {name}": run.after.get(name) for name in self._signature.state})
        return _Outcome(values, {x.path: list(x.children) for x in updates.nodes([run.result]) if type(x) is Container})

    @functools.cached_property
    def _samples(self) -> list[list[torch.Tensor]]:
        """Inputs to probe with, the most revealing first. The example's may all be equal, which hides their order."""
        generator, given = torch.Generator().manual_seed(0), [tensor.detach() for tensor in self._example.tensors]
        if not self._may_generate:
            return [given]
        varied = [_varied(tensor, generator) for tensor in given]
        only_floats = [new if _is_inexact(new) else old for new, old in zip(varied, given, strict=True)]
        return [*(tensors for tensors in (varied, only_floats) if self._takes_traced_path(tensors)), given]

    def _takes_traced_path(self, tensors: Sequence[torch.Tensor]) -> bool:
        with contextlib.suppress(Exception):  # The model may reject generated values.
            return other_path(self._module, tensors) is None
        return False

    @functools.cached_property
    def _baselines(self) -> list[tuple[list[torch.Tensor], _Outcome]]:
        """The first sample that the model accepts, with its outcome. Random integers can coincide, so they get two."""
        accepted = ((tensors, run) for tensors in self._samples if (run := self._run(tensors, _Variation())))
        return list(itertools.islice(accepted, 1 if all(map(_is_inexact, self._example.tensors)) else 2))

    def _differs(self, tensors: Sequence[torch.Tensor], expected: _Outcome, actual: _Outcome) -> bool:
        if expected.values.keys() != actual.values.keys():
            return True
        paths = [path for path, value in expected.values.items() if not self._agree(actual.values[path], value)]
        again = self._run(tensors, _Variation()) if paths else None
        # A value that differs between two identical calls is random.
        return any(again is None or self._agree(again.values.get(path), expected.values[path]) for path in paths)

    def _agree(self, actual: Any, expected: Any) -> bool:
        if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
            values = [getattr(part, "value", None) for part in (actual, expected)]
            if all(isinstance(value, float) for value in values):
                return self._agree(*map(torch.tensor, values))
            return type(actual) is type(expected) and structure.same_structure(actual, expected)
        if actual.layout != torch.strided or expected.layout != torch.strided:
            actual, expected = actual.to_dense(), expected.to_dense()
        actual, expected = actual.detach(), expected.detach()
        return not layout_difference(actual, expected) and relative_error(actual, expected) <= self._tolerance

    def _matters(self, variation: _Variation, *, may_fail: bool = False) -> bool:
        for tensors, expected in self._baselines:
            actual = self._run(tensors, variation)
            if self._differs(tensors, expected, actual) if actual else not may_fail:
                return True
            if actual and variation.orders:
                self._reordered.append((variation.orders, actual))
        return False

    def order_conditions(self) -> Iterator[Condition]:
        keys = {place: each for place, each in self._keys.items() if len(each) > 1}
        # Reordering two dicts alike hides a `zip` of their values. Each gets a number, and each bit selects a subset,
        # so any two are reordered separately. Objects share one number, since a cache has an object for each layer.
        dicts = [place for place, each in keys.items() if not isinstance(each[0], Attribute)]
        numbers = dict.fromkeys(keys, len(dicts) + 1) | {place: index + 1 for index, place in enumerate(dicts)}
        for bit in range(max(numbers.values(), default=0).bit_length()):
            chosen = {place: each for place, each in keys.items() if numbers[place] >> bit & 1}
            if self._order_matters(chosen):
                found = culprits(list(chosen), lambda places: self._order_matters({x: keys[x] for x in places}))
                for place in found or chosen:
                    yield "order", place, tuple(key_names(self._ordered_keys(place, keys.pop(place))))

    def _order_matters(self, keys: _Orders) -> bool:
        tried = [keys]
        for permute in (lambda x: x[::-1], lambda x: [*x[1:], x[0]], lambda x: [x[1], x[0], *x[2:]]):
            if (orders := {place: permute(each) for place, each in keys.items()}) not in tried:
                tried.append(orders)
                if self._matters(_Variation(orders)):
                    return True
        return False

    def _ordered_keys(self, place: int, keys: list[Any]) -> list[Any]:
        """The keys whose relative order matters. The others may be anywhere, like a mask that the model skips."""

        def can_move(moved: Sequence[Any]) -> bool:
            rest = _without(keys, moved)
            orders = [order for order in ([*moved[::-1], *rest], [*rest, *moved]) if order != keys]
            return not any(self._matters(_Variation({place: order})) for order in orders)

        ordered = culprits(keys, lambda moved: not can_move(moved))
        return ordered if len(ordered) > 1 and can_move(_without(keys, ordered)) else keys

    def result_order(self) -> Iterator[tuple[int, int]]:
        """Pairs each dict in the result that takes its order from an argument with that argument."""
        for position, part in enumerate(updates.nodes([self._signature.returned])):
            if not (isinstance(part, Container) and part.type in (dict, OrderedDict)):
                continue
            keys = list(part.children)
            seen = [(orders, outcome.keys.get(part.path)) for orders, outcome in self._reordered]
            for place, given in self._keys.items() if any(order != keys for _, order in seen) else ():
                if all(in_order_of(keys, orders.get(place, given)) == order for orders, order in seen):
                    yield position, place
                    break

    def type_conditions(self) -> Iterator[Condition]:
        for kind in (list, tuple):
            places = [index for index, x in enumerate(self._nodes) if isinstance(x, Container) and x.type is kind]
            found = _responsible(places, lambda some: self._matters(_Variation(retyped=set(some))))
            yield from (("type", place) for place in found)

    def sharing_conditions(self) -> Iterator[Condition]:
        """Passes each container argument in place of the later ones that hold the same keys."""
        arguments, groups = {*map(id, self._example.parameters.arguments.values())}, dict[Any, list[int]]()
        for place, part in enumerate(self._nodes):
            if id(part) in arguments and isinstance(part, Container):
                layout = tuple(x.path.removeprefix(part.path) for x in structure.slots(part))
                groups.setdefault((part.type, frozenset(part.children), layout), []).append(place)
        inputs = {id(slot): index for index, slot in enumerate(x for x in self._nodes if isinstance(x, Slot))}

        def sharing_matters(pairs: Sequence[tuple[int, int]]) -> bool:
            origins: dict[int, int] = {}
            for pair in pairs:
                sources, targets = ([inputs[id(x)] for x in structure.slots(self._nodes[at])] for at in pair)
                origins.update(zip(targets, sources, strict=True))
            for sample, _ in self._baselines[:1]:
                tensors = [sample[origins.get(index, index)] for index in range(len(sample))]
                if expected := self._run(tensors, _Variation()):
                    actual = self._run(tensors, _Variation(shared={second: first for first, second in pairs}))
                    return actual is None or self._differs(tensors, expected, actual)
            return len(pairs) > 1 and bool(self._baselines)  # The model may accept the values of one pair alone.

        for group in groups.values():
            # Neighbors in this list, which have a container in common, are never tried together.
            pairs = itertools.combinations(group, 2) if len(group) <= _SMALL_GROUP else itertools.pairwise(group)
            yield from (("separate", *pair) for pair in culprits(list(pairs), sharing_matters))

    def constant_conditions(self) -> Iterator[Condition]:
        others = {place: _equal_value(x.value) for place, x in enumerate(self._nodes) if isinstance(x, Constant)}
        others = {place: value for place, value in others.items() if value is not None}

        def matters(places: Sequence[int]) -> bool:
            return self._matters(_Variation(constants={place: others[place] for place in places}), may_fail=True)

        yield from (("exact", place) for place in _responsible(list(others), matters))

    def tensor_conditions(self, properties: Collection[str]) -> Iterator[Condition]:
        tensors = self._example.tensors

        def matters(convert: Callable[[torch.Tensor], torch.Tensor], places: Sequence[int]) -> bool:
            # The engine answers a call on which eager fails only for these properties, as `view` does.
            return self._matters(_Variation(converted=dict.fromkeys(places, convert)), may_fail=True)

        skipped = self._signature.addressed_inputs  # These have a stricter check of their own.
        for kind, convert in (("contiguous", _strided), ("detached", _requiring_grad)):
            places = [index for index in range(len(tensors)) if index not in skipped and kind in properties]
            yield from ((kind, place) for place in _responsible(places, functools.partial(matters, convert)))

    def identity_conditions(self) -> Iterator[Condition]:
        for group in self._interchangeable_inputs():
            with reuse_matmuls(self._example.model):
                condition = self._identity_condition(group)
            if condition:
                yield condition

    def _interchangeable_inputs(self) -> list[list[int]]:
        """Groups of inputs that can be one tensor. A call can't share the memory of an input that is written to."""
        tensors, groups = self._example.tensors, list[list[int]]()
        dynamic = {(len(x.shape), axis) for x in self._specs for axis, size in enumerate(x.shape) if size == -1}
        alike: defaultdict[Any, list[list[int]]] = defaultdict(list)

        def fits(first: torch.Tensor, index: int) -> bool:
            spec = self._specs[index]
            ranges = (spec.range_in(profile) for profile in range(count_profiles([spec]) or 1))
            return any(within(tuple(first.shape), bounds) for bounds in ranges)

        for index, tensor in enumerate(tensors):
            if index not in self._signature.writes:
                static = (-1 if (tensor.ndim, axis) in dynamic else size for axis, size in enumerate(tensor.shape))
                near = alike[(tensor.dtype, *static)]
                group = next((x for x in near if fits(tensors[x[0]], index) or fits(tensor, x[0])), [])
                if not group:
                    near.append(group)
                    groups.append(group)
                group.append(index)
        return [group for group in groups if len(group) > 1]

    def _identity_condition(self, group: list[int]) -> Condition | None:
        def matters(same: Sequence[int]) -> bool:
            return self._ties_matter(group, dict.fromkeys(same[1:], same[0]))

        def are_needed(indices: Sequence[int]) -> bool:
            return not matters(_without(group, indices))

        # Token IDs, masks and the like are the most common group, and get only one probe.
        is_thorough = 2 < len(group) <= _SMALL_GROUP and _is_inexact(self._example.tensors[group[0]])
        is_tied = not self.ties.keys().isdisjoint(group)
        if not (is_tied or matters(group) or (is_thorough and not all(are_needed([index]) for index in group))):
            return None
        involved = group
        if len(group) > _SMALL_GROUP:
            needed = {*self.ties, *self.ties.values()} if is_tied else set(culprits(group, are_needed))
            found, others = [x for x in group if x in needed], [x for x in group if x not in needed]
            if len(found) > 1 and not (others and self._ties_matter(others, dict.fromkeys(others[1:], others[0]))):
                involved = found
        traced = tuple(involved.index(self.ties.get(index, index)) for index in involved)
        patterns = [x for x in _patterns(len(involved)) if x != traced] if len(involved) <= _SMALL_GROUP else []
        allowed = [pattern for pattern in patterns if not self._ties_matter(involved, _ties(involved, pattern))]
        return "identity", tuple(involved), (traced, *allowed)

    def _ties_matter(self, group: Sequence[int], ties: _Ties) -> bool:
        """Whether a call whose only ties within `group` are `ties` differs from the traced call on the same values."""
        variation = _Variation(ties={**{a: b for a, b in self.ties.items() if a not in group}, **ties})
        last = {first: index for index, first in ties.items()}
        # One input's values or shape may be invalid for another.
        for sample, sources in itertools.product(self._samples, ({}, last)):
            origins = (ties.get(index, index) for index in range(len(sample)))
            tensors = [sample[sources.get(origin, origin)] for origin in origins]
            if self._is_proven_alike(tensors, variation):
                return False
            if expected := self._run(tensors, _Variation()):
                actual = self._run(tensors, variation)
                return actual is None or self._differs(tensors, expected, actual)
        return False

    @functools.cached_property
    def _dry_runs(self) -> DryRuns | None:
        return DryRuns.of(self._example, self._module)

    def _is_proven_alike(self, tensors: Sequence[torch.Tensor], variation: _Variation) -> bool:
        """Whether the same ops compute the outcome with `variation`. If not, only the true values can tell."""
        if (runs := self._dry_runs) is None:
            return False

        def are_alike(first: Any, second: Any) -> bool:
            are_tensors = isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)
            return runs.are_equal(first, second) if are_tensors else self._agree(first, second)

        expected = actual = None
        with contextlib.suppress(NeedsValues), runs.on(tensors):
            actual = (expected := self._run(tensors, _Variation())) and self._run(tensors, variation)
        if not (expected and actual and _agree_by(are_alike, expected.values, actual.values)):
            self._dry_runs = None  # Further attempts would likely be wasted too.
        return self._dry_runs is not None


def _agree_by(agree: Callable[[Any, Any], bool], first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return first.keys() == second.keys() and all(agree(value, second[path]) for path, value in first.items())


def _responsible(places: Sequence[int], matters: Callable[[Sequence[int]], bool]) -> Sequence[int]:
    """If varying all `places` matters, those that matter alone, or else all."""
    return (culprits(places, matters) or places) if places and matters(places) else ()


def _without(items: Sequence[Any], removed: Sequence[Any]) -> list[Any]:
    skipped = set(removed)
    return [item for item in items if item not in skipped]


def _ties(group: Sequence[int], pattern: Sequence[int]) -> dict[int, int]:
    return {index: group[first] for index, first in zip(group, pattern, strict=True) if group[first] != index}


def _patterns(count: int) -> Iterator[tuple[int, ...]]:
    """Every `identity_pattern` of `count` tensors."""
    candidates = itertools.product(*(range(index + 1) for index in range(count)))
    return (pattern for pattern in candidates if all(pattern[first] == first for first in pattern))


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _varied(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Random values within the range of those in `tensor`, or from 0 to 1 if it holds only zeros."""
    noise = torch.rand(tensor.shape, generator=generator, dtype=torch.float32, device="cpu").to(tensor.device)
    if _is_inexact(tensor):
        values = tensor.float() if tensor.itemsize == 1 else tensor
        return (values / 2 + noise * ((magnitude_of(tensor) or 1.0) / 2)).to(tensor.dtype)
    largest = int(tensor.long().max()) if tensor.numel() else 0
    return (noise * float(max(largest, 1) + 1)).floor().to(tensor.dtype)


def _equal_value(value: Any) -> Any:
    """A value that equals `value` but that a model can tell from it, or None."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        other = value.astype(np.float32 if value.dtype == np.float64 else np.float64)
        return other if np.array_equal(other, value) else None
    return -value if isinstance(value, float) and value == 0 else None


def _strided(tensor: torch.Tensor) -> torch.Tensor:
    return torch.stack([tensor, tensor], -1)[..., 1]


def _requiring_grad(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.requires_grad_(_is_inexact(tensor))

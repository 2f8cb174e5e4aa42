"""Finds the few items of many that change a result, in a number of trials that does not grow with the items.

A trial runs the whole model, so one trial for each input would take quadratic time. Items are tried in groups instead.
In a group, one item could hide another, as in `if a.shape[0] == 1 and b.shape[0] > 1`. So each item is in six groups,
by its position modulo a prime. One of them leaves out any other item, and up to 174 items, any two others.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

Item = TypeVar("Item", bound=Hashable)
Trial = Callable[[Sequence[Item]], bool]

_PRIMES = (2, 3, 5, 7, 11, 13)
FEW = 32
"""Up to this many items, trying each alone is as fast."""
_MAX_FAILURES = 8


def failing_sets(items: Sequence[Item], fails: Trial[Item]) -> list[list[Item]] | None:
    """The smallest sets for which `fails` holds, mostly single items. Returns None if there are too many to list."""
    found: list[list[Item]] = []
    known: set[Item] = set()
    for prime in _PRIMES:
        for start in range(prime):
            while (group := [item for item in items[start::prime] if item not in known]) and fails(group):
                if len(found) == _MAX_FAILURES or (smallest := _bisect(group, [], fails)) is None:
                    return None
                found.append(smallest)
                known.update(smallest)
    return found


def culprits(items: Sequence[Item], fails: Trial[Item]) -> list[Item]:
    """The items for which `fails` holds alone. Of many items, it is all of them if there are too many to list."""
    if len(items) <= FEW:
        return [item for item in items if fails([item])]
    if (found := failing_sets(items, fails)) is None:
        return list(items)
    involved = {item for each in found for item in each}
    return [item for item in items if item in involved]


def _bisect(group: list[Item], others: list[Item], fails: Trial[Item]) -> list[Item] | None:
    """The items of `group` that make it fail together with `others`, or None if that takes too many of them."""
    if len(group) == 1:
        return group
    left, right = group[: len(group) // 2], group[len(group) // 2 :]
    for half in (left, right):
        if fails([*others, *half]):
            return _bisect(half, others, fails)
    first = _bisect(left, [*others, *right], fails)
    second = first and _bisect(right, [*others, *first], fails)
    return [*first, *second] if first and second and len(first) + len(second) <= _MAX_FAILURES else None

"""Reads and writes the values that a model holds, by their path through its modules, containers and helper objects."""

import contextlib
import enum
import pickle
import random
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fx2trt.core.object_graph import CALLBACKS, attributes_of, is_a, is_empty, is_plain_class, set_attribute
from fx2trt.tracer.eager.iterators import Count
from fx2trt.tracer.eager.reference import is_dense
from fx2trt.tracer.torch_compat.api import MEMBER_ATTRIBUTES, FakeTensor

Path = tuple[Any, ...]
"""The attributes, keys and indices that lead from a model to a value."""


class _Attribute(NamedTuple):
    """A step of a path that is not a dict key or an index. It is a tuple, because paths are hashed very often."""

    name: str
    kind: type = object
    """Keeps it from being equal to a dict key."""


_MEMBERS = frozenset(map(_Attribute, MEMBER_ATTRIBUTES))
# Recurrent layers refresh their list of weights on each call.
_IGNORED = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"} - {*MEMBER_ATTRIBUTES}
_SEQUENCES = (list, tuple, deque)
_SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_CHILDLESS = (*_SCALARS, Tensor)


def _children(value: Any) -> dict[Any, Any]:
    if is_a(value, _CHILDLESS):
        return {}
    attributes = attributes_of(value) if is_plain_class(type(value)) else {}
    ignored = _IGNORED if is_a(value, nn.Module) else ()
    children = {_Attribute(name): part for name, part in attributes.items() if name not in ignored}
    return {**children, **dict(_items(value))}


def _items(value: Any) -> list[tuple[Any, Any]]:
    return list(value.items() if is_a(value, dict) else enumerate(value) if is_a(value, _SEQUENCES) else ())


def values_in(model: nn.Module) -> dict[Path, Any]:
    """Every value that `model` holds. A mutable object that it holds twice is entered only by its shortest path."""
    found: dict[Path, Any] = {}
    entered = set()
    pending = deque[tuple[Path, Any]]([((), model)])
    while pending:
        path, value = pending.popleft()
        found[path] = value
        if is_a(value, _CHILDLESS) or is_empty(value):
            continue
        if id(value) not in entered or is_a(value, tuple):
            entered.add(id(value))
            pending += [((*path, key), child) for key, child in _children(value).items()]
    return found


def value_at(owner: Any, path: Path) -> Any:
    """The value at `path`, or None if there is none."""
    for key in path:
        owner = _children(owner).get(key)
    return owner


def assign(owner: Any, path: Path, value: Any) -> Any:
    """Stores `value` at `path`. Returns `owner`, or its replacement if it is a tuple."""
    key, child = path[0], value_at(owner, path[:1])
    value = assign(child, path[1:], value) if path[1:] else value
    if value is child:
        return owner
    if isinstance(key, _Attribute):
        set_attribute(owner, key.name, value)
    elif isinstance(owner, tuple):
        return getattr(owner, "_make", type(owner))([*owner[:key], value, *owner[key + 1 :]])
    else:
        owner[key] = value
    return owner


def name_of(path: Path) -> str:
    """The path as Python code, such as `decoder.cache['key'][0]`."""
    steps = [
        f".{key.name}" if isinstance(key, _Attribute) else f".{key}" if before in _MEMBERS else f"[{key!r}]"
        for before, key in zip((None, *path), path, strict=False)
        if key not in _MEMBERS
    ]
    return "".join(steps).removeprefix(".")


def is_registered(path: Path) -> bool:
    """Whether `path` leads to a buffer or a parameter of the model or of one of its submodules."""
    return len(path) % 2 == 0 and _MEMBERS.issuperset(path[::2])


def is_plain_tensor(value: object) -> bool:
    return is_a(value, FakeTensor) or (isinstance(value, Tensor) and is_dense(value))


def describe(value: Any) -> Any:
    """All that Python code can learn from `value` without looking at its children or at the data of a tensor."""
    if type(value) in _SCALARS:
        return repr(value)
    if is_a(value, Tensor):
        return Tensor, None if value.is_nested else tuple(value.shape), value.dtype
    if is_a(value, (np.ndarray, np.generic)):
        return value.shape, value.tobytes()
    if type(value) in (random.Random, np.random.Generator, np.random.RandomState):
        return pickle.dumps(value)
    if is_a(value, set):
        return frozenset(map(repr, value))
    if is_a(value, (dict, *_SEQUENCES)):
        return len(value)
    if is_a(value, (*_SCALARS, Count)):
        return repr(value)
    if is_a(value, enum.Enum):
        return value
    return type(value), getattr(value, "__qualname__", None) if is_a(value, CALLBACKS) else None


@contextlib.contextmanager
def restoring(model: nn.Module) -> Iterator[None]:
    """Afterward puts back every value that `model` holds. Writes to the data of a tensor are not undone."""
    values = list(values_in(model).values())
    holders = [value for value in values if is_a(value, (dict, list, deque))]
    holders += [vars(value) for value in values if _children(value) and hasattr(value, "__dict__")]
    contents = [_items(holder) for holder in holders]
    slotted = [(value, attributes_of(value)) for value in values if hasattr(type(value), "__slots__")]
    copied = [(value, value.copy()) for value in values if is_a(value, (set, np.ndarray))]
    try:
        yield
    finally:
        for holder, before in zip(holders, contents, strict=True):
            if [(key, id(x)) for key, x in _items(holder)] != [(key, id(x)) for key, x in before]:
                holder.clear()
                holder.update(dict(before)) if is_a(holder, dict) else holder.extend(x for _, x in before)
        for owner, attributes in slotted:
            for name, value in attributes.items():
                if attributes_of(owner).get(name) is not value:
                    set_attribute(owner, name, value)
        for value, copy in copied:
            if describe(value) != describe(copy):
                (value.clear(), value.update(copy)) if is_a(value, set) else np.copyto(value, copy)

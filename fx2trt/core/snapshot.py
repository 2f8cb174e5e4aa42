"""Notices changes to a module, since an engine holds the weights and attributes that it was built from."""

import collections
import itertools
import operator
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from fx2trt.core import object_graph
from fx2trt.core.object_graph import CALLBACKS, is_a
from fx2trt.core.torch_compat import FORWARD_HOOK_ATTRIBUTES, MEMBER_ATTRIBUTES, read_version

_SCALARS = (bool, int, float, str)

Known = dict[int, tuple[Any, list[Any], list[Iterable[Any]]]]
"""By id: an object, what it refers to, and live views of its contents."""


class Snapshot:
    """The objects that a module holds, and the versions of its tensors. The module's own hooks are left out."""

    def __init__(self, module: nn.Module, known: Known | None = None) -> None:
        """`known` is shared by snapshots that are taken at one time, so that each object is inspected once."""
        known = {} if known is None else known
        # These hooks run outside `forward`. Each has entries in several dicts of the module.
        seen = {id(value) for name, value in vars(module).items() if name.startswith(FORWARD_HOOK_ATTRIBUTES)}
        pending: list[Any] = [module]
        owners: list[Any] = []
        views: list[Iterable[Any]] = []
        while pending:
            if (key := id(owner := pending.pop())) not in seen:
                seen.add(key)
                if key not in known:
                    is_ours = not is_library_code(owner)
                    known[key] = (owner, _held(owner), _live_views(owner)) if is_ours else (owner, [], [])
                owners.append(owner)
                pending += known[key][1]
                views += known[key][2]
        # Most are empty dicts of hooks, and every call of an engine waits for the check.
        self._views, self._empty = [view for view in views if view], [view for view in views if not view]
        self._views.append([object()])  # This last value moves if the number of the others changes.
        self._values = list(itertools.chain.from_iterable(self._views))
        self._tensors = [owner for owner in owners if is_a(owner, torch.Tensor)]
        self._counted = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._versions = list(map(read_version, self._counted))
        self._module, self._members = module, _members_of(module)
        self._arrays = [(owner, owner.tobytes()) for owner in owners if type(owner) is np.ndarray]

    @property
    def tensors(self) -> list[torch.Tensor]:
        """The module's parameters, buffers and other tensors."""
        return self._tensors

    def has_changed(self) -> bool:
        """Whether anything was assigned or written in place. A write through `.data` leaves no trace."""
        if any(self._empty) or list(map(read_version, self._counted)) != self._versions:
            return True
        for array, content in self._arrays:
            if array.tobytes() != content:
                return True
        if all(map(operator.is_, itertools.chain.from_iterable(self._views), self._values)):
            return False
        # A list is made in one step, so another thread can't resize a dict in the middle of it.
        return not all(map(_is_same, list(itertools.chain.from_iterable(self._views)), self._values))

    def describe_change(self) -> str:
        """Names what has changed, if it is an attribute of the module or of a submodule."""
        now, versions = _members_of(self._module), dict(zip(map(id, self._counted), self._versions, strict=True))
        for name, value in now.items():
            is_written = id(value) in versions and versions[id(value)] != read_version(value)
            if is_written or name not in self._members or not _is_same(value, self._members[name]):
                return f"its attribute `{name}`"
        return "an object or a variable that it uses"


def _members_of(module: nn.Module) -> dict[str, Any]:
    members = {}
    for path, part in module.named_modules():
        derived = derived_names(part)
        for table in (vars(part), *(vars(part)[name] for name in MEMBER_ATTRIBUTES)):
            members.update({f"{path}.{name}".lstrip("."): x for name, x in table.items() if name not in derived})
    return members


def is_reparametrization(hook: object) -> bool:
    """Whether `hook` only computes a weight from others, as those of `weight_norm` and `prune` do."""
    return type(hook).__module__.startswith("torch.nn.utils.")


def is_inert_hook(hook: object) -> bool:
    """Whether `hook` is one that transformers adds to collect outputs. It acts only within its model's `forward`."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def derived_names(owner: object) -> set[str]:
    """The attributes that are assigned on every call, but are computed from the module's weights alone."""
    if not is_a(owner, nn.Module):
        return set()
    hooks = filter(is_reparametrization, vars(owner).get(FORWARD_HOOK_ATTRIBUTES[0], {}).values())
    names = {vars(hook).get("name") or vars(hook).get("_tensor_name", "") for hook in hooks}
    return names | {"_flat_weights", "_flat_weight_refs"} if is_a(owner, nn.RNNBase) else names


def is_library_code(value: Any) -> bool:
    if is_a(value, type):
        file = getattr(sys.modules.get(value.__module__), "__file__", None)
        return not object_graph.is_plain_class(value) or object_graph.is_library_file(file)
    return is_a(value, types.FunctionType) and object_graph.is_library_function(value)


def _held(owner: Any) -> list[Any]:
    """What an object refers to. For the user's own modules that includes their code, and the variables that it uses."""
    contents, derived = object_graph.contents_of(owner), derived_names(owner)
    attributes = {name: value for name, value in contents.attributes.items() if name not in derived}
    return [
        *contents._replace(attributes=attributes).references(),
        *(type(owner).__mro__ if is_a(owner, nn.Module) else ()),
    ]


class _SlowView:
    """A live view of what an object holds, for the few objects that have no dict or list to iterate over."""

    def __init__(self, owner: object, ignored: set[str]) -> None:
        self._owner, self._ignored = owner, ignored

    def __iter__(self) -> Iterator[Any]:
        _, attributes, items, names = object_graph.contents_of(self._owner)
        return iter([*(x for name, x in attributes.items() if name not in self._ignored), *items, *names.values()])


class _ClassView:
    """A faster `_SlowView` for one of the user's classes."""

    def __init__(self, kind: type) -> None:
        self._members = vars(kind)

    def __iter__(self) -> Iterator[Any]:
        return iter([member for name, member in self._members.copy().items() if name[:2] != "__"])


class _FunctionView:
    """A faster `_SlowView` for one of the user's functions."""

    def __init__(self, function: types.FunctionType) -> None:
        self._function = function

    def __iter__(self) -> Iterator[Any]:
        function, scope = self._function, self._function.__globals__
        used = [scope[name] for name in object_graph.globals_in(function.__code__) if name in scope]
        return iter([function.__defaults__, function.__kwdefaults__, *vars(function).values(), *used])


def _live_views(owner: Any) -> list[Iterable[Any]]:
    derived, kind = derived_names(owner), type(owner)
    if is_a(owner, type):
        return [_ClassView(owner)]
    if is_a(owner, types.FunctionType):
        return [_FunctionView(owner)]
    if derived or is_a(owner, types.CellType):
        return [_SlowView(owner, derived)]
    views: list[Iterable[Any]] = []
    if is_a(owner, dict):
        views.append(dict.values(owner))
    elif is_a(owner, (list, set, collections.deque)):
        views.append(owner)
    if object_graph.is_plain_class(kind) and not is_a(owner, (torch.Tensor, *CALLBACKS)):
        if object_graph.slots_of(kind):
            views.append(_SlowView(owner, derived))
        elif kind.__dictoffset__:
            views.append(object.__getattribute__(owner, "__dict__").values())
    return views


def _is_same(now: object, before: object) -> bool:
    return now is before or (type(now) is type(before) and type(now) in _SCALARS and now == before)

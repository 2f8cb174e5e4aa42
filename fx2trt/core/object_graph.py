"""Finds the Python objects that a model holds, and those that its code refers to, without running any of their code."""

import collections
import contextlib
import dis
import enum
import functools
import gc
import os
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from fx2trt.core.torch_compat import GENERATED_FILE_PREFIX, PRIVATE_MODULE_PREFIX

T = TypeVar("T")

CachedFunction: Any = type(functools.cache(len))
CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)
CALLBACKS = (types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial, weakref.ref)
_HOLDERS = (*CONTAINERS, tuple, frozenset, *CALLBACKS, CachedFunction, types.CellType, type)
"""The classes whose instances refer to more than their attributes."""
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
_TABLES = frozenset({collections.OrderedDict, dict, list, set})
_PLAIN_STANDARD_MODULES = ("argparse", "collections", "types")
_MACHINERY = (
    PRIVATE_MODULE_PREFIX,
    "torch.fx",
    "torch.export",
    "torch.utils",
    "torch.distributed",
    "sympy",
    "fx2trt.",
    "_pytest",
)
_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(folder for folder in sys.path if os.path.basename(folder) in ("site-packages", "dist-packages")),
)
"""`pip install --user` and `--system-site-packages` put libraries outside the environment's own folders."""


class Contents(NamedTuple):
    """A snapshot of the references that one object holds."""

    owner: Any
    attributes: dict[str, Any]
    items: list[Any]
    """The elements of a container, with a dict's keys and values alternating, or what a callback is bound to."""
    names: dict[str, Any]
    """The global variables that a function uses."""

    @property
    def is_empty(self) -> bool:
        """Whether the owner is a built-in container that held nothing."""
        return not (self.items or self.attributes) and type(self.owner) in _TABLES

    def references(self) -> list[Any]:
        every = (*self.attributes.values(), *self.items, *self.names.values())
        return [value for value in every if type(value) not in _SCALARS]


def is_a(value: object, kinds: Any) -> bool:
    """Like `isinstance`, but it doesn't read `__class__`, which a proxy or a lazy import may compute."""
    return issubclass(type(value), kinds)


def is_empty(value: Any) -> bool:
    """Whether `value` is a built-in container that holds nothing, as most objects of a model are: tables of hooks."""
    return type(value) in _TABLES and not (value or (type(value) is collections.OrderedDict and vars(value)))


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Like `functools.cache`, but it doesn't keep a class alive, since a generated one may refer to weights."""
    known = weakref.WeakKeyDictionary[type, T]()

    @functools.wraps(function)
    def cached(kind: type) -> T:
        try:
            return known[kind]
        except KeyError:
            return known.setdefault(kind, function(kind))

    return cached


def walk(roots: Iterable[Any], found: dict[int, Contents], follow: Callable[[Contents], Iterable[Any]]) -> None:
    """Adds `roots` to `found`, by id, and then whatever `follow` returns for each object that it adds."""
    pending = list(roots)
    while pending:
        if (key := id(value := pending.pop())) not in found:
            found[key] = contents = contents_of(value)
            if not contents.is_empty:
                pending += follow(contents)


def contents_of(value: Any) -> Contents:
    if is_empty(value):
        return Contents(value, {}, [], {})
    attributes = attributes_of(value) if is_plain_class(type(value)) else {}
    if not is_a(value, _HOLDERS):
        return Contents(value, attributes, [], {})
    items: list[Any] = []
    names = {}
    if is_a(value, types.FunctionType):
        items = [value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ())]
        attributes = dict(vars(value))
        if not is_library_function(value):
            names = {name: value.__globals__[name] for name in globals_in(value.__code__) if name in value.__globals__}
    elif is_a(value, type) and is_plain_class(value) and not value.__module__.startswith("torch."):
        attributes = {name: member for name, member in list(vars(value).items()) if not name.startswith("__")}
    elif is_a(value, types.CellType):
        with contextlib.suppress(ValueError):  # The variable is not assigned yet.
            items = [value.cell_contents]
    elif is_a(value, types.MethodType):
        items = [value.__func__, value.__self__]
    elif is_a(value, types.BuiltinMethodType):
        items = [value.__self__]
    elif is_a(value, functools.partial):
        items, attributes = [value.func, value.args, value.keywords], dict(vars(value))
    elif is_a(value, CachedFunction):
        items = [value.__wrapped__]
    elif type(value) is weakref.ref:
        items = [value()]
    elif base := base_of(value, (*CONTAINERS, tuple, frozenset)):
        # `list` reads a container in one step, so another thread may be using the model.
        items = [x for pair in list(base.items(value)) for x in pair] if is_a(value, dict) else [*base.__iter__(value)]
        attributes = attributes_of(value)
    return Contents(value, attributes, items, names)


def functions_of(scopes: Collection[dict[str, Any]]) -> list[types.FunctionType]:
    """The functions whose global variables are one of `scopes`."""
    found = {id(value): value for value in gc.get_referrers(*scopes)}
    if gc.get_freeze_count():  # Servers call `gc.freeze`, which hides older objects from that search.
        found |= _reached_from(scopes)
    keys = set(map(id, scopes))
    return [x for x in found.values() if type(x) is types.FunctionType and id(x.__globals__) in keys]


def _reached_from(scopes: Collection[dict[str, Any]]) -> dict[int, Any]:
    """The objects that `scopes` lead to without passing through another module or its classes."""
    names, pending = {scope.get("__name__") for scope in scopes}, list[Any](scopes)
    found: dict[int, Any] = {}
    while pending:
        if id(value := pending.pop()) in found or not gc.is_tracked(value):
            continue
        found[id(value)] = value
        if type(value) is types.FunctionType:
            pending += [value.__closure__, value.__defaults__, vars(value)]
        elif not is_a(value, types.ModuleType) and (not is_a(value, type) or value.__module__ in names):
            pending += gc.get_referents(value)
    return found


def base_of(value: object, kinds: Iterable[type]) -> Any:
    for kind in kinds:
        if issubclass(type(value), kind):
            return kind
    return None


def attributes_of(value: object) -> dict[str, Any]:
    """The entries of an object's `__dict__` and `__slots__`."""
    attributes = {}
    for name, slot in slots_of(type(value)).items():
        with contextlib.suppress(AttributeError):
            attributes[name] = slot.__get__(value)
    try:
        return {**attributes, **object.__getattribute__(value, "__dict__")}
    except AttributeError:
        return attributes


@per_class
def slots_of(kind: type) -> dict[str, Any]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: member for name, member in members if is_a(member, types.MemberDescriptorType)}


def set_attribute(owner: object, name: str, value: Any) -> None:
    """Sets an entry of `attributes_of(owner)`, even in a frozen object."""
    if isinstance(owner, type):
        type.__setattr__(owner, name, value)
    elif slot := slots_of(type(owner)).get(name):
        slot.__set__(owner, value)
    else:
        object.__getattribute__(owner, "__dict__")[name] = value


def set_attributes(owner: object, values: dict[str, Any]) -> None:
    if values and not (isinstance(owner, type) or slots_of(type(owner))):
        object.__getattribute__(owner, "__dict__").update(values)
        return
    for name, value in values.items():
        set_attribute(owner, name, value)


def delete_attribute(owner: object, name: str) -> None:
    (type if isinstance(owner, type) else object).__delattr__(owner, name)


@per_class
def is_plain_class(kind: type) -> bool:
    """Whether instances keep their data in attributes, unlike a lock, a logger, a class or one of torch's internals."""
    if issubclass(kind, nn.Module):
        return True
    module = str(kind.__module__)
    is_standard = module.partition(".")[0] in sys.stdlib_module_names and module not in _PLAIN_STANDARD_MODULES
    return not (is_standard or module.startswith(_MACHINERY) or issubclass(kind, type | types.ModuleType | enum.Enum))


def is_library_file(path: str | None) -> bool:
    return str(path).startswith((*_LIBRARY_FOLDERS, "<frozen", GENERATED_FILE_PREFIX))


def is_library_function(function: object) -> bool:
    """Whether `function` is installed or generated code, which can't name one of the user's global variables."""
    if not isinstance(function, types.FunctionType):
        return True
    is_ours = str(function.__globals__.get("__name__")).startswith("fx2trt.")
    return is_ours or is_library_file(function.__code__.co_filename)


@functools.lru_cache(maxsize=4096)
def globals_in(code: types.CodeType) -> frozenset[str]:
    """The global variables that `code` or a function inside it reads or writes."""
    own = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
    return frozenset(own.union(*(globals_in(inner) for inner in code.co_consts if isinstance(inner, types.CodeType))))

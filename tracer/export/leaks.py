"""Takes the fake tensors and symbolic sizes of a trace back out of the caches in which a model's code left them."""

import collections
import contextlib
import gc
import inspect
import types
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from fx2trt.core import object_graph
from fx2trt.core.object_graph import (
    CONTAINERS,
    CachedFunction,
    Contents,
    base_of,
    contents_of,
    is_a,
    is_empty,
    per_class,
)
from fx2trt.tracer.eager.example import Example
from fx2trt.tracer.ir.origin import is_model_code
from fx2trt.tracer.torch_compat.api import FakeTensor

_FAKES = (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool)

_active: ContextVar["Caches | None"] = ContextVar("caches", default=None)


class Caches:
    """A snapshot of each object in which a model could store a value.

    These are the objects that it holds, their classes, and the variables that its functions use.
    """

    def __init__(self, model: nn.Module) -> None:
        self._before: dict[int, Contents] = {}
        self._running: dict[int, types.CodeType] = {}
        """The code that has been seen on the stack, by id, since hashing a code object reads all of it."""
        object_graph.walk([model], self._before, self._follow)
        self._older_fakes = {key for key, contents in self._before.items() if is_a(contents.owner, _FAKES)}
        functions = [x for x in self._before.values() if type(x.owner) is types.FunctionType]
        functions = [x for x in functions if not object_graph.is_library_function(x.owner)]
        used = [value for contents in functions for value in _variables(contents)]
        cached = [x.items[0] for x in self._before.values() if is_a(x.owner, CachedFunction)]
        self.has_shared_cache = any(value is None or is_a(value, dict) for value in used) or not all(
            map(object_graph.is_library_function, cached)
        )
        """Whether the user's code may have a cache outside the model."""

    @contextlib.contextmanager
    def cleaned(self) -> Iterator[None]:
        """Afterward, rolls back each object that has received a fake value."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)
            self.clean()

    def _follow(self, contents: Contents) -> list[Any]:
        owner, found = contents.owner, contents.references()
        if is_a(owner, types.FunctionType):
            found += _members_named(contents.names.values(), owner.__code__)
        elif is_a(owner, (staticmethod, classmethod)):
            found.append(owner.__func__)
        elif is_a(owner, property):
            found.append(owner.fget)
        if _has_model_code(kind := owner if is_a(owner, type) else type(owner)):
            found += [base for base in kind.__mro__ if is_model_code(base.__module__)]
        return found

    def note_frames(self, frame: types.FrameType | None) -> None:
        """Adds the global variables of the running functions, which may be a library's."""
        while frame and frame.f_code is not Example.call.__code__:
            code, scope = frame.f_code, frame.f_globals
            is_new = id(code) not in self._running
            self._running[id(code)] = code
            if is_new and is_model_code(scope.get("__name__")):
                names = {name: scope[name] for name in object_graph.globals_in(code) if name in scope}
                closure = tuple(types.CellType() for _ in code.co_freevars)
                function = types.FunctionType(code, scope, closure=closure)
                self._before[id(function)] = contents = Contents(function, {}, [], names)
                object_graph.walk(self._follow(contents), self._before, self._follow)
            frame = frame.f_back

    def _holds_fake(self, values: Iterable[Any]) -> bool:
        """Whether a value is fake or is a new object that holds a fake. Known objects are rolled back by themselves."""
        new: dict[int, Contents] = {}

        def unknown(values: Iterable[Any]) -> list[Any]:
            return [value for value in values if id(value) not in self._before or is_a(value, _FAKES)]

        if not (roots := unknown(values)):
            return False
        object_graph.walk(roots, new, lambda contents: unknown(contents.references()))
        return any(is_a(contents.owner, _FAKES) and key not in self._older_fakes for key, contents in new.items())

    def clean(self) -> None:
        filled = {key: then for key, then in self._before.items() if not is_empty(then.owner)}
        tainted = {key: then for key, then in filled.items() if self._holds_fake(_values_now(then))}
        # Variables that are assigned together, such as a table and its length, are rolled back together.
        for then in self._before.values():
            if is_a(then.owner, types.FunctionType) and any(id(cell) in tainted for cell in then.items):
                tainted.update({id(cell): self._before[id(cell)] for cell in then.items if is_a(cell, types.CellType)})
        for then in reversed(tainted.values()):  # The earliest snapshot of a global variable wins.
            self._roll_back(then)

    def _roll_back(self, then: Contents) -> None:
        owner = then.owner
        if is_a(owner, CachedFunction):
            owner.cache_clear()
            return
        attributes = {name: value for name, value in then.attributes.items() if not self._holds_fake([value])}
        now = contents_of(owner).attributes
        for name in now.keys() - attributes.keys():
            object_graph.delete_attribute(owner, name)
        for name, value in attributes.items():
            if name not in now or now[name] is not value:
                object_graph.set_attribute(owner, name, value)
        base = base_of(owner, CONTAINERS)
        if is_a(owner, types.FunctionType):
            scope = owner.__globals__
            for name in object_graph.globals_in(owner.__code__) & scope.keys():
                if name in then.names:
                    scope[name] = None if self._holds_fake([then.names[name]]) else then.names[name]
                elif self._holds_fake([scope[name]]):
                    del scope[name]
        elif is_a(owner, types.CellType):
            owner.cell_contents = None if self._holds_fake(then.items) else next(iter(then.items), None)
        elif is_a(owner, dict):
            self._roll_back_dict(owner, dict(zip(then.items[::2], then.items[1::2], strict=True)))
        elif base:
            base.clear(owner)
            (set.update if base is set else base.extend)(owner, [x for x in then.items if not self._holds_fake([x])])

    def _roll_back_dict(self, table: dict[Any, Any], then: dict[Any, Any]) -> None:
        """Keeps the old entries in place throughout, since another thread may be reading them."""
        base: Any = base_of(table, (collections.OrderedDict, dict))
        then = {key: value for key, value in then.items() if not self._holds_fake([key, value])}
        for key in [key for key in list(base.keys(table)) if key not in then]:
            base.pop(table, key, None)
        for key, value in then.items():
            base.__setitem__(table, key, value)


def note_running_code() -> None:
    """Extends the active snapshot, if any, to the functions on the stack."""
    if caches := _active.get():
        caches.note_frames(inspect.currentframe())


def clean_caches() -> None:
    """Cleans the objects of the active snapshot, if any, before the model is traced once more."""
    if caches := _active.get():
        caches.clean()


@per_class
def _has_model_code(kind: type) -> bool:
    return any(is_model_code(base.__module__) for base in kind.__mro__)


def _variables(function: Contents) -> list[Any]:
    cells = [x for cell in function.items if is_a(cell, types.CellType) for x in contents_of(cell).items]
    return [*cells, *function.names.values()]


def _members_named(values: Iterable[Any], code: types.CodeType) -> list[Any]:
    """The members that `code` may read from the Python modules among `values`, as in `utils.table`."""
    scopes = [vars(value) for value in values if type(value) is types.ModuleType and is_model_code(value.__name__)]
    return [scope[name] for scope in scopes for name in code.co_names if name in scope]


def _values_now(then: Contents) -> list[Any]:
    owner = then.owner
    if is_a(owner, CachedFunction):  # Only the garbage collector can list its entries.
        return gc.get_referents(owner)
    values = contents_of(owner).references()
    if is_a(owner, types.FunctionType) and then.names:
        values += map(owner.__globals__.get, object_graph.globals_in(owner.__code__))
    return values

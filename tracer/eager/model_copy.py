"""Copies a model without copying its weights, so that tracing and trial runs never touch the caller's objects.

`copy.deepcopy` won't do: it fails on locks and on computed tensors, drops the hooks of a GraphModule, and leaves a
stored lambda pointing at the original.
"""

import collections
import contextlib
import copy
import functools
import inspect
import random
import sys
import types
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.jit import ScriptModule

from fx2trt.core import object_graph
from fx2trt.core.object_graph import CALLBACKS, CONTAINERS, CachedFunction, Contents, base_of, is_a
from fx2trt.tracer.eager.iterators import stand_in
from fx2trt.tracer.eager.reference import is_dense
from fx2trt.tracer.eager.wrappers import bypass_wrappers
from fx2trt.tracer.mappings import MAPPINGS, preserved_targets
from fx2trt.tracer.torchscript.modules import unscripted

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def private_copy(model: nn.Module) -> nn.Module:
    """A copy of the modules, containers and helper objects of `model`, whose tensors share their memory with it.

    Hooks and other functions that refer to a part of the model refer to its copy. Whatever else they refer to is
    shared, as are objects that can't be copied, such as locks and files. TorchScript modules become ordinary ones, and
    wrappers such as DataParallel are bypassed.
    """
    return _Copier(model, ()).result


def independent_copy(model: nn.Module, *, copy_parameters: bool = False) -> nn.Module:
    """A `private_copy` with its own buffers, other tensors and arrays, so calls to it leave `model` as it is.

    The parameters still share their memory, unless `copy_parameters` is set.
    """
    return _Copier(model, (Tensor, np.ndarray, *[nn.Parameter] * copy_parameters)).result


def copy_with_torchscript(model: nn.Module) -> nn.Module:
    """An `independent_copy` whose TorchScript modules are still run by torch."""
    return _Copier(model, (Tensor, np.ndarray, nn.Parameter), keeps_scripts=True).result


def cloned(tensor: Tensor) -> Tensor:
    """A copy of `tensor`. A subclass of Parameter keeps its class and attributes, such as a packed weight's scales."""
    values = tensor.detach().clone()
    if type(values) is Tensor and type(tensor) not in (Tensor, nn.Parameter):
        values = values.as_subclass(type(tensor))
        vars(values).update(vars(tensor))
    return values


class _Copier:
    def __init__(self, model: nn.Module, cloned: tuple[type, ...], *, keeps_scripts: bool = False) -> None:
        self._cloned = cloned
        self._found: dict[int, Contents] = {}
        for module in model.modules():
            if isinstance(module, fx.GraphModule):
                module.code  # noqa: B018 - a lazy GraphModule compiles now, since the copy shares its class.
        object_graph.walk([model], self._found, lambda x: () if _is_shared(x.owner) else x.references())
        self._copies: dict[int, Any] = {key: type(x.owner)() for key, x in self._found.items() if x.is_empty}
        others = [x for key, x in self._found.items() if key not in self._copies]
        held = [x.owner for x in others if not _is_shared(x.owner)]
        self._copy_tensors([value for value in held if is_a(value, Tensor)])
        for value in held:
            self._add_blank(value)
        if scripts := [x.owner for x in others if is_a(x.owner, ScriptModule)]:
            twins = copy.deepcopy(scripts) if keeps_scripts else self._unscripted(scripts)
            self._copies.update(zip(map(id, scripts), twins, strict=True))

        methods = {kind: _user_methods(kind) for kind in {type(value) for value in held}}
        callbacks = [x for contents in others if is_a(contents.owner, CALLBACKS) for x in contents.references()]
        functions = [function for table in methods.values() for function in table.values()]
        object_graph.walk([*callbacks, *functions], self._found, _outside_classes)
        self._affected = self._referrers([*self._copies, *(id(x) for x in held if is_a(x, CachedFunction))])
        for key in self._affected - self._copies.keys():
            self._add_blank(self._found[key].owner)
        self._fill()
        # A method may name a part of the model through a global variable or a closure, instead of `self`.
        for value in held:
            for name, function in methods[type(value)].items():
                if id(function) in self._affected and hasattr(twin := self._copies.get(id(value)), "__dict__"):
                    vars(twin).setdefault(name, types.MethodType(self._copy_of(function), twin))
        self.result: nn.Module = self._copies[id(model)]
        bypass_wrappers(self.result)

    def _unscripted(self, scripts: list[nn.Module]) -> Any:
        known: dict[int, Any] = {}
        return _Copier(nn.ModuleList(unscripted(script, known) for script in scripts), self._cloned).result

    def _referrers(self, keys: Iterable[int]) -> set[int]:
        """The ids in `keys`, and those of the objects from which one of them can be reached."""
        # Tracing recognizes these functions by identity.
        fixed, reached = set(map(id, (*MAPPINGS, *preserved_targets()))), set(keys)
        parents = collections.defaultdict(list)
        for key in self._found.keys() - fixed - reached:
            for value in _outside_classes(self._found[key]):
                parents[id(value)].append(key)
        pending = [parent for key in reached & parents.keys() for parent in parents[key]]
        while pending:
            if (key := pending.pop()) not in reached:
                reached.add(key)
                pending += parents[key]
        return reached

    def _copy_tensors(self, tensors: list[Tensor]) -> None:
        groups = collections.defaultdict(list)
        for tensor in tensors:
            if (nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor) in self._cloned:
                is_plain = is_dense(tensor) and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
                groups[tensor.untyped_storage() if is_plain else id(tensor)].append(tensor)
            elif is_dense(tensor):
                with torch.inference_mode(tensor.is_inference()):
                    self._add_tensor(tensor, tensor.detach())
        with torch.inference_mode(False):
            for storage, views in groups.items():
                # Views that may overlap must still do so. Slices of one large file don't need all of it.
                overlap = not isinstance(storage, int) and sum(view.nbytes for view in views) > storage.nbytes()
                memory = views[0].untyped_storage().clone() if overlap else None
                for view in views:
                    if memory is None:
                        self._add_tensor(view, cloned(view))
                    else:
                        blank = torch.empty(0, dtype=view.dtype, device=view.device)
                        self._add_tensor(view, blank.set_(memory, view.storage_offset(), view.shape, view.stride()))

    def _add_tensor(self, tensor: Tensor, values: Tensor) -> None:
        is_parameter = isinstance(tensor, nn.Parameter) and not isinstance(values, nn.Parameter)
        self._copies[id(tensor)] = nn.Parameter(values, tensor.requires_grad) if is_parameter else values

    def _add_blank(self, value: Any) -> None:
        """Creates the copy of a mutable object, still empty, so that cycles can refer to it."""
        kind = type(value)
        if id(value) in self._copies:
            return
        if is_a(value, _GENERATORS) or (kind is np.ndarray and kind in self._cloned):
            with contextlib.suppress(NotImplementedError):  # SystemRandom has no state.
                self._copies[id(value)] = copy.deepcopy(value)
        elif iterator := stand_in(value):
            self._copies[id(value)] = iterator
        elif kind is types.CellType or kind is types.SimpleNamespace:
            self._copies[id(value)] = kind()
        elif base := base_of(value, (collections.defaultdict, *CONTAINERS)):
            blank = self._copies[id(value)] = base.__new__(kind)
            if base is collections.deque:
                base.__init__(blank, maxlen=value.maxlen)
            elif base is collections.defaultdict:
                base.__init__(blank, value.default_factory)
        # A finalizer would release what the original still uses.
        elif is_a(value, nn.Module) or (self._found[id(value)].attributes and not hasattr(kind, "__del__")):
            with contextlib.suppress(TypeError):  # Part of it is implemented in C.
                self._copies[id(value)] = object.__new__(kind)

    def _fill(self) -> None:
        blanks = [(self._found[key], blank) for key, blank in self._copies.items()]
        blanks = [(x, blank) for x, blank in blanks if x.attributes or x.items or is_a(blank, types.CellType)]
        blanks = [(x, blank) for x, blank in blanks if not is_a(x.owner, (ScriptModule, *_GENERATORS))]
        for contents, blank in blanks:
            self._copy_attributes(contents, blank)
        # Containers come last, since the hash of a key may depend on its attributes.
        for contents, blank in blanks:
            items, base = [self._copy_of(item) for item in contents.items], base_of(blank, CONTAINERS)
            if is_a(blank, dict):
                for key, item in zip(items[::2], items[1::2], strict=True):
                    base.__setitem__(blank, key, item)
            elif base:
                (set.update if base is set else base.extend)(blank, items)
            elif is_a(blank, types.CellType):
                (blank.cell_contents,) = items

    def _copy_attributes(self, contents: Contents, twin: Any) -> None:
        object_graph.set_attributes(twin, {name: self._copy_of(x) for name, x in contents.attributes.items()})

    def _copy_of(self, value: Any) -> Any:
        if id(value) not in self._affected:
            return value
        if id(value) not in self._copies:
            contents = self._found[id(value)]
            twin = self._copies.setdefault(id(value), self._rebuilt(value, [self._copy_of(x) for x in contents.items]))
            if twin is not value:
                self._copy_attributes(contents, twin)
            if is_a(twin, types.FunctionType):
                twin.__globals__.update(
                    {n: self._copy_of(x) for n, x in contents.names.items() if id(x) in self._affected}
                )
        return self._copies[id(value)]

    def _rebuilt(self, value: Any, items: list[Any]) -> Any:
        """An immutable object like `value` that holds `items`."""
        if is_a(value, types.FunctionType):
            rebinds = any(id(x) in self._affected for x in self._found[id(value)].names.values())
            scope = dict(value.__globals__) if rebinds else value.__globals__
            function = types.FunctionType(value.__code__, scope, value.__name__, items[0], tuple(items[2:]))
            function.__kwdefaults__, function.__qualname__ = items[1], value.__qualname__
            return function
        if is_a(value, types.MethodType) or type(value) is weakref.ref:
            return type(value)(*items)
        if is_a(value, types.BuiltinMethodType):
            return getattr(items[0], value.__name__)
        if is_a(value, functools.partial):
            keywords = {name: self._copy_of(x) for name, x in value.keywords.items()}
            return functools.partial.__new__(type(value), items[0], *items[1], **keywords)
        if is_a(value, CachedFunction):
            return functools.lru_cache(**value.cache_parameters())(items[0])
        with contextlib.suppress(TypeError):  # A named tuple that is implemented in C has its own constructor.
            if base := base_of(value, (tuple, frozenset)):
                return base.__new__(type(value), items)
        return type(value)(items) if is_a(value, tuple) else value


def _outside_classes(contents: Contents) -> list[Any]:
    return [] if is_a(contents.owner, (type, ScriptModule)) else contents.references()


def _is_shared(value: object) -> bool:
    """Whether `value` is not copied part by part: a class, a callback, a library's constant, or TorchScript."""
    if is_a(value, (type, ScriptModule, *CALLBACKS)):
        return True
    if is_a(value, (nn.Module, Tensor, tuple, *CONTAINERS)):
        return False
    is_cached = is_a(value, CachedFunction)
    home = sys.modules.get((value if is_cached else type(value)).__module__)
    if not (is_cached or object_graph.is_library_file(getattr(home, "__file__", None))):
        return False
    return any(value is exported for exported in list(getattr(home, "__dict__", {}).values()))


def _user_methods(kind: type) -> dict[str, types.FunctionType]:
    """The ordinary methods of a class that its user wrote."""
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    return {
        name: member
        for name, member in members.items()
        if type(member) is types.FunctionType
        and not name.startswith("__")
        and not object_graph.is_library_function(inspect.unwrap(member))
    }

"""Builds the model that `package.module:callable` or `path/to/model.py:Class` names."""

import functools
import importlib
import importlib.util
import inspect
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from fx2trt.errors import InputError

_WRAP = "Write a function that takes none and returns the model, and name that, as in model.py:build."


def from_python(name: str) -> object:
    source, _, attribute = name.removesuffix("()").rpartition(":")
    source = source.removesuffix(":")  # As pytest writes it.
    if "(" in attribute:
        raise InputError(f"{name} can't be given arguments. {_WRAP}")
    module = _import(source)
    try:
        found: Any = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError as error:
        defined = [
            key
            for key, value in vars(module).items()
            if callable(value) and not key.startswith("_") and getattr(value, "__module__", None) == module.__name__
        ]
        hint = f" It defines {', '.join(defined[:20])}." if defined else ""
        raise InputError(f"{source} has no attribute {attribute!r}.{hint}") from error
    is_method = isinstance(getattr(found, "__self__", None), nn.Module) or isinstance(found, torch.ScriptMethod)
    if is_method or isinstance(found, nn.Module | ExportedProgram) or not callable(found):
        return found
    try:
        return found()
    except TypeError as error:
        if len(inspect.trace(0)) > 1:  # The call began, so its arguments are not at fault.
            raise
        raise InputError(f"{name} is called without arguments, but {error}. {_WRAP}") from error


def _import(source: str) -> ModuleType:
    if os.getcwd() not in sys.path:  # Match the behavior of `python -m`.
        sys.path.insert(0, os.getcwd())
    if not (source.endswith(".py") or "/" in source or os.sep in source):
        return importlib.import_module(source)
    path = Path(f"{source.removesuffix('.py')}.py")
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    path = Path(os.path.abspath(path))
    return _import_from_package(path) or _import_script(path)


def _import_from_package(path: Path) -> ModuleType | None:
    """Imports a file by its name in the package that it belongs to, if it has one that can be imported."""
    root, names = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root.name and "." not in root.name:
        root, names = root.parent, [root.name, *names]
    if root == path.parent or "." in path.stem:
        return None
    if names[0] in sys.modules and str(root / names[0]) not in getattr(sys.modules[names[0]], "__path__", ()):
        return None
    sys.path.insert(0, str(root))
    sys.path.append(str(path.parent))  # Last, since a module of a package may have the name of a library.
    return importlib.import_module(".".join(names))


def _import_script(path: Path) -> ModuleType:
    """Imports a file as `python FILE` would run it, except that it may import its neighbors relatively too."""
    sys.path.insert(0, str(path.parent))
    name = path.stem.replace(".", "_")
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):  # As by --leaf-module-list, for its classes.
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path, submodule_search_locations=[str(path.parent)])
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

"""Finds what source code uses of TensorRT, and what of that a release lacks."""

import ast
from typing import NamedTuple


class Use(NamedTuple):
    owner: str | None  # "" is the module; None is an object, whose class the source does not say.
    name: str
    place: str
    is_assigned: bool
    call: ast.Call | None


def _dotted(node):
    if isinstance(node, ast.Attribute):
        base = _dotted(node.value)
        return base and [*base, node.attr]
    return [node.id] if isinstance(node, ast.Name) else None


def uses_in(sources):
    """Every attribute that `sources`, a dict of texts by file name, read, assign or call."""
    trees = {file: ast.parse(text) for file, text in sources.items()}
    aliases = {"trt": []}
    for tree in trees.values():
        for node in tree.body:
            value = _dotted(node.value) if isinstance(node, ast.Assign) else None
            if value and value[0] == "trt":
                aliases[node.targets[0].id] = value[1:]

    for file, tree in trees.items():
        calls = {node.func: node for node in ast.walk(tree) if isinstance(node, ast.Call)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute):
                base = _dotted(node.value)
                owner = ".".join([*aliases[base[0]], *base[1:]]) if base and base[0] in aliases else None
                yield Use(owner, node.attr, f"{file}:{node.lineno}", isinstance(node.ctx, ast.Store), calls.get(node))


def _accepted(call, overloads):
    """For each overload that takes `call`, the types of the parameters that it fills."""
    keywords = [keyword.arg for keyword in call.keywords if keyword.arg]
    is_starred = any(isinstance(argument, ast.Starred) for argument in call.args)
    accepted = set()
    for parameters in overloads:
        kinds = {name: kind for name, kind, _ in parameters}
        count = len(parameters) - len(keywords) if is_starred else len(call.args)
        rest = parameters[count:]
        if count <= len(parameters) and {name for name, _, optional in rest if not optional} <= set(keywords) <= {
            name for name, _, _ in rest
        }:
            accepted.add((*(kind for _, kind, _ in parameters[:count]), *(kinds[name] for name in keywords)))
    return accepted


def _positional_forms(member):
    return {tuple(kind for _, kind, _ in parameters) for parameters in member.get("overloads", ())}


def _fault(use, ours, theirs):
    if theirs is None:
        return "is missing"
    if use.is_assigned and ours.get("settable") and not theirs.get("settable"):
        return "is read-only"
    if use.call is None and not _positional_forms(ours) <= _positional_forms(theirs):  # It is called by another name.
        return "takes other arguments"
    wanted = _accepted(use.call, ours.get("overloads", ())) if use.call else None
    if wanted and not wanted & _accepted(use.call, theirs.get("overloads", ())):
        return "takes other arguments"
    return None


def faults(uses, reference, release):
    """Where `release` differs from `reference`, the bindings that the tests run on, by `Class.member`.

    An attribute of an object is held against every class that has one of that name.
    """
    found = {}
    for use in uses:
        if use.owner is None:
            owners = [name for name in reference if name and name in release and "value" not in reference[name]]
        else:
            owners = [use.owner] if use.owner in reference else []
        for owner in owners:
            ours, theirs = reference[owner].get(use.name), release.get(owner, {}).get(use.name)
            if ours is None and use.owner is None:
                continue
            fault = _fault(use, ours or {}, theirs)
            constructor = f"{owner}.{use.name}".lstrip(".")
            if not fault and use.call and constructor in reference and constructor in release:
                fault = _fault(use, reference[constructor]["__init__"], release[constructor]["__init__"])
            if fault and not use.name.startswith("__"):
                found[constructor] = f"{fault} ({use.place})"
    return found

"""Matches the inputs of a command line with the parameters of the model's forward."""

import inspect
from collections.abc import Sequence
from inspect import Parameter
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from fx2trt.cli.inputs import Input, Inputs
from fx2trt.errors import InputError, warn
from fx2trt.tracer.torch_compat.torchscript import signature_of

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def bind(inputs: Sequence[Input], model: nn.Module | ExportedProgram) -> Inputs:
    """Passes named inputs by keyword where the model allows it. The others fill the remaining parameters in order."""
    parameters = _parameters(model)
    unnamed = [each for each in inputs if each.name is None]
    named = {each.name: each for each in inputs if each.name is not None}
    names = [x.name for x in parameters if x.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
    unknown = [name for name in named if name not in names]
    if unknown and Parameter.VAR_KEYWORD not in [x.kind for x in parameters]:
        needs_more = len(names) > 1 and parameters[1].default is Parameter.empty
        if len(inputs) > 1 or inputs[0].is_keyword or needs_more:
            raise InputError(
                f"The model has no input named {unknown[0]}. It takes {_listed(parameters)}. "
                "Use those names, or give the shapes in that order without names."
            )
        # A name from trtexec is that of an ONNX input, and a single input can mean only one thing.
        warn(f"The model has no input named {unknown[0]}, so that shape is used for {_listed(parameters[:1])}.")
        unnamed, named = list(inputs), {}
    elif unknown and names:  # Hugging Face's models, for one, accept any name there.
        warn(
            f"The model has no parameter named {' or '.join(unknown)}, so that goes to its keyword arguments, where "
            f"it may be ignored. It takes {_listed(parameters)}."
        )

    args = []
    for parameter in parameters:
        if parameter.kind not in _POSITIONAL:
            break
        if parameter.name in named and (unnamed or parameter.kind is Parameter.POSITIONAL_ONLY):
            args.append(named.pop(parameter.name))
        elif unnamed:
            args.append(unnamed.pop(0))
        else:
            break
    if Parameter.VAR_POSITIONAL in [x.kind for x in parameters]:
        args, unnamed = [*args, *unnamed], []
    free = [x.name for x in parameters if x.kind is Parameter.KEYWORD_ONLY and x.name not in named]
    if len(unnamed) > len(free):
        sizes = [each.text for each in inputs if each.name is None]
        hint = f" For one input, write {'x'.join(sizes)}." if all(len(x.spec.shape) == 1 for x in inputs) else ""
        raise InputError(f"--input gives {len(inputs)} input(s), but the model takes {_listed(parameters)}.{hint}")
    if unnamed and len(free) > 1:
        raise InputError(f"The model takes {', '.join(free)} only by name, so write them as in {free[0]}=1x3.")
    named |= zip(free, unnamed, strict=False)
    if isinstance(model, ExportedProgram):  # Its ranges are listed in this order.
        named = {name: named[name] for name in names if name in named}
    ordered = [*args, *named.values()]
    return Inputs(
        [each.tensor for each in args],
        {name: each.tensor for name, each in named.items()},
        [each.spec for each in ordered],
        [list(map(id, inputs)).index(id(each)) for each in ordered],
    )


def arrange(sample: Any, inputs: Inputs, model: nn.Module | ExportedProgram) -> tuple[Sequence[Any], dict[str, Any]]:
    """The arguments of `sample`, each passed by position or by keyword as in `inputs`."""
    args, kwargs = ((), sample) if isinstance(sample, dict) else (sample, {})
    names: list[str | int] = [x.name for x in _parameters(model) if x.kind in _POSITIONAL]
    names += range(max(len(args), len(inputs.args)))  # For `*args`.
    given = dict(zip(names, args, strict=False)) | kwargs
    positional = names[: len(inputs.args)]
    if given.keys() != {*positional, *inputs.kwargs}:
        raise InputError(
            f"The first sample has {len(args)} positional argument(s) and the keywords {list(kwargs)}, "
            f"but the model's inputs are {len(inputs.args)} and {list(inputs.kwargs)}."
        )
    return [given[name] for name in positional], {name: given[name] for name in inputs.kwargs}


def _parameters(model: nn.Module | ExportedProgram) -> list[Parameter]:
    if isinstance(model, ExportedProgram):  # It takes each argument only in the way that it was exported with.
        args, kwargs = model.call_spec.in_spec.unflatten([None] * model.call_spec.in_spec.num_leaves)
        signature = model.module_call_graph[0].signature
        names = (signature and signature.forward_arg_names) or [f"input_{index}" for index in range(len(args))]
        positional = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in names[: len(args)]]
        return positional + [Parameter(name, Parameter.KEYWORD_ONLY) for name in kwargs]
    forward = model.forward
    read = signature_of if isinstance(forward, torch.ScriptMethod) else inspect.signature
    return list(read(forward).parameters.values())


def _listed(parameters: Sequence[Parameter]) -> str:
    return ", ".join(parameter.name for parameter in parameters) or "none"

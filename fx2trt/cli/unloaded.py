"""Notices when the user's code builds a model but loads no weights into it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from fx2trt.errors import warn


@dataclass
class Loads:
    """The loading that the user's code has done."""

    has_read_a_file: bool = False
    parameters: list[nn.Parameter] = field(default_factory=list)
    has_missed: bool = False
    """Whether a call of `load_state_dict` with `strict=False` lacked some of the module's names."""
    placeholders: list[tuple[nn.Module, str]] = field(default_factory=list)
    """The parameters that began on the meta device, as in Hugging Face's from_pretrained, which has its own loader."""

    def warn_of_unloaded(self, model: nn.Module, name: str) -> None:
        filled = [getattr(module, key, None) for module, key in self.placeholders]
        loaded = {id(x) for x in (*self.parameters, *filled) if isinstance(x, torch.Tensor) and not x.is_meta}
        parameters = dict(model.named_parameters())
        unloaded = [path for path, parameter in parameters.items() if id(parameter) not in loaded]
        if 0 < len(unloaded) < len(parameters):
            problem = f"No weights were loaded for {len(unloaded)} parameter(s) of {name}, such as {unloaded[-1]}"
        # Otherwise it is a copy, or was unpickled whole.
        elif unloaded and not loaded and (self.has_missed or not self.has_read_a_file):
            problem = f"No weights were loaded into {name}"
        else:
            return
        warn(f"{problem}, so they are random unless its code sets them. Give a checkpoint with --weights FILE.")


@contextlib.contextmanager
def watching_loads() -> Iterator[Loads]:
    loads, load_state_dict = Loads(), nn.Module.load_state_dict

    @functools.wraps(load_state_dict)
    def recorded(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = load_state_dict(module, *args, **kwargs)
        missing = set(result.missing_keys)
        loads.has_missed |= bool(missing)
        named = module.named_parameters(remove_duplicate=False)
        loads.parameters += [parameter for name, parameter in named if name not in missing]
        return result

    def noted(load: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(load)
        def call(*args: Any, **kwargs: Any) -> Any:
            loads.has_read_a_file = True
            return load(*args, **kwargs)

        return call

    def on_new_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if parameter.is_meta:
            loads.placeholders.append((module, name))

    with register_module_parameter_registration_hook(on_new_parameter), contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(nn.Module, "load_state_dict", recorded))
        for owner in (torch, torch.jit, torch.export):
            patches.enter_context(mock.patch.object(owner, "load", noted(owner.load)))
        yield loads

"""A module's `forward` that runs its engines if they fit the call, and PyTorch otherwise."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from fx2trt.core.module_watch import ModuleWatch
from fx2trt.errors import FallbackWarning, InputError, warn
from fx2trt.runtime.lowered_call import LoweredCall, are_empty, argument_tensors, cause_of


class EngineForward:
    """Takes the place of `module.forward`. The module keeps its class, its attributes and its hooks."""

    def __init__(self, module: nn.Module, path: str, calls: Sequence[LoweredCall], is_outdated: bool = False) -> None:
        self.module, self.path, self.calls = module, path, list(calls)
        self._own_forward = vars(module).get("forward")
        self._snapshot: ModuleWatch | None = None
        self._is_outdated = is_outdated
        self._warned: set[str] = set()
        vars(module)["forward"] = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The module's own `forward`. `inspect.signature` looks for this name."""
        forward: Callable[..., Any] = self._own_forward or type(self.module).forward.__get__(self.module)
        return forward

    def watch(self) -> None:
        """Takes the module as it is now for the one that the engines were built from. A first call does this too."""
        self._snapshot = ModuleWatch(self.module, reads_unmarked=False)

    def pause(self) -> None:
        """Stops watching, so that the module can be moved to another device. Earlier changes still count."""
        self._is_outdated, self._snapshot = self.is_outdated(), None

    def is_outdated(self) -> bool:
        """Whether the module differs from the one that the engines were built from."""
        return self._is_outdated or (self._snapshot is not None and self._snapshot.has_changed())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_snapshot": None, "_is_outdated": self.is_outdated()}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._snapshot is None:
            self.watch()
        if self.is_outdated():
            reason = "Its weights, attributes or hooks, or variables that it uses, have changed since it was lowered."
        elif torch.is_grad_enabled() and any(tensor.requires_grad for tensor in argument_tensors(args, kwargs)):
            reason = "Its inputs require gradients, which an engine does not compute."
        else:
            refusals = []
            for call in self.calls:
                try:
                    return call(args, kwargs)
                except InputError as error:  # It is raised before anything is written.
                    refusals.append(str(error))
            reason = " ".join(dict.fromkeys(refusals))
        cause = cause_of(reason)  # A call on empty tensors leaves an engine nothing to do, so it does not warn.
        if cause not in self._warned and not are_empty(argument_tensors(args, kwargs)):
            self._warned.add(cause)
            name = f"{self.path} ({type(self.module).__name__})"
            warn(f"No engine fits this call of {name}, so it runs in PyTorch. {reason}", FallbackWarning)
        return self.__wrapped__(*args, **kwargs)

"""A method of a module that runs on engines whenever they give what PyTorch would."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from fx2trt.acceleration import lora
from fx2trt.acceleration.built import Built
from fx2trt.acceleration.description import ModuleState
from fx2trt.acceleration.finding import label_of
from fx2trt.acceleration.patch import Method, Patch
from fx2trt.core.module_watch import ModuleWatch
from fx2trt.core.torch_compat import has_global_hooks
from fx2trt.errors import FallbackWarning, Fx2TrtError, InputError, warn
from fx2trt.runtime.lowered_call import are_empty, argument_tensors, cause_of
from fx2trt.runtime.update_lock import UpdateLock

MOST_BUILDS = 16
"""How many times `on_miss="build"` builds for one method."""
_MOST_STATES = 4
_MOST_CAUSES = 32
_MANY_BYTES = 16 << 20
_PLAIN_TENSORS = (torch.Tensor, nn.Parameter)

Rebuild = Callable[["Accelerated", tuple[Any, ...], dict[str, Any]], list[Built]]


class _Miss(Exception):
    def __init__(self, reason: str, *, needs_build: bool = False) -> None:
        self.reason, self.needs_build = reason, needs_build


class Accelerated(Patch):
    """Takes the place of a method. Calls run side by side, and wait only while the module is compared or built."""

    def __init__(self, module: nn.Module, path: str, method: str, on_miss: str, rebuild: Rebuild | None) -> None:
        super().__init__(module, method)
        self.path, self.label = path, label_of(path, module, method)
        self.built: list[Built] = []
        self.fallbacks: Counter[str] = Counter()
        """The number of calls that ran in PyTorch, by the first reason that was given for each cause."""
        self.lock = UpdateLock()
        self._on_miss, self._rebuild, self._builds = on_miss, rebuild, 0
        self._build_lock, self._count_lock = threading.RLock(), threading.Lock()
        self._reasons: dict[str, str] = {}
        self._failed_builds: dict[str, str] = {}
        self._watch: ModuleWatch | None = None
        self._scale, self._has_warned_of_reads = 1.0, False
        self._usable: list[Built] = []
        self._is_training, self._miss = False, ("", False)

    def run(self, original: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        builds = self._builds
        try:
            return self._run_engines(args, kwargs)
        except _Miss as miss:
            reason, needs_build = miss.reason, miss.needs_build
        if are_empty(argument_tensors(args, kwargs)):  # There is nothing to compute.
            return original(*args, **kwargs)
        if self._on_miss == "build" and needs_build:
            with self._build_lock:
                problem = None if self._builds != builds else self._build(reason, args, kwargs)
            if problem is None:  # This thread or another has built, so try again.
                return self.run(original, args, kwargs)
            reason = f"{reason} {problem}"
        name = f"{self.label} ({type(self.module).__name__})" if self.path else self.label
        if self._on_miss == "raise":
            raise InputError(f"No engine fits this call of {name}. {reason}")
        if self._count(reason):
            warn(f"No engine fits this call of {name}, so it runs in PyTorch. {reason}", FallbackWarning)
        return original(*args, **kwargs)

    def _count(self, reason: str) -> bool:
        """Counts a call that runs in PyTorch, and returns whether its cause is new."""
        with self._count_lock:
            is_full, cause = len(self._reasons) >= _MOST_CAUSES, cause_of(reason)
            first = self._reasons.get(cause, "Other causes.") if is_full else self._reasons.setdefault(cause, reason)
            self.fallbacks[first] += 1
            return self.fallbacks[first] == 1

    def _run_engines(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if has_global_hooks():
            raise _Miss("A global forward hook is registered, which an engine would not call.")
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            raise _Miss("torch.jit.trace can't record an engine.")
        for tensor in argument_tensors(args, kwargs):
            if type(tensor) not in _PLAIN_TENSORS:
                raise _Miss(f"It is passed a {type(tensor).__name__}, and an engine returns plain tensors.")
            if tensor.requires_grad and torch.is_grad_enabled():
                raise _Miss("Its inputs require gradients, which an engine does not compute. Use torch.no_grad().")
        scale = 1.0
        if kwargs and any(built.sources for built in self.built):
            scale, kwargs = lora.split_scale(self.module, self.method, kwargs)
        with self.lock:
            if scale == self._scale and self._watch is not None and not self._watch.has_changed():
                return self._call_usable(args, kwargs)
        with self.lock.exclusive():
            self.refresh(scale)
            return self._call_usable(args, kwargs)

    def _call_usable(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_training and torch.is_grad_enabled() and any(x.requires_grad for x in self.module.parameters()):
            raise _Miss("It is in training mode, and an engine computes no gradients. Call eval().")
        if not self._usable:
            raise _Miss(self._miss[0], needs_build=self._miss[1])
        refusals = []
        for built in self._usable:
            try:
                return built.call(args, kwargs)
            except InputError as error:  # It is raised before anything is written.
                refusals.append(str(error))
        raise _Miss(" ".join(dict.fromkeys(refusals)), needs_build=True)

    def refresh(self, scale: float = 1.0) -> None:
        """Finds the engines that compute the module as it is now, and updates their weights. No call may be running."""
        self._watch, self._usable = None, []
        watch, state = ModuleWatch(self.module, reads_unmarked=True), ModuleState(self.module, scale)
        training = state.description.training
        self._is_training = bool(training)
        for built in reversed(self.built):  # The newest gives the reason.
            if training and training != built.description.training:
                self._miss = "It is in training mode, and its engines are for eval mode. Call eval().", False
            elif reason := built.difference(state) or built.update(state):
                self._miss = reason, True
            else:
                self._usable.insert(0, built)
        # TorchScript hides its attributes from a watch, so each call compares such a module in full.
        is_opaque = any(isinstance(part, torch.jit.ScriptModule) for part in self.module.modules())
        self._watch, self._scale = None if is_opaque else watch, scale
        unwatched = sum(tensor.nbytes for tensor in watch.unmarked)
        if unwatched > _MANY_BYTES and not self._has_warned_of_reads:
            self._has_warned_of_reads = True
            warn(
                f"Each call of {self.label} reads {unwatched / 1e6:.0f} MB of weights to see if they have changed, "
                "because their memory belongs to a file, to NumPy or to several processes. Move the module to a GPU, "
                "or set `p.data = p.data.clone()` for each parameter.",
                FallbackWarning,
            )

    def _build(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Builds for a call, or returns why it can't."""
        assert self._rebuild
        if problem := self._failed_builds.get(cause_of(reason)):
            return problem
        if self._builds >= MOST_BUILDS:
            return f"It has been built {MOST_BUILDS} more times already."
        try:
            new = self._rebuild(self, args, kwargs)
        except Fx2TrtError as error:
            return self._failed_builds.setdefault(cause_of(reason), f"It can't be built for this call: {error}")
        with self.lock.exclusive():
            # The new engines cover the calls of those that fit the module now.
            others = [built for built in self.built if built not in self._usable]
            self.built, self._watch = [*new, *others[: (_MOST_STATES - 1) * len(new)]], None
            self._builds += 1
        return None


def all_built(methods: Sequence[Accelerated]) -> list[Built]:
    return [built for method in methods for built in method.built]

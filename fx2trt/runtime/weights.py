"""Replaces the mutable weights of a lowered model, and computes again what was folded from them."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fx2trt.core.autocast import without_autocast
from fx2trt.core.digests import digest, is_plain
from fx2trt.core.torch_compat import buffers_of
from fx2trt.errors import InputError, NoEffectWarning, warn
from fx2trt.runtime.program import BUILTINS, Program, Ref, Step, mapped, names_in, op_named
from fx2trt.runtime.self_check import StoredInput
from fx2trt.runtime.trt_module import TRTModule
from fx2trt.runtime.update_lock import UpdateLock

_MOST_NAMES = 5
_NOT_SETTINGS = {*vars(nn.Module())}
Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Entry:
    """An entry of the model's state dict. One with neither a `source` nor a `digest`, such as state, is ignored."""

    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    source: str = ""
    """For a mutable weight, the name by which steps read it. Tied weights have the same."""
    digest: str = ""
    """For a weight that is built into the engines, the digest of its value."""
    reason: str = ""
    """Why it is built in although `mutable_weights` names it."""


class Weights(nn.Module):
    """Computes on the CPU the tensors that engines and fallback ops read, each of which is named as its step is.

    Args:
        entries: The model's state dict, and the other buffers that the graphs read.
        steps: The ATen ops that compute those tensors from the weights.
        values: The fixed tensors that steps read, and the mutable weights that they combine with other ones.
    """

    def __init__(self, entries: Mapping[str, Entry], steps: Sequence[Step], values: Tensors) -> None:
        super().__init__()
        self.entries, self.steps, self.values = dict(entries), {step.name: step for step in steps}, values
        self.probes: list[list[StoredInput]] = []
        """For each trace, flat inputs on which its float16 results were finite, or none."""
        self.settings: dict[str, str] = {}
        """The `settings_of` the model that was lowered, which no update changes."""
        self.lock = UpdateLock()

    @property
    def names(self) -> list[str]:
        return [name for name, entry in self.entries.items() if entry.source]

    def get_extra_state(self) -> Any:
        return {"values": dict(self.values), "digests": {name: entry.digest for name, entry in self.entries.items()}}

    def set_extra_state(self, state: Any) -> None:
        self.values = {name: tensor.clone() for name, tensor in state["values"].items()}
        self.entries = {name: dataclasses.replace(x, digest=state["digests"][name]) for name, x in self.entries.items()}

    def read(self, new: object, strict: bool) -> Tensors:
        """Validates a model or a state dict, and returns its mutable weights by their `source`."""
        if not isinstance(new, nn.Module | Mapping):
            raise InputError(f"update_weights takes a model or a state dict, not a {type(new).__name__}.")
        given = dict(new.state_dict() if isinstance(new, nn.Module) else new)
        if unknown := [name for name in given if name not in self.entries]:
            raise InputError(f"The lowered model has no weights named {listed(unknown)}.")
        if isinstance(new, nn.Module):
            given = {name: x for name, x in new.named_buffers(remove_duplicate=False) if name in self.entries} | given
        first: dict[str, str] = {}
        changed = []
        for name, value in given.items():
            entry = self.entries[name]
            if entry.source or entry.digest:
                _require_like(name, value, entry)
            if entry.digest and digest(value) != entry.digest:
                changed.append(name)
            elif entry.source and not _are_equal(value, given[tied := first.setdefault(entry.source, name)]):
                raise InputError(f"{tied} and {name} were one tensor at lowering, so they must stay equal.")
        if changed:
            reason = self.entries[changed[0]].reason or "mutable_weights does not name it"
            raise InputError(
                f"New values were given for {listed(changed)}, but {changed[0]} is built into the lowered model, "
                f"because {reason}. Lower the model again."
            )
        if strict and (missing := [name for name in self.names if self.entries[name].source not in first]):
            raise InputError(f"The new weights lack {listed(missing)}. With strict=False, they keep their values.")
        now = settings_of(new) if isinstance(new, nn.Module) else {}
        if differing := [name for name, value in now.items() if self.settings.get(name, value) != value]:
            warn(
                f"update_weights replaces only tensors, so {listed(differing)} stay as they were at lowering. "
                "If the result depends on them, lower the model again.",
                NoEffectWarning,
            )
        return {source: given[name].detach() for source, name in first.items()}

    def holders(self, model: nn.Module) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields the name of each tensor that depends on mutable weights, with each dict in `model` that holds it."""
        names = {*self.steps, *(entry.source for entry in self.entries.values())}
        for part in model.modules():
            held = (
                part.weights if isinstance(part, TRTModule) else buffers_of(part) if isinstance(part, Program) else {}
            )
            yield from ((name, held) for name in held if name in names)

    def share(self, model: nn.Module) -> None:
        """Lets all engines and fallback ops of `model` on one device read the same copy of each weight."""
        first: dict[object, torch.Tensor] = {}
        with torch.inference_mode(False):
            for name, held in self.holders(model):
                held[name] = first.setdefault((name, held[name].device), held[name].contiguous())
        for engine in model.modules():
            if isinstance(engine, TRTModule) and engine.weights:
                engine.bind_weights(engine.weights)

    def needs(self, wanted: str) -> list[str]:
        """The names of everything that `wanted` is computed from, each after its operands, and then its own."""
        order: dict[str, None] = {}
        pending = [wanted]
        while pending:
            step = self.steps.get(pending[-1])
            operands = sorted(names_in((step.args, step.kwargs)) - order.keys()) if step else []
            if not operands:
                order[pending.pop()] = None
            pending += operands
        return list(order)

    def staged(self, model: nn.Module, sources: Tensors) -> "Update":
        """Computes all that depends on `sources`, without changing anything."""
        update = Update(self, {name: x.to("cpu", copy=True) for name, x in sources.items() if name in self.values})
        results: Tensors = {}
        for name, held in self.holders(model):
            if name not in results and not sources.keys().isdisjoint(needs := self.needs(name)):
                with torch.no_grad(), without_autocast():
                    results[name] = self._compute(needs, {**self.values, **sources, **update.values}, held[name])
            if name in results:
                update.writes[id(held[name])] = held[name], results[name]
        return update

    def _compute(self, needs: Sequence[str], known: Tensors, old: torch.Tensor) -> torch.Tensor:
        if len(needs) == 1:
            return known[needs[0]]
        values = {name: known[name].cpu() for name in needs if name not in self.steps}
        operands = list(values.values())
        for step in filter(None, map(self.steps.get, needs)):
            args, kwargs = mapped((step.args, step.kwargs), lambda x: values[x.name] if type(x) is Ref else x)
            function = op_named(step.target) if step.kind == "op" else BUILTINS[step.target]
            try:
                values[step.name] = function(*args, **kwargs)
            except (RuntimeError, IndexError) as error:
                raise InputError(f"{step.target} fails on the new {self._describe(needs)}: {error}") from error
        new = values[needs[-1]]
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            raise InputError(f"The new {self._describe(needs)} would change the shape of a constant.")
        if problem := _range_problem(new, old, operands):
            raise InputError(
                f"What is computed from the new {self._describe(needs)} {problem} in {new.dtype}. Lower the model "
                "again with these weights."
            )
        return new

    def _describe(self, sources: Collection[str]) -> str:
        return listed([name for name, entry in self.entries.items() if entry.source in sources])


@dataclass
class Update:
    """New weights that are validated and ready to be written."""

    weights: Weights
    values: Tensors
    writes: dict[int, tuple[torch.Tensor, torch.Tensor]] = dataclasses.field(default_factory=dict)

    def apply(self) -> None:
        """Writes in place, since CUDA graphs hold the addresses. No call may be in progress on the host."""
        gpus = {target.device for target, _ in self.writes.values() if target.is_cuda}
        for gpu in gpus:  # Earlier calls may still be running, on any stream.
            torch.cuda.synchronize(gpu)
        with torch.inference_mode():
            for target, value in self.writes.values():
                target.copy_(value)
        self.weights.values.update(self.values)
        for gpu in gpus:
            torch.cuda.synchronize(gpu)


def settings_of(model: nn.Module) -> dict[str, str]:
    """The Python attributes that commonly change a result, such as a LoRA's scale and whether it is enabled."""

    def is_setting(value: object) -> bool:
        if isinstance(value, list):
            return all(isinstance(part, float | str) for part in value)
        return all(isinstance(part, bool | float) for part in (value.values() if isinstance(value, dict) else [value]))

    return {
        f"{path}.{name}".lstrip("."): repr(value)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in _NOT_SETTINGS and is_setting(value)
    }


def listed(names: Sequence[object]) -> str:
    rest = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(map(str, names[:_MOST_NAMES])) + rest


def _require_like(name: str, value: object, entry: Entry) -> None:
    if not isinstance(value, torch.Tensor) or value.is_meta:
        raise InputError(f"{name} must be a tensor with data.")
    if (tuple(value.shape), value.dtype) != (entry.shape, entry.dtype):
        raise InputError(f"{name} is {value.dtype} {tuple(value.shape)}, but must be {entry.dtype} {entry.shape}.")
    if entry.source and not is_plain(value):
        raise InputError(f"{name} must be a dense torch.Tensor.")


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return (first.device == second.device and first.is_set_to(second)) or digest(first) == digest(second)


def _peak(tensor: torch.Tensor) -> float:
    has_range = tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel()
    return float(torch.stack(tensor.aminmax()).abs().max()) if has_range else 0.0


def _range_problem(new: torch.Tensor, old: torch.Tensor, operands: Sequence[torch.Tensor]) -> str | None:
    """Repeats the checks on values with which lowering decided to fold a constant, or to store it in float16."""
    peak, tiny = _peak(new), torch.finfo(torch.float16).tiny
    if not peak < torch.inf and all(_peak(tensor) < torch.inf for tensor in (*operands, old)):
        return "is not finite"
    is_narrowed = new.dtype == torch.float16 and new.ndim > 1 and any(x.dtype == torch.float32 for x in operands)
    is_lost = is_narrowed and peak < tiny and (peak > 0 or all(map(_peak, operands)))
    return "underflows" if is_lost and not 0 < _peak(old) < tiny else None

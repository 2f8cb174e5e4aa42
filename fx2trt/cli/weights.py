"""Finds a model's state dict in a checkpoint, and loads it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fx2trt.cli.checkpoints import SHARDS_ADVICE, read_checkpoint
from fx2trt.errors import InputError, warn

StateDict = dict[str, Any]

# The path components that DataParallel, torch.compile, FSDP and activation checkpointing add.
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_ONLY_FOR_TRAINING = ("num_batches_tracked", "n_averaged")  # The counters of batch norms and of AveragedModel.
_MAX_NESTING = 3
_OTHER_ARGUMENTS = "If it was trained with other arguments, name a function that builds it with them: model.py:build."
_ONE_PREFIX = "If the model is one part of what was saved, give that part's prefix with --weights-key."
_SHARD = re.compile(r"-\d+-of-\d+\.\w+$")


def load_weights(model: nn.Module, path: Path, key: str | None = None) -> None:
    """Loads the state dict in `path`, or the one under `key`. Raises InputError unless it has exactly the weights."""
    own = model.state_dict(keep_vars=True)
    given = _with_ties(_choose(path, key, own), own, path)
    is_meta = any(isinstance(tensor, torch.Tensor) and tensor.is_meta for tensor in own.values())
    if is_meta:  # There is no memory to copy into, so the tensors are assigned, and nothing else would cast them.
        cast = {name: x.to(own[name].dtype) for name, x in given.items() if isinstance(own.get(name), torch.Tensor)}
    own.clear()  # Reused, since it carries the versions that some layers ask for.
    own.update(given | cast if is_meta else given)
    try:
        missing, unexpected = model.load_state_dict(own, strict=False, assign=is_meta)
    except RuntimeError as error:
        problems = [line.strip() for line in str(error).splitlines()[1:]] or [str(error)]
        raise _mismatch(path, [_some(problems, "\n  ", 3)]) from error
    missing, unexpected = ([x for x in names if not x.endswith(_ONLY_FOR_TRAINING)] for names in (missing, unexpected))
    problems = [f"The file lacks {_some(missing)}."] * bool(missing)
    problems += [f"The model has no {_some(unexpected)}."] * bool(unexpected)
    if missing and _SHARD.search(path.name):
        raise _mismatch(path, problems, f"It is one shard of a checkpoint. {SHARDS_ADVICE}")
    if problems:
        raise _mismatch(path, problems, _OTHER_ARGUMENTS if missing else _ONE_PREFIX)
    if invalid := [name for name, parameter in model.named_parameters() if parameter.isnan().any()]:
        warn(f"{path} has NaN in {_some(invalid)}, so the model's results may be NaN too.")
    # Not the buffers, in which a mask's -1e9 may well become -inf.
    if overflowed := [name for name, tensor in model.named_parameters() if _overflowed(given.get(name), tensor)]:
        raise _mismatch(
            path,
            [f"The model's dtype can't hold the values of {_some(overflowed)}."],
            "Build the model in float32, and choose how it computes with --precision.",
        )


def _overflowed(saved: torch.Tensor | None, loaded: torch.Tensor) -> bool:
    if saved is None or loaded.dtype != torch.float16 or saved.dtype == torch.float16:
        return False
    return bool((loaded.isinf().cpu() & ~saved.float().isinf()).any())


def _mismatch(path: Path, problems: list[str], advice: str = _OTHER_ARGUMENTS) -> InputError:
    return InputError("\n  ".join([f"The weights in {path} don't fit the model.", *problems]) + f"\n{advice}")


def _some(items: Sequence[str], separator: str = ", ", limit: int = 5) -> str:
    return separator.join([*items[:limit], *[f"and {len(items) - limit:,} more"] * (len(items) > limit)])


def _choose(path: Path, key: str | None, own: StateDict) -> StateDict:
    """The state dict in the file that has the most of the model's names, renamed to those."""
    found = dict(_state_dicts(read_checkpoint(path)))
    if not found:
        raise InputError(f"{path} holds no state dict. Save one with torch.save(model.state_dict(), FILE).")
    if key is not None:
        # A key may go on into the names, as state_dict.generator does for a GAN.
        paths = {f"{place}.{name}".lstrip("."): x for place, weights in found.items() for name, x in weights.items()}
        below = {name.removeprefix(f"{key}."): x for name, x in paths.items() if name.startswith(f"{key}.")}
        if not any(isinstance(value, torch.Tensor) for value in below.values()):
            prefixes = dict.fromkeys(f"{at}.{name.partition('.')[0]}".lstrip(".") for at in found for name in found[at])
            raise InputError(f"{path} has no weights under {key!r}. It has {_some(list(prefixes), limit=10)}.")
        found = {key: found.get(key, below)}
    found = {place: _renamed(weights, own) for place, weights in found.items()}
    ranks = {place: (len(x.keys() & own.keys()), -len(x.keys() - own.keys())) for place, x in found.items()}
    best = max(found, key=ranks.__getitem__)
    if not ranks[best][0]:  # None fits, and the largest makes the most telling error.
        return max(found.values(), key=len)
    rivals = [place for place in found if ranks[place][0] == ranks[best][0]]
    if not all(_same(value, found[place].get(name)) for place in rivals for name, value in found[best].items()):
        raise InputError(
            f"{path} has different weights for this model under {' and '.join(map(repr, rivals))}. "
            f"Choose with --weights-key, as in --weights-key {rivals[-1]}."
        )
    return found[best]


def _state_dicts(content: object, place: tuple[str, ...] = ()) -> Iterator[tuple[str, StateDict]]:
    """Each dict of named tensors in `content`, with the keys that lead to it."""
    if isinstance(content, Mapping):
        named = {name: value for name, value in content.items() if isinstance(name, str)}
        if any(isinstance(value, torch.Tensor) for value in named.values()):
            yield ".".join(place), named
    elif isinstance(content, list | tuple):
        named = {str(index): value for index, value in enumerate(content)}
    else:
        return
    for name, value in named.items() if len(place) < _MAX_NESTING else ():
        yield from _state_dicts(value, (*place, name))


def _renamed(weights: StateDict, own: StateDict) -> StateDict:
    """`weights` under the model's names, and without entries such as the epoch."""
    targets = {_unwrapped(name): name for name in own}
    prefixes = Counter({"": 0})  # A LightningModule, for one, adds the name of its attribute.
    for parts in (_unwrapped(name).split(".") for name in weights):
        starts = [start for start in range(len(parts)) if ".".join(parts[start:]) in targets]
        prefixes.update("".join(f"{part}." for part in parts[:start]) for start in starts)
    prefix = max(prefixes, key=prefixes.__getitem__)
    renamed = {}
    for name, value in weights.items():
        short = _unwrapped(name).removeprefix(prefix)
        target = name if name in own and not prefix else targets.get(short, short)
        if target in own or isinstance(value, torch.Tensor):
            renamed[f"second {target}" if target in renamed else target] = value  # Reported as unexpected.
    return renamed


def _unwrapped(name: str) -> str:
    *path, last = name.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPERS), last])


def _with_ties(given: StateDict, own: StateDict, path: Path) -> StateDict:
    """Adds the other names of each tied weight, since safetensors stores only one."""
    ties: dict[object, list[str]] = {}
    for name, tensor in own.items():
        if isinstance(tensor, torch.Tensor):
            has_memory = not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided and tensor.data_ptr()
            place = (tensor.data_ptr(), tensor.shape, tensor.stride()) if has_memory else id(tensor)
            ties.setdefault(place, []).append(name)
    for names in ties.values():
        if present := [name for name in names if name in given]:
            if not all(_same(given[present[0]], given[name]) for name in present):
                raise _mismatch(path, [f"The model ties {' to '.join(present)}, but their values in the file differ."])
            given |= dict.fromkeys(names, given[present[0]])
    return given


def _same(first: object, second: object) -> bool:
    if first is second or not isinstance(first, torch.Tensor):
        return True
    return isinstance(second, torch.Tensor) and (first.is_set_to(second) or torch.equal(first, second))

"""The parser of one subcommand, which tidies the words of a command line before argparse reads them."""

import argparse
import difflib
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fx2trt.cli import spellings

_MODEL_FLAGS = "help input random-weights precision"
_PLACEMENT_FLAGS = "samples keep-fp32 no-overflow-guard plugins keep-in-torch min-acc-module-size output"
# An abbreviation that stood for one of these in the first release still does, whatever flags are added.
_RELEASED_FLAGS = {
    "lower": f"{_MODEL_FLAGS} {_PLACEMENT_FLAGS} with-reference cache-dir optimization-level max-workspace-size "
    "compute-capabilities timing-cache-prefix tolerance no-verify no-tf32 device verbose",
    "explain": f"{_MODEL_FLAGS} {_PLACEMENT_FLAGS} format",
    "bench": f"{_MODEL_FLAGS} batch-sizes iterations json",
    "inspect": "help json",
    "export-triton": "help name model-version max-queue-delay no-batching",
    "check": "help",
}
_ALIASES = {"--compute-capability": "--compute-capabilities", "--input-shape": "--input", "--weight": "--weights"}
# What to write instead of the flags of trtexec and of training scripts.
_INSTEAD = {
    "--(fp16|half)": "--precision fp16",
    "--(bf16|int8|fp8)": r"--precision \1",
    "--(min|opt|max)Shapes": "a range in --input, as in x:1..4..8x3x224x224",
    "--saveEngine": "-o FILE --format plan",
    "--(checkpoint|ckpt|state-dict)": "--weights",
    "--(model|onnx)": "a PyTorch MODEL, without a flag",
}
_SEPARABLE = {"batch_sizes": r"\d+", "compute_capabilities": r"\d+\.\d|current", "plugins": r"layer_norm|gelu"}
"""The lists whose items may be separated by commas too, with the pattern of an item."""
_FLAG = re.compile(r"--|-[a-zA-Z]")
_MODEL_NAME = re.compile(r"/|\w:[^\W\d][\w.]*$")


@dataclass
class _Group:
    """A flag and the words that follow it, up to the next flag."""

    flag: str | None = None
    action: argparse.Action | None = None
    words: list[str] = field(default_factory=list)

    @property
    def dest(self) -> str:
        return self.action.dest if self.action else ""

    @property
    def is_list(self) -> bool:
        return self.action is not None and self.action.nargs in ("+", "*")

    @property
    def spare(self) -> int:
        """The number of words beyond those that the flag requires."""
        return len(self.words) - (self.action is not None and self.action.nargs in (None, "+"))

    def items(self) -> list[str]:
        if self.dest == "input":  # The shell splits `[1, 3]` into two words.
            return [" ".join(self.words)] if self.words else []
        if self.dest not in _SEPARABLE:
            return self.words
        items = re.findall(r"[^\s,;()\[\]]+", " ".join(self.words))
        return list(map(spellings.compute_capability, items)) if self.dest == "compute_capabilities" else items

    def is_valid(self) -> bool | None:
        """Whether the flag takes all the words, or None if it takes any names."""
        if self.dest == "input":
            return all(map(spellings.read_inputs, self.items()))
        if self.dest in _SEPARABLE:
            return all(re.fullmatch(_SEPARABLE[self.dest], item) for item in self.items())
        return None


class CommandParser(argparse.ArgumentParser):
    """Lets MODEL or FILE follow a flag that takes a list, and lets lists be written with commas."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        end = words.index("--") if "--" in words else len(words)
        groups = self._grouped(words[:end])
        has_positional = words[end + 1 :] or any(group.spare > 0 and not group.is_list for group in groups)
        positionals = [action.dest for action in self._actions if not action.option_strings]
        if positionals == ["model"] and not has_positional:
            groups[0].words += self._take_model(groups)
        elif positionals == ["archive"] and not has_positional:
            lists = [group for group in groups if group.is_list and group.spare > 0]
            groups[0].words += [group.words.pop() for group in lists if os.path.isfile(group.words[-1])]
        tidied = []
        for group in groups:
            items = group.items()
            if group.flag and group.dest == "input" and items:  # Attached, since -1x3 would pass for a flag.
                tidied.append(f"--input={items[0]}")
            else:
                tidied += [group.flag, *items] if group.flag else items
        return super().parse_known_args([*tidied, *words[end:]], namespace)

    def _grouped(self, words: Sequence[str]) -> list[_Group]:
        actions = {flag: action for action in self._actions for flag in action.option_strings}
        groups = [_Group()]
        for word in words:
            if not _FLAG.match(word):
                groups[-1].words.append(word)
                continue
            name, equals, value = word.partition("=")
            flag = self._in_full(name.replace("_", "-"), list(actions))
            if flag is None:  # An ambiguous flag, or one like -i1x3.
                groups.append(_Group(word))
            elif not equals:
                groups.append(_Group(flag, actions[flag]))
            elif actions[flag].dest in ("input", *_SEPARABLE):
                groups.append(_Group(flag, actions[flag], [value]))
            else:
                groups.append(_Group(f"{flag}={value}"))
        return groups

    def _in_full(self, name: str, flags: list[str]) -> str | None:
        """The flag that `name` stands for, or None to leave that to argparse."""
        if name in flags:
            return name
        if _ALIASES.get(name) in flags:
            return _ALIASES[name]
        released = [f"--{flag}" for flag in _RELEASED_FLAGS.get(self.prog.split()[-1], "").split()]
        for known in (released, flags):
            if len(matches := [flag for flag in known if flag.startswith(name)]) == 1:
                return matches[0]
        if name.startswith("--") and not matches:
            instead = [re.sub(old, new, name) for old, new in _INSTEAD.items() if re.fullmatch(old, name)]
            hints = (instead if "--weights" in flags else []) or difflib.get_close_matches(name, flags, 1, 0.75)
            self.error(f"unrecognized arguments: {name}" + "".join(f". Did you mean {hint}?" for hint in hints))
        return None

    def _take_model(self, groups: list[_Group]) -> list[str]:
        """Removes and returns the last word of the list that has swallowed MODEL, if one has."""
        possible = [group for group in groups if group.is_list and group.spare > 0 and not group.is_valid()]
        likely = (
            [group for group in possible if _MODEL_NAME.search(group.words[-1]) or os.path.isfile(group.words[-1])]
            or [group for group in possible if group.is_valid() is False]
            or possible
        )
        if len(likely) > 1:
            self.error(f"MODEL could be {' or '.join(group.words[-1] for group in likely)}. Put it before the options.")
        return [group.words.pop() for group in likely]

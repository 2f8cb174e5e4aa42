"""Rewrites the library's advice for the command line, where `device='cpu'` is typed as `--device cpu`."""

import re

from fx2trt.core.options import FIELDS

_FLAGS = {name: f"--{name.replace('_', '-')}" for name, field in FIELDS.items() if field.metadata["help"]} | {
    "lower_precision": "--precision",
    "with_reference": "--with-reference",
    "allow_ops": "--allow-ops",
    "allow_host_code": "--allow-host-code",
}
_ON_BY_DEFAULT = {name for name, field in FIELDS.items() if field.default is True}
_WORD = r"""['"]([\w.]+)['"]"""
_ARGUMENT = re.compile(rf"(?<!\S)({'|'.join(_FLAGS)})=(True|False|\d+|{_WORD}|\[{_WORD}(?:, {_WORD})*\])")
_SOURCE_INDENT = " " * 4


def with_flags(message: str) -> str:
    """Returns `message` with a flag for each keyword argument, except in the lines that it cites from the model."""
    lines = message.split("\n")
    return "\n".join(line if line.startswith(_SOURCE_INDENT) else _ARGUMENT.sub(_flag, line) for line in lines)


def _flag(argument: re.Match[str]) -> str:
    name, value = argument.group(1, 2)
    flag = _FLAGS[name]
    negated = f"--no-{flag.removeprefix('--')}"
    if value == "True":
        return f"without {negated}" if name in _ON_BY_DEFAULT else flag
    if value == "False":
        return negated
    return " ".join([flag, *(re.findall(_WORD, value) or [value])])

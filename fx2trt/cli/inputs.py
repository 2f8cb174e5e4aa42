"""Creates example inputs and their specs from `--input` arguments or from an exported program."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from fx2trt.cli.spellings import WrittenInput, read_inputs
from fx2trt.core import structure
from fx2trt.core.specs import MAX_SIZE, InputTensorSpec, validate
from fx2trt.errors import InputError, warn
from fx2trt.lowering.program_specs import range_of, specs_of_program
from fx2trt.tracer.export.capture import program_inputs

_MAX_RANK = 64
_UNBOUNDED = re.compile(r"(?<![\d.])-1|\?|None|(?:^|[(\[=:])(?:[BN]|batch\w*?)[x,]", re.IGNORECASE)


@dataclass(frozen=True)
class Input:
    text: str
    name: str | None
    is_keyword: bool
    spec: InputTensorSpec
    tensor: torch.Tensor


@dataclass(frozen=True)
class Inputs:
    args: Sequence[Any]
    kwargs: dict[str, Any]
    specs: list[InputTensorSpec]
    positions: Sequence[int] = ()
    """Where on the command line each of the `specs` was given."""


def parse_inputs(texts: Sequence[str]) -> list[Input]:
    """Parses `--input` values to specs and random tensors. Integers are 0 or 1, valid as token ids and as masks."""
    written = [each for text in texts for each in _read(text)]
    specs = list(map(_spec_of, written))
    validate(specs, [each.text for each in written])
    names = [each.name for each in written if each.name is not None]
    if len(set(names)) < len(names):
        raise InputError("Two inputs have the same name.")
    torch.manual_seed(0)
    return [
        Input(each.text, each.name, each.is_keyword, spec, spec.to_random_tensor())
        for each, spec in zip(written, specs, strict=True)
    ]


def _read(text: str) -> list[WrittenInput]:
    if written := read_inputs(text):
        return written
    hint = " TensorRT needs the bounds of a dynamic size, so write it as MIN..MAX." if _UNBOUNDED.search(text) else ""
    raise InputError(
        f"--input {text:.200} is not [NAME=]SHAPE[:DTYPE], as in 1..8x3x224x224 or input_ids=1x128:int64.{hint}"
    )


def _spec_of(written: WrittenInput) -> InputTensorSpec:
    text, dtype = written.text, vars(torch).get(written.dtype)
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"--input {text} does not name a torch dtype, such as float32, float16, int64 or bool.")
    if any(len(size) > 20 or int(size) > MAX_SIZE for axis in written.axes for size in axis):
        raise InputError(f"--input {text:.200} has a size above {MAX_SIZE:,}, which is TensorRT's limit.")
    axes = [list(map(int, axis)) for axis in written.axes]
    if "x" in written.shape.lower() and "," in written.shape:
        warn(f"--input {text:.200} is read as one shape. To give several inputs, separate them with spaces.")
    if len(axes) > _MAX_RANK:
        raise InputError(f"--input {text:.200} has {len(axes)} dimensions, but torch's limit is {_MAX_RANK}.")
    low, opt, high = ([sizes[min(corner, len(sizes) - 1)] for sizes in axes] for corner in range(3))
    if math.prod(opt) > MAX_SIZE:
        raise InputError(
            f"--input {text:.200} has more than {MAX_SIZE:,} elements, which is TensorRT's limit. "
            "For a range, give a smaller opt size, as in MIN..OPT..MAX."
        )
    return InputTensorSpec.from_ranges([(tuple(low), tuple(opt), tuple(high))], dtype)


def inputs_of_program(program: ExportedProgram) -> Inputs:
    """Returns an exported program's example inputs, with specs that cover the ranges of its dynamic dimensions."""
    if not program.example_inputs:
        raise InputError("The file holds no example inputs, so give them with --input.")
    args, kwargs = program.example_inputs
    examples: list[torch.Tensor] = []
    structure.flatten((args, kwargs), "inputs", examples)
    sizes = [size for traced in program_inputs(program) for size in traced.shape if not isinstance(size, int)]
    if not all(range_of(program, size) for size in sizes):
        raise InputError("The program has a dynamic size without a maximum, so give the ranges with --input.")
    return Inputs(args, kwargs, specs_of_program(program, examples) or InputTensorSpec.from_tensors(examples))


def require_exported_for(
    program: ExportedProgram, file: str, specs: Sequence[InputTensorSpec], batch_sizes: Sequence[int]
) -> None:
    """Raises InputError if `specs` or `batch_sizes` have sizes that were ruled out when `program` was exported."""
    inputs = program_inputs(program)
    advice = (
        "Export the model again with dynamic_shapes, as in ({0: torch.export.Dim.DYNAMIC},) and with an example size "
        "of at least 2, or give its code as MODEL, as in model.py:Net --weights FILE."
    )
    leading = [traced.shape[0] for traced in inputs if traced.ndim]
    if leading and all(isinstance(size, int) for size in leading) and set(batch_sizes) - {leading[0]}:
        raise InputError(f"{file} was exported with the static batch size {leading[0]}, so that can't vary. {advice}")
    if len(inputs) != len(specs):
        raise InputError(f"{file} takes {len(inputs)} input tensor(s), but --input gives {len(specs)}.")
    for number, (traced, spec) in enumerate(zip(inputs, specs, strict=True), 1):
        place = f"input {number}" if len(specs) > 1 else "its input"
        if traced.ndim != len(spec.shape):
            raise InputError(f"{file} was exported with {traced.ndim} dimension(s) in {place}, not {len(spec.shape)}.")
        for axis, (size, low, opt, high) in enumerate(zip(traced.shape, *spec.range_in(0), strict=True)):
            if isinstance(size, int) and not low == high == size:
                exported = f"the static size {size}"
            elif (bounds := range_of(program, size)) and opt > bounds[1]:  # A larger maximum is clamped, and warns.
                exported = f"sizes up to {bounds[1]}"
            else:
                continue
            asked = f"be {low}" if low == high else f"range from {low} to {high}"
            raise InputError(
                f"{file} was exported with {exported} in dimension {axis} of {place}, so that can't {asked}. {advice}"
            )

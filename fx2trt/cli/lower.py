"""`fx2trt lower`: builds an engine and writes its plan."""

import argparse
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from fx2trt import backend
from fx2trt.cli.inputs import Inputs, inputs_of_program, parse_inputs
from fx2trt.cli.models import load_model
from fx2trt.errors import InputError
from fx2trt.lower import lower_to_trt


def run(options: argparse.Namespace) -> int:
    output: Path = options.output
    if output.is_dir() or not output.parent.is_dir():
        raise InputError(f"{output} can't be written: it must name a file in a folder that exists.")
    inputs = parse_inputs(options.input) if options.input else None
    samples = _load_samples(options.samples) if options.samples else None
    if inputs is None and samples is None and not options.model.endswith(".pt2"):
        raise InputError("Give each of the model's inputs with --input, as in --input 1x3x224x224.")
    model = load_model(options.model, random_weights=options.random_weights)
    if inputs is None and isinstance(model, ExportedProgram):
        inputs = inputs_of_program(model)
    if samples:
        args, kwargs = _as_example(samples[0], inputs)
    else:
        assert inputs is not None
        args, kwargs = inputs.args, inputs.kwargs
    measures = options.precision in ("int8", "fp8") or (options.precision == "fp16" and options.overflow_guard)

    started = time.perf_counter()
    lowered = lower_to_trt(
        model,
        args,
        kwarg_inputs=kwargs,
        input_specs=inputs.specs if inputs else None,
        lower_precision=options.precision,
        calibration_inputs=samples if measures else None,
        keep_fp32=options.keep_fp32,
        overflow_guard=options.overflow_guard,
        tolerance=options.tolerance,
        verbose_log=options.verbose,
        verify=options.verify,
        tf32=options.tf32,
        device=options.device,
    )
    plan = lowered.engine.plan
    seconds = time.perf_counter() - started
    _write_whole(output, plan)
    print(f"Wrote {output}: {len(plan) / 1e6:.1f} MB, built by {backend.describe()} in {seconds:.0f} s")
    print(lowered.summary())
    return 0


def _load_samples(path: Path) -> list[Any]:
    """A list of calls: each a tensor, a tuple of arguments, or a dict of them by name."""
    try:
        samples = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Torch has no one error for a file that it can't read.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{path} is no file of tensors, tuples and plain dicts from torch.save: {reason}") from error
    if not (
        isinstance(samples, list)
        and samples
        and all(isinstance(x, torch.Tensor | tuple | list | dict) for x in samples)
    ):
        raise InputError(f"{path} must hold a list of calls: each a tensor, a tuple of arguments or a dict of them.")
    return [(sample,) if isinstance(sample, torch.Tensor) else sample for sample in samples]


def _as_example(sample: Any, inputs: Inputs | None) -> tuple[Sequence[Any], dict[str, Any]]:
    """The arguments of `sample`, in the order of the specs."""
    args, kwargs = ((), sample) if isinstance(sample, dict) else (sample, {})
    if inputs is None:
        return args, kwargs
    if len(args) != len(inputs.args) or kwargs.keys() != inputs.kwargs.keys():
        raise InputError(
            f"The first sample has {len(args)} positional argument(s) and the keywords {list(kwargs)}, "
            f"but the model's inputs are {len(inputs.args)} and {list(inputs.kwargs)}."
        )
    return args, {name: kwargs[name] for name in inputs.kwargs}


def _write_whole(path: Path, data: bytes) -> None:
    """Leaves an older file as it was if the write fails midway."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as error:
        raise InputError(f"{path} can't be written: {error.strerror}.") from error
    finally:
        partial.unlink(missing_ok=True)

"""`fx2trt lower`: builds an engine and writes its plan."""

import argparse
import os
import time
from pathlib import Path

from torch.export import ExportedProgram

from fx2trt import backend
from fx2trt.cli.inputs import inputs_of_program, parse_inputs
from fx2trt.cli.models import load_model
from fx2trt.errors import InputError
from fx2trt.lower import lower_to_trt


def run(options: argparse.Namespace) -> int:
    output: Path = options.output
    if output.is_dir() or not output.parent.is_dir():
        raise InputError(f"{output} can't be written: it must name a file in a folder that exists.")
    inputs = parse_inputs(options.input) if options.input else None
    if inputs is None and not options.model.endswith(".pt2"):
        raise InputError("Give each of the model's inputs with --input, as in --input 1x3x224x224.")
    model = load_model(options.model, random_weights=options.random_weights)
    if inputs is None:
        assert isinstance(model, ExportedProgram)
        inputs = inputs_of_program(model)

    started = time.perf_counter()
    lowered = lower_to_trt(
        model,
        inputs.args,
        kwarg_inputs=inputs.kwargs,
        input_specs=inputs.specs,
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

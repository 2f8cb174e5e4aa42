"""Turns a command line that names a model into the arguments of `lower_to_trt`."""

import argparse
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import ExportedProgram

from fx2trt.backend import trt
from fx2trt.cli.binding import arrange, bind
from fx2trt.cli.file_kinds import Kind
from fx2trt.cli.inputs import Input, inputs_of_program, parse_inputs, require_exported_for
from fx2trt.cli.models import file_kind, load_model
from fx2trt.cli.outputs import protecting_model_files, refuse_to_overwrite
from fx2trt.core.options import FIELDS
from fx2trt.core.specs import count_profiles
from fx2trt.errors import InputError, NoEffectWarning
from fx2trt.lowering.options import LoweringOptions
from fx2trt.serialization.files import require_regular_file

_BATCH_SWITCHES = ("dynamic_batch", "explicit_batch_dimension")
"""With either of these off, `max_batch_size` can't contradict a range."""


class Request(NamedTuple):
    """The arguments of the call `lower_to_trt(model, args, **keywords)`."""

    model: nn.Module | ExportedProgram
    args: Sequence[Any]
    keywords: dict[str, Any]
    """`kwarg_inputs`, `input_specs`, and each option whose flag was given."""


def load_request(options: argparse.Namespace) -> Request:
    keywords = _lowering_keywords(options)
    outputs = [options.output] if getattr(options, "output", None) else []
    if prefix := keywords.get("timing_cache_prefix"):
        outputs.append(Path(os.path.expanduser(f"{prefix}_timings.bin")))
    refuse_to_overwrite(outputs, filter(None, [options.model, options.samples, options.weights]))
    kind = file_kind(options.model)
    given = parse_inputs(options.input) if options.input else None
    samples = _load_samples(options.samples) if options.samples else None
    if given is None and samples is None and kind is not Kind.EXPORTED:
        raise InputError("Give each of the model's inputs with --input, as in --input 1x3x224x224.")
    with protecting_model_files(outputs, options.model):
        model = load_model(
            options.model,
            random_weights=options.random_weights,
            weights=options.weights,
            weights_key=options.weights_key,
        )
    inputs = bind(given, model) if given else None
    if isinstance(model, ExportedProgram):
        inputs = inputs or inputs_of_program(model)
        batches = [*(getattr(options, "batch_sizes", None) or ())]
        if keywords.get("max_batch_size") and keywords.get("dynamic_batch", True):
            batches += [1, keywords["max_batch_size"]]
        require_exported_for(model, options.model, inputs.specs, batches)
    if inputs:
        args, kwargs = arrange(samples[0], inputs, model) if samples else (inputs.args, inputs.kwargs)
    else:
        assert samples
        args, kwargs = ((), samples[0]) if isinstance(samples[0], dict) else (samples[0], {})

    specs = inputs.specs if inputs else None
    if "max_batch_size" in keywords and not count_profiles(specs or []):  # Static specs only repeat the example.
        specs = None
        if given and inputs and samples:  # Lowering would see only the sample.
            _require_like_inputs([*args, *kwargs.values()], [given[position] for position in inputs.positions])
    elif "max_batch_size" in keywords and all(keywords.get(x, True) for x in _BATCH_SWITCHES):
        raise InputError(
            "--max-batch-size is for static shapes, and these have a range. Give the batch its range in --input "
            f"instead, as in 1..{keywords['max_batch_size']}x3x224x224."
        )
    if inputs and len(names := keywords.get("input_names", ())) >= len(inputs.positions) > 0:
        keywords["input_names"] = [*(names[x] for x in inputs.positions), *names[len(inputs.positions) :]]
    keywords |= {"kwarg_inputs": kwargs, "input_specs": specs}
    precision = keywords.get("lower_precision")
    calibrates = precision in ("int8", "fp8", "nvfp4") or keywords.get("weight_precision") == "int4"
    if samples and (calibrates or (precision == "fp16" and keywords.get("overflow_guard", True))):
        keywords["calibration_inputs"] = samples
    return Request(model, args, keywords)


def _require_like_inputs(sample: Sequence[Any], inputs: Sequence[Input]) -> None:
    """Raises InputError if `sample` differs from `inputs` in more than its batch size."""
    for value, each in zip(sample, inputs, strict=True):
        if isinstance(value, torch.Tensor) and (
            (value.dtype, value.ndim, value.shape[1:]) != (each.tensor.dtype, each.tensor.ndim, each.tensor.shape[1:])
        ):
            raise InputError(f"--input gives {each.text}, but the first sample has {list(value.shape)} {value.dtype}.")


def _lowering_keywords(options: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `lower_to_trt` whose flags were given. They are validated before the model is loaded."""
    keywords = {name: value for name, value in vars(options).items() if name in FIELDS}
    if "profiling_verbosity" in keywords:
        keywords["profiling_verbosity"] = getattr(trt.ProfilingVerbosity, keywords["profiling_verbosity"].upper())
    if "timing_cache_prefix" in keywords:
        keywords["save_timing_cache"] = True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NoEffectWarning)  # Lowering gives these warnings.
        LoweringOptions.from_keywords(keywords)
    return keywords


def _load_samples(path: Path) -> list[Any]:
    """Loads a list of calls, each of which is a tensor, a tuple of arguments, or a dict of them by name."""
    try:
        require_regular_file(path)
        samples = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Torch has no one error for a file that it can't read.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{path} is not a file of tensors, tuples and plain dicts from torch.save: {reason}"
        ) from error
    if not (
        isinstance(samples, list)
        and samples
        and all(isinstance(x, torch.Tensor | tuple | list | dict) for x in samples)
    ):
        raise InputError(f"{path} must hold a list of calls: each a tensor, a tuple of arguments or a dict of them.")
    return [(sample,) if isinstance(sample, torch.Tensor) else sample for sample in samples]

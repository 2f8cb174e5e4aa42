"""Lowers the encoder and the decoder of a transformers model."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from fx2trt.core.options import GraphOptions, require_positive_int
from fx2trt.core.precision import LowerPrecision, parse_precision
from fx2trt.errors import InputError, warn_of_no_effect
from fx2trt.generation.architecture import (
    Architecture,
    example_prompt,
    language_model,
    position_limit,
    refusing,
    rehearsal_copy,
    settings_of,
    unsupported,
)
from fx2trt.generation.rehearsal import Rehearsal
from fx2trt.generation.specs import Request
from fx2trt.generation.tied_embeddings import with_aligned_table
from fx2trt.lowering.meta_weights import explaining_meta_weights
from fx2trt.lowering.options import LoweringOptions
from fx2trt.lowering.whole import lower_whole
from fx2trt.runtime.generation.model import GenerationModel
from fx2trt.runtime.generation.settings import assemble
from fx2trt.tracer.eager.example import eager_reference

_DEFAULT_LENGTH = 2048
_EXAMPLE_LENGTH = 8
_SHAPE_OPTIONS = ("kwarg_inputs", "input_specs", "explicit_batch_dimension", "dynamic_batch")


def lower(
    model: Any, max_batch_size: int, max_length: int | None, max_input_length: int | None, keywords: Mapping[str, Any]
) -> GenerationModel:
    options = LoweringOptions.from_keywords({"in_place_kv_cache": True, **keywords})
    for name in filter(_SHAPE_OPTIONS.__contains__, options.graph.changed()):
        raise InputError(f"lower_for_generation does not take {name}: max_batch_size and max_length set the shapes.")
    if options.graph.names_tensors:
        raise InputError("lower_for_generation takes no input_names or output_names: only generate calls its engines.")
    model = language_model(model)
    if options.graph.mutable_weights and model.config.is_encoder_decoder:
        raise InputError("mutable_weights is not supported for generation with an encoder-decoder model.")
    request = _request(model, max_batch_size, max_length, max_input_length)
    with explaining_meta_weights(model):
        return _lower(model, request, options.with_graph(**_selections(model, options.graph)))


def _lower(original: Any, request: Request, options: LoweringOptions) -> GenerationModel:
    model, graph = rehearsal_copy(original), options.graph
    lengths = min(request.max_length, _EXAMPLE_LENGTH), min(request.max_input_length, _EXAMPLE_LENGTH - 2)
    with refusing(original, "in PyTorch"):
        prompt = example_prompt(model, min(request.max_batch_size, 2), *lengths)
        found = _checked_architecture(model, prompt, request)
    with eager_reference(list(prompt.values()), model):
        rehearsal = Rehearsal(model, found, request, _cache_dtype(found.cache[0].dtype, graph))
        examples = rehearsal.example_calls(prompt)
        additional = rehearsal.calls_for(graph.additional_inputs, "additional_inputs")
        calibrates = graph.calibration_inputs is not None
        calibration = rehearsal.calls_for(graph.calibration_inputs, "calibration_inputs")
    traced, lowered = original if graph.mutable_weights else with_aligned_table(original), {}
    for name, part in rehearsal.parts.items():
        part.model = traced
        example, *others = examples[name]
        own = options.with_graph(
            input_specs=list(rehearsal.specs.values()) if name == "decoder" else request.encoder(example),
            additional_inputs=[*others, *additional[name]],
            calibration_inputs=calibration[name] if calibrates else None,
        )
        lowered[name] = lower_whole(part, example, own)
        if lowered[name].state:
            raise unsupported(original, "it keeps state outside of its KV cache")
    return assemble(settings_of(original, found), lowered["decoder"], lowered.get("encoder"))


def _checked_architecture(model: Any, prompt: dict[str, torch.Tensor], request: Request) -> Architecture:
    with eager_reference(list(prompt.values()), model):
        found = Architecture.of(model, prompt)
        rehearsal = Rehearsal(model, found, request, found.cache[0].dtype)
        rehearsal.check(prompt)
        rehearsal.check_windows(prompt)
    return found


def _request(model: Any, max_batch_size: int, max_length: int | None, max_input_length: int | None) -> Request:
    require_positive_int("max_batch_size", max_batch_size)
    limit = position_limit(model.config)
    max_length = min(limit or _DEFAULT_LENGTH, _DEFAULT_LENGTH) if max_length is None else max_length
    _require_length("max_length", max_length, limit)
    if max_length < 2:
        raise InputError("max_length is 1, which leaves no room for a new token after the prompt.")
    if not (model.config.is_encoder_decoder and model.main_input_name == "input_ids"):
        warn_of_no_effect("the model has no text encoder", max_input_length=max_input_length is not None)
        return Request(max_batch_size, max_length, max_length, model.device)
    limit = position_limit(model.config, of_encoder=True)
    max_input_length = min(max_length, limit or max_length) if max_input_length is None else max_input_length
    _require_length("max_input_length", max_input_length, limit)
    return Request(max_batch_size, max_length, max_input_length, model.device)


def _require_length(name: str, length: int, limit: int | None) -> None:
    require_positive_int(name, length)
    if limit is not None and length > limit:
        raise InputError(f"{name} is {length}, but the model's position embeddings are fixed only up to {limit}.")


def _cache_dtype(own: torch.dtype, options: GraphOptions) -> torch.dtype:
    """The dtype in which the engine computes attention, so that it reads and writes the cache without a cast."""
    precision = parse_precision(options.lower_precision)
    if own != torch.float32 or precision in (None, LowerPrecision.FP32):
        return own
    return torch.bfloat16 if precision is LowerPrecision.BF16 else torch.float16


def _selections(model: nn.Module, options: GraphOptions) -> dict[str, Any]:
    """The options that name parts of `model`, with paths that start at the module around it."""
    modules = dict(model.named_modules(remove_duplicate=False))
    paths = [*modules, *model.state_dict()]

    def moved(entry: Any) -> Any:
        entry = next((path for path, module in modules.items() if module is entry), entry)  # A copy may be traced.
        is_path = isinstance(entry, str) and any(fnmatchcase(path, entry) for path in paths)
        return f"model.{entry}".rstrip(".") if is_path else entry

    given = {name: getattr(options, name) for name in ("keep_fp32", "keep_in_torch", "mutable_weights")}
    return {name: list(map(moved, value)) for name, value in given.items() if value and value is not True}

"""Finds out what a transformers model keeps in its cache, and refuses one that the engines could not follow."""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, GenerationConfig, GenerationMixin
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from fx2trt.core.tolerance import TOLERANCES, relative_error
from fx2trt.errors import InputError, UnsupportedError
from fx2trt.generation.steps import tensors_of
from fx2trt.runtime.generation.model import encode_settings
from fx2trt.tracer.eager.model_copy import independent_copy

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
_ADVICE = "fx2trt.accelerate may still put parts of it on engines."


def unsupported(model: Any, reason: str) -> UnsupportedError:
    return UnsupportedError(f"{type(model).__name__} can't be lowered for generation: {reason}. {_ADVICE}")


@contextlib.contextmanager
def refusing(model: Any, when: str) -> Iterator[None]:
    """Turns an error in the code of `model` into an UnsupportedError, which says `when` it was raised."""
    try:
        yield
    except (UnsupportedError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        message = str(error).partition("\n")[0].removesuffix(".")
        raise unsupported(model, f"{when} it raises {type(error).__name__}: {message}") from error


def language_model(model: Any) -> Any:
    """Returns `model`, or the model inside a PEFT wrapper, if it generates in a way that is supported."""
    if hasattr(model, "get_base_model") and not model.active_peft_config.is_prompt_learning:
        model = model.get_base_model()  # Its layers hold the adapters.
    if not (isinstance(model, transformers.PreTrainedModel) and isinstance(model, GenerationMixin)):
        raise InputError(
            "lower_for_generation takes a transformers model that has `generate`, as from AutoModelForCausalLM or "
            f"AutoModelForSeq2SeqLM, not a {type(model).__name__}."
        )
    config = model.config
    if config.model_type != "whisper" or not config.is_encoder_decoder:
        if model.main_input_name != "input_ids":
            raise unsupported(model, f"its input is {model.main_input_name}, and only Whisper's may be other than text")
        if type(model).generate is not GenerationMixin.generate:
            raise unsupported(model, "it has a `generate` of its own")
    if config._attn_implementation not in ("sdpa", "eager"):
        raise InputError(
            f"The model's attention is {config._attn_implementation!r}, which can't be traced. Call "
            "model.set_attn_implementation('sdpa') first; the engine has fused attention of its own."
        )
    return model


def position_limit(config: Any, *, of_encoder: bool = False) -> int | None:
    """The most tokens that the model has positions for, or None if it computes any position in the same way."""
    config = config.get_text_config(encoder=True) if of_encoder else config.get_text_config(decoder=True)
    names = ["max_position_embeddings", "max_source_positions" if of_encoder else "max_target_positions"]
    limit = next((getattr(config, name) for name in names if (getattr(config, name, None) or 0) > 0), None)
    if not (rope := getattr(config, "rope_parameters", None)):
        return limit
    # Dynamic scaling and LongRoPE change their frequencies past a length, which invalidates the cached keys.
    kinds = [each for each in (rope, *rope.values()) if isinstance(each, dict)]
    limits = [x["original_max_position_embeddings"] for x in kinds if x.get("rope_type") == "longrope"]
    limits += [limit for x in kinds if "dynamic" in str(x.get("rope_type"))]
    return min(limits, default=None)


@dataclass(frozen=True)
class Architecture:
    """The tensors that a model caches for one token, and for an encoder-decoder model, those of its encoder."""

    cache: list[Tensor]
    cross: list[Tensor]
    encoder_width: int
    needs_position_ids: bool
    """Whether the model's default positions are other than 0, 1, 2 and so on, as when they skip padding."""

    @classmethod
    def of(cls, model: Any, prompt: dict[str, Tensor]) -> "Architecture":
        """Runs `model` on `prompt`, with a cache that has no sliding windows."""
        is_split = model.config.is_encoder_decoder
        if not is_split:
            kinds = {type(layer) for layer in DynamicCache(config=model.config).layers}
            if other := sorted(kind.__name__ for kind in kinds - {DynamicLayer, DynamicSlidingWindowLayer}):
                raise unsupported(model, f"its cache has a {other[0]}, not only keys and values for each token")
        own, crossed = DynamicCache(), DynamicCache()
        cache = EncoderDecoderCache(own, crossed) if is_split else own
        output = model(**prompt, cache=cache, use_cache=True, return_dict=True)
        tensors, length = tensors_of(own), prompt["decoder_input_ids" if is_split else "input_ids"].shape[1]
        if not tensors or any(x is None or x.ndim != 4 or x.shape[2] != length for x in tensors):
            raise unsupported(model, "it does not keep keys and values for each token in a transformers Cache")
        if is_split:
            return cls(tensors, tensors_of(crossed), output.encoder_last_hidden_state.shape[-1], False)
        return cls(tensors, [], 0, _has_own_positions(model, prompt["input_ids"]))


def _has_own_positions(model: Any, tokens: Tensor) -> bool:
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return False
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    padded = {"input_ids": tokens, "attention_mask": (positions > 0).long(), "return_dict": True}
    default, counted = (model(**padded, position_ids=given).logits[:, -1] for given in (None, positions))
    return relative_error(default, counted) > TOLERANCES.get(model.dtype, 1e-3)


def vocabulary_sizes(model: Any) -> dict[str, int]:
    if not model.config.is_encoder_decoder:
        return {"input_vocab_size": _rows(model)}
    sizes = {"input_vocab_size": _rows(model.get_decoder())}
    return sizes | ({"encoder_vocab_size": _rows(model.get_encoder())} if model.main_input_name == "input_ids" else {})


def _rows(module: Any) -> int:
    return int(module.get_input_embeddings().weight.shape[0])


def settings_of(model: Any, found: Architecture) -> dict[str, str]:
    """The configs of `model`, for `assemble`."""
    config = model.config if model.config.is_encoder_decoder else model.config.get_text_config(decoder=True)
    values = {**config.to_dict(), **{alias: getattr(config, alias, None) for alias in config.attribute_map}}
    values["vocab_size"] = model.config.get_text_config(decoder=True).vocab_size
    values["needs_position_ids"] = found.needs_position_ids
    # Older configs repeat options of `generate`, which it would take for changes by the user.
    values = {name: x for name, x in values.items() if name in TOKEN_IDS or name not in vars(GenerationConfig())}
    generation_config = copy.deepcopy(model.generation_config)
    # A checkpoint's defaults for how PyTorch runs it don't change its results.
    generation_config.compile_config = None
    if generation_config.cache_implementation != "quantized":
        generation_config.cache_implementation = None
    return encode_settings(values | vocabulary_sizes(model), generation_config)


def rehearsal_copy(model: Any) -> Any:
    """A copy that shares the weights of `model`, and generates greedily whatever the checkpoint's defaults are."""
    twin: Any = independent_copy(model).eval()
    ids = {name: getattr(model.generation_config, name) for name in TOKEN_IDS}
    twin.generation_config = GenerationConfig(**ids | {"eos_token_id": None}, use_cache=True, disable_compile=True)
    return twin


def example_prompt(model: Any, batch: int, length: int, input_length: int) -> dict[str, Tensor]:
    """Arguments for the model's forward pass, with random tokens after the one that normally comes first."""
    generator, sizes = torch.Generator().manual_seed(0), vocabulary_sizes(model)
    config, defaults = model.config, model.generation_config
    tokens = torch.randint(sizes["input_vocab_size"], (batch, length), generator=generator, device="cpu")
    first = defaults.decoder_start_token_id if config.is_encoder_decoder else defaults.bos_token_id
    if isinstance(first, int) and 0 <= first < sizes["input_vocab_size"]:
        tokens[:, 0] = first  # It often has the largest activations, which the overflow guard must see.
    if not config.is_encoder_decoder:
        prompt = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    elif model.main_input_name == "input_ids":
        inputs = torch.randint(sizes["encoder_vocab_size"], (batch, input_length), generator=generator, device="cpu")
        prompt = {"input_ids": inputs, "attention_mask": torch.ones_like(inputs), "decoder_input_ids": tokens}
        prompt["attention_mask"][1:, max(input_length - 1, 1) :] = 0
    else:
        shape = batch, config.num_mel_bins, 2 * config.max_source_positions
        features = torch.randn(shape, generator=generator, device="cpu").to(model.dtype) / 2
        prompt = {"input_features": features, "decoder_input_ids": tokens}
    return {name: tensor.to(model.device) for name, tensor in prompt.items()}

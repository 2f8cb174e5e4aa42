"""Runs a GenerationModel on the PyTorch modules that will become its engines, to check them and to get examples."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, LogitsProcessorList

from fx2trt.core.tolerance import TOLERANCES, relative_error
from fx2trt.errors import InputError
from fx2trt.generation import steps
from fx2trt.generation.architecture import Architecture, refusing, settings_of, unsupported
from fx2trt.generation.specs import Request
from fx2trt.runtime.generation.cache import KVCache
from fx2trt.runtime.generation.settings import assemble
from fx2trt.runtime.generation.sizes import Sizes

Calls = dict[str, list[tuple[Any, ...]]]
"""Arguments for the encoder and the decoder, by those names."""

_CHECKED_TOKENS = 3
_CALIBRATED_TOKENS = 16
_CONSPICUOUS = 1e4
"""A cached value that changes the logits even as one of thousands of tokens, and that float16 can hold."""


class Rehearsal:
    """The encoder and the decoder of `model` in PyTorch, with a KV cache in `dtype`."""

    def __init__(self, model: Any, found: Architecture, request: Request, dtype: torch.dtype) -> None:
        self.specs = request.decoder(found, dtype, reads_text=model.main_input_name == "input_ids")
        self.parts: dict[str, nn.Module] = {"decoder": steps.Decoder(model)}
        if model.config.is_encoder_decoder:
            decoder = steps.CrossDecoder(model, found.encoder_width)
            self.parts = {"encoder": steps.Encoder(model, dtype), "decoder": decoder}
        self._original, self._tolerance = model, TOLERANCES.get(model.dtype, 1e-3)
        self._model = assemble(settings_of(model, found), **self.parts, sizes=Sizes.from_specs(self.specs))

    def example_calls(self, prompt: Mapping[str, Tensor]) -> Calls:
        """The calls for all but the last token of `prompt`, and for a step with that one."""
        prefix = "decoder_" * self._original.config.is_encoder_decoder
        prompt = dict(prompt)
        tokens = prompt.pop(f"{prefix}input_ids")
        # A gap stands for padding, whose own keys and values are arbitrary and could fail a comparison.
        mask = torch.ones_like(tokens)
        mask[-1, 1:2] = tokens.shape[1] == 2
        count = tokens.shape[1] - 1
        with self._recording() as calls:
            cache = None
            for begin, end in ((0, count), (count, count + 1)):
                prompt |= {f"{prefix}input_ids": tokens[:, begin:end], f"{prefix}attention_mask": mask[:, :end]}
                cache = self._model(**_with_positions(prompt, begin), cache=cache).cache
        return {name: made[: 1 if name == "encoder" else None] for name, made in calls.items()}

    def calls_for(self, prompts: Iterable[Any] | None, option: str) -> Calls:
        """The calls that the user's `prompts` lead to."""
        if isinstance(prompts, Tensor | Mapping | str) or not isinstance(prompts, Iterable | None):
            raise InputError(f"{option} must be a list of tokenized prompts, not a {type(prompts).__name__}.")
        completed = [self._completed(prompt, option) for prompt in (() if prompts is None else prompts)]
        with self._recording() as calls:
            for prompt in completed:
                self._model(**_with_positions(prompt), logits_to_keep=self._model.sizes.max_logits)
        return calls

    def _completed(self, prompt: Any, option: str) -> dict[str, Any]:
        """`prompt` as keyword arguments, with the start of the model's own answer if the decoder needs tokens."""
        model, parts = self._model, (prompt,) if isinstance(prompt, Tensor) else prompt
        if isinstance(parts, list | tuple) and len(parts) in (1, 2):
            parts = dict(zip((model.main_input_name, "attention_mask"), parts, strict=False))
        if not isinstance(parts, Mapping) or model.main_input_name not in parts:
            raise InputError(
                f"Each of {option} must be what a tokenizer or processor returns with return_tensors='pt', but one "
                f"is a {type(prompt).__name__} without {model.main_input_name}."
            )
        if not model.config.is_encoder_decoder or "decoder_input_ids" in parts:
            return dict(parts)
        count = min(_CALIBRATED_TOKENS, model.max_length - 1)
        return {**parts, "decoder_input_ids": GenerationMixin.generate(model, **parts, max_new_tokens=count)}

    @contextlib.contextmanager
    def _recording(self) -> Iterator[Calls]:
        calls: Calls = {name: [] for name in self.parts}
        empty_caches: dict[int, list[Tensor]] = {}  # Prompts share theirs, to save memory.

        def record(part: nn.Module, args: tuple[Any, ...]) -> None:
            if part is not self.parts["decoder"]:
                calls["encoder"].append(args)
                return
            tokens, mask, start, keep, cache, *more = args
            before = [tensor.clone() for tensor in cache]
            before = before if start else empty_caches.setdefault(len(tokens), before)
            calls["decoder"].append((tokens, mask.clone(), start, keep, before, *more))

        with contextlib.ExitStack() as hooks:
            for part in self.parts.values():
                hooks.enter_context(part.register_forward_pre_hook(record))
            yield calls

    def check(self, prompt: Mapping[str, Tensor]) -> None:
        """Raises UnsupportedError unless a few steps give the logits that the original's `generate` gets."""
        original, prompt = self._original, dict(prompt)
        name = "decoder_input_ids" if original.config.is_encoder_decoder else "input_ids"
        count = min(_CHECKED_TOKENS, prompt[name].shape[1] - 1)
        tokens, prompt[name] = prompt[name], prompt[name][:, :-count]
        if not original.config.is_encoder_decoder:
            prompt["attention_mask"] = torch.ones_like(prompt[name])
            prompt["attention_mask"][1:, : prompt[name].shape[1] // 2] = 0
        expected = _logits(original, prompt, tokens, count)
        with refusing(original, "with a static cache"):
            actual = _logits(self._model, prompt, tokens, count)
        if (difference := relative_error(actual, expected)) > self._tolerance:
            raise unsupported(original, f"with a static cache its logits are off by {difference:.1e} of their scale")

    def check_windows(self, prompt: Mapping[str, Tensor]) -> None:
        """Raises UnsupportedError if a layer attends to a token that its own sliding cache would have dropped."""
        config = self._original.config
        prefix = "decoder_" * config.is_encoder_decoder
        step = {name: tensor for name, tensor in prompt.items() if name != f"{prefix}attention_mask"}
        step[f"{prefix}input_ids"] = prompt[f"{prefix}input_ids"][:, :1]
        windows = [getattr(layer, "sliding_window", None) for layer in DynamicCache(config=config).layers]
        for window in sorted({size for size in windows if size and size < self._model.max_length}):
            cache, call = KVCache(length=window), _with_positions(step, window)
            expected = self._model(**call, cache=cache).logits
            for layer, size in zip(cache.layers, windows, strict=False):
                layer.values[:, :, 0] = _CONSPICUOUS * (size == window)
            cache.length = window
            if relative_error(self._model(**call, cache=cache).logits, expected) > self._tolerance:
                reason = (
                    f"its attention mask ignores its sliding window, so results would be wrong past max_length={window}"
                )
                raise unsupported(self._original, reason)


def _with_positions(prompt: dict[str, Any], start: int = 0) -> dict[str, Any]:
    """Adds the positions of a decoder-only model's tokens, which `generate` would pass."""
    if "decoder_input_ids" in prompt:
        return prompt
    tokens = prompt["input_ids"]
    return {"position_ids": torch.arange(start, start + tokens.shape[1], device=tokens.device)[None], **prompt}


def _logits(model: Any, prompt: Mapping[str, Tensor], tokens: Tensor, count: int) -> Tensor:
    """The logits of `count` steps that are forced to continue with `tokens`, so that ties don't matter."""

    def force(so_far: Tensor, scores: Tensor) -> Tensor:
        chosen = tokens[:, min(so_far.shape[1], tokens.shape[1] - 1), None] % scores.shape[1]
        return torch.zeros_like(scores).scatter_(1, chosen.to(scores.device), 1)

    options = {"return_dict_in_generate": True, "output_logits": True, "logits_processor": LogitsProcessorList([force])}
    output = GenerationMixin.generate(model, **prompt, max_new_tokens=count, **options)
    return torch.stack(output.logits)

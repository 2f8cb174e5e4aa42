import copy
import gc
import weakref

import pytest
import torch
import transformers

import fx2trt
from fx2trt import InputError, UnsupportedError, lower_for_generation
from fx2trt.generation import specs
from tests.generation import tiny
from tests.generation.tiny import assert_same_tokens, prompts


@pytest.fixture(scope="module")
def model():
    return tiny.causal("llama")


@pytest.fixture(scope="module")
def lowering(model):
    """The lowered copy of `model`, which reads at most 8 tokens in a call, and a reference to the copy's weights."""
    original = copy.deepcopy(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(specs, "MAX_CHUNK", 8)
        patch.setattr(specs, "MAX_LOGITS", 3)
        fast = lower_for_generation(original, max_batch_size=4, max_length=24, device="cpu")
    return fast, [weakref.ref(weight.untyped_storage()) for weight in original.parameters()]


@pytest.fixture
def fast(lowering):
    return lowering[0]


def test_one_engine_has_a_profile_for_steps_and_one_for_prompts(fast):
    [engine] = fast.engines
    assert [profile[0][2] for profile in engine.profiles] == [(4, 1), (4, 8)]
    assert fast.summary().startswith("Up to 4 sequence(s) of 24 tokens.")


def test_the_weights_of_the_original_are_freed(lowering):
    gc.collect()
    assert [storage() for storage in lowering[1] if storage() is not None] == []


@pytest.mark.parametrize("lengths", [[1], [2], [1, 5, 3], [19, 2, 9, 16]], ids=str)
def test_greedy_tokens_equal_eagers(fast, model, lengths):
    assert_same_tokens(fast, model, prompts(*lengths), max_new_tokens=5, no_repeat_ngram_size=2)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20, "temperature": 1.5, "num_return_sequences": 2},
        {"num_beams": 2, "num_return_sequences": 2},
        {"repetition_penalty": 2.0, "logits_processor": [transformers.NoRepeatNGramLogitsProcessor(1)]},
        {"guidance_scale": 2.0},
        {"prefill_chunk_size": 2},
        {"use_cache": False},
        {"cache_implementation": "static"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_of_generate(fast, model, options):
    assert_same_tokens(fast, model, prompts(2, 5), max_new_tokens=4, **options)


def test_speculative_decoding(fast, model):
    repeated = {"input_ids": prompts(3)["input_ids"].repeat(1, 3)}
    assert_same_tokens(fast, model, repeated, max_new_tokens=5, prompt_lookup_num_tokens=4)
    assert_same_tokens(fast, model, prompts(3), max_new_tokens=5, assistant_model=tiny.causal("llama", hidden_size=16))


def test_a_streamer_gets_each_token(fast):
    class Streamer(list):
        def put(self, tokens):
            self.extend(tokens.flatten().tolist())

        def end(self):
            self.append("end")

    streamer = Streamer()
    assert [*fast.generate(**prompts(3), max_new_tokens=3, streamer=streamer)[0].tolist(), "end"] == streamer


def test_a_returned_cache_continues_in_place(fast, model):
    first = fast.generate(**prompts(4), max_new_tokens=2, return_dict_in_generate=True)
    addresses = [tensor.data_ptr() for tensor in first.cache.tensors]
    longer = torch.cat([first.sequences, prompts(2)["input_ids"]], 1)
    assert torch.equal(
        fast.generate(longer, cache=first.cache, max_new_tokens=3), model.generate(longer, max_new_tokens=3)
    )
    assert first.cache.length == 10
    assert [tensor.data_ptr() for tensor in first.cache.tensors] == addresses


def test_a_call_returns_the_logits_of_every_token(fast, model):
    torch.testing.assert_close(fast(**prompts(10)).logits, model(**prompts(10)).logits, atol=1e-4, rtol=1e-4)


def test_a_sequence_may_fill_max_length_and_no_more(fast, model):
    assert_same_tokens(fast, model, prompts(22), max_new_tokens=2)
    for options in ({"max_new_tokens": 3}, {"max_length": 25}, {}):
        with pytest.raises(InputError, match=r"25 tokens, prompt included, .* max_length=24"):
            fast.generate(**prompts(22), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 3}, "6 sequences, .* max_batch_size=4"),
        ({"output_attentions": True}, "output_attentions: the engines return only logits"),
        ({"generation_config": transformers.GenerationConfig(output_hidden_states=True)}, "output_hidden_states"),
        ({"inputs_embeds": torch.zeros(2, 2, 32)}, "inputs_embeds"),
        ({"cache_implementation": "quantized"}, "cache_implementation is 'quantized'"),
        ({"cache_implementation": "paged"}, "cache_implementation is 'paged'"),
        ({"cache": transformers.DynamicCache()}, "The cache is a DynamicCache"),
        ({"input_ids": torch.full((2, 2), tiny.VOCABULARY)}, "96 is outside the model's vocabulary"),
    ],
)
def test_calls_that_cannot_be_honored_raise(fast, options, message):
    with pytest.raises(InputError, match=message):
        fast.generate(**prompts(2, 2) | options)


def test_an_archive_generates_without_the_model(fast, model, tmp_path, monkeypatch):
    monkeypatch.setattr(fast.generation_config, "repetition_penalty", 3.0)
    fast.save(tmp_path / "first.fx2trt", metadata={"name": "tiny"})
    fx2trt.save(fx2trt.load(tmp_path / "first.fx2trt", "cpu"), tmp_path / "second.fx2trt", with_reference=True)
    loaded = fx2trt.load(tmp_path / "second.fx2trt", "cpu")
    assert (loaded.max_batch_size, loaded.max_length, loaded.metadata) == (4, 24, {"name": "tiny"})
    expected = model.generate(**prompts(2, 11), max_new_tokens=4, repetition_penalty=3.0)
    assert torch.equal(loaded.generate(**prompts(2, 11), max_new_tokens=4), expected)


def test_a_sliding_window_holds_past_its_end(engine_device):
    model = tiny.causal("gemma3_text", head_dim=8, sliding_window=4, tie_word_embeddings=False)
    assert model.config.layer_types == ["sliding_attention"]
    fast = lower_for_generation(model, 2, 16, tf32=False, device=engine_device)
    assert_same_tokens(fast, model, prompts(2, 7), max_new_tokens=8)


def test_a_mixture_of_experts_is_one_engine():
    model = tiny.causal("mixtral", num_local_experts=4)
    fast = lower_for_generation(model, 2, 16, device="cpu", require_full_compilation=True)
    assert len(fast.engines) == 1
    assert_same_tokens(fast, model, prompts(1, 5), max_new_tokens=5)


def test_options_name_the_models_own_modules():
    model = tiny.causal("qwen3", head_dim=8)
    options = {
        "keep_fp32": ["model.layers.*.mlp"],
        "mutable_weights": ["lm_head"],
        "additional_inputs": [prompts(2, 4)],
    }
    fast = lower_for_generation(model, 2, 16, lower_precision="fp16", device="cpu", **options)
    assert fast.dtype == torch.float16
    assert any(".mlp." in kept.origin.module_path for kept in fast.decoder.kept_in_fp32)
    assert_same_tokens(fast, model, prompts(1, 5), max_new_tokens=5)
    torch.nn.init.normal_(model.lm_head.weight)
    fast.update_weights(model)
    assert_same_tokens(fast, model, prompts(3), max_new_tokens=3)


class Forgetful(transformers.LlamaForCausalLM):
    def prepare_inputs_for_generation(self, input_ids, **kwargs):
        return super().prepare_inputs_for_generation(input_ids // 2, **kwargs)


_LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 8, "rope_theta": 1e4, "factor": 2.0}
_LONG_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (lambda: tiny.causal("llama").model, {}, InputError, "has `generate`, .* not a LlamaModel"),
        (lambda: tiny.causal("mamba"), {}, UnsupportedError, "not only keys and values"),
        (lambda: Forgetful(tiny.causal("llama").config), {}, UnsupportedError, "its logits are off"),
        (lambda: tiny.causal("moshi", sliding_window=12, ffn_dim=48), {}, UnsupportedError, "past max_length=12"),
        (lambda: tiny.causal("xlstm", num_blocks=1), {}, UnsupportedError, "in PyTorch it raises"),
        (lambda: tiny.causal("gpt2", n_positions=8), {"max_length": 9}, InputError, "max_length is 9, .* up to 8"),
        (lambda: tiny.causal("llama", rope_parameters=_LONG_ROPE), {"max_length": 9}, InputError, "up to 8"),
        (lambda: tiny.causal("llama"), {"max_batch_size": 0}, InputError, "max_batch_size is 0"),
        (lambda: tiny.causal("llama"), {"input_specs": []}, InputError, "does not take input_specs"),
        (lambda: tiny.causal("llama"), {"calibration_inputs": ["text"]}, InputError, "what a tokenizer"),
    ],
)
def test_what_cannot_be_lowered_raises(make, options, error, message):
    with pytest.raises(error, match=message):
        lower_for_generation(make(), device="cpu", **options)

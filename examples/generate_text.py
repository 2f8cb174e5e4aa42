"""Greedy text generation with GPT-2, whose key-value cache goes into and comes out of one engine.

python examples/generate_text.py "The lighthouse keeper"
"""

import sys

import torch
import transformers
from torch import nn

from fx2trt import InputTensorSpec, lower_to_trt

LONGEST = 128


class Step(nn.Module):
    """Reads new tokens, and returns the last one's logits and the longer cache.

    The cache has the axes (layer, key or value, batch, head, position, feature).
    """

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, cache):
        past = transformers.DynamicCache([(keys, values) for keys, values in cache])
        logits = self.model(input_ids=tokens, past_key_values=past, logits_to_keep=1).logits
        return logits[:, -1], torch.stack([torch.stack([layer.keys, layer.values]) for layer in past.layers])


def cache_shape(config, length):
    return config.n_layer, 2, 1, config.n_head, length, config.n_embd // config.n_head


def lower_step(model, **options):
    """The cache may be empty, so the same engine reads the prompt and then each new token."""
    specs = [
        InputTensorSpec.from_ranges([((1, 1), (1, 1), (1, LONGEST))], torch.int64),
        InputTensorSpec.from_ranges([[cache_shape(model.config, n) for n in (0, 32, LONGEST)]], torch.float32),
    ]
    example = [torch.tensor([[5, 6, 7]]), torch.randn(cache_shape(model.config, 4))]
    return lower_to_trt(Step(model).eval(), example, input_specs=specs, **options)


def generate(step, config, prompt, count):
    tokens, cache = [prompt], torch.empty(cache_shape(config, 0))
    for _ in range(count):
        logits, cache = step(tokens[-1], cache)
        tokens.append(logits.argmax(-1, keepdim=True))
    return torch.cat(tokens, 1)


def main(text="The lighthouse keeper"):
    name = "openai-community/gpt2"
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.GPT2LMHeadModel.from_pretrained(name),
    )
    prompt = tokenizer(text, return_tensors="pt")
    step = lower_step(model)
    print(step.summary())

    ours = generate(step, model.config, prompt.input_ids, 20)
    theirs = model.generate(**prompt, max_new_tokens=20, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    agrees = torch.equal(ours[:, : theirs.shape[1]], theirs)
    print(tokenizer.decode(ours[0]))
    print(f"These are {'' if agrees else 'NOT '}the tokens that eager PyTorch gives.")
    return not agrees


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

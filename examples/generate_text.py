"""Greedy text generation with GPT-2 on one engine, compared with eager PyTorch.

pip install transformers
python examples/generate_text.py "The lighthouse keeper"
"""

import sys

import torch
import transformers

import fx2trt


def main(text="The lighthouse keeper"):
    name = "openai-community/gpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)

    fast = fx2trt.lower_for_generation(model, max_batch_size=4, max_length=128)
    tokens = tokenizer(text, return_tensors="pt")
    ours = fast.generate(**tokens, max_new_tokens=20, streamer=transformers.TextStreamer(tokenizer))

    agrees = torch.equal(ours, model.generate(**tokens, max_new_tokens=20))
    print(f"These are {'' if agrees else 'NOT '}the tokens that eager PyTorch gives.")
    return not agrees


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

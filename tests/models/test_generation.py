import torch
import transformers

from examples.generate_text import generate, lower_step
from tests.models.cases import perturbed


def test_an_engine_with_a_cache_gives_eagers_greedy_tokens(engine_device):
    config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, initializer_range=0.5)
    model = perturbed(transformers.GPT2LMHeadModel(config))
    step = lower_step(model, tf32=False, device=engine_device)
    for prompt in (torch.tensor([[11]]), torch.tensor([[464, 3290, 318, 257, 922]])):
        expected = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12, do_sample=False)
        assert len(set(expected[0].tolist())) > 4
        assert torch.equal(generate(step, config, prompt, 12), expected)

"""Models that compute in complex numbers become one engine, with a dynamic batch."""

import torch
import torch.nn.functional as F
from torch import nn

from fx2trt import TRTModule, lower_to_trt


class LlamaBlock(nn.Module):
    def __init__(self, width=32, heads=4, longest=16):
        super().__init__()
        self.heads = heads
        self.attention_norm, self.feed_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(2 * width, width, bias=False)
        angles = torch.outer(torch.arange(longest), 1e4 ** -torch.arange(0, 1, 2 * heads / width))
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles))

    def rotated(self, x):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * self.turns[: x.shape[1], None]).flatten(3).type_as(x)

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        heads = [each.transpose(1, 2) for each in (self.rotated(q), self.rotated(k), v)]
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        gate, value = self.up(self.feed_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


class FourierLayer(nn.Module):
    def __init__(self, channels=4, modes=3):
        super().__init__()
        self.modes = modes
        self.weights = nn.Parameter(torch.randn(2, channels, channels, modes, modes, dtype=torch.complex64) / channels)
        self.bypass = nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        spectrum = torch.fft.rfft2(x)
        kept = torch.zeros(spectrum.shape, dtype=torch.complex64, device=x.device)
        for rows, weights in zip((slice(self.modes), slice(-self.modes, None)), self.weights, strict=True):
            kept[:, :, rows, : self.modes] = torch.einsum(
                "bixy,ioxy->boxy", spectrum[:, :, rows, : self.modes], weights
            )
        return F.gelu(torch.fft.irfft2(kept, s=x.shape[-2:]) + self.bypass(x))


def assert_one_engine(model, lowered, *inputs):
    assert sum(isinstance(module, TRTModule) for module in lowered.modules()) == 1
    for x in inputs:
        torch.testing.assert_close(lowered(x), model(x), rtol=1e-4, atol=1e-5)


def test_a_llama_block_with_complex_rotary_embedding():
    model, others = LlamaBlock().eval(), [(torch.randn(1, 1, 32),), (torch.randn(4, 16, 32),)]
    lowered = lower_to_trt(
        model, [torch.randn(2, 8, 32)], additional_inputs=others, require_full_compilation=True, tf32=False
    )
    assert_one_engine(model, lowered, torch.randn(1, 11, 32), torch.randn(3, 5, 32))


def test_a_fourier_neural_operator():
    model = nn.Sequential(nn.Conv2d(1, 4, 1), FourierLayer(), nn.Conv2d(4, 1, 1)).eval()
    lowered = lower_to_trt(
        model, [torch.randn(2, 1, 12, 10)], max_batch_size=5, require_full_compilation=True, tf32=False
    )
    assert_one_engine(model, lowered, torch.randn(1, 1, 12, 10), torch.randn(5, 1, 12, 10))

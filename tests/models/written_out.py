"""Models in plain torch."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.models.cases import Case, case, perturbed


@case("nn.Transformer")
def transformer(full):
    width = 512 if full else 32
    model = nn.Transformer(batch_first=True) if full else nn.Transformer(width, 4, 1, 1, 48, batch_first=True)

    def call(batch, sources, targets):
        padding = torch.arange(sources) >= torch.randint(1, sources + 1, (batch, 1))
        return {
            "src": torch.randn(batch, sources, width),
            "tgt": torch.randn(batch, targets, width),
            "tgt_mask": nn.Transformer.generate_square_subsequent_mask(targets),
            "src_key_padding_mask": padding,
            "memory_key_padding_mask": padding.clone(),
        }

    return Case(perturbed(model), [call(2, 9, 5), call(1, 1, 1), call(3, 14, 8)], "batch, both lengths")


class Recommender(nn.Module):
    """As DLRM: the dot products between pooled embeddings and the dense features feed a classifier."""

    def __init__(self, tables, rows, width):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum") for _ in range(tables))
        self.bottom = nn.Sequential(nn.Linear(13, 64), nn.ReLU(), nn.Linear(64, width), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(width + tables * (tables + 1) // 2, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, dense, indices, offsets):
        x = self.bottom(dense)
        features = torch.stack([x, *(bag(*pair) for bag, *pair in zip(self.bags, indices, offsets, strict=True))], 1)
        rows, columns = torch.tril_indices(features.shape[1], features.shape[1], -1)
        return self.top(torch.cat([x, (features @ features.mT)[:, rows, columns]], 1))


@case("DLRM")
def recommender(full):
    tables, rows = (8, 100_000) if full else (2, 50)

    def call(batch, most):
        counts = torch.randint(most + 1, (tables, batch)) + torch.eye(batch, dtype=torch.int64)[0] * most
        indices = [torch.randint(rows, (int(total),)) for total in counts.sum(1)]
        return torch.randn(batch, 13), indices, list(counts.cumsum(1) - counts)

    return Case(perturbed(Recommender(tables, rows, 16)), [call(4, 3), call(2, 2), call(9, 7)], "batch, bag sizes")


class LlamaBlock(nn.Module):
    def __init__(self, width, heads, longest):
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


@case("Llama block with complex rotary embedding")
def llama_block(full):
    width, heads, longest = (1024, 16, 256) if full else (32, 4, 16)
    calls = [(torch.randn(batch, length, width),) for batch, length in [(2, 8), (1, 1), (4, longest)]]
    return Case(perturbed(LlamaBlock(width, heads, longest)), calls, "batch, length")


class FourierLayer(nn.Module):
    def __init__(self, channels, modes):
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


@case("Fourier neural operator")
def fourier_operator(full):
    channels, modes, depth, size = (32, 12, 4, (64, 64)) if full else (4, 3, 1, (12, 10))
    layers = [FourierLayer(channels, modes) for _ in range(depth)]
    model = nn.Sequential(nn.Conv2d(1, channels, 1), *layers, nn.Conv2d(channels, 1, 1))
    return Case(perturbed(model), [(torch.randn(batch, 1, *size),) for batch in (2, 1, 5)])

"""Models in plain torch."""

import torch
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

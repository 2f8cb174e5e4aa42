import pytest
import torch
import torch.nn.functional as F

from fx2trt.testing import assert_converts, dynamic

N = (1, 3, 5)


def labels(count):
    return dynamic(N, dtype=torch.int64, values=lambda shape: torch.randint(count, shape))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_each_reduction_is_the_one_asked_for(reduction):
    def losses(x, target):
        signs, options = target % 2 * 2.0 - 1, {"reduction": reduction}
        return (
            F.nll_loss(x, target, x[0].abs(), **options),
            F.cross_entropy(x, target, label_smoothing=0.1, **options),
            F.hinge_embedding_loss(x[:, 0], signs, **options),
            F.margin_ranking_loss(x[:, 0], x[:, 1], signs, **options),
            F.huber_loss(x[:, 0], signs, **options),
        )

    assert_converts(losses, dynamic(N, 4), labels(4))


@pytest.mark.parametrize("p", [0, 1, 2, 3.5, torch.inf])
def test_distances(p):
    assert_converts(lambda a, b: (torch.cdist(a, b, p), F.pdist(b, p)), dynamic(2, N, 3), torch.randn(4, 3))

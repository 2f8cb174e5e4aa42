"""The rules for fake tensors of dynamic shape, against eager PyTorch at other sizes than the traced ones."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from fx2trt.tracer.torch_compat import symbolic_results
from fx2trt.tracer.torch_compat.api import expression_of

aten = torch.ops.aten
LAYOUTS = {
    "contiguous": lambda x: x,
    "permuted": lambda x: x.permute(0, 3, 1, 2),
    "transposed": lambda x: x.transpose(0, 2),
    "sliced": lambda x: x[:, 1:4, :, 1::2],
    "one channel": lambda x: x[..., 2:3].permute(0, 3, 1, 2),
    "expanded": lambda x: x[:, :1].expand(-1, 3, -1, -1),
}
VIEWS = [
    lambda x: x.detach(),
    lambda x: x.select(1, -1),
    lambda x: x[:, -2:],
    lambda x: x[:, 9:],
    lambda x: aten.slice(x, 0, 0, 2**63 - 1),
    lambda x: x.unsqueeze(0).unsqueeze(-1).unsqueeze(2),
    lambda x: x.transpose(-1, 1),
    lambda x: x.unsqueeze(1).expand(-1, x.shape[0], *x.shape[1:]),
]
OTHERS = [
    lambda x: x.clone(),
    lambda x: x.clone(memory_format=torch.contiguous_format).view(x.shape[0], -1, 1),
    lambda x: x.clone(memory_format=torch.contiguous_format).view(-1, x.shape[-1]),
    lambda x: x.sigmoid().clamp(max=1).reciprocal() // 2,
    lambda x: x + x.sum(-1, keepdim=True),
    lambda x: x.mean((0, 2)),
    lambda x: (x > 0).sum(1) / 2,
    lambda x: (x > 0) * 3,
    lambda x: x.clone(memory_format=torch.contiguous_format) * x,
    lambda x: x * x.clone(memory_format=torch.contiguous_format),
    lambda x: torch.where(x > 0, x, x.new_empty((), dtype=torch.float64)),
    lambda x: x.new_empty((x.shape[0], 3)),
]


@pytest.fixture
def fake():
    """A tensor of shape (batch, 5, length, 6), with the rules active."""
    mode = FakeTensorMode(shape_env=ShapeEnv())
    context = StatelessSymbolicContext(dynamic_sizes=[DimDynamic.DYNAMIC, DimDynamic.STATIC] * 2)
    x = mode.from_tensor(torch.empty(2, 5, 7, 6), symbolic_context=context)
    with mode, symbolic_results.inferring_results([x]):
        yield x


def described(result, source, sizes):
    def value(number):
        return int(expression_of(number).subs(sizes))

    shape = list(map(value, result.shape))
    strides = [value(stride) for size, stride in zip(shape, result.stride(), strict=True) if size > 1]
    is_view = result.untyped_storage() is source.untyped_storage()
    return result.dtype, shape, is_view, 0 in shape or (strides, value(result.storage_offset()))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_results_are_those_of_eager_at_other_sizes(fake, layout):
    batch, length = 9, 3
    for index, function in enumerate(VIEWS + OTHERS):
        sizes = {expression_of(fake.shape[0]): batch, expression_of(fake.shape[2]): length}
        actual = described(function(layout(fake)), fake, sizes)
        with torch.utils._python_dispatch._disable_current_modes():
            real = torch.ones(batch, 5, length, 6)
            assert actual == described(function(layout(real)), real, {}), index


def test_common_ops_reach_neither_torchs_kernels_nor_its_guards(fake, monkeypatch):
    def run():
        return [function(fake) for function in VIEWS + OTHERS]

    run()  # The first call of each kind asks torch for its dtype.
    ops, dispatch = set(), fake.fake_mode.dispatch
    monkeypatch.setattr(fake.fake_mode, "dispatch", lambda op, *args: ops.add(op) or dispatch(op, *args))
    run()
    assert ops <= {torch.ops.prim.device.default, aten.new_empty.default, aten.empty.memory_format}
    assert not fake.fake_mode.shape_env.guards


def test_a_write_to_a_view_counts_as_one_to_its_base(fake):
    base = fake + 1
    base.transpose(1, 2)[:, :, 0].zero_()
    assert (base._version, fake._version, base._is_view()) == (1, 0, False)


@pytest.mark.parametrize(
    "invalid",
    [
        lambda x: x.select(1, 5),
        lambda x: x.transpose(0, 4),
        lambda x: x.permute(0, 1, 1, 2),
        lambda x: x.expand(-1, 7, -1, -1),
        lambda x: x + x[:, :2],
        lambda x: x.view(x.shape[0], 11, x.shape[2]),
        lambda x: x.sum((1, 1)),
        lambda x: ~x,
    ],
)
def test_invalid_calls_still_raise(fake, invalid):
    with pytest.raises((RuntimeError, IndexError, ValueError, TypeError, AssertionError)):
        invalid(fake)

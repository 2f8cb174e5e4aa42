"""The rewrites that save kernels: each saves them, and leaves its near misses alone."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fx2trt import backend, lower_to_trt, passes
from fx2trt.cli.benchmarking.builds import watch_builds
from fx2trt.lowering import pipeline
from fx2trt.passes.precision.apply import apply_precision
from fx2trt.testing import as_module, assert_converts, dynamic
from fx2trt.tracer import acc_ops
from fx2trt.tracer.eager.example import Example
from fx2trt.tracer.trace import trace_example

attend = F.scaled_dot_product_attention
only_rtx = pytest.mark.skipif(backend.flavour != "rtx", reason="the kernels are those of TensorRT-RTX")


def optimized(function, *inputs, **options):
    model = as_module(function)
    traced = trace_example(Example(model, inputs, None))
    passes.optimize(traced, **options)
    passes.optimize_single_engine(traced, **options)
    traced.graph.lint()
    torch.testing.assert_close(traced(*inputs), model(*inputs))
    return traced.graph


def nodes_of(graph, op):
    return graph.find_nodes(op="call_function", target=op)


def kernels_of(model, *inputs, **options):
    with watch_builds() as built:
        lower_to_trt(model.eval(), inputs, device="cpu", **options)
    return built.kernels


def between_attention_and_matmul(kernels):
    after = kernels[next(index for index, name in enumerate(kernels) if "_mha_" in name) + 1]
    return not ("Fc" in after or "linear" in after)


class TestDelayedTransposes:
    @staticmethod
    def projected(move, use=lambda y: y.reshape(-1, 2)):
        weight, bias = torch.randn(6, 4), torch.randn(6)
        graph = optimized(lambda x: use(F.linear(move(F.layer_norm(x, [4])), weight, bias)), torch.randn(4, 4, 4))
        (linear,) = nodes_of(graph, acc_ops.linear)
        return linear.kwargs["input"].target

    @pytest.mark.parametrize(
        "move",
        [
            lambda x: x.transpose(0, 1),
            lambda x: F.pad(x, (0, 0, 0, 0)).roll((1, -1), (0, 1)).view(4, 2, 2, 4).transpose(0, 1).reshape(8, 2, 4),
        ],
        ids=["sequence first", "shifted windows"],
    )
    def test_the_projection_reads_the_norm(self, move):
        assert self.projected(move) is acc_ops.layer_norm

    @pytest.mark.parametrize(
        "move",
        [
            lambda x: x.mT,
            lambda x: x.roll(1, -1),
            lambda x: x.roll(1),
            lambda x: F.pad(x, (0, 0, 1, -1)).transpose(0, 1),
            lambda x: x.view(4, 8, 2).transpose(0, 1).reshape(4, 4, 4),
            lambda x: x.transpose(0, 1).float(),
        ],
        ids=["the last axis", "a roll within rows", "a flat roll", "padding", "half rows", "a cast"],
    )
    def test_a_move_that_changes_rows_stays(self, move):
        assert self.projected(move) is not acc_ops.layer_norm

    def test_it_stays_if_no_kernel_would_absorb_it(self):
        assert self.projected(lambda x: x.transpose(0, 1), torch.relu) is acc_ops.permute

    def test_it_stays_for_a_second_user(self):
        weight = torch.randn(6, 4)

        def model(x):
            turned = F.layer_norm(x, [4]).transpose(0, 1)
            return F.linear(turned, weight).reshape(-1, 2), turned + 1

        (linear,) = nodes_of(optimized(model, torch.randn(2, 3, 4)), acc_ops.linear)
        assert linear.kwargs["input"].target is acc_ops.permute

    def test_dynamic_shapes_and_mutable_weights(self):
        model = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, norm_first=True).eval()
        x = dynamic((1, 2, 3), (1, 3, 5), 8)
        lowered = lower_to_trt(model, [x.sample(1)], input_specs=[x.spec], mutable_weights=True, device="cpu")
        nn.init.normal_(model.self_attn.in_proj_bias)
        lowered.update_weights(model.state_dict())
        torch.testing.assert_close(lowered(largest := x.sample(2)), model(largest), atol=1e-4, rtol=1e-4)

    def test_a_roll_by_a_dynamic_shift_stays(self):
        weight, bias = torch.randn(4, 6), torch.randn(4)

        def model(x):
            rolled = F.layer_norm(x, [6]).roll(x.shape[0] // 2, 1)
            return F.linear(rolled.transpose(0, 1), weight, bias).reshape(-1, 2, 2, 2) * 2

        lowered = lower_to_trt(as_module(model), [torch.randn(3, 4, 6)], max_batch_size=8, device="cpu")
        torch.testing.assert_close(lowered(x := torch.randn(5, 4, 6)), model(x))

    def test_a_split_model_keeps_the_tensors_between_its_engines(self, monkeypatch):
        monkeypatch.setattr(pipeline.passes, "delay_transposes", lambda _: pytest.fail("It ran."))
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).eval()
        assert lower_to_trt(model, [torch.randn(2, 4)], keep_in_torch=[nn.Tanh], device="cpu").kept_in_torch


class TestShrunkMasks:
    @staticmethod
    def rows_of(make_mask):
        def model(x, padding):
            return attend(x, x, x, make_mask(padding[:, None, None], torch.arange(3)[:, None]))

        padding = torch.tensor([[True, False, True], [False, False, False]])
        (node,) = nodes_of(optimized(model, torch.randn(2, 2, 3, 4), padding), acc_ops.scaled_dot_product_attention)
        return node.kwargs["attn_mask"].meta["val"].shape[2]

    @pytest.mark.parametrize(
        ("make_mask", "rows"),
        [
            (lambda keys, positions: keys.expand(2, 2, 3, 3), 1),
            (lambda keys, positions: ((positions >= 0) & keys).expand(2, 1, 3, 3), 1),
            (lambda keys, positions: (positions >= 1) & keys, 3),
            (lambda keys, positions: (positions >= 0) | keys, 3),
            (lambda keys, positions: keys[..., :1].expand(2, 1, 3, 3), 3),
        ],
    )
    def test_only_repeated_rows_go(self, make_mask, rows):
        assert self.rows_of(make_mask) == rows

    @pytest.mark.parametrize(("offset", "least", "shrinks"), [(0, 0, True), (-1, 0, False), (0, 1, False)])
    def test_dynamic_positions(self, offset, least, shrinks):
        def model(x, padding):
            positions = (torch.arange(x.shape[2]) + offset)[:, None]
            return attend(x, x, x, x.new_ones((), dtype=torch.bool) & (positions >= least) & padding)

        specs = dynamic(2, 1, (2, 3, 5), 4), dynamic(2, 1, 1, (2, 3, 5), dtype=torch.bool)
        traced = trace_example(Example(as_module(model), [x.sample(1) for x in specs], None), [x.spec for x in specs])
        passes.optimize(traced)
        passes.optimize_single_engine(traced)
        (node,) = nodes_of(traced.graph, acc_ops.scaled_dot_product_attention)
        assert (node.kwargs["attn_mask"].op == "placeholder") == shrinks


class Heads(nn.Module):
    """Heads of two layers. The first layers share their input, and the second ones don't."""

    def __init__(self, count=4, between=torch.relu):
        super().__init__()
        self.heads = nn.ModuleList(nn.ModuleList([nn.Linear(4, 6), nn.Linear(6, 3)]) for _ in range(count))
        self.between = between

    def forward(self, x):
        return sum(second(self.between(first(x))) * index for index, (first, second) in enumerate(self.heads))


class TestBatchedLinears:
    @pytest.mark.parametrize(
        ("count", "shape", "options", "left"),
        [(4, (2, 4), {}, 4), (3, (2, 4), {}, 6), (4, (17, 4), {}, 8), (4, (2, 4), {"quantizes": True}, 8)],
        ids=["batched", "few layers", "many rows", "quantized"],
    )
    def test_which_are_batched(self, count, shape, options, left):
        assert len(nodes_of(optimized(Heads(count), torch.randn(shape), **options), acc_ops.linear)) == left

    def test_layers_that_depend_on_each_other_are_left(self):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(5)))
        assert len(nodes_of(optimized(model, torch.randn(2, 4)), acc_ops.linear)) == 5

    def test_a_shared_weight_is_not_copied(self):
        model = Heads()
        model.heads[0][1] = model.heads[1][1]
        assert len(nodes_of(optimized(model, torch.randn(2, 4)), acc_ops.linear)) == 8

    def test_a_matmul_that_the_model_keeps_in_float32_is_left(self):
        assert len(nodes_of(optimized(Heads(between=lambda x: x.float()), torch.randn(2, 4)), acc_ops.linear)) == 8

    def test_weights_can_be_updated_and_a_layer_can_be_named(self):
        model, x = Heads().eval(), torch.randn(2, 4)
        options = {"lower_precision": "fp16", "keep_fp32": ["heads.2.1"], "mutable_weights": True}
        lowered = lower_to_trt(model, [x], device="cpu", **options)
        assert [kept.op for kept in lowered.kept_in_fp32] == ["acc_ops.matmul"]
        lowered.update_weights((other := Heads()).state_dict())
        torch.testing.assert_close(lowered(x), other(x), atol=1e-2, rtol=1e-2)


class Block(nn.Module):
    def __init__(self, bias=True, **options):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(64, 64, bias) for _ in range(3))
        self.out, self.options = nn.Linear(64, 64), options

    def forward(self, x, mask=None):
        heads = [layer(x).unflatten(2, (2, 32)).transpose(1, 2) for layer in self.projections]
        return self.out(attend(*heads, mask, **self.options).transpose(1, 2).flatten(2))


@only_rtx
class TestAroundAttention:
    @pytest.mark.parametrize("is_masked", [False, True])
    def test_the_projection_reads_its_result_directly(self, is_masked):
        masks = [torch.arange(16).view(1, 1, 1, 16) < torch.tensor([9, 0]).view(2, 1, 1, 1)][:is_masked]
        assert not between_attention_and_matmul(kernels_of(Block().half(), torch.randn(2, 16, 64).half(), *masks))

    def test_it_reads_projections_without_a_bias_directly(self):
        kernels = kernels_of(Block(bias=False).half(), torch.randn(1, 16, 64).half())
        assert "_mha_" in kernels[1] and len(kernels) == 3

    @pytest.mark.parametrize(
        ("block", "options"),
        [({"bias": True}, {}), ({"bias": False, "is_causal": True}, {}), ({"bias": False}, {"quantizes": True})],
    )
    def test_other_projections_are_still_fused(self, block, options):
        assert len(nodes_of(optimized(Block(**block), torch.randn(1, 3, 64), **options), acc_ops.linear)) == 2


@pytest.mark.parametrize(
    ("mask_heads", "merge"),
    [
        (1, lambda y: y.transpose(1, 2).reshape(-1, 8)),
        (2, lambda y: y.transpose(1, 2).flatten(2)),
        (1, lambda y: y.reshape(-1, 8)),
        (1, lambda y: y.permute(0, 2, 3, 1).flatten(2)),
    ],
    ids=["whole rows", "a mask for each head", "rows of two queries", "heads last"],
)
def test_fully_masked_rows_are_zero_before_the_bias(mask_heads, merge):
    weight, bias = torch.randn(3, 8), torch.randn(3)
    mask = torch.ones(2, mask_heads, 4, 4, dtype=torch.bool).tril(-1)
    mask[1, -1, 2] = False
    model = as_module(lambda x, mask: F.linear(merge(attend(x, x, x, mask)), weight, bias))
    x = torch.randn(2, 2, 4, 4)
    torch.testing.assert_close(lower_to_trt(model, [x, mask], device="cpu", verify=False)(x, mask), model(x, mask))


@pytest.mark.parametrize(("dtype", "mask"), [(torch.half, -1e4), (torch.half, -65504.0), (torch.bfloat16, None)])
def test_attention_keeps_its_layer_where_16_bit_scores_are_too_coarse(dtype, mask):
    inputs = [(torch.randn(1, 2, 8, 16) + mean).to(dtype) for mean in (6, -6, 0)]
    inputs += [torch.full((1, 1, 1, 8), mask, dtype=dtype)] if mask else []
    lowered = lower_to_trt(as_module(attend), inputs, device="cpu", verify=False)
    torch.testing.assert_close(lowered(*inputs), attend(*inputs), atol=3e-2, rtol=0)


@only_rtx
def test_a_linear_layer_of_rank_4_takes_its_activation_in():
    layers = nn.LayerNorm(32), nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32), nn.LayerNorm(32)
    assert len(kernels_of(nn.Sequential(*layers).half(), torch.randn(2, 6, 6, 32).half())) == 4


def test_a_linear_layer_of_rank_4_with_dynamic_and_empty_axes():
    assert_converts(nn.Linear(4, 3), dynamic((0, 2, 3), 2, (1, 2, 3), 4), implicit_batch=False)


@only_rtx
def test_logits_of_an_odd_vocabulary_are_cropped_and_cast_by_one_kernel():
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 101, bias=False))
    assert len(kernels_of(model, torch.randn(2, 16, 64), lower_precision="fp16")) == 3


def mixed(model, x, precision="fp16", keep_fp32=()):
    traced = trace_example(Example(model, [x], None))
    return apply_precision(traced, precision, [[x]], model=model, keep_fp32=keep_fp32).module


@pytest.mark.parametrize(("after", "dtype"), [(nn.SiLU(), torch.float16), (nn.Softmax(1), torch.float32)])
def test_a_group_norm_is_in_16_bits_between_ops_that_are(after, dtype):
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.GroupNorm(2, 4), after, nn.Conv1d(4, 4, 1))
    (norm,) = nodes_of(mixed(model, torch.randn(1, 4, 3)).graph, acc_ops.group_norm)
    assert norm.meta["val"].dtype == dtype


@pytest.mark.parametrize(
    ("options", "copies"), [({}, 1), ({"precision": "bf16"}, 2), ({"keep_fp32": [nn.LayerNorm]}, 2)]
)
def test_a_normalized_residual_stream_is_stored_once(options, copies):
    model, x = nn.TransformerEncoderLayer(8, 2, 8).eval(), torch.randn(3, 2, 8)
    module = mixed(model, x, **options)
    first, last = nodes_of(module.graph, acc_ops.layer_norm)
    assert len(first.users) == copies
    assert last.kwargs["input"].meta["val"].dtype == torch.float32
    torch.testing.assert_close(module(x), model(x), atol=5e-2, rtol=0)

import collections
import copy
import dataclasses
import re

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.testing import assert_close

from fx2trt import Fx2TrtWarning, InputError, InputTensorSpec, UnsupportedError
from fx2trt.testing import as_module, assert_converts, assert_refuses, dynamic
from fx2trt.tracer import acc_ops, acc_tracer


def calls(graph_module):
    return [node for node in graph_module.graph.nodes if node.op.startswith("call_")]


def swish(x):
    return x * x.sigmoid()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(3, 4)

    def forward(self, x):
        return swish(self.project(x))


@pytest.mark.parametrize(
    "spelling", [lambda a, b: a + b, torch.add, lambda a, b: a.add(b), lambda a, b: a.clone().add_(b)]
)
def test_every_spelling_is_one_keyword_only_op(spelling):
    a, b = torch.randn(2, 3), torch.randn(3)
    traced = acc_tracer.trace(as_module(spelling), [a, b])
    (node,) = calls(traced)
    assert isinstance(traced, fx.GraphModule)
    assert (node.target, node.args, list(node.kwargs)) == (acc_ops.add, (), ["input", "other"])
    assert_close(traced(a, b), a + b)


@pytest.mark.parametrize("form", ["module", "graph module", "exported program"])
def test_nodes_keep_shape_dtype_module_path_and_line(form):
    model, x = nn.Sequential(Block()), torch.randn(2, 3)
    if form == "graph module":
        tracer = fx.Tracer()
        tracer.record_stack_traces = True
        source = fx.GraphModule(model, tracer.trace(model))
    else:
        source = model if form == "module" else torch.export.export(model, (x,))
    traced = acc_tracer.trace(source, [x])

    linear, sigmoid, _ = calls(traced)
    assert (linear.meta["tensor_meta"].shape, linear.meta["tensor_meta"].dtype) == ((2, 4), torch.float32)
    assert [node.meta["origin"].module_path for node in (linear, sigmoid)] == ["0.project", "0"]
    assert linear.meta["origin"].file == __file__
    assert linear.meta["origin"].text == "return swish(self.project(x))"
    assert_close(traced(x), model(x))


def test_the_line_is_the_innermost_one_even_after_functionalization():
    def model(x):
        y = x.clone()
        y[0] = 1
        return swish(y)

    sigmoid = next(
        n for n in calls(acc_tracer.trace(as_module(model), [torch.randn(2)])) if n.target is acc_ops.sigmoid
    )
    assert sigmoid.meta["origin"].text == "return x * x.sigmoid()"


Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True, slots=True)
class Result:
    total: torch.Tensor
    note: str


class Cache:
    def __init__(self, keys):
        self.keys = keys


class Nested(nn.Module):
    def forward(self, x, extra, *, scale=1.0, cache=None):
        low, high = extra["range"]
        return {"z": [x * scale, None], "a": Pair(x + low, Result(x + high, "fine")), "cache": Cache(cache.keys + 1)}


def test_nested_and_keyword_arguments_and_any_result():
    x, extra = torch.randn(3), {"range": Pair(torch.randn(3), torch.randn(3))}
    kwargs = {"scale": 2.0, "cache": Cache(torch.zeros(2))}
    result = acc_tracer.trace(Nested(), [x, extra], kwarg_inputs=kwargs)(extra=extra, x=x, **kwargs)
    assert list(result) == ["z", "a", "cache"]
    assert_close(result["z"], [x * 2, None])
    assert (type(result["a"]), type(result["a"].high), result["a"].high.note) == (Pair, Result, "fine")
    assert_close(result["a"].high.total, x + extra["range"].high)
    assert_close(result["cache"].keys, torch.ones(2))


def test_a_hugging_face_decoder_returns_its_cache():
    import transformers

    model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=9)).eval()
    ids = torch.randint(9, (2, 3))
    ours, theirs = acc_tracer.trace(model, [ids])(ids), model(ids)
    assert (type(ours), type(ours.past_key_values)) == (type(theirs), type(theirs.past_key_values))
    assert_close(ours.past_key_values.layers[0].keys, theirs.past_key_values.layers[0].keys)


def test_one_tensor_given_twice_makes_two_inputs():
    x, y = torch.randn(2, 3)
    assert_close(acc_tracer.trace(as_module(torch.sub), [x, x])(x, y), x - y)


def write_after_view(x):
    y = x * 2
    view = y.flatten()
    y.add_(1)
    return view


def write_through_view(x):
    y = x * 2
    y.t()[0].mul_(3)
    return y


def write_through_dropout(x):
    y = x * 2
    F.dropout(y, training=False).add_(1)
    return y


def write_to_a_clone(x):
    y = x * 2
    return y.clone().add_(1), y


def write_keeps_the_dtype(x):
    return x.half().add_(x)


def change_shape_in_place(x):
    y = x * 2
    y.unsqueeze_(0).transpose_(1, 2)
    return y + 1


@pytest.mark.parametrize(
    "model",
    [
        write_after_view,
        write_through_view,
        write_through_dropout,
        write_to_a_clone,
        write_keeps_the_dtype,
        change_shape_in_place,
    ],
)
def test_writes_reach_aliases_and_nothing_else(model):
    x = torch.randn(2, 3)
    assert_close(acc_tracer.trace(as_module(model), [x])(x), model(x))


def test_autocast_regions_become_casts():
    def model(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ x

    x = torch.randn(3, 3)
    assert_close(acc_tracer.trace(as_module(model), [x])(x), model(x))


def test_training_mode_is_restored_with_a_warning():
    model, x = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.ReLU().eval()), torch.randn(4, 3)
    with pytest.warns(Fx2TrtWarning, match=r"0 \(BatchNorm1d\) is in training mode"):
        traced = acc_tracer.trace(model, [x])
    assert [module.training for module in model.modules()] == [True, True, True, False]
    assert model[0].num_batches_tracked == 0
    assert_close(traced(x), model.eval()(x))


@pytest.mark.parametrize("form", ["exported", "traced", "traced submodule"])
@pytest.mark.parametrize(
    ("layer", "effect"),
    [
        (nn.Dropout(), "its dropout zeroes random values"),
        (nn.BatchNorm1d(3), "its batch norms use each batch's statistics"),
        (nn.Sequential(nn.Dropout(), nn.BatchNorm1d(3)).eval(), None),
        (nn.Sequential(nn.Dropout(0.0), nn.BatchNorm1d(3, track_running_stats=False)), None),
    ],
)
def test_a_model_that_was_captured_in_training_mode_gets_a_warning(recwarn, form, layer, effect):
    x = torch.randn(2, 3)
    model = torch.export.export(layer, (x,)) if form == "exported" else torch.jit.trace(layer, x, check_trace=False)
    acc_tracer.trace(nn.Sequential(model).eval() if form == "traced submodule" else model, [x])
    found = [re.search(r"captured in training mode, so (.*?)\.", str(each.message)) for each in recwarn]
    assert [each[1] for each in found if each] == [effect] * bool(effect)


@pytest.mark.filterwarnings("error::fx2trt.Fx2TrtWarning")
def test_an_exported_module_is_not_asked_to_eval():
    model, x = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout()).eval(), torch.randn(4, 3)
    assert_close(acc_tracer.trace(torch.export.export(model, (x,)).module(), [x])(x), model(x))


def test_an_op_without_a_rule_stays_and_runs():
    x = torch.randn(3, 3)
    traced = acc_tracer.trace(as_module(torch.linalg.matrix_exp), [x])
    assert [node.target for node in calls(traced)] == [torch.ops.aten.linalg_matrix_exp.default]
    assert_close(traced(x), x.matrix_exp())


def test_a_static_trace_refuses_other_shapes():
    traced = acc_tracer.trace(as_module(lambda x: x / x.shape[0]), [torch.ones(2)])
    with pytest.raises(InputError, match="axis 0 must be 2"):
        traced(torch.ones(4))


def test_a_trace_can_be_copied_and_traced_again():
    spec = InputTensorSpec.from_ranges([((1, 3), (2, 3), (5, 3))], torch.float32)
    model, x = Block(), torch.randn(5, 3)
    traced = acc_tracer.trace(model, [x[:2]], input_specs=[spec])
    assert_close(copy.deepcopy(traced)(x), model(x))
    assert_close(acc_tracer.trace(traced, [x[:2]], input_specs=[spec])(x), model(x))


def test_a_branch_on_data_cites_its_line():
    def model(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(UnsupportedError, match=r"(?s)depends on the values.*test_trace.py:\d+.*x.sum\(\) > 0"):
        acc_tracer.trace(as_module(model), [torch.randn(3)])


def test_a_classic_trace_warns_that_it_leaves_the_callers_container():
    def model(items):
        items.append(items[0] + 1)
        return items[1]

    items = [torch.ones(1)]
    with pytest.warns(UserWarning, match="leaves the caller's containers as they are"):
        traced = acc_tracer.trace(as_module(model), [items])
    assert traced(items).item() == 2
    assert len(items) == 1


def test_the_classic_import_paths():
    import fx2trt.tracer.acc_tracer.acc_ops as classic_ops
    import fx2trt.tracer.acc_tracer.acc_tracer as classic_tracer

    assert (classic_ops, classic_tracer.trace) == (acc_ops, acc_tracer.trace)


@pytest.mark.parametrize("name", ["dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"])
def test_every_dropout_that_is_off_returns_an_alias(name):
    def model(x):
        y = x * 2
        getattr(F, name)(y, training=False).add_(1)
        return y

    x = torch.randn(*[2] * {"dropout1d": 3, "dropout3d": 5}.get(name, 4))
    assert_close(acc_tracer.trace(as_module(model), [x])(x), model(x))


def test_vmap_converts():
    assert_converts(torch.vmap(lambda row: row.dot(row) * row.softmax(0)), dynamic((1, 3, 5), 4))


def test_a_gradient_is_refused_with_its_line():
    reason = r"(?s)func\.grad.*x\.sin\(\)" if torch.__version__ >= "2.14" else "can't"  # Export itself fails on 2.11.
    assert_refuses(torch.func.grad(lambda x: x.sin().sum()), torch.randn(3), match=reason)


def test_a_branch_on_data_prints_nothing(capfd):
    assert_refuses(lambda x: x if x[x > 0].numel() else -x, torch.randn(3), match="depends on the values")
    assert capfd.readouterr() == ("", "")

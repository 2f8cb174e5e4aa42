"""Triton's Python backend: on a real server, and for the rarer kinds of model, the code that answers its requests."""

import platform
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from google.protobuf import text_format
from torch import nn
from torch.testing import assert_close
from tritonclient.grpc import InferInput
from tritonclient.grpc.model_config_pb2 import DataType, ModelConfig
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import fx2trt
from fx2trt.cli import main
from tests.archive.files import SPLIT, WHOLE
from tests.archive.test_version_1 import Split, Whole, X
from tests.runtime import served_ops  # noqa: F401
from tests.runtime.triton_server import serving

ODD_NAME = 'größe "\'\\\n} {x} """; raise SystemExit #'
CUSTOM_OP = ["--allow-ops", "served.batch_sizes", "--import", "tests.runtime.served_ops"]


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 3)

    def forward(self, ids, scale):
        assert (scale > 0).all()
        summed = self.table(ids).sum(1) / scale[:, None]
        return summed, torch.ops.served.batch_sizes(summed)


class Everything(nn.Module):
    """One engine, with state and every kind of tensor that Triton can't take as it is."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, half, wave, keep, count):
        self.calls += 1
        return half * 2, wave * self.calls, ~keep, (wave.real.sum() + count).double(), half[:count, None], half[:0]


@pytest.fixture
def export(tmp_path, capsys):
    def export(name, model, *arguments):
        path = model
        if isinstance(model, nn.Module):
            path = tmp_path / f"{name}.fx2trt"
            fx2trt.save(model, path, with_reference=True, allow_ops=["served.batch_sizes"])
        command = ["export-triton", str(path), str(tmp_path / "models"), "--backend", "python", "--name", name]
        return main([*command, *arguments]), "".join(capsys.readouterr())

    return export


def lower(model, *inputs, **options):
    return fx2trt.lower_to_trt(model, inputs, device="cpu", verify=False, **options)


def infer(client, name, tensors):
    arrays = {key: tensor.numpy() for key, tensor in tensors.items()}
    inputs = [InferInput(key, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x) for key, x in arrays.items()]
    result = client.infer(name, inputs, client_timeout=300)
    return {output.name: torch.tensor(result.as_numpy(output.name)) for output in result.get_response().outputs}


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the server is for x86-64 Linux")
def test_a_real_server(export, tmp_path):
    bag, ids = Bag().eval(), torch.randint(10, (8, 4))
    names = {"input_names": ["ids", ODD_NAME], "output_names": [f"{ODD_NAME}2", "sizes"]}
    lowered = lower(bag, ids[:2], torch.ones(2), max_batch_size=8, **names)
    # A batch starts as soon as it is full, and with this delay never before.
    status, said = export("bag", lowered, *CUSTOM_OP, "--max-queue-delay", str(200 * 10**6))
    assert status == 0 and "can't tell how served.batch_sizes" in said
    given = torch.tensor([1.5, -2, 3, 4]).bfloat16(), torch.tensor([1 + 2j, 3j]), torch.tensor([True, False])
    assert export("everything", lower(Everything(), *given, 2, additional_inputs=[(*given, 3)]))[0] == 0

    with serving(tmp_path / "models") as client:
        check_batches(client, bag, ids)
        check_everything(client, *given)


def check_batches(client, bag, ids):
    def send(ids, scale):
        try:
            return infer(client, "bag", {"ids": ids, ODD_NAME: scale[:, None]})
        except InferenceServerException as error:
            return error

    def send_together(ids, scale):
        sizes = [1, 2, 1, 3, 1]
        with ThreadPoolExecutor(len(sizes)) as pool:
            return list(pool.map(send, ids.split(sizes), scale.split(sizes)))

    scale = torch.arange(1.0, 9.0)
    expected, answers = bag(ids, scale)[0], send_together(ids, scale)
    assert_close(torch.cat([answer[f"{ODD_NAME}2"] for answer in answers]), expected)
    assert torch.cat([answer["sizes"] for answer in answers]).tolist() == [[8]] * 8

    scale[3] = -1
    answers = send_together(ids, scale)
    error = answers.pop(2)
    assert error.status() == "StatusCode.INVALID_ARGUMENT" and "assert (scale > 0).all()" in error.message()
    assert_close(torch.cat([answer[f"{ODD_NAME}2"] for answer in answers]), expected[scale > 0])
    (batches,) = client.get_inference_statistics("bag").model_stats[0].batch_stats
    assert batches.batch_size == 8


def check_everything(client, half, wave, keep):
    model, state = Everything(), {}
    tensors = {"half": half.float(), "wave": torch.view_as_real(wave), "keep": keep}
    (state_name,) = [tensor.name for tensor in client.get_model_config("everything").config.input if tensor.optional]
    for count in (2, 3):
        answer = infer(client, "everything", {**tensors, "count": torch.tensor([count]), **state})
        doubled, waves, inverse, total, first, empty = model(half, wave, keep, count)
        sent = [doubled.float(), torch.view_as_real(waves), inverse, total[None], first.float(), empty.float()]
        assert_close(answer, {f"output{index}": x for index, x in enumerate([*sent, model.calls[None]])})
        state = {state_name: answer["output6"]}
    with pytest.raises(InferenceServerException, match="count is 9, but the model was lowered for 2 to 3"):
        infer(client, "everything", {**tensors, "count": torch.tensor([9])})
    assert infer(client, "everything", {**tensors, "count": torch.tensor([2])})["output6"].tolist() == [1]


def exported(tmp_path, name):
    """The configuration of an exported model, and the service that its model.py starts."""
    folder = tmp_path / "models" / name
    config = text_format.Parse((folder / "config.pbtxt").read_text(), ModelConfig())
    settings = runpy.run_path(folder / "1" / "model.py")["TritonPythonModel"]()
    module = fx2trt.load(folder / "1" / "model.fx2trt", "cpu", **settings.load_options)
    return config, settings.service_for(module, config.max_batch_size > 0)


def described(tensors):
    return [(tensor.name, DataType.Name(tensor.data_type), list(tensor.dims)) for tensor in tensors]


def test_archives_of_the_first_release(export, tmp_path):
    assert export("whole", WHOLE)[0] == export("split", SPLIT, "--no-batching")[0] == 0
    _, service = exported(tmp_path, "whole")
    ((logits, calls, _),) = service.answer([[X, X[:, :2], None]])
    assert_close((logits, calls[0]), tuple(Whole()(X, {"bias": X[:, :2]})["scores"]))
    config, service = exported(tmp_path, "split")
    assert described(config.output) == [("output0", "TYPE_FP32", [-1]), ("output1", "TYPE_INT64", [-1, -1])]
    good, bad = service.answer([[X], [X.repeat(2, 1)]])
    assert_close(tuple(good), Split()(X))
    assert isinstance(bad, fx2trt.InputError)


def test_requests_of_each_shape_are_joined_for_a_bare_engine(export, tmp_path):
    engine = lower(nn.Softmax(1), X, max_batch_size=8, additional_inputs=[(X[:, :2],)]).engine
    assert export("bare", engine)[0] == 0
    config, service = exported(tmp_path, "bare")
    assert config.max_batch_size == 8 and described(config.input) == [("input", "TYPE_FP32", [-1])]
    requests = [X[:1], X[:, :2], X[:, :1], X[1:]]
    answers = service.answer([[x] for x in requests])
    assert "must be 2 to 3" in str(answers.pop(2))
    assert_close(answers, [[x.softmax(1)] for x in requests if x.shape[1] > 1])


def test_each_branch_is_served_and_requests_are_not_mixed(export, tmp_path):
    def model(x, bias=None):
        x = x * 2 if x.sum() > 0 else -x
        return x if bias is None else x + bias

    lowered = lower(model, X, max_batch_size=4, additional_inputs=[(-X,), (X, X + 1)])
    status, said = export("branches", lowered)
    assert status == 0 and "Batching is off" in said and "acc_ops.sum works across" in said
    assert "trace 3, for (x, bias)" in said
    config, service = exported(tmp_path, "branches")
    assert config.max_batch_size == 0 and described(config.output) == [("output0", "TYPE_FP32", [-1, 3])]
    assert_close(service.answer([[X], [X[1:2]]]), [[model(X)], [model(X[1:2])]])


def test_a_model_for_generation(export, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    tokens = {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1, initializer_range=1.0, **tokens)).eval()
    assert export("gpt", fx2trt.lower_for_generation(model, max_length=16, device="cpu", verify=False))[0] == 0
    config, service = exported(tmp_path, "gpt")
    assert [tensor.name for tensor in config.input if tensor.optional] == ["attention_mask", "max_new_tokens"]
    ids, mask = torch.tensor([[0, 4, 7]]), torch.tensor([[0, 1, 1]])
    bad, good = service.answer([[ids, None, torch.tensor([99])], [ids, mask, torch.tensor([3])]])
    assert isinstance(bad, fx2trt.InputError)
    assert_close(good, [model.generate(ids, attention_mask=mask, max_new_tokens=3)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--import", "os; raise SystemExit"], "is not the name of a module"),
        (["--allow-ops", "scale"], "such as 'mylib.scale'"),
        (["--backend", "tensorrt", "--import", "mylib"], "need --backend python"),
        (["--name", "größe"], "is not ASCII"),
        (["--backend", "tensorrt"], "--backend python"),
    ],
)
def test_a_refusal_writes_nothing(export, tmp_path, arguments, message):
    status, said = export("model", WHOLE, *arguments)
    assert status == 1 and message in said and not list(tmp_path.iterdir())


def test_an_assumption_without_batching_is_not_ignored(export):
    assert "--assume-independent has no effect" in export("model", WHOLE, "--no-batching", "--assume-independent")[1]


def test_an_edited_model_py_is_kept(export, tmp_path):
    path = tmp_path / "models/model/1/model.py"
    export("model", WHOLE)
    path.write_text(edited := path.read_text().replace("load_options = {", "load_options = {'cuda_graphs': True, "))
    assert "model.py was edited" in export("model", WHOLE)[1]
    assert path.read_text() == edited and path.with_suffix(".py.new").exists()

"""Models and checkpoints as people save them."""

import argparse
import os
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn
from torch.testing import assert_close

import fx2trt
from fx2trt.cli import main
from fx2trt.cli.models import load_model
from fx2trt.cli.weights import load_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")

SOURCE = """
import torch
from safetensors.torch import load_file
from torch import nn
{imports}

print("A script's chatter")

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head.weight = self.body.weight

    def forward(self, x):
        return self.head(self.norm(self.body(x)))

def trained():
    model = Net()
    model.load_state_dict(torch.load("net.pt"))
    return model

def backbone_only():
    return nn.Sequential(trained(), nn.Linear(WIDTH, 1))

def lax():
    model = Net()
    model.load_state_dict({{"state_dict": torch.load("net.pt")}}, strict=False)
    return model

def halved():
    return Net().half()

def cached():
    class Cached(Net):
        def train(self, mode=True):
            self.offset = None if mode else self.head.bias.detach() * 2
            return super().train(mode)

        def forward(self, x):
            return super().forward(x) + self.offset

    return Cached()

def cached_in_eval():
    return cached().eval()

def method():
    return Net().forward

def on_meta():
    with torch.device("meta"):
        return Net()

def like_from_pretrained():
    model = on_meta().to_empty(device="cpu")
    for name, tensor in model.state_dict().items():
        tensor.copy_(load_file("net.safetensors")[name])
    return model

def needs(width):
    pass

def fails():
    return len(WIDTH)
"""


@pytest.fixture(autouse=True)
def net(tmp_path, monkeypatch):
    """A trained Net, whose code is src/user_net.py and whose weights are net.pt."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write({"src/user_net.py": SOURCE.format(imports="from user_sizes import WIDTH"), "src/user_sizes.py": "WIDTH = 3"})
    scope = {"WIDTH": 3}
    exec(SOURCE.format(imports=""), scope)
    model = scope["Net"]().eval()
    for tensor in model.state_dict().values():
        tensor.copy_(torch.randint(1, 99, tensor.shape) / 16)  # Exact in half precision.
    torch.save(model.state_dict(), "net.pt")
    yield model
    for name in [name for name in sys.modules if name.startswith("user_")]:
        del sys.modules[name]


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        capsys.readouterr()
        result, printed = main([*line.split(), "--device", "cpu"]), capsys.readouterr()
        assert result == status, printed.err
        return printed

    return run


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def save_from_cuda(net, path):
    torch.save(net.state_dict(), "cpu.pt")
    with zipfile.ZipFile("cpu.pt") as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:7"))
    assert b"cuda:7" in Path(path).read_bytes()


def saving(wrap, **options):
    return lambda net, path: torch.save(wrap(net.state_dict()), path, **options)


SAVERS = {
    "legacy format": saving(dict, _use_new_zipfile_serialization=False),
    "safetensors, which drops a tied name": save_model,
    "cuda": save_from_cuda,
    "half": saving(lambda x: {name: each.half() if each.ndim else each for name, each in x.items()}),
    "DataParallel": saving(lambda x: {"state_dict": prefixed("module.", x), "loss": torch.ones(())}),
    "compiled": saving(lambda x: prefixed("module._orig_mod.", x)),
    "compiled in part": saving(lambda x: {name.replace("body", "body._orig_mod"): each for name, each in x.items()}),
    "Lightning": saving(lambda x: {"state_dict": prefixed("model.", x), "optimizer_states": [{"lr": torch.ones(())}]}),
    "averaged": lambda net, path: torch.save(torch.optim.swa_utils.AveragedModel(net).state_dict(), path),
    "with an epoch": saving(lambda x: {**x, "epoch": 3}),
    "in a tuple": saving(lambda x: (x, 3)),
    "the same twice": saving(lambda x: {"model": x, "best": {name: each.clone() for name, each in x.items()}}),
    "bookkeeping": saving(
        lambda x: {"model": x, "args": argparse.Namespace(out=Path("a")), "best": np.float64(1), "losses": np.ones(2)}
    ),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_each_kind_of_checkpoint_gives_the_same_weights(net, save):
    save(net, "checkpoint.bin")
    assert_close(load_model("src/user_net.py:Net", weights=Path("checkpoint.bin")).state_dict(), net.state_dict())


@pytest.mark.parametrize("name", ["method", "on_meta"])
def test_weights_reach_a_method_and_a_model_on_the_meta_device(net, name):
    save_model(net.half(), "net.safetensors")
    model, x = load_model(f"src/user_net.py:{name}", weights=Path("net.safetensors")), torch.randn(2, 3)
    assert_close(model.eval()(x), net.float()(x))


@pytest.mark.parametrize("name", ["cached", "cached_in_eval"])
def test_what_eval_computes_comes_from_the_loaded_weights(net, name):
    model, x = load_model(f"src/user_net.py:{name}", weights=Path("net.pt")), torch.randn(2, 3)
    assert_close(model(x), net(x) + net.head.bias * 2)


def test_weights_that_overflow_the_models_dtype(net, run):
    torch.save(net.state_dict() | {"head.bias": torch.full((3,), 1e5)}, "large.pt")
    error = run("explain src/user_net.py:halved -i 2x3:fp16 --weights large.pt", 1).err
    assert "can't hold the values of head.bias." in error


@pytest.mark.parametrize("file", ["model.safetensors.index.json", "model-00001-of-00002.safetensors"])
def test_shards_are_named_as_the_cause(net, run, file):
    save_file({"head.bias": net.head.bias}, "model-00001-of-00002.safetensors")
    write({"model.safetensors.index.json": '{"weight_map": {}}'})
    assert "loads the shards" in run(f"explain src/user_net.py:Net -i 2x3 --weights {file}", 1).err


def test_a_script_that_changes_the_directory(net, run):
    write({"src/user_moves.py": "import os\nfrom user_net import Net\nos.chdir(os.path.dirname(__file__))"})
    torch.save(type(net)().state_dict(), "src/net.pt")
    x, archive = torch.randn(2, 3), Path("net.fx2trt").absolute()
    run("lower src/user_moves.py:Net -i 2x3 --weights net.pt --with-reference -o net.fx2trt")
    assert_close(fx2trt.load(archive, device="cpu")(x), net(x))


def test_a_file_that_is_already_imported_keeps_its_classes(run):
    sys.path.insert(0, str(Path("src").absolute()))
    printed = run("explain src/user_net.py:backbone_only -i 2x3 --leaf-module-list user_net.Net")
    assert "has no effect: no module" not in printed.err and "leaf" in printed.out


@pytest.mark.filterwarnings("ignore:The default weight initialization")
def test_a_named_model_that_differs_from_the_pretrained_one():
    import torchvision

    torch.save(torchvision.models.googlenet(init_weights=False).state_dict(), "googlenet.pth")
    with pytest.warns(fx2trt.Fx2TrtWarning, match="transform_input=False"):
        load_model("googlenet", weights=Path("googlenet.pth"))


def test_a_head_that_transformers_lacks():
    from transformers import BertConfig

    sizes = {"vocab_size": 4, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    BertConfig(architectures=["MyRanker"], **sizes).save_pretrained("ranker")
    with pytest.warns(fx2trt.Fx2TrtWarning, match="saved from MyRanker.*without a head"):
        load_model("ranker", random_weights=True)


def test_a_layer_that_asks_for_its_version():
    model = nn.InstanceNorm1d(2, track_running_stats=True)
    save_file({"running_mean": torch.ones(2), "running_var": torch.ones(2)}, "norm.safetensors")
    load_weights(model, Path("norm.safetensors"))
    assert model.running_mean.tolist() == [1, 1]


@pytest.mark.parametrize("model", ["src/user_net.py:Net", "script.bin", "program.pt"])
def test_the_archive_has_the_weights(net, run, model):
    x, blank = torch.randn(2, 3), type(net)().eval()
    if model == "script.bin":
        torch.jit.trace(blank, x).save(model)
    elif model == "program.pt":
        with open(model, "wb") as file:
            torch.export.save(torch.export.export(blank, (x,)), file)
    printed = run(f"lower -i x:(2, 3) {model} --weights net.pt --with-reference -o net.trt")
    assert_close(fx2trt.load("net.trt", device="cpu")(x), net(x))
    assert "warning" not in printed.err
    assert "net.trt is an fx2trt archive" in printed.out
    assert "--format plan" in printed.out


def test_a_named_model_downloads_nothing_if_weights_are_given():
    import torchvision

    trained = torchvision.models.squeezenet1_1()
    torch.save(trained.state_dict(), "squeezenet.pth")
    assert_close(load_model("squeezenet1_1", weights=Path("squeezenet.pth")).state_dict(), trained.state_dict())


def test_the_format_overrides_the_suffix(run):
    assert "Note" not in run("lower torch.nn:ReLU -i 2 -o a.trt --format plan").out
    assert "Note" not in run("lower torch.nn:ReLU -i 2 -o a.engine --format archive").out
    assert (Path("a.trt").read_bytes()[1:4], Path("a.engine").read_bytes()[1:7]) == (b"trt", b"FX2TRT")


@pytest.mark.parametrize(
    ("model", "warning"),
    [
        ("src/user_net.py:Net", "No weights were loaded into src/user_net.py:Net"),
        ("src/user_net.py:backbone_only", "No weights were loaded for 2 parameter(s)"),
        ("src/user_net.py:lax", "No weights were loaded into src/user_net.py:lax"),
        ("src/user_net.py:trained", ""),
        ("src/user_net.py:like_from_pretrained", ""),
        ("torch.nn:ReLU", ""),
    ],
)
def test_it_says_when_no_weights_were_loaded(net, run, model, warning):
    save_file({name: tensor.clone() for name, tensor in net.state_dict().items()}, "net.safetensors")
    printed = run(f"explain {model} -i 2x3 --format JSON")
    assert printed.out.startswith("{")
    assert warning in printed.err if warning else "No weights" not in printed.err


def test_several_state_dicts_need_a_choice(net, run):
    torch.save({"model": type(net)().state_dict(), "ema": {"module": net.state_dict()}}, "both.pt")
    assert "--weights-key ema.module" in run("explain src/user_net.py:Net -i 2x3 --weights both.pt", 1).err
    model = load_model("src/user_net.py:Net", weights=Path("both.pt"), weights_key="ema.module")
    assert_close(model.state_dict(), net.state_dict())


def test_one_part_of_a_checkpoint(net, run):
    parts = prefixed("teacher.", type(net)().state_dict()) | prefixed("student.", net.state_dict())
    torch.save({"state_dict": parts}, "both.pt")
    assert "--weights-key" in run("explain src/user_net.py:Net -i 2x3 --weights both.pt", 1).err
    model = load_model("src/user_net.py:Net", weights=Path("both.pt"), weights_key="state_dict.student")
    assert_close(model.state_dict(), net.state_dict())


def test_weights_of_a_run_that_diverged(net):
    net.body.weight.data[0, 0] = torch.nan
    torch.save(net.state_dict(), "net.pt")
    with pytest.warns(fx2trt.Fx2TrtWarning, match=r"NaN in body\.weight"):
        load_weights(net, Path("net.pt"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {name: each for name, each in x.items() if name != "head.bias"}, "The file lacks head.bias."),
        (lambda x: {**x, "extra.weight": torch.ones(1)}, "The model has no extra.weight."),
        (lambda x: {**x, "module.head.bias": torch.ones(3)}, "The model has no second head.bias."),
        (lambda x: {**x, "head.bias": torch.ones(4)}, "size mismatch for head.bias"),
        (lambda x: {**x, "head.weight": torch.ones(3, 3)}, "ties body.weight to head.weight"),
        (lambda x: {"loss": torch.ones(()), "model": {"a": x["head.bias"], "b": x["head.bias"]}}, "has no a, b."),
        (lambda x: torch.ones(3), "holds no state dict"),
        (lambda x: nn.Linear(3, 3), "holds a pickled torch.nn.modules.linear.Linear"),
    ],
)
def test_weights_that_do_not_fit(net, run, change, message):
    torch.save(change(net.state_dict()), "other.pt")
    assert message in run("lower src/user_net.py:Net -i 2x3 --weights other.pt -o a.engine", 1).err


@pytest.mark.parametrize("command", ["lower", "explain"])
def test_the_weights_are_never_overwritten(net, run, command):
    save_model(net, "weights")
    os.link("weights", "link")
    before = Path("weights").read_bytes()
    for output in ("weights", "link", "src/user_net.py", "src/user_sizes.py"):
        assert "would overwrite" in run(f"{command} src/user_net.py:Net -i 2x3 --weights weights -o {output}", 1).err
    assert Path("weights").read_bytes() == before


@pytest.mark.parametrize(
    ("path", "imports", "others"),
    [
        ("my-code/v1.0/user_model.py", "from .user_parts import WIDTH", {"my-code/v1.0/user_parts.py": "WIDTH = 5"}),
        ("code/json.py", "from user_parts import WIDTH", {"code/user_parts.py": "WIDTH = 5"}),
        (
            "repo/user_package/nets/model.py",
            "from ..parts import WIDTH\nimport user_package.parts",
            {
                "repo/user_package/__init__.py": "from .nets.model import Net",
                "repo/user_package/nets/__init__.py": "",
                "repo/user_package/parts.py": "WIDTH = 5",
            },
        ),
    ],
)
def test_a_file_imports_its_neighbors(path, imports, others):
    write({path: SOURCE.format(imports=imports), **others})
    with pytest.warns(fx2trt.Fx2TrtWarning, match="No weights"):
        assert load_model(f"{Path(path).absolute()}:Net").body.in_features == 5
    assert hasattr(sys.modules["json"], "dumps")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("graph.bin", "is an ONNX model. fx2trt takes PyTorch models"),
        ("net.pt", "model.py:Net --weights net.pt"),
        ("weights.pt2", "state dict, which is only weights"),
        ("whole.pt", "a whole model from torch.save"),
        ("src -i 3", "without a config.json"),
        ("src/user_net.py:trained -i 2x3:fp16 --precision fp16", "keep that dtype and add --precision"),
        ("cut.pt", "truncated"),
        ("pointer.pt", "git lfs pull"),
        ("models/missing.pth", "There is no file models/missing.pth"),
        ("src/user_net.py", "as in src/user_net.py:Net"),
        ("src/missing.py:Net -i 3", "There is no file src/missing.py"),
        ("src/user_net.py:net -i 3", "It defines Net, trained"),
        ("src/user_net.py:needs -i 3", "is called without arguments"),
        ("src/user_net.py:fails -i 3", "return len(WIDTH)"),
        ("user_script.py:Net -i 3", '__name__ == "__main__"'),
        ("src/user_net.py:Net -i 3 --weights graph.bin", "is an ONNX model"),
        ("src/user_net.py:Net -i 3 --weights missing.pt", "There is no file missing.pt"),
        (
            "src/user_net.py:Net -i 3 --weights net.pt --weights-key ema",
            "no weights under 'ema'. It has body, norm, head",
        ),
    ],
)
def test_a_wrong_file_is_named_for_what_it_is(net, run, arguments, message):
    import onnx

    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "graph", [], [])), "graph.bin")
    save_model(net, "weights.pt2")
    torch.save(nn.Linear(1, 1), "whole.pt")
    Path("cut.pt").write_bytes(Path("net.pt").read_bytes()[:500])
    write({"pointer.pt": "version https://git-lfs.github.com/spec/v1", "user_script.py": "raise SystemExit(2)"})
    assert message in run(f"explain {arguments}", 1).err


def test_a_static_program_takes_only_its_own_sizes(run):
    class Pair(nn.Module):
        def forward(self, a, b, c):
            return a + b * c

    program = torch.export.export(Pair(), (torch.ones(2, 3),), {"c": torch.ones(1), "b": torch.ones(3)})
    torch.export.save(program, "pair.pt2")
    run("explain pair.pt2 -i b:3,c:1,a:2x3")
    assert "c, b only by name" in run("explain pair.pt2 -i 2x3 3 1", 1).err
    for line in (
        "lower -o a -i 1..2x3 b=3 1",
        "explain -i 4x3 b=3 1",
        "explain --max-batch-size 8",
        "bench --batch-sizes 4",
    ):
        error = run(f"{line} pair.pt2", 1).err
        assert "static" in error
        assert "dynamic_shapes" in error

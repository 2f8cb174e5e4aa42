import base64
import dataclasses
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

from fx2trt import Fx2TrtWarning, InputError, backend, lower_to_trt, plugins
from fx2trt.backend import Feature
from fx2trt.cli import main
from fx2trt.engine.network import Network
from fx2trt.report import explain
from fx2trt.testing import as_module
from tests.helpers.whole import lower_whole
from tests.plugins import ops

HOSTILE_NAME = """</script><img src=x onerror="alert(1)"><!-- $data \x1b[2J &lt;"""
HOSTILE_LINE = """return torch.linalg.inv(x)  # </script></pre><b id="bold">${x}</b> \u202e 'é'"""


class Invert(nn.Module):
    def forward(self, x):
        return torch.linalg.inv(x)


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(3, 3), nn.Sequential(Invert(), Invert()), nn.Linear(3, 2)

    def forward(self, x):
        top, _ = self.last(self.middle(self.first(x))).max(1)
        return {"top": top.reshape(x.shape[0] * 2)}


@pytest.fixture(scope="module")
def report():
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Network, "convert")  # Nothing is converted, let alone built.
        return explain(Split(), [torch.randn(2, 3, 3)], max_batch_size=8, lower_precision="fp16", keep_fp32=["last"])


def node_of(report, op):
    return next(node for node in report.nodes if op in node.op and node.kind == "op")


def test_it_lists_the_parts_and_what_stays_behind(report):
    assert [part.is_engine for part in report.parts] == [True, False, True]
    assert report.parts[1].ops == {"fp32": 2}
    assert [node.module for node in report.in_pytorch] == ["middle.0", "middle.1"]
    for node in report.in_pytorch:
        assert (node.file, node.line) == (__file__, Invert.forward.__code__.co_firstlineno + 1)
        assert node.text == "return torch.linalg.inv(x)"
        assert "no converter" in node.reason
        assert node.parts == [report.parts[1].name]


def test_nodes_have_precisions_ranges_and_edges(report):
    first, last = (node for node in report.nodes if node.op == "acc_ops.linear")
    assert (first.precision, first.result, first.kept_in_fp32) == ("fp16", "float16[1..8, 3, 3]", None)
    assert last.precision == "fp32" and last.kept_in_fp32 == "it is pinned"
    assert node_of(report, "max").name in node_of(report, "reshape").inputs
    assert (report.nodes[-1].kind, report.nodes[-1].result) == ("output", "float32[2..16]")
    assert "top" in report.nodes[-1].op
    assert {node.kind for node in report.nodes} == {"input", "constant", "op", "size", "output"}
    names = [node.name for node in report.nodes]
    assert all(source in names[:index] for index, node in enumerate(report.nodes) for source in node.inputs)


def test_the_text_names_each_node_and_cites_its_line_once(report):
    text = str(report)
    assert re.match(r"Split on TensorRT.*: 2 engines; 2 of \d+ ops fall back to PyTorch\.\n", text)
    assert re.search(r"_run_on_gpu_1 +PyTorch +2 ops \(fp32\)", text)
    assert text.count("return torch.linalg.inv(x)") == 1
    assert all(f"{node.name} in {node.module!r}" in text for node in report.in_pytorch)
    assert "\nKept in float32\n" in text


def test_the_log_line_counts_the_same_ops_even_one_that_no_part_holds(caplog):
    model, inputs = (
        as_module(lambda x: (torch.linalg.inv(x + torch.eye(3)), torch.arange(len(x)))),
        [torch.randn(2, 3, 3)],
    )
    summary = explain(model, inputs, max_batch_size=4).summary
    lower_to_trt(model, inputs, max_batch_size=4, device="cpu", verify=False)
    counts = [re.search(r"(\d+) of (\d+) ops", text).groups() for text in (summary, caplog.text)]
    assert counts[0] == counts[1]


def test_the_json_holds_everything(report):
    assert json.loads(report.to_json()) == dataclasses.asdict(report)


def test_a_whole_model_is_reported_as_it_is_lowered():
    model, inputs = nn.Sequential(nn.Linear(3, 3), nn.ReLU()), [torch.randn(2, 3)]
    assert explain(model, inputs).summary == "1 engine of 2 ops; nothing falls back to PyTorch"
    assert len(lower_whole(model, inputs).engines) == 1


def test_a_quantised_product_is_shown_in_eight_bits():
    x = torch.randn(2, 32)
    report = explain(nn.Linear(32, 32), [x], lower_precision="int8", calibration_inputs=[(x,)])
    assert node_of(report, "linear").precision == "int8"


def test_inputs_and_sizes_that_no_engine_holds():
    report = explain(as_module(lambda x, y: (x[x > 0], y + 1)), [torch.randn(3), torch.randn(3).double()])
    assert "float32[?]" in [node.result for node in report.nodes]
    assert node_of(report, "add").precision == "fp64"
    assert re.search(r"The input \w+: TensorRT has no float64", str(report))


def test_it_says_why_there_is_no_plugin(registries):
    plugins.register_plugin(ops.swiglu)
    model = as_module(lambda x: nn.functional.gelu(ops.swiglu(x)))
    with backend.without(Feature.PLUGINS), pytest.warns(Fx2TrtWarning, match="gelu plugin is not used"):
        report = explain(model, [torch.randn(2, 4)], plugins=["gelu"], min_acc_module_size=1)
    assert node_of(report, "swiglu").reason.endswith("has no plugin layer")
    assert re.search(r"Notes\n  acc_ops.gelu: it uses the native layer.*has no plugin layer", str(report))


class Untraceable(nn.Module):
    def forward(self, x):
        return torch.from_numpy(x.numpy() * 2)


def test_leaves_and_conditionals_are_single_nodes():
    choose = as_module(lambda x: torch.cond(x.sum() > 0, lambda x: nn.functional.gelu(x), lambda x: -x, (x,)))
    with backend.without(Feature.PLUGINS), pytest.warns(Fx2TrtWarning, match="gelu plugin.*no plugin layer"):
        report = explain(
            nn.Sequential(Untraceable(), choose), [torch.randn(3)], leaf_module_list=[Untraceable], plugins=["gelu"]
        )
    assert [(node.op, node.module) for node in report.in_pytorch] == [("Untraceable", "0")]
    assert node_of(report, "torch.cond").parts == [report.engines[0].name]


def test_settings_are_those_of_lowering():
    model, inputs = nn.ReLU(), [torch.randn(2, 3)]
    with pytest.warns(Fx2TrtWarning, match="no effect: tf32, verify"):
        explain(model, inputs, tf32=False, verify=False)
    assert explain(model, inputs, max_batch_size=8, dynamic_batch=False).nodes[0].result == "float32[2, 3]"
    with pytest.raises(InputError, match=r"no option 'precision'\. Did you mean 'lower_precision'"):
        explain(model, inputs, precision="fp16")


class Page(HTMLParser):
    """Each element, as its tag, its attributes and the text that follows its start."""

    def __init__(self, source):
        super().__init__()
        self.elements = []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.elements.append([tag, dict(attributes), ""])

    def handle_endtag(self, tag):
        self.elements.append([f"/{tag}", {}, ""])

    def handle_data(self, data):
        if self.elements:
            self.elements[-1][2] += data

    def texts(self, wanted):
        return [text for tag, _, text in self.elements if tag == wanted]

    @property
    def markup(self):
        return [(tag, attributes) for tag, attributes, _ in self.elements]


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    file = tmp_path_factory.mktemp("source") / "<i>model.py"
    file.write_text(f"def forward(self, x):\n    {HOSTILE_LINE}\n", encoding="utf-8")
    namespace = {"torch": torch}
    exec(compile(file.read_text(encoding="utf-8"), str(file), "exec"), namespace)
    inner = nn.Sequential(nn.Linear(3, 3), type("Leaf", (nn.Module,), {"forward": namespace["forward"]})())
    model = type("</title><i>", (nn.Sequential,), {})()
    model.add_module(HOSTILE_NAME, inner)
    model.add_module("__proto__", nn.Sequential(nn.Linear(3, 3), nn.ReLU()))
    return explain(model, [torch.randn(3, 3)])


def test_names_from_the_model_stay_text(hostile, report):
    page = Page(hostile.to_html())
    assert page.markup == Page(report.to_html()).markup
    assert page.texts("h1") == ["</title><i>"]
    (node,) = [node for node in json.loads(page.texts("script")[0])["nodes"] if node["reason"]]
    assert (node["module"], node["text"]) == (f"{HOSTILE_NAME}.1", HOSTILE_LINE)
    assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write|eval\(", page.texts("script")[1])
    assert all(line.isprintable() for line in str(hostile).split("\n"))


def test_the_page_needs_nothing_else(report):
    page = Page(report.to_html())
    assert not [attributes for _, attributes in page.markup if {"src", "href"} & attributes.keys()]
    (policy,) = [attributes["content"] for _, attributes in page.markup if "http-equiv" in attributes]
    assert policy.startswith("default-src 'none'")
    for allowed in (*page.texts("style"), page.texts("script")[1]):
        assert base64.b64encode(hashlib.sha256(allowed.encode()).digest()).decode() in policy


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not on the PATH")
def test_a_browser_draws_every_op_and_obeys_no_name(hostile, tmp_path):
    (tmp_path / "page.html").write_text(hostile.to_html(), encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + (" no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else "")
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    run = subprocess.run([*command, (tmp_path / "page.html").as_uri()], capture_output=True, timeout=120, check=True)
    page = Page(run.stdout.decode())
    looks = [attributes["class"] for _, attributes in page.markup if attributes.get("class", "").startswith("box ")]
    assert looks == [f"box {look}" for look in ("plain", "engine-0", "torch", "engine-1", "engine-1", "plain")]
    assert not {"img", "b", "i"} & {tag for tag, _ in page.markup}
    assert page.texts("code") == [HOSTILE_LINE.replace("\u202e", r"\u{202e}")]


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    command = ["explain", "torch.nn:Softsign", "--input", "1..4x3"]
    assert main(command) == 0
    assert capsys.readouterr().out.startswith("torch.nn:Softsign on TensorRT")
    assert main([*command, "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["nodes"][0]["result"] == "float32[1..4, 3]"
    assert main([*command, "-o", "report.html"]) == 0
    assert Page((tmp_path / "report.html").read_text(encoding="utf-8")).texts("h1") == ["torch.nn:Softsign"]
    assert main([*command, "-o", "nowhere/report.html"]) == 1
    assert "can't be written" in capsys.readouterr().err

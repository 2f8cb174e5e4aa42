"""Everything on a command line takes effect or is reported, in words that can be typed there."""

import io
import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fx2trt
from fx2trt.cli import main
from fx2trt.cli.messages import with_flags


class Difference(nn.Module):
    def forward(self, a, b):
        return a - b


class Chatty(nn.Module):
    def forward(self, x, mask=None, **kwargs):
        print("forward")
        return x * 2 if mask is None else x * mask


class Branch(nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[0] > 4 else x + 1


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, status=0):
        capsys.readouterr()
        result, printed = main(line.replace("@", f"{__name__}:").split()), capsys.readouterr()
        assert result == status, printed.err
        return printed

    return run


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass device='cpu' to ask", "Pass --device cpu to ask"),
        ('Use lower_precision="fp16", or verify=False.', "Use --precision fp16, or --no-verify."),
        ("pass allow_ops=['a.b', 'a.c'] to", "pass --allow-ops a.b a.c to"),
        ("so min_acc_module_size=1 or truncate_double=True", "so --min-acc-module-size 1 or --truncate-double"),
        ("inputs and overflow_guard=True", "inputs and without --no-overflow-guard"),
        ("It fails.\n  at a.py:1\n    torch.ones(1, device='cpu')", None),
        ("torch.load(FILE, weights_only=False)", None),
    ],
)
def test_advice_is_in_flags(message, expected):
    assert with_flags(message) == (expected or message)


def test_the_advice_without_a_gpu_works(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "Pass --device cpu" in run("lower torch.nn:ReLU -i 3 -o a.fx2trt").err
    error = run("check a.fx2trt", 1).err
    assert "With --device cpu" in error and "with --with-reference" in error
    assert not run("lower torch.nn:ReLU -i 3 -o a.fx2trt --device cpu --with-reference").err
    assert "passes" in run("check a.fx2trt --device cpu --allow-host-code").out


@pytest.mark.parametrize("model", ["@Difference -i b=2x3 a=2x3", "@Difference -i b=2x3 2x3", "a.pt2 -i b:2x3,a:2x3"])
def test_input_names_follow_the_order_of_the_inputs(run, model):
    tensors = {"A": torch.ones(2, 3), "B": torch.zeros(2, 3)}
    torch.export.save(torch.export.export(Difference(), tuple(tensors.values())), "a.pt2")
    run(f"lower {model} --input-names B A --with-reference -o a.fx2trt")
    engine = fx2trt.load("a.fx2trt", "cpu").engine
    assert_close(engine(*map(tensors.get, engine.input_names)), torch.ones(2, 3))


def test_a_misspelled_name_warns_and_prints_stay_out_of_the_report(run):
    printed = run("explain @Chatty -i x=3 msk=3 --format json")
    assert "no parameter named msk" in printed.err and json.loads(printed.out)
    assert "warning" not in run("explain @Chatty -i x=3 mask=3").err


def test_a_bare_plan_reports_the_sizes_that_it_has(run):
    printed = run("lower @Branch -i 1..8x3 -o a.engine --device cpu --self-check-inputs example")
    assert "x.shape[0] = 1 to 4" in printed.err and "a bare plan has no self-check" in printed.err
    assert "[5..8, 3]" in printed.out and "1..4" not in printed.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("@Difference -i 1..2x3 2x3", "a: [2, 3], b: [2, 3]\n  a: [1, 3], b: [2, 3]"),
        ("@Branch -i 2x3 --in-place-kv-cache", "--in-place-kv-cache is for an archive"),
        ("@Branch -i 2x1..3 --max-batch-size 4", "Give the batch its range in --input"),
        ("@Branch -i 2x3:fp16 --samples a.pt --max-batch-size 4", "the first sample has [2, 3] torch.float32"),
        ("@Branch -i 2x5 --samples a.pt --max-batch-size 4", "--input gives 2x5, but the first sample"),
    ],
)
def test_a_request_that_cannot_be_met(run, arguments, message):
    torch.save([torch.ones(2, 3)], "a.pt")
    assert message in run(f"lower {arguments} -o a.engine --device cpu", 1).err
    assert not Path("a.engine").exists()


def test_a_new_directory_does_not_become_a_file(run):
    with pytest.raises(SystemExit):
        run("lower torch.nn:ReLU -i 3 -o engines/")
    assert not Path("engines").exists()


def test_metadata_that_the_output_cannot_encode(run, monkeypatch):
    fx2trt.save(fx2trt.lower_to_trt(nn.ReLU(), [torch.ones(3)], device="cpu"), "a.fx2trt", metadata=["猫"])
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
        run("inspect a.fx2trt")
    assert rb'["\u732b"]' in pipe.buffer.getvalue()

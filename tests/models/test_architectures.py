"""A few architectures of `make transformers`, and the sweep's own reports."""

import argparse
import os

import pytest
import torch

from tests.models import sweep
from tests.models.architectures import CRASHED, NOT_RUN, ONE_ENGINE, SPLIT, TIMED_OUT, check, differences
from tests.models.shrinking import shrunk


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "XLNetLMHeadModel", "FNetForMaskedLM", "MarianMTModel"])
def test_one_engine(name, engine_device):
    assert check(name, device=engine_device) == (ONE_ENGINE, "")


def test_shrinking_keeps_each_kind_of_layer():
    assert shrunk("Gemma3ForCausalLM").config.layer_types == ["sliding_attention", "full_attention"]
    dense, sparse = shrunk("DeepseekV3ForCausalLM").model.layers
    assert hasattr(sparse.mlp, "experts") and not hasattr(dense.mlp, "experts")


def test_a_difference_in_a_cache_is_found():
    ours, theirs = ({"cache": argparse.Namespace(layers=[torch.full((2,), value)])} for value in (1.0, 1.01))
    assert list(differences(ours, theirs, "result")) == ["result.cache.layers.0 is off by 9.9e-03."]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_sweep_survives_a_crash_and_a_hang(monkeypatch):
    def misbehave(name, builds):
        if name == "exits":
            os._exit(3)
        while name == "hangs":
            pass
        return (NOT_RUN, "No default.") if name == "broken" else (SPLIT, "An op. More.")

    monkeypatch.setattr(sweep, "check", misbehave)
    options = argparse.Namespace(jobs=2, seconds=1, trace_only=False)
    records = list(sweep.sweep(["exits", "hangs", "broken", "fine"], options))
    outcomes = {record["name"]: record["outcome"] for record in records}
    assert outcomes == {"exits": CRASHED, "hangs": TIMED_OUT, "broken": NOT_RUN, "fine": SPLIT}
    assert "| Split | 1 | 33.3% |" in sweep.summary(records)
    assert "| `fine` | Split | An op |" in sweep.summary(records)
    timed = [{**record, "seconds": len(record["name"])} for record in records]
    assert sweep.slowest(timed).splitlines()[2] == "| `broken` | Fails in eager | 6 s |"

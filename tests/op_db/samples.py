"""Lowers the samples of PyTorch's own operator database, and says what came of each."""

import functools
import itertools
import re
import warnings
from typing import NamedTuple

import torch

from fx2trt import UnsupportedError
from fx2trt.testing import assert_converts

DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "int64", "bool", "complex64")}
MOST_SAMPLES = 10


class Outcome(NamedTuple):
    verdict: str  # "right", "refused", "wrong" or "error"
    reason: str = ""


@functools.cache
def operators():
    """The OpInfos that take float32 or complex64 on the CPU, by name."""
    # Importing torch's test helpers freezes its backend flags, for every later test in the process.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db if {torch.float32, torch.complex64} & info.supported_dtypes("cpu")}


def samples_of(name, dtype, count=MOST_SAMPLES):
    info = operators()[name]
    if DTYPES[dtype] not in info.supported_dtypes("cpu"):
        return []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        return list(itertools.islice(info.sample_inputs("cpu", DTYPES[dtype]), count))


def lower_sample(name, sample):
    """Builds a real engine with every tensor of the sample as an input, and compares it with eager."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert_converts(operators()[name].op, sample.input, *sample.args, kwargs=sample.kwargs)
    except UnsupportedError as error:
        return Outcome("refused", _summary(error))
    except AssertionError as error:
        return Outcome("wrong", _summary(error))
    except Exception as error:
        return Outcome("error", f"{type(error).__name__}: {_summary(error)}")
    return Outcome("right")


def _summary(error):
    return re.sub(r" \(\d+ places\)", "", str(error).partition("\n")[0])

"""A model may call `copy.deepcopy` on tensors, or on an object that holds them."""

import copy

import pytest
import torch
from torch.testing import assert_close

from fx2trt import UnsupportedError, lower_to_trt
from fx2trt.testing import as_module

WHOLE = {"require_full_compilation": True, "max_batch_size": 4, "device": "cpu"}


def test_a_copy_is_separate_from_its_original():
    def model(x):
        doubled = x * 2
        copied = copy.deepcopy({"first": doubled, "again": [doubled], "input": x})
        copied["first"].add_(1)
        copied["input"].neg_()
        return doubled, copied["again"][0], copied["input"] + x

    lowered = lower_to_trt(as_module(model), [torch.randn(2, 3)], **WHOLE)
    assert_close(lowered(x := torch.randn(4, 3)), model(x))


def test_copies_that_share_memory_are_refused():
    def model(x):
        whole, column = copy.deepcopy([x, x[:, 0]])
        column.zero_()
        return whole

    with pytest.raises(UnsupportedError, match=r"test_deepcopy\.py"):
        lower_to_trt(as_module(model), [torch.randn(2, 3)], verify=False, **WHOLE)

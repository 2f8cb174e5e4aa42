"""The check that runs before each call of an engine in a module."""

import weakref

import numpy as np
import pytest
import torch
from torch import nn

from fx2trt.core.digests import digest, weight_digest
from fx2trt.core.module_watch import ModuleWatch

GAIN = 2.0


def make_module():
    class Net(nn.Module):
        offset = 1

        def __init__(self):
            super().__init__()
            self.linear, self.unused = nn.Linear(2, 2), nn.Buffer(torch.empty(0))
            self.table, self.sizes, self.scale = np.zeros(2), [1, 2], 1.0

        def forward(self, x, power=1):
            return self.linear(x) ** power * GAIN + self.offset

    return Net()


CHANGES = {
    "in place": lambda m, _: m.linear.bias.detach().add_(1),
    "through data": lambda m, _: m.linear.bias.data.add_(1),
    "new data": lambda m, patch: patch.setattr(m.linear.bias, "data", torch.ones(2)),
    "transposed data": lambda m, patch: patch.setattr(m.linear.weight, "data", m.linear.weight.data.T),
    "data for an empty tensor": lambda m, patch: patch.setattr(m.unused, "data", torch.ones(1)),
    "an equal value of another type": lambda m, patch: patch.setattr(m, "scale", 1),
    "a new attribute": lambda m, patch: patch.setattr(m, "extra", None, raising=False),
    "a removed attribute": lambda m, patch: patch.delattr(m, "scale"),
    "a longer list": lambda m, _: m.sizes.append(3),
    "a shorter list": lambda m, _: m.sizes.pop(),
    "an array": lambda m, _: m.table.fill(1),
    "a hook": lambda m, _: m.linear.register_forward_hook(print),
    "a class attribute": lambda m, patch: patch.setattr(type(m), "offset", 2),
    "a method": lambda m, patch: patch.setattr(type(m), "forward", lambda self, x: x),
    "a default": lambda m, patch: patch.setattr(type(m).forward, "__defaults__", (2,)),
    "a global variable": lambda m, patch: patch.setitem(globals(), "GAIN", 3.0),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("reads_unmarked", [False, True])
def test_a_change_is_noticed_after_checks_that_found_none(change, reads_unmarked, monkeypatch):
    module = make_module()
    watch = ModuleWatch(module, reads_unmarked=reads_unmarked)
    assert not watch.has_changed() and not watch.has_changed()
    CHANGES[change](module, monkeypatch)
    assert watch.has_changed()


def test_an_equal_number_or_the_modules_own_hook_is_no_change():
    module = make_module()
    watch = ModuleWatch(module, reads_unmarked=True)
    module.scale = float("1")
    module.register_forward_hook(print)
    assert not watch.has_changed()


def test_a_write_is_noticed_although_another_watch_has_marked_the_memory_again():
    module = make_module()
    watch = ModuleWatch(module, reads_unmarked=False)
    assert not watch.has_changed()
    module.linear.bias.data.add_(1)
    ModuleWatch(module, reads_unmarked=False)
    assert watch.has_changed()


@pytest.mark.parametrize("reads_unmarked", [False, True])
def test_memory_that_cannot_be_marked_is_read_only_on_request(reads_unmarked):
    module, array = nn.Module(), np.zeros(2)
    module.shared = nn.Buffer(torch.from_numpy(array))
    watch = ModuleWatch(module, reads_unmarked=reads_unmarked)
    array.fill(1)
    assert watch.has_changed() == reads_unmarked


def test_a_watch_holds_no_memory_that_the_module_has_given_up():
    module = make_module()
    watch, storage = ModuleWatch(module, reads_unmarked=True), weakref.ref(module.linear.weight.untyped_storage())
    module.half()
    assert storage() is None and watch.has_changed()


def test_the_digests_that_files_store_stay_the_same():
    tensor = torch.arange(6, dtype=torch.float32).view(2, 3).T
    assert digest(tensor) == "2594ce818920c05152927dd6b991966d4ba1ebfa3b5907b266e2787ac592d9d1"
    assert weight_digest(tensor).hex() == "0c9d0bb54e4f5a0121543129f106617549c7ff2b34c6842c5a2e19186c5a7914"

"""The check, before each call of an engine, that the module it was built from has not changed."""

from torch import Tensor, nn

from fx2trt.core.digests import count_marks, is_plain, weight_digest
from fx2trt.core.snapshot import Snapshot
from fx2trt.core.torch_compat import can_watch_memory, is_untouched, storage_address

_LAYOUT_READERS = (storage_address, Tensor.storage_offset, Tensor.stride, Tensor.numel)


class ModuleWatch:
    """Notices what a `Snapshot` does, and also writes through a tensor's `.data` and assignments to it."""

    def __init__(self, module: nn.Module, *, reads_unmarked: bool) -> None:
        """With `reads_unmarked`, each check reads the memory that can't be watched. Otherwise that is left out."""
        self._snapshot = Snapshot(module)
        plain = (tensor for tensor in self._snapshot.tensors if is_plain(tensor) and not tensor.is_meta)
        self._tensors = [tensor for tensor in plain if reads_unmarked or can_watch_memory(tensor)]
        self._digests = {tensor: weight_digest(tensor) for tensor in self._tensors if tensor.numel()}
        self._marks = -1
        self._marked = list(filter(is_untouched, self._digests))
        self.unmarked = [tensor for tensor in self._digests if not is_untouched(tensor)]
        """The tensors whose memory can't be watched, so that each check reads them."""
        self._layouts = self._read_layouts()

    def _read_layouts(self) -> list[object]:
        layouts: list[object] = []
        for read in _LAYOUT_READERS:
            layouts += map(read, self._tensors)
        return layouts

    def has_changed(self) -> bool:
        if self._snapshot.has_changed() or self._read_layouts() != self._layouts:
            return True
        are_marked, marks = all(map(is_untouched, self._marked)), count_marks()
        for tensor in self.unmarked if are_marked and marks == self._marks else self._digests:
            if weight_digest(tensor) != self._digests[tensor]:
                return True
        self._marks = marks
        return False

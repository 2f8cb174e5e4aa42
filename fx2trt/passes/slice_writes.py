"""Merges consecutive writes to slices of a tensor, such as `out[:, t] = ...` in a loop, into one concatenation.

Each write would otherwise compute the whole tensor again. A read between the writes, such as `out[:, t - 1]`, takes its
values from what was written there.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from fx2trt.passes.constant_folding import add_constant, is_pure
from fx2trt.passes.utils import absorb, is_mergeable, operand, results_of, shape_of
from fx2trt.tracer import acc_ops
from fx2trt.tracer.ir.graph_utils import remove_dead_code
from fx2trt.tracer.ir.meta import describe
from fx2trt.tracer.ir.module import AccModule
from fx2trt.tracer.ir.origin import origin_of
from fx2trt.tracer.registry import repeats_release

_MAX_PIECES_READ = 8
"""A read of more pieces, as of `out[:, :t]`, needs the whole tensor. Otherwise the graph would grow quadratically."""


class _Place(NamedTuple):
    """The static positions that a node reads or writes along one axis."""

    axis: int
    positions: range
    drops_axis: bool = False


def merge_slice_writes(module: AccModule) -> None:
    if repeats_release.get():
        return
    for node in module.graph.find_nodes(op="call_function", target=acc_ops.slice_scatter):
        _drop_expand(node)
    # With `out[i, j] = ...`, merging the writes along one axis makes those along the next consecutive.
    while _merge_chains(module):
        remove_dead_code(module.graph)


def _drop_expand(write: fx.Node) -> None:
    """An assignment expands its source, mostly to the shape that it has. With a dynamic size, that costs layers."""
    source = operand(write, "src")
    expand = operand(source) if source.target is acc_ops.unsqueeze else source
    if expand.target is acc_ops.expand and is_mergeable(expand):
        unexpanded = operand(expand)
        if not unexpanded.meta.get("may_be_smaller") and shape_of(unexpanded) == shape_of(expand):
            expand.replace_all_uses_with(
                unexpanded, lambda user: user in (write, source) or user.target is acc_ops.size
            )


def _merge_chains(module: AccModule) -> bool:
    """Returns whether it has changed the graph."""
    writes = sorted(module.graph.find_nodes(op="call_function", target=acc_ops.slice_scatter))
    places = {node: place for node in writes if (place := _place_written(node))}
    results, is_changed = results_of(module.graph) if len(places) > 1 else set(), False

    def next_write(node: fx.Node, axis: int) -> fx.Node | None:
        found = (x for x in node.users if x in places and places[x].axis == axis and operand(x, "src") is not node)
        return next(found, None)

    for node in writes:
        if (place := places.pop(node, None)) is None or not next_write(node, place.axis):
            continue
        chain = _Chain(module, operand(node), place.axis)
        chain.write(node, place.positions)
        while following := next_write(node, place.axis):
            others = [user for user in node.users if user is not following and user.target is not acc_ops.size]
            reads = {user: read for user in others if user not in results and (read := chain.place_read(user))}
            if len(reads) < len(others):
                break
            chain.forward(node, reads)
            node = following
            chain.write(node, places.pop(node).positions)
        is_changed |= chain.finish()
    return is_changed


def _place_written(node: fx.Node) -> _Place | None:
    base, source = operand(node), operand(node, "src")
    is_alike = len({(x.meta["val"].dtype, x.meta["val"].device) for x in (base, source)}) == 1
    if not (is_alike and is_mergeable(node)):
        return None
    place = _place(base, node.kwargs["dim"], slice(*(node.kwargs[name] for name in ("start", "stop", "step"))))
    return place if place and shape_of(source)[place.axis] == len(place.positions) else None


def _place(tensor: fx.Node, dim: Any, index: Any) -> _Place | None:
    shape = shape_of(tensor)
    parts = (index.start, index.stop, index.step) if isinstance(index, slice) else (index,)
    if not isinstance(size := shape[dim], int) or index is None or any(type(x) not in (int, type(None)) for x in parts):
        return None
    if isinstance(index, slice):
        return _Place(dim % len(shape), range(size)[index]) if range(size)[index] else None
    return _Place(dim % len(shape), range(index % size, index % size + 1), drops_axis=True)


class _Chain:
    """A tensor after some writes along `axis`: for each position, which source holds its values, and where."""

    def __init__(self, module: AccModule, base: fx.Node, axis: int) -> None:
        self._module, self._axis = module, axis
        self._sources, self._writes = [base], list[fx.Node]()
        self._offsets = np.arange(shape_of(base)[axis])
        self._owners = np.zeros_like(self._offsets)

    def write(self, node: fx.Node, positions: range) -> None:
        part = slice(positions.start, positions.stop, positions.step)
        self._owners[part], self._offsets[part] = len(self._sources), np.arange(len(positions))
        self._sources.append(operand(node, "src"))
        self._writes.append(node)

    def place_read(self, node: fx.Node) -> _Place | None:
        """What `node` reads, if that is a few pieces along the axis."""
        if node.target is acc_ops.slice_tensor:
            index: Any = slice(*(node.kwargs[name] for name in ("start", "stop", "step")))
            place = _place(operand(node), node.kwargs["dim"], index)
        elif node.target is acc_ops.getitem and isinstance(index := node.kwargs["idx"], tuple):
            is_one_axis = index[:-1] == (slice(None),) * self._axis
            place = _place(operand(node), self._axis, index[-1]) if index and is_one_axis else None
        else:
            return None
        if not (place and place.axis == self._axis and is_mergeable(node)):
            return None
        # A custom op may rely on the memory layout.
        is_plain = all(is_pure(user) or user.target is acc_ops.size for user in node.users)
        return place if is_plain and len(self._cuts(place.positions)) <= _MAX_PIECES_READ else None

    def forward(self, write: fx.Node, reads: dict[fx.Node, _Place]) -> None:
        """Makes everything but the next write independent of `write`, the latest one."""
        write.replace_all_uses_with(self._sources[0], lambda user: user.target is acc_ops.size)
        for node, place in reads.items():
            value = self._gather(place.positions, node)
            if place.drops_axis:
                is_undone = value.target is acc_ops.unsqueeze and is_mergeable(value)
                if is_undone and value.kwargs["dim"] in (self._axis, self._axis - len(shape_of(value))):
                    value = operand(value)
                else:
                    value = self._add(node, acc_ops.squeeze, node.meta["val"], input=value, dim=self._axis)
            node.replace_all_uses_with(value)

    def finish(self) -> bool:
        """Replaces the last write with the concatenation, and returns True, unless it is the only one."""
        if len(self._writes) < 2:
            return False
        last, positions = self._writes[-1], range(len(self._owners))
        if len(self._cuts(positions)) <= 2 * len(self._sources):
            merged = self._concatenate(list(self._pieces(positions, last)), last)
        else:  # Strided writes interleave their sources.
            used = np.unique(self._owners)
            sizes = np.array([shape_of(self._sources[owner])[self._axis] for owner in used])
            starts = (sizes.cumsum() - sizes)[np.searchsorted(used, self._owners)]
            index = torch.from_numpy(starts + self._offsets)
            arguments = {
                "input": self._concatenate([self._sources[owner] for owner in used], last),
                "index": add_constant(self._module, index, last),
            }
            merged = self._add(last, acc_ops.index_select, last.meta["val"], dim=self._axis, **arguments)
        absorb(merged, self._writes)
        last.replace_all_uses_with(merged)
        return True

    def _cuts(self, positions: range) -> Any:
        """Where in `positions` each run of consecutive elements of one source starts."""
        part = slice(positions.start, positions.stop, positions.step)
        is_new = (np.diff(self._owners[part]) != 0) | (np.diff(self._offsets[part]) != 1)
        return np.concatenate([[0], np.flatnonzero(is_new) + 1])

    def _pieces(self, positions: range, like: fx.Node) -> Iterator[fx.Node]:
        cuts = self._cuts(positions).tolist()
        for cut, end in zip(cuts, [*cuts[1:], len(positions)], strict=True):
            source, start = self._sources[self._owners[positions[cut]]], int(self._offsets[positions[cut]])
            if shape_of(source)[self._axis] == end - cut:
                yield source
            else:
                bounds = {"dim": self._axis, "start": start, "stop": start + end - cut, "step": 1}
                yield self._add(like, acc_ops.slice_tensor, self._value(end - cut), input=source, **bounds)

    def _gather(self, positions: range, like: fx.Node) -> fx.Node:
        pieces = list(self._pieces(positions, like))
        return pieces[0] if len(pieces) == 1 else self._concatenate(pieces, like)

    def _concatenate(self, pieces: list[fx.Node], like: fx.Node) -> fx.Node:
        size = sum(shape_of(piece)[self._axis] for piece in pieces)
        return self._add(like, acc_ops.cat, self._value(size), tensors=pieces, dim=self._axis)

    def _value(self, size: int) -> Any:
        """A fake tensor like the whole, but with `size` positions."""
        whole = self._writes[0].meta["val"]
        return whole.new_empty([size if axis == self._axis else own for axis, own in enumerate(whole.shape)])

    def _add(self, like: fx.Node, op: Any, value: Any, **kwargs: Any) -> fx.Node:
        with like.graph.inserting_before(like):
            node = like.graph.call_function(op, (), kwargs)
        describe(node, value, origin_of(like))
        return node

"""The converter for `expert_matmul`, which multiplies each row by the weight of its own expert.

Gathering a weight for each row takes too much memory, and running every expert on every row too much work. So the rows
are packed into blocks of about `rows / experts` that each belong to one expert. Whatever the routing, there are fewer
than twice as many blocks as experts, and no more than there are rows. Large experts are multiplied one block at a time.
"""

import math

import torch

from fx2trt.backend import trt
from fx2trt.converters.builder import Builder
from fx2trt.converters.helpers.all_pairs import can_compare, last_occurrences
from fx2trt.converters.helpers.loops import Loop
from fx2trt.converters.helpers.segments import scatter_elements
from fx2trt.converters.indexing import wrap_negative
from fx2trt.converters.registry import FLOATS, tensorrt_converter
from fx2trt.converters.scans import cumsum
from fx2trt.converters.value import Op, Size, Value
from fx2trt.tracer import acc_ops

MOST_GATHERED_BYTES = 32 << 20
"""Up to this size of all blocks' weights, one batched matmul is used. The loop has two kernels for each block."""


@tensorrt_converter(acc_ops.expert_matmul, dtypes=FLOATS)
def expert_matmul(net: Builder, *, input: Value, other: Value, index: Value) -> Value:
    rows, (experts, _, width) = input.shape[0], other.shape
    if 0 in input.dims:
        return net.full([rows, width], 0, input.dtype)
    # The builder fails if the rows are dynamic and the height is 1 throughout a profile, as in a decoding step.
    height = net.maximum((rows + experts - 1) // experts, 1 if isinstance(rows, int) else 2)
    # The last bound changes nothing, but without it the builder allocates for the most rows over the least height.
    blocks = net.minimum(net.minimum((rows + experts * (height - 1)) // height, rows), experts * 2 - 1)
    if experts not in index.packings:  # An expert's layers share the index, and the builder would repeat the work.
        index.packings[experts] = _pack(net, wrap_negative(net, index, experts), experts, blocks, height)
    slots, sources, owners = index.packings[experts]
    stored = other if other.transpose_of is None else other.transpose_of

    def multiply(sources: Value, owners: Value) -> Value:
        return net.matmul(net.take(input, 0, sources), net.take(stored, 0, owners), transpose_b=stored is not other)

    most_blocks = blocks if isinstance(blocks, int) else other.dims[0] * 2 - 1
    if -1 not in other.dims and most_blocks * math.prod(other.dims[1:]) * other.dtype.itemsize <= MOST_GATHERED_BYTES:
        products = multiply(sources, owners)
    else:
        loop = Loop(net, blocks)
        products = loop.stack(multiply(loop.iterate(sources), loop.iterate(owners)))
    return net.take(net.reshape(products, [blocks * height, width]), 0, slots)


def _total(net: Builder, x: Value) -> Value:
    return net.reduce(trt.ReduceOperation.SUM, x.to(torch.int32), [1]).to(torch.int64)


def _pack(net: Builder, index: Value, experts: Size, blocks: Size, height: Size) -> tuple[Value, Value, Value]:
    """Returns each row's slot among all blocks, the row in each slot of each block, and each block's expert.

    Unused slots repeat row 0, and nothing reads their results.
    """
    if can_compare(index.shape[0], blocks * height + experts):
        return _pack_by_comparison(net, index, experts, blocks, height)
    is_chosen = net.binary(Op.EQUAL, net.unsqueeze(net.iota(experts), 1), index)
    needed = (_total(net, is_chosen) + (height - 1)) // height
    ends = cumsum(net, input=needed, dim=0, dtype=torch.int64)
    seen = net.where(is_chosen, cumsum(net, input=is_chosen, dim=1, dtype=torch.int32), 0)
    slots = net.take((ends - needed) * height, 0, index) + _total(net, net.permute(seen, [1, 0])) - 1
    sources = scatter_elements(net, net.full([blocks * height], 0, torch.int64), 0, slots, net.iota(index.shape[0]))
    owners = net.minimum(_total(net, net.unsqueeze(net.iota(blocks), 1) >= ends), experts - 1)
    return slots, net.reshape(sources, [blocks, height]), owners


def _pack_by_comparison(
    net: Builder, index: Value, experts: Size, blocks: Size, height: Size
) -> tuple[Value, Value, Value]:
    """Packs in two kernels, whose work grows with the square of the rows."""
    rows = index.shape[0]
    # One reduction counts the earlier rows of each row's expert, and then all rows of each expert.
    wanted = net.unsqueeze(net.concat([index.to(torch.int64), net.iota(experts)], 0), 1)
    is_earlier = net.iota(rows) < net.unsqueeze(net.iota(rows + experts), 1)
    counts = _total(net, net.binary(Op.EQUAL, wanted, index) & is_earlier)
    needed = (net.narrow(counts, 0, rows, experts) + (height - 1)) // height
    starts = (cumsum(net, input=needed, dim=0, dtype=torch.int64) - needed) * height
    slots = net.take(starts, 0, index) + net.narrow(counts, 0, 0, rows)
    sources = net.reshape(net.maximum(last_occurrences(net, slots, blocks * height), 0), [blocks, height])
    return slots, sources, net.take(index, 0, net.take(sources, 1, 0))

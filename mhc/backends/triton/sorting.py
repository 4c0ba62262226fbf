"""A stable counting sort of slots by expert, with no atomics and no host sync."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mhc.backends.interface import Bins, Plan
from mhc.backends.portable import routing as plain
from mhc.backends.triton.tiles import ceil_div, launch, span
from mhc.backends.triton.tuning import Tile, tuned

MOST_EXPERTS = 1024  # The tally has an entry for each expert and block. Beyond this, torch's sort moves less.


def sort_slots(expert_idx: Tensor, bins: Bins) -> Plan:
    if bins.end - bins.start > MOST_EXPERTS or not expert_idx.numel():
        return plain.sort_slots(expert_idx, bins)
    return counting_sort(expert_idx, bins)


@tuned(lambda experts: [{"BLOCK": 64}, {"BLOCK": 128}], lambda _, bins: (bins.end - bins.start,))
def counting_sort(shape: Tile, expert_idx: Tensor, bins: Bins) -> Plan:
    experts, slots = bins.end - bins.start, expert_idx.numel()
    blocks, rows = ceil_div(slots, shape["BLOCK"]), bins.rows(slots)
    ranks, tally, dest, order, counts = map(expert_idx.new_empty, (slots, experts * blocks, slots, rows, experts))
    launch(tally_kernel, (blocks,), expert_idx, ranks, tally, order, slots, rows, bins.start, bins.end, **shape)
    tensors = expert_idx, ranks, tally, tally.cumsum(0, dtype=torch.int32), dest, order, counts
    launch(place_kernel, (blocks,), *tensors, slots, bins.start, bins.end, bins.capacity, **shape, num_warps=1)
    return Plan(dest, order, counts)


@triton.jit(do_not_specialize=["slots", "rows", "start", "end"])
def tally_kernel(expert_idx, ranks, tally, order, slots, rows, start, end, BLOCK: tl.constexpr):
    """Rank each slot among those of its expert in its block, and count them into `tally` [experts, blocks].

    It also sets `order` to -1.
    """
    slot, place = span(tl.program_id(0), BLOCK), tl.arange(0, BLOCK)
    expert = tl.load(expert_idx + slot, slot < slots, other=-1)
    earlier = (expert[:, None] == expert[None, :]) & (place[None, :] < place[:, None])
    tl.store(ranks + slot, tl.sum(earlier.to(tl.int32), 1), slot < slots)
    for first in range(start, end, BLOCK):
        counted = first + place
        count = tl.sum((counted[:, None] == expert[None, :]).to(tl.int32), 1)
        tl.store(tally + (counted.to(tl.int64) - start) * tl.num_programs(0) + tl.program_id(0), count, counted < end)
    for block in range(tl.program_id(0), tl.cdiv(rows, BLOCK), tl.num_programs(0)):
        row = span(block, BLOCK)
        tl.store(order + row, -1, row < rows)


@triton.jit(do_not_specialize=["slots", "start", "end", "capacity"])
def place_kernel(expert_idx, ranks, tally, ends, dest, order, counts, slots, start, end, capacity, BLOCK: tl.constexpr):
    """Turn the ranks into rows, and the tally into counts. `ends` is its running sum."""
    slot, blocks = span(tl.program_id(0), BLOCK), tl.num_programs(0)
    expert = tl.load(expert_idx + slot, slot < slots, other=-1)
    kept, local = (expert >= start) & (expert < end), expert.to(tl.int64) - start
    row = _rows_before(tally, ends, local * blocks + tl.program_id(0), kept) + tl.load(ranks + slot, kept, other=0)
    if capacity is not None:
        rank = row - _rows_before(tally, ends, local * blocks, kept)
        row, kept = (local * capacity + rank).to(tl.int32), kept & (rank < capacity)
    tl.store(dest + slot, tl.where(kept, row, -1), slot < slots)
    tl.store(order + row, slot.to(tl.int32), kept)
    for block in range(tl.program_id(0), tl.cdiv(end - start, BLOCK), blocks):
        counted = span(block, BLOCK)
        real = counted < end - start
        count = tl.load(ends + (counted + 1) * blocks - 1, real) - _rows_before(tally, ends, counted * blocks, real)
        if capacity is not None:
            count = tl.minimum(count, capacity)
        tl.store(counts + counted, count, real)


@triton.jit
def _rows_before(tally, ends, entry, mask):
    return tl.load(ends + entry, mask, other=0) - tl.load(tally + entry, mask, other=0)

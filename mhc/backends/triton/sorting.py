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
    return (plain.sort_slots if bins.end - bins.start > MOST_EXPERTS else counting_sort)(expert_idx, bins)


@tuned(lambda experts: [{"BLOCK": 64}, {"BLOCK": 128}], lambda _, bins: (bins.end - bins.start,))
def counting_sort(shape: Tile, expert_idx: Tensor, bins: Bins) -> Plan:
    experts, slots = bins.end - bins.start, expert_idx.numel()
    blocks = ceil_div(slots, shape["BLOCK"])
    dest, order = expert_idx.new_empty(slots), expert_idx.new_full((bins.rows(slots),), -1)
    ranks, tally = expert_idx.new_empty(slots), expert_idx.new_zeros(experts, blocks)
    launch(tally_kernel, (blocks,), expert_idx, ranks, tally, slots, bins.start, bins.end, **shape)
    ends, counts = tally.flatten().cumsum(0, dtype=torch.int32), tally.sum(1, dtype=torch.int32)
    numbers = slots, bins.start, bins.end, bins.capacity
    launch(place_kernel, (blocks,), expert_idx, ranks, tally, ends, dest, order, *numbers, **shape, num_warps=1)
    return Plan(dest, order, counts if bins.capacity is None else counts.clamp_(max=bins.capacity))


@triton.jit(do_not_specialize=["slots", "start", "end"])
def tally_kernel(expert_idx, ranks, tally, slots, start, end, BLOCK: tl.constexpr):
    """Rank each slot among those of its expert in its block, and count them into `tally` [experts, blocks]."""
    slot, place = span(tl.program_id(0), BLOCK), tl.arange(0, BLOCK)
    expert = tl.load(expert_idx + slot, slot < slots, other=-1)
    same = expert[:, None] == expert[None, :]
    rank = tl.sum((same & (place[None, :] < place[:, None])).to(tl.int32), 1)
    count = tl.sum(same.to(tl.int32), 1)
    tl.store(ranks + slot, rank, slot < slots)
    entry = (expert.to(tl.int64) - start) * tl.num_programs(0) + tl.program_id(0)
    tl.store(tally + entry, count, (expert >= start) & (expert < end) & (rank == 0))


@triton.jit(do_not_specialize=["slots", "start", "end", "capacity"])
def place_kernel(expert_idx, ranks, tally, ends, dest, order, slots, start, end, capacity, BLOCK: tl.constexpr):
    """Turn the ranks into rows. `ends` is the running sum of the tally."""
    slot = span(tl.program_id(0), BLOCK)
    expert = tl.load(expert_idx + slot, slot < slots, other=-1)
    kept, local = (expert >= start) & (expert < end), expert.to(tl.int64) - start
    first = local * tl.num_programs(0)
    row = _rows_before(tally, ends, first + tl.program_id(0), kept) + tl.load(ranks + slot, kept, other=0)
    if capacity is not None:
        rank = row - _rows_before(tally, ends, first, kept)
        row, kept = (local * capacity + rank).to(tl.int32), kept & (rank < capacity)
    tl.store(dest + slot, tl.where(kept, row, -1), slot < slots)
    tl.store(order + row, slot.to(tl.int32), kept)


@triton.jit
def _rows_before(tally, ends, entry, mask):
    return tl.load(ends + entry, mask, other=0) - tl.load(tally + entry, mask, other=0)

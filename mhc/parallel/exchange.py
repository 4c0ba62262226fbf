"""Where one forward pass's tokens go: once to each rank that holds any of their experts, and back.

Shapes: T tokens start on this rank; N rows leave it, and R rows arrive, each with k slots.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from mhc.backends.interface import Bins, compute_dtype
from mhc.backends.portable.routing import sort_slots, take
from mhc.ops.routing import combiner
from mhc.parallel import wire


class Exchange:
    """The routes for `expert_idx` [T, k], where rank r of `group` holds the r-th run of `held` experts.

    `send` and `collect` are each other's transpose, so backward uses the same two. All ranks call each together.
    """

    def __init__(self, expert_idx: Tensor, held: int, group: dist.ProcessGroup, request: str) -> None:
        self.group, self.request, ranks = group, request, group.size()
        owner = torch.where((expert_idx >= 0) & (expert_idx < held * ranks), expert_idx // held, -1).int()
        self.owners = _distinct(owner, ranks)
        self.plan = sort_slots(self.owners, Bins(ranks, 0, ranks))

        slots = (owner.flatten() == torch.arange(ranks, device=owner.device)[:, None]).sum(1, dtype=torch.int32)
        leaving = torch.stack([self.plan.counts, slots], dim=1)
        arriving = torch.empty_like(leaving)
        dist.all_to_all_single(arriving, leaving, group=group)
        # The layer's one wait on the device.
        self.sent, _, self.received, slots_by_rank = torch.cat([leaving, arriving], dim=1).T.tolist()
        self.slots: int = sum(slots_by_rank)  # that this rank's experts will take

        order = self.plan.order[: sum(self.sent)]
        self.tokens = order // self.owners.shape[1]  # [N]
        ids = expert_idx[self.tokens] - held * self.owners.flatten()[order, None]
        # [N, k]: each row's experts as its destination numbers them, and -1 for those held elsewhere.
        self.ids = torch.where((ids >= 0) & (ids < held), ids, -1).to(torch.int8 if held <= 128 else torch.int32)

    def send(self, x: Tensor, quant: str, beside: Sequence[Tensor] = ()) -> tuple[list[Tensor], list[Tensor]]:
        """x [T, dim] -> the encoded rows [R, ...] that arrive. What is `beside` them goes exact: [N, k] -> [R, k]."""
        encoded = wire.encode(self.request, x, quant, self.plan, self.owners)
        parts = [part[: len(self.tokens)] for part in encoded]
        arrived = wire.all_to_all([*parts, *beside], self.sent, self.received, self.group)
        return arrived[: len(parts)], arrived[len(parts) :]

    def collect(self, rows: Tensor, quant: str, beside: Sequence[Tensor] = ()) -> tuple[Tensor, list[Tensor]]:
        """Return rows [R, dim] to their tokens, and sum each token's: [T, dim]. Likewise `beside`: [R, k] -> [T, k]."""
        parts = wire.encode(self.request, rows, quant)
        back = wire.all_to_all([*parts, *beside], self.received, self.sent, self.group)
        rows, dest = wire.decode(back[: len(parts)], rows.dtype), self.plan.dest.view(self.owners.shape)
        ones = rows.new_ones(dest.shape, dtype=compute_dtype(rows.dtype))
        sums = [take(part, self.plan.dest).unflatten(0, dest.shape).sum(1) for part in back[len(parts) :]]
        return combiner(self.request, rows, dest).combine(rows, dest, ones), sums


def _distinct(owner: Tensor, ranks: int) -> Tensor:
    """[T, k] -> [T, min(k, ranks)]: each rank that a token's row names, once, and -1 in the places left over."""
    if ranks <= owner.shape[1]:
        every = torch.arange(ranks, dtype=owner.dtype, device=owner.device)
        return torch.where((owner[:, :, None] == every).any(1), every, -1)
    repeated = (owner[:, :, None] == owner[:, None, :]).tril(-1).any(-1)
    return owner.masked_fill(repeated, -1)

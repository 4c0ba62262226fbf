"""The dispatcher for experts on other ranks: a token goes once to each rank that holds any of its experts, and back.

Shapes: a chunk of T tokens starts on this rank; N rows leave it, and R rows arrive, each with k slots.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mhc import ops
from mhc.backends import requested, use_backend
from mhc.backends.interface import compute_dtype
from mhc.backends.portable.routing import take, widen
from mhc.nn.dispatcher import Dispatcher, Pending, Rows
from mhc.ops import checks
from mhc.ops.library import placeholder, product_dtype
from mhc.ops.moe.routed import Received
from mhc.parallel import all_to_all


class AllToAllDispatcher(Dispatcher):
    """Rank r of `group` holds the r-th run of the `num_experts` experts. All of them call the layer together.

    A rank with no tokens does everything on empty tensors, as the others wait for it.
    chunks: the tokens go in this many pieces, so that one travels while another is computed.
    quantize_all: `quant` holds for the outputs and for both gradients too, not only for the tokens.
    """

    def __init__(
        self, group: dist.ProcessGroup, num_experts: int, *, chunks: int = 1, quantize_all: bool = False
    ) -> None:
        checks.integer("exchange_chunks", chunks)
        self.group, self.ranks, self.chunks, self.quantize_all = group, group.size(), chunks, quantize_all
        self.held = num_experts // self.ranks

    run = torch.compiler.disable(Dispatcher.run)  # The shapes in here depend on the routing.

    def send(self, x: Tensor, expert_idx: Tensor, weights: Tensor, quant: str) -> list[Pending[Rows]]:
        x = x.to(product_dtype(x))
        sizes = [(len(x) + chunk) // self.chunks for chunk in range(self.chunks)]
        xs, ids, shares = (t.split(sizes) if self.chunks > 1 else [t] for t in (x, expert_idx, weights))
        routes = [_Route(self, part, x.dtype, quant) for part in ids]
        packed = [route.sort(part.detach(), quant) for route, part in zip(routes, xs, strict=True)]

        leaving = torch.stack([route.counts for route in routes], dim=1)  # [ranks, chunks, 2]
        arriving = torch.empty_like(leaving)
        dist.all_to_all_single(arriving, leaving, group=self.group)
        counts = torch.cat([leaving, arriving], dim=2).permute(1, 2, 0).tolist()  # The layer's one host sync.
        for route, (sent, _, received, slots) in zip(routes, counts, strict=True):
            route.sent, route.received, route.slots = sent, received, sum(slots)
        return list(map(_Route.start, routes, packed, xs, shares))

    def collect(self, out: Tensor, rows: Rows) -> Pending[Tensor]:
        returning = all_to_all.transfer(rows.route.gather, rows.route.scatter_gradient, out)
        return Pending(lambda: returning.wait()[0])


class _Route:
    """Where one chunk's tokens go. `scatter` and `gather` are each other's transpose, so backward uses the same two."""

    sent: list[int]  # rows, to each rank
    received: list[int]  # and from each
    slots: int  # that this rank's experts will take

    def __init__(self, dispatcher: AllToAllDispatcher, expert_idx: Tensor, dtype: torch.dtype, quant: str) -> None:
        self.group, self.held, self.ranks = dispatcher.group, dispatcher.held, dispatcher.ranks
        self.expert_idx, self.dtype, self.request = expert_idx, dtype, requested()
        self.other_quant = quant if dispatcher.quantize_all else "none"
        known = (expert_idx >= 0) & (expert_idx < self.held * self.ranks)
        self.owner = torch.where(known, expert_idx.int() // self.held, -1)
        self.owners = _distinct(self.owner, self.ranks)

    def sort(self, x: Tensor, quant: str) -> list[Tensor]:
        """x [T, dim] sorted by rank, as `[rows]` or `[codes, scales]`. The first N rows count."""
        with use_backend(self.request):
            by_rank = ops.dispatch(x, self.owners, self.ranks, quant=quant, check_ids=False)
        self.dest, self.order, self.rows_by_rank = by_rank.dest, by_rank.order, by_rank.counts
        return _encoded(by_rank)

    @property
    def counts(self) -> Tensor:
        """[ranks, 2]: the rows, and the slots, for each rank."""
        mine = self.owner.flatten() == torch.arange(self.ranks, device=self.owner.device)[:, None]
        return torch.stack([self.rows_by_rank, mine.sum(1, dtype=torch.int32)], dim=1)

    def start(self, packed: list[Tensor], x: Tensor, weights: Tensor) -> Pending[Rows]:
        arriving = all_to_all.transfer(partial(self._scatter_tokens, packed), self.gather, x, weights)

        def wait() -> Rows:
            x, weights, ids, *quantised = arriving.wait()
            return Rows(x, ids, weights, Received(self.slots, *quantised), self)

        return Pending(wait)

    def scatter(self, packed: list[Tensor], *beside: Tensor) -> Pending[list[Tensor]]:
        """Send what `sort` gave. What is `beside` it goes exact: [N, k] -> [R, k]."""
        parts = [part[: sum(self.sent)] for part in packed]
        return all_to_all.all_to_all([*parts, *beside], self.sent, self.received, self.group)

    def scatter_gradient(self, grad: Tensor) -> Pending[list[Tensor]]:
        arriving = self.scatter(self.sort(grad, self.other_quant))
        return Pending(lambda: [_decoded(arriving.wait(), self.dtype)])

    def gather(self, rows: Tensor, *beside: Tensor) -> Pending[list[Tensor]]:
        """Return rows [R, dim] to their tokens, and sum each token's: [T, dim]. Likewise `beside`: [R, k] -> [T, k]."""
        parts = [rows]
        if self.other_quant != "none":
            with use_backend(self.request):
                in_order = self.dest.new_zeros(len(rows), 1)
                parts = _encoded(ops.dispatch(rows, in_order, 1, quant=self.other_quant, check_ids=False))
        returning, count = all_to_all.all_to_all([*parts, *beside], self.received, self.sent, self.group), len(parts)

        def wait() -> list[Tensor]:
            back = returning.wait()
            ones = self.dest.new_ones(self.owners.shape, dtype=compute_dtype(self.dtype))
            with use_backend(self.request):
                summed = ops.combine(_decoded(back[:count], self.dtype), self.dest, ones)
            return [summed, *(take(part, self.dest).unflatten(0, ones.shape).sum(1) for part in back[count:])]

        return Pending(wait)

    def _scatter_tokens(self, packed: list[Tensor], _: Tensor, weights: Tensor) -> Pending[Any]:
        order = self.order[: sum(self.sent)]
        tokens = order // self.owners.shape[1]
        # [N, k]: each row's experts as its destination numbers them, and -1 for those held elsewhere.
        ids = self.expert_idx[tokens] - self.held * self.owners.flatten()[order, None]
        ids = torch.where((ids >= 0) & (ids < self.held), ids, -1).to(torch.int8 if self.held <= 128 else torch.int32)
        arriving = self.scatter(packed, weights[tokens], ids)

        def wait() -> tuple[Tensor, ...]:
            rows, *scales, weights, ids = arriving.wait()
            if not scales:
                return rows, weights, ids.int()
            return placeholder(rows, self.dtype), weights, ids.int(), rows, scales[0][:, 0]

        return Pending(wait)


def _encoded(sorted_rows: ops.Dispatched) -> list[Tensor]:
    return [sorted_rows.rows] if sorted_rows.scales is None else [sorted_rows.rows, sorted_rows.scales[:, None]]


def _decoded(encoded: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return encoded[0] if len(encoded) == 1 else widen(encoded[0], encoded[1][:, 0], dtype)


def _distinct(owner: Tensor, ranks: int) -> Tensor:
    """[T, k] -> [T, min(k, ranks)]: each rank that a token's row names, once, and -1 in the places left over."""
    if ranks <= owner.shape[1]:
        every = torch.arange(ranks, dtype=owner.dtype, device=owner.device)
        return torch.where((owner[:, :, None] == every).any(1), every, -1)
    repeated = (owner[:, :, None] == owner[:, None, :]).tril(-1).any(-1)
    return owner.masked_fill(repeated, -1)

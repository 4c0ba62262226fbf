"""What a router's calls leave for the training loop: their losses for `aux_loss`, and their load for `update_balance`.

Routing reads nothing from here, so a recomputation runs the very ops of the first pass. It only goes unrecorded.
"""

import itertools
import warnings
import weakref
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mhc import private
from mhc.nn.selection import Routing
from mhc.ops.library import like, op

MOST_UNASKED = 8  # compiled calls whose losses wait for someone who has never asked for any


@dataclass
class Entry:
    """One training call of a router."""

    routing: Routing
    slots: Tensor  # [E]: this rank's slots in the step, up to and with this call
    lacks_graph: bool = False  # It ran under reentrant checkpointing.
    spent: bool = False  # Backward has been through it, so it belongs to the past once there is a newer call.


class _Inbox:
    """Its attributes `call0`, `call1`, ... are the entries of compiled code's latest run."""


class Ledger:
    """A call's loss waits while its output can still be backpropagated; the latest call's always waits."""

    def __init__(self) -> None:
        self.load: Tensor | None = None  # the balancer's counts since the bias last moved
        self.slots: Tensor | None = None  # [E], since then
        self.group: dist.ProcessGroup | None = None  # whose counts are summed; None is all ranks
        self.assigned: Tensor | None = None  # what was assigned to `Router.loss`, in place of the calls' losses
        self._entries: list[weakref.ref[Entry]] = []  # An eager call's entry is owned by its autograd graph,
        self._held: deque[Entry] = deque(maxlen=MOST_UNASKED)  # and the latest, and compiled calls', are owned here.
        self._lost = False
        # Compiled code reaches its ledger through `_key`, and leaves its entries in `_inbox`.
        self._inbox, self._inbox_is = _Inbox(), "counted"
        key = next(_keys)
        self._key, _ledgers[key] = torch.tensor(key, device="cpu"), self

    def record(self, routing: Routing, observed: Tensor | None, has_loss: bool) -> Routing:
        """Note a training call, and what its balancer `observed`. Go on with the routing that this returns."""
        if torch.compiler.is_exporting() or routing.counts.is_meta:
            return routing
        if torch.compiler.is_compiling():
            return private.with_side_effects(self._record_traced, routing, observed, has_loss)
        # A node of its own, which no loss depends on: owning the entry then makes no cycle.
        weights, kind = routing.weights.view_as(routing.weights), _kind_of_pass(torch.is_grad_enabled())
        if kind != "ignored":
            with private.unseen_by_modes():
                slots = self._count(routing.counts, observed)
            if has_loss:
                self._keep(Entry(routing, slots, kind == "lacks graph"), weights.grad_fn)
        return replace(routing, weights=weights)

    def waiting(self) -> list[Entry]:
        """The calls whose losses have not been taken."""
        if not torch.compiler.is_compiling():
            self._empty_inbox()
        traced = [
            entry
            for entry in vars(self._inbox).values()
            if not entry.lacks_graph or (torch.is_grad_enabled() and self._inbox_is != "ignored")
        ]
        kept = [entry for entry in (ref() for ref in self._entries) if entry is not None]
        return [entry for entry in kept if not (traced and entry.spent)] + traced

    def take(self) -> list[Entry]:
        entries = self.waiting()
        if self._lost:
            warnings.warn(
                f"mhc: this aux_loss has only the last {MOST_UNASKED} calls of a compiled layer", stacklevel=3
            )
        if vars(self._inbox):
            self._inbox = _Inbox()  # Compiled code does this last, when `record_op` may have emptied the old one.
        self._entries, self._held, self._lost = [], deque(), False
        return entries

    def end_step(self) -> None:
        self.load = self.slots = None
        for entry in self.waiting():
            entry.spent = True

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the counts, but no part in the original's autograd graph or process group."""
        return Ledger, (), {"load": self.load, "slots": self.slots}

    def _count(self, counts: Tensor, observed: Tensor | None) -> Tensor:
        if observed is not None:
            self.load = _add(self.load, observed)
        self.slots = _add(self.slots, counts)
        return self.slots

    def _keep(self, entry: Entry, owner: Any, alone: bool = True) -> None:
        self._empty_inbox()
        held = [older for older in self._held if not (older.spent or alone)]
        self._lost = len(held) == self._held.maxlen
        self._held = deque([*held, entry], self._held.maxlen)
        self._entries = [ref for ref in self._entries if (older := ref()) and not older.spent] + [weakref.ref(entry)]
        if owner is not None:
            owner.register_prehook(lambda _: setattr(entry, "spent", True))

    def _record_traced(self, routing: Routing, observed: Tensor | None, has_loss: bool) -> Routing:
        """Writing an attribute that it has not read leaves the graph valid for every later call."""
        grad_enabled, place = torch.is_grad_enabled(), 0
        if not grad_enabled and torch.compiler.is_dynamo_compiling() and private.graph_starts_with_grad():
            return routing  # A `no_grad` block within the graph, which `record_op` would take for reentrant.
        while hasattr(self._inbox, f"call{place}"):
            place += 1
        # `place` also stops the compiler from merging two calls on the same input.
        weights, slots = record_op(routing.weights, routing.counts, observed, self._key, place, grad_enabled)
        if has_loss:
            setattr(self._inbox, f"call{place}", Entry(routing, slots, not grad_enabled))
        return replace(routing, weights=weights)

    def _empty_inbox(self) -> None:
        entries = list(vars(self._inbox).values())
        vars(self._inbox).clear()
        for entry in entries if self._inbox_is != "ignored" else ():
            entry.lacks_graph = self._inbox_is == "lacks graph"
            self._keep(entry, None, alone=False)


_keys = itertools.count()
_ledgers: "weakref.WeakValueDictionary[int, Ledger]" = weakref.WeakValueDictionary()


def _kind_of_pass(grad_enabled: bool) -> str:
    """A recomputation is ignored, and so is a pass under `no_grad`, which trains nothing."""
    if private.recomputing():
        return "ignored"
    return "counted" if grad_enabled else "lacks graph" if private.in_autograd_function() else "ignored"


def _add(total: Tensor | None, counts: Tensor) -> Tensor:
    return counts.clone() if total is None else total.to(counts.device) + counts


# A CUDA graph would replay these ops' kernels without their Python.
@op("record_routing", lambda weights, counts: (like(weights), like(counts)), tags=(torch.Tag.cudagraph_unsafe,))
def record_op(
    weights: Tensor, counts: Tensor, observed: Tensor | None, key: Tensor, place: int, grad_enabled: bool
) -> tuple[Tensor, Tensor]:
    """The part of `Ledger.record` that compiled code must decide each time it runs."""
    ledger = _ledgers[int(key)]
    ledger._empty_inbox()
    ledger._inbox_is = _kind_of_pass(grad_enabled)
    return weights.clone(), (counts if ledger._inbox_is == "ignored" else ledger._count(counts, observed)).clone()


@op("spend_routing", lambda grad: like(grad), tags=(torch.Tag.cudagraph_unsafe,))
def spend_op(grad: Tensor, key: Tensor) -> Tensor:
    for entry in ledger.waiting() if (ledger := _ledgers.get(int(key))) else ():
        entry.spent = True
    return grad.clone()


record_op.register_autograd(
    lambda ctx, grad, _: (spend_op(grad, *ctx.saved_tensors), *[None] * 5),
    lambda ctx, inputs, output: ctx.save_for_backward(inputs[3]),
)

"""What a router's calls leave for the training loop: their losses for `aux_loss`, and their load for `update_balance`.

Routing reads nothing from here, so a recomputation runs the very ops of the first pass. It only goes unrecorded.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mhc import private
from mhc.errors import UsageError
from mhc.nn.selection import Routing
from mhc.ops.moe.recording import attach_op, key_for, record_op

# A compiled call cannot tell when its output is dropped, and its loss holds the whole graph. So until someone first
# asks for the losses, only this many wait for a backward pass that may never come.
MOST_UNASKED = 256

LossScale = Callable[[Tensor], Tensor]  # 1 -> the factor of this micro-batch's mean loss in the step's backward


@dataclass
class Entry:
    """One training call of a router."""

    routing: Routing
    slots: Tensor  # [E]: for a loss of scope "global", this rank's slots in the step, up to and with this call
    lacks_graph: bool = False  # It ran under reentrant checkpointing.
    spent: bool = False  # Backward has been through it, so it belongs to the past once there is a newer call.


class _Inbox:
    """Its attributes `call0`, `call1`, ... are the entries of compiled code's latest run."""

    def entries(self) -> list[Entry]:
        """By name, as torch 2.11 cannot compile `vars`."""
        found: list[Entry] = []
        while hasattr(self, f"call{len(found)}"):
            found.append(getattr(self, f"call{len(found)}"))
        return found


class _Caller:
    """One thread's compiled calls. No lock can guard an inbox, which compiled code fills after its graph has run."""

    def __init__(self) -> None:
        self.thread, self.inbox, self.kind = threading.current_thread(), _Inbox(), "counted"


class _ThisThread(threading.local):
    def __init__(self, callers: list[_Caller]) -> None:
        self.caller = _Caller()
        callers.append(self.caller)


class RouterState:
    """A call's loss waits while its output can still be backpropagated; the latest call's always waits.

    The counts are added to and cleared in place, so that a replayed CUDA graph goes on counting into them.
    """

    def __init__(self) -> None:
        self.load: Tensor | None = None  # the balancer's counts since the bias last moved
        self.slots: Tensor | None = None  # [E], since then, if a loss has scope "global"
        self.group: dist.ProcessGroup | None = None  # whose counts are summed; None is all ranks
        self.assigned: Tensor | None = None  # what was assigned to `Router.loss`, in place of the calls' losses
        self.loss_scale: LossScale | None = None  # set while the losses are attached: see `attach`
        self._entries: list[weakref.ref[Entry]] = []  # An eager call's entry is owned by its autograd graph,
        self._held: deque[Entry] = deque(maxlen=MOST_UNASKED)  # and the latest, and compiled calls', are owned here.
        self._lost = False
        self._lock = threading.RLock()
        # Compiled code reaches this state through `_key`, and leaves its entries in its thread's inbox.
        self._callers: list[_Caller] = []
        self._key, self._local = key_for(self), _ThisThread(self._callers)

    def record(self, routing: Routing, observed: Tensor | None, has_loss: bool, pooled: bool) -> Routing:
        """Note a training call, and what its balancer `observed`. Go on with the routing that this returns."""
        if private.exporting() or routing.counts.is_meta:
            return routing
        if self.loss_scale is not None and has_loss:
            assert routing.loss is not None
            weights, loss = self.attach(routing.weights, routing.loss)
            routing = replace(routing, weights=weights, loss=loss)
        if torch.compiler.is_compiling():
            return private.with_side_effects(self._record_traced, routing, observed, has_loss, pooled)
        # A node of its own, which no loss depends on: owning the entry then makes no cycle.
        weights, kind = routing.weights.view_as(routing.weights), _kind_of_pass(torch.is_grad_enabled())
        if kind != "ignored":
            with self._lock, private.unseen_by_modes():
                slots = self._count(routing.counts, observed, pooled)
                if has_loss:
                    self._keep(Entry(routing, slots, kind == "lacks graph"), weights.grad_fn)
        return replace(routing, weights=weights)

    def attach(self, carrier: Tensor, loss: Tensor) -> tuple[Tensor, Tensor]:
        """Copies of both. A backward pass through the first gives the second the gradient `loss_scale(1)`.

        If that pass brings the loss a gradient of its own, someone has added it, and it keeps that one. So it counts
        once, whoever adds it.
        """
        return attach_op(carrier, loss, self._key)

    def loss_gradient(self, given: Tensor) -> Tensor:
        if self.loss_scale is None:
            return given
        # Compiled code is given a zero, not None, for an output that nobody used.
        return torch.where(given == 0, self.loss_scale(torch.ones_like(given)), given)

    def waiting(self) -> list[Entry]:
        """The calls whose losses have not been taken."""
        if not torch.compiler.is_compiling():
            with self._lock:
                for caller in list(self._callers):
                    if not caller.thread.is_alive():
                        self._callers.remove(caller)
                    self._empty_inbox(caller)
        caller = self._local.caller
        traced = [
            entry
            for entry in caller.inbox.entries()
            if not entry.lacks_graph or (torch.is_grad_enabled() and caller.kind != "ignored")
        ]
        kept = [entry for entry in (ref() for ref in self._entries) if entry is not None]
        return [entry for entry in kept if not (traced and entry.spent)] + traced

    def take(self) -> list[Entry]:
        with nullcontext() if torch.compiler.is_compiling() else self._lock:
            entries, lost = self.waiting(), self._lost
            if hasattr((caller := self._local.caller).inbox, "call0"):
                caller.inbox = _Inbox()  # Compiled code does this last, when `record_op` may have emptied the old one.
            self._entries, self._held, self._lost = [], deque(), False
        if lost:
            raise UsageError(
                f"a compiled layer ran more than {MOST_UNASKED} times before the first aux_loss, and has dropped the "
                "oldest losses: call mhc.aux_loss(model) once before the first forward, and it keeps them all"
            )
        return entries

    def spend(self) -> None:
        for entry in self.waiting():
            entry.spent = True

    def end_step(self) -> None:
        with self._lock:
            for total in (self.load, self.slots):
                if total is not None:
                    total.zero_()
            self.spend()

    def count_compiled(self, counts: Tensor, observed: Tensor | None, pooled: bool, grad_enabled: bool) -> Tensor:
        """The part of `record` that compiled code must decide each time it runs."""
        with self._lock:
            self._empty_inbox(caller := self._local.caller)
            caller.kind = _kind_of_pass(grad_enabled)
            return counts if caller.kind == "ignored" else self._count(counts, observed, pooled)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the counts, but no part in the original's autograd graph, process group or trainer."""
        return RouterState, (), {"load": self.load, "slots": self.slots}

    def _count(self, counts: Tensor, observed: Tensor | None, pooled: bool) -> Tensor:
        if observed is not None:
            self.load = _add(self.load, observed)
        if not pooled:
            return counts
        self.slots = _add(self.slots, counts)
        return self.slots.clone()

    def _keep(self, entry: Entry, owner: Any, alone: bool = True) -> None:
        self._empty_inbox(self._local.caller)
        held = [older for older in self._held if not (older.spent or alone)]
        self._lost = len(held) == self._held.maxlen
        self._held = deque([*held, entry], self._held.maxlen)
        self._entries = [ref for ref in self._entries if (older := ref()) and not older.spent] + [weakref.ref(entry)]
        if owner is not None:
            owner.register_prehook(lambda _: setattr(entry, "spent", True))

    def _record_traced(self, routing: Routing, observed: Tensor | None, has_loss: bool, pooled: bool) -> Routing:
        """Writing an attribute that it has not read leaves the graph valid for every later call."""
        grad_enabled = torch.is_grad_enabled()
        if not grad_enabled and torch.compiler.is_dynamo_compiling() and private.graph_starts_with_grad():
            return routing  # A `no_grad` block within the graph, which `record_op` would take for reentrant.
        inbox, place = self._local.caller.inbox, 0
        while hasattr(inbox, f"call{place}"):
            place += 1
        weights, slots = record_op(routing.weights, routing.counts, observed, self._key, place, pooled, grad_enabled)
        if has_loss:
            setattr(inbox, f"call{place}", Entry(routing, slots, not grad_enabled))
        return replace(routing, weights=weights)

    def _empty_inbox(self, caller: _Caller) -> None:
        entries = list(vars(caller.inbox).values())
        vars(caller.inbox).clear()
        for entry in entries if caller.kind != "ignored" else ():
            entry.lacks_graph = caller.kind == "lacks graph"
            self._keep(entry, None, alone=False)


def _kind_of_pass(grad_enabled: bool) -> str:
    """A recomputation is ignored, and so is a pass under `no_grad`, which trains nothing."""
    if private.recomputing():
        return "ignored"
    return "counted" if grad_enabled else "lacks graph" if private.in_autograd_function() else "ignored"


def _add(total: Tensor | None, counts: Tensor) -> Tensor:
    if total is None or total.shape != counts.shape:  # The first call, or the first with another balancer.
        return counts.clone()
    total = total.to(counts.device)
    return total + counts if private.transforming() else total.add_(counts)  # `torch.func` forbids the latter.

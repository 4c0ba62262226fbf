"""One MoE layer's side of `mhc.record_routing` and `mhc.replay_routing`.

A checkpointed layer runs again in backward, perhaps after its block has ended or within another. Autograd numbers its
nodes in the order of their making, so the node that asks for the recomputation tells which block the first pass was in.
"""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mhc import private
from mhc.backends.interface import OWN_CHOICE
from mhc.errors import UsageError
from mhc.ops.moe.tape import key_for, note_op, replayed_op

MOST_KEPT = 4  # ended replays whose ids are kept for a backward pass that may still come
MOST_KNOWN = 4096  # and those that are still known, so that such a pass fails


class Replay:
    """One layer's ids [batch, length + 1, k] in one block. The last token routes as usual. `largest` is the top id."""

    def __init__(self, ids: Tensor, largest: int) -> None:
        self.ids: Tensor | None = ids
        self.largest, self.position = largest, 0
        self.trained: set[tuple[int, int]] = set()  # the first and last tokens of each call that may be recomputed
        self.first_node, self.end_node = private.next_node(), math.inf
        self.backward_pass, self.thread = private.backward_pass(), threading.get_ident()

    def advance(self, shape: list[int], experts: int, trains: bool) -> Tensor:
        """The ids [T, k] of a call of this [batch, length, k], where tokens with no batch axis have a batch of 0."""
        assert self.ids is not None
        (batch, room, top_k), (rows, length, k) = self.ids.shape, shape
        if rows == 0 and length % batch == 0:
            rows, length = batch, length // batch
        if (rows, k) != (batch, top_k) or self.largest >= experts:
            raise UsageError(
                f"expert_idx is for {batch} sequences, top_k={top_k} and experts up to {self.largest}, but a layer "
                f"with top_k={k} and {experts} experts was given {rows} sequences"
            )
        start = 0 if length >= room - 1 else self.position
        if start + length > room:
            raise UsageError(
                f"expert_idx has {room - 1} tokens, and may lack only the last, but the model was called on tokens "
                f"{start} to {start + length - 1}: a call on fewer tokens than that continues the call before it"
            )
        if trains and threading.get_ident() != self.thread:
            raise UsageError("call the model in the thread that entered replay_routing, or under torch.no_grad()")
        self.position = start + length
        if trains:
            self.trained.add((start, self.position))
        return self.ids[:, start : self.position].flatten(0, 1)

    def again(self) -> Tensor:
        """The ids of a recomputation."""
        if self.ids is None:
            raise UsageError(
                f"a checkpointed layer is being recomputed, but its routing was replayed more than {MOST_KEPT} blocks "
                "ago and is gone: call backward sooner, or within replay_routing"
            )
        if len(self.trained) != 1:
            raise UsageError(
                "a checkpointed layer cannot tell which part of expert_idx to recompute with: "
                "give each call on a part of the sequence its own replay_routing"
            )
        ((start, end),) = self.trained
        return self.ids[:, start:end].flatten(0, 1)


@dataclass
class _Recomputation:
    """Its backward pass owns it as a final callback, so it goes with that pass even if the pass fails."""

    backward_pass: int
    replay: Replay | None
    running: bool = True

    def __call__(self) -> None:
        self.running = False


class Tape:
    """A layer keeps its tape once a call with gradients has used it, so that a recomputation runs the same code."""

    def __init__(self) -> None:
        self.notes: list[Tensor] | None = None  # while recording, each call's ids [batch, length, k]
        self.replay: Replay | None = None
        self.trained = False
        self._ended: deque[Replay] = deque(maxlen=MOST_KNOWN)
        self._latest: Callable[[], _Recomputation | None] | None = None
        self._key = key_for(self)

    @property
    def is_open(self) -> bool:
        return self.notes is not None or self.replay is not None

    def given(self, beside: Tensor, shape: list[int], experts: int) -> Tensor | None:
        """int64 [T, k] to replay, with `OWN_CHOICE` where the layer routes as usual; or None. See `Replay.advance`."""
        if torch.compiler.is_compiling():
            return replayed_op(beside.detach(), self._key, shape, experts, torch.is_grad_enabled())
        with private.unseen_by_modes():
            return self.look_up(beside.device, shape, experts, torch.is_grad_enabled())

    def note(self, chosen: Tensor, shape: list[int]) -> Tensor:
        """Record a call's ids [T, k]. Go on with the result, or the compiler drops the op."""
        if torch.compiler.is_compiling():
            return note_op(chosen, self._key, shape, torch.is_grad_enabled())
        with private.unseen_by_modes():
            self.keep(chosen, shape, torch.is_grad_enabled())
        return chosen

    def look_up(self, device: torch.device, shape: list[int], experts: int, grad_enabled: bool) -> Tensor | None:
        if private.backward_pass() == (-1 if self.replay is None else self.replay.backward_pass):
            self._latest = None
            ids = None if self.replay is None else self.replay.advance(shape, experts, _trains(grad_enabled))
        else:
            replay = self._recomputed()
            ids = None if replay is None else replay.again()
        return None if ids is None else ids.to(device, torch.int64)

    def keep(self, chosen: Tensor, shape: list[int], grad_enabled: bool) -> None:
        self.trained |= _trains(grad_enabled)
        if self.notes is not None and chosen.numel() and not private.recomputing():
            self.notes.append(chosen.reshape(shape[0] or 1, *shape[1:]).clone())

    def end_replay(self) -> None:
        replay, self.replay = self.replay, None
        if replay is not None and replay.trained and replay.backward_pass == -1:
            replay.end_node = private.next_node()
            self._ended.appendleft(replay)
            if len(self._ended) > MOST_KEPT:
                self._ended[MOST_KEPT].ids = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the layer is in no block."""
        return Tape, ()

    def _recomputed(self) -> Replay | None:
        # Reentrant checkpointing starts a pass within the pass, over nodes that are new.
        outer = None if self._latest is None else self._latest()
        if outer is not None and outer.running and outer.backward_pass != private.backward_pass():
            return outer.replay
        node, replays = private.running_node(), (self.replay, *self._ended)
        found = next((each for each in replays if each and each.first_node <= node < each.end_node), None)
        latest = _Recomputation(private.backward_pass(), found)
        private.after_backward(latest)
        self._latest = weakref.ref(latest)
        return found


def call_shape(x: Tensor, top_k: int) -> list[int]:
    """[batch, length, k] of a layer's input [..., length, dim]. Flattened tokens have a batch of 0."""
    return [math.prod(x.shape[:-2]) if x.ndim > 2 else 0, x.shape[-2] if x.ndim > 1 else 1, top_k]


def filled(given: Tensor | None, own: Tensor) -> Tensor:
    """The given ids, with the layer's own where they leave the choice to it."""
    return own if given is None else torch.where(given == OWN_CHOICE, own, given)


def _trains(grad_enabled: bool) -> bool:
    """Reentrant checkpointing's first pass has gradients off."""
    return grad_enabled or private.in_autograd_function()

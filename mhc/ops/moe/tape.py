"""Ops through which a compiled graph reaches a layer's `mhc.nn.tape.Tape` each time it runs."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from mhc.backends.interface import OWN_CHOICE
from mhc.ops.library import like, op

_keys = itertools.count()
_tapes: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_NEEDS_PYTHON = (torch.Tag.cudagraph_unsafe,)


def key_for(tape: Any) -> Tensor:
    key = next(_keys)
    _tapes[key] = tape
    return torch.tensor(key, device="cpu")


def _own_choices(beside: Tensor, shape: list[int]) -> Tensor:
    return beside.new_full((beside.shape[0], shape[2]), OWN_CHOICE, dtype=torch.int64)


@op("replayed_ids", _own_choices, tags=_NEEDS_PYTHON)
def replayed_op(beside: Tensor, key: Tensor, shape: list[int], experts: int, grad_enabled: bool) -> Tensor:
    """[T, k]. `beside` has a row for each token, and puts the op in its place in the graph."""
    ids = _tapes[int(key)].look_up(beside.device, shape, experts, grad_enabled)
    return _own_choices(beside, shape) if ids is None else ids


@op("note_ids", lambda chosen: like(chosen), tags=_NEEDS_PYTHON)
def note_op(chosen: Tensor, key: Tensor, shape: list[int], grad_enabled: bool) -> Tensor:
    _tapes[int(key)].keep(chosen, shape, grad_enabled)
    return chosen.clone()

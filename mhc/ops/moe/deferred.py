"""Putting off the experts' weight gradients, with which a zero-bubble pipeline fills its idle time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

Work = tuple[Sequence[GradientEdge | None], Callable[[], Sequence[Tensor]]]
_queues: list[list[Work]] = []  # Not a context variable: an accelerator's backward runs in another thread.


@contextmanager
def weight_gradients() -> Iterator[None]:
    """Within this, backward may leave weight gradients to `take`. What is never taken is done at the end."""
    _queues.append([])
    try:
        yield
        take()()
    finally:
        _queues.pop()


def wanted() -> bool:
    return bool(_queues)


def put_off(weights: Sequence[Tensor], gradients: Callable[[], Sequence[Tensor]]) -> None:
    """`weights` are parameters, or casts and views of them. `gradients` must not read them: FSDP may free them."""
    # Under checkpointing a saved parameter is a copy, which leads to the real one only while the graph lives.
    _queues[-1].append(([get_gradient_edge(w) if w.requires_grad else None for w in weights], gradients))


def take() -> Callable[[], None]:
    """The function that accumulates the gradients which were put off since the last call."""
    work, _queues[-1] = _queues[-1], []

    def accumulate() -> None:
        while work:
            edges, gradients = work.pop(0)
            with torch.no_grad():
                pairs = [pair for pair in zip(edges, gradients(), strict=True) if pair[0] is not None]
            torch.autograd.backward([edge for edge, _ in pairs], [grad for _, grad in pairs])  # type: ignore[arg-type]

    return accumulate

"""Casting or quantising each weight once for as long as the user says that it does not change."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")
# For each open scope: a weight's storage -> what was made from it. Backward may run on another thread.
_scopes: list[dict[torch.UntypedStorage, dict[Hashable, Any]]] = []


@contextmanager
def cached_weights(model: nn.Module) -> Iterator[None]:
    """Promise that `model`'s weights do not change in this block, so that each is cast or quantised only once.

    Put the micro-batches of one step in it, or a generation, and the optimiser's step after it. The copies are
    freed at its end. Weights that FSDP gathers for each pass are not kept.
    """
    with torch.no_grad():
        weights = [weight.to_local() if hasattr(weight, "to_local") else weight for weight in model.parameters()]
    scope: dict[torch.UntypedStorage, dict[Hashable, Any]] = {weight.untyped_storage(): {} for weight in weights}
    _scopes.append(scope)
    try:
        yield
    finally:
        _scopes[:] = [other for other in _scopes if other is not scope]
        scope.clear()


def derived(weight: Tensor, form: Hashable, make: Callable[[], T]) -> T:
    """`make()`, which turns `weight` or a view of one into `form`. Within `cached_weights` it runs once."""
    for scope in _scopes:
        if (made := scope.get(weight.untyped_storage())) is not None:
            key = form, weight.storage_offset(), weight.shape, weight.stride(), weight.dtype
            if key not in made:
                made[key] = make()
            return made[key]
    return make()

"""Casting or quantising each weight once for as long as the user says that it does not change.

A weight's cast has a narrow gradient, which is added to the weight's own without being widened first.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from mhc import private
from mhc.ops.library import op, transformed

T = TypeVar("T")
# For each open scope: a weight's storage -> what was made from it; and whether it opened within a CUDA graph's capture.
# Backward may run on another thread.
_scopes: list[tuple[dict[torch.UntypedStorage, dict[Hashable, Any]], bool]] = []


@contextmanager
def cached_weights(model: nn.Module) -> Iterator[None]:
    """Promise that `model`'s weights do not change in this block, so that each is cast or quantised only once.

    Put the micro-batches of one step in it, or a generation, and the optimiser's step after it. The copies are
    freed at its end. Weights that FSDP gathers for each pass are not kept, and a CUDA graph that is captured
    inside the block makes its own copies.
    """
    with torch.no_grad():
        weights = [weight.to_local() if hasattr(weight, "to_local") else weight for weight in model.parameters()]
    scope: dict[torch.UntypedStorage, dict[Hashable, Any]] = {weight.untyped_storage(): {} for weight in weights}
    _scopes.append((scope, _capturing()))
    try:
        yield
    finally:
        _scopes[:] = [other for other in _scopes if other[0] is not scope]
        scope.clear()


def caching() -> bool:
    """Whether a `cached_weights` block is open. Compiled code is compiled for either answer."""
    return len(_scopes) > 0


def derived(weight: Tensor, form: Hashable, make: Callable[[], T]) -> T:
    """`make()`, which turns `weight` or a view of one into `form`. Within `cached_weights` it runs once."""
    for scope, captured in _scopes:
        # A graph's replays outlive the block, and would read stale or freed copies.
        if (made := scope.get(weight.untyped_storage())) is not None and captured == _capturing():
            key = form, weight.storage_offset(), weight.shape, weight.stride(), weight.dtype
            if key not in made:
                made[key] = make()
            return made[key]
    return make()


def cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight.to(dtype)`, for a matmul to read. Within `cached_weights` all calls share one copy."""
    if weight.dtype == dtype or torch.compiler.is_compiling() or transformed([weight]):
        return weight.to(dtype)
    return cast_op(weight, dtype) if weight.is_contiguous() else cast_op(weight.mT, dtype).mT


def leaf(weight: Tensor) -> Tensor | None:
    """What to keep, for `accumulated`, of a weight that an op was given. Its saved tensors may be copies."""
    return weight if weight.is_leaf and weight.requires_grad else None


def accumulated(weight: Tensor | None, grad: Tensor) -> Tensor | None:
    """What a backward returns for a `leaf`: `grad`, or None once it has added that to `weight.grad` itself.

    Autograd would write a widened copy and then add it, which moves 18 bytes a parameter where this moves 10. This
    steps aside unless autograd would do nothing else with the gradient.
    """
    if weight is None or weight.dtype == grad.dtype or private.tracing() or torch.is_grad_enabled():
        return grad
    total = weight.grad
    if total is None or total.layout != torch.strided or type(total) is not type(grad) or transformed([grad]):
        return grad
    if not private.only_accumulates(weight):
        return grad
    total.add_(grad)
    return None


# An op, so that selective checkpointing sees the same calls whether or not the copy is there already.
@op("cast_weight", lambda weight, dtype: weight.new_empty(weight.shape, dtype=dtype), placeholder_in="weight")
def cast_op(weight: Tensor, dtype: torch.dtype) -> Tensor:
    form = dtype, torch.is_inference_mode_enabled()  # A copy made in inference mode cannot be saved for backward.
    return derived(weight, form, lambda: torch.empty_like(weight, dtype=dtype).copy_(weight.detach())).detach()


def _save_cast(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.set_materialize_grads(False)
    ctx.leaf = leaf(inputs[0])


cast_op.register_autograd(lambda ctx, grad: (None if grad is None else accumulated(ctx.leaf, grad), None), _save_cast)


def _capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

"""The terms in which a part of the model says what it costs, for `mhc plan` and for MFU."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from mhc.errors import UsageError


class Sizes(NamedTuple):
    """What a part's memory depends on besides its own shape.

    Attributes:
        weight: The bytes of one number in a stored weight, and in a norm's input.
        matmul: The same in a matmul's operand, which autocast may narrow.
        stream: The same in the residual streams.
    """

    dim: int
    seq_len: int
    weight: int = 4
    matmul: int = 4
    stream: int = 4
    on_cpu: bool = True


def matmul_flops(weights: Iterable[Tensor]) -> int:
    """A token's FLOPs, forward and backward, if it goes once through each matrix among `weights`."""
    return 6 * sum(weight.numel() for weight in weights if weight.ndim >= 2)


def unknown_cost(part: Any, method: str) -> UsageError:
    return UsageError(
        f"mhc plan cannot tell what {type(part).__name__} costs: give it the method {method}, as in docs/extending.md"
    )

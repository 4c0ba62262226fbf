"""How far a result lies from its reference, and how far it may."""

import math

import torch
from torch import Tensor

from mhc.backends.interface import HALF


class WrongResultError(Exception):
    pass


def limit(*dtypes: torch.dtype | None, quant: str = "none") -> float:
    """A quantised value may round the other way."""
    rounding = 3e-2 if any(dtype in HALF for dtype in dtypes) else 1e-4
    return max(rounding, {"none": 0, "fp8": 0.12}.get(quant, 0.05))


def judge(error: float, where: str, limit: float) -> str:
    if not error <= limit:
        raise WrongResultError(f"{where} is off by {error:.1e}, and the limit is {limit:g}")
    return f"error {error:.0e}, limit {limit:g}"


def row_errors(got: Tensor, want: Tensor) -> Tensor:
    """For each row, relative to its own norm or the mean one, whichever is larger. NaN counts as infinite.

    One norm over a whole tensor would hide a few wrong tokens among thousands.
    """
    if got.shape != want.shape:
        raise WrongResultError(f"a result has shape {list(got.shape)}, not {list(want.shape)}")
    got, want = (side.detach().to(want.device).double().reshape(len(side), -1) for side in (got, want))
    norms = want.norm(dim=1)
    return ((got - want).norm(dim=1) / norms.clamp(min=max(norms.mean().item(), 1e-30))).nan_to_num(nan=math.inf)


def whole_error(got: Tensor, want: Tensor) -> float:
    return row_errors(got[None], want[None]).item()

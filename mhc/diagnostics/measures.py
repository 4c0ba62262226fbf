"""What is measured on each token, and how it adds up over micro-batches and ranks.

Shapes: x [T, n, dim]; h_res, product [T, n, n]; real [T], True on the tokens that count.
`h_res` is the mHC paper's matrix, which is a connection's `res` transposed: `out = h_res @ x`.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mhc.backends.interface import LARGEST_CODE, compute_dtype
from mhc.backends.portable.router import count_slots
from mhc.backends.portable.routing import quantize, widen
from mhc.nn.selection import Routing

# Sums over tokens, but for the keys in MAXIMA. Ratios are taken last, so it does not matter how a batch is split.
Totals = dict[str, Tensor]
MAXIMA = ("sum_error_max",)


def add(totals: Totals, more: Totals) -> None:
    for key, value in more.items():
        combine = torch.maximum if key in MAXIMA else torch.add
        totals[key] = combine(totals[key], value) if key in totals else value


def gains(h_res: Tensor) -> tuple[Tensor, Tensor]:
    """The paper's Amax gains [T]: the largest absolute row sum (forward), and column sum (backward)."""
    return h_res.sum(-1).abs().amax(-1), h_res.sum(-2).abs().amax(-1)


def sum_error(h_res: Tensor) -> Tensor:
    """The distance from doubly stochastic [T]: the most that a sum is off 1, or that an entry is below 0."""
    faults = [(h_res.sum(-1) - 1).abs(), (h_res.sum(-2) - 1).abs(), -h_res.flatten(1)]
    return torch.cat(faults, dim=1).amax(-1)


def stream_similarity(x: Tensor) -> Tensor:
    """The mean cosine between two different streams [T]."""
    n, units = x.shape[1], F.normalize(x.to(compute_dtype(x.dtype)), dim=-1, eps=1e-30)
    return (units.sum(1).square().sum(-1) - units.square().sum((1, 2))) / (n * (n - 1))


def connection_totals(x: Tensor, h_res: Tensor, product: Tensor, real: Tensor) -> Totals:
    """`product` is h_res of this sublayer times those of all before it."""
    error = sum_error(h_res)
    by_token = {
        **dict(zip(("gain_forward", "gain_backward"), gains(h_res), strict=True)),
        **dict(zip(("composite_gain_forward", "composite_gain_backward"), gains(product), strict=True)),
        "sum_error": error,
        "stream_similarity": stream_similarity(x),
        "h_res": h_res,
        "composite_h_res": product,
    }
    worst = F.pad(torch.where(real, error, 0), (0, 1)).amax()  # The padding serves an empty batch.
    return {"tokens": real.sum(), "sum_error_max": worst} | _summed(by_token, real)


def state_totals(before: Tensor, after: Tensor, own: Totals, real: Tensor) -> Totals:
    """For a connection of any form, from its state [T, n, dim] before and after, and its `own` metrics [T]."""
    before, after = (x.to(compute_dtype(x.dtype)) for x in (before, after))
    size = _rms(before).clamp(min=1e-30)
    by_token = {"residual_rms": _rms(after), "growth": _rms(after) / size}
    if before.shape == after.shape:
        by_token["update_ratio"] = _rms(after - before) / size
    if before.shape[1] > 1:
        by_token["stream_similarity"] = stream_similarity(before)
    return {"tokens": real.sum()} | _summed(by_token | own, real)


def connection_metrics(totals: Totals) -> dict[str, Any]:
    whole = ("tokens", *MAXIMA)
    metrics = {key: (value if key in whole else value / totals["tokens"]).tolist() for key, value in totals.items()}
    return metrics | {"tokens": int(totals["tokens"])}


def router_totals(routing: Routing, real: Tensor) -> Totals:
    shares = routing.scores / (routing.scores.sum(-1, keepdim=True) + 1e-20)
    chosen, dropped = torch.where(real[:, None], routing.chosen, -1), routing.expert_idx < 0
    by_token = {
        "entropy": -torch.xlogy(shares, shares).sum(-1),
        "dropped_slots": dropped.sum(-1),
        "dropped_tokens": dropped.all(-1).long(),
    }
    return {"tokens": real.sum(), "slots": count_slots(chosen.flatten(), shares.shape[1]).long()} | _summed(
        by_token, real
    )


def quant_totals(x: Tensor, quant: str, real: Tensor) -> Totals:
    """x [T, dim] is what goes into a quantised dispatch or matmul."""
    x = x.to(compute_dtype(x.dtype))
    codes, scales = quantize(x, quant)
    size = codes.to(x.dtype).abs()
    by_token = {
        "noise": (widen(codes, scales, x.dtype) - x).square().sum(-1),
        "signal": x.square().sum(-1),
        "clipped": (size == LARGEST_CODE[quant]).sum(-1),
        "zeroed": ((size == 0) & (x != 0)).sum(-1),
    }
    return {"values": real.sum() * x.shape[1]} | _summed(by_token, real)


def expert_metrics(totals: Totals) -> dict[str, Any]:
    tokens, slots = totals["tokens"], totals["slots"]
    metrics = {
        "tokens": tokens.long(),
        "load": slots / slots.sum(),
        "overload": slots.max() * len(slots) / slots.sum() - 1,
        "dead_experts": (slots == 0).sum(),
    }
    if "entropy" in totals:  # A router of our own.
        metrics |= {
            "dropped_slots": totals["dropped_slots"] / slots.sum(),
            "dropped_tokens": totals["dropped_tokens"] / tokens,
            "router_entropy": totals["entropy"] / tokens,
        }
    for at in ("", "down_"):  # The dispatched tokens, and the input of the experts' down matmul.
        if totals.get(f"{at}values", 0) > 0:
            metrics |= {
                f"{at}quant_error": (totals[f"{at}noise"] / totals[f"{at}signal"].clamp(min=math.ulp(0))).sqrt(),
                f"{at}quant_clipped": totals[f"{at}clipped"] / totals[f"{at}values"],
                f"{at}quant_zeroed": totals[f"{at}zeroed"] / totals[f"{at}values"],
            }
    return {key: value.tolist() for key, value in metrics.items()}


def _rms(x: Tensor) -> Tensor:
    return x.square().mean((1, 2)).sqrt()


def _summed(by_token: dict[str, Tensor], real: Tensor) -> Totals:
    # Not a product with the mask: padding may hold NaN.
    return {key: torch.where(real.view(-1, *[1] * (v.ndim - 1)), v, 0).sum(0) for key, v in by_token.items()}

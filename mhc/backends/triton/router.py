"""The router: one pass over the logits each way, with no atomics.

A tile is BT tokens of one sequence by all E experts, padded to EP. What is optional is a flag at run time, with another
tensor in the place of the missing one, so that a router needs just one build of each kernel.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mhc.backends import interface
from mhc.backends.interface import Gating
from mhc.backends.portable import router as plain
from mhc.backends.triton.tiles import ceil_div, launch, power_of_two, span

TILE = 1024
OWN_CHOICE, TINY = tl.constexpr(interface.OWN_CHOICE), tl.constexpr(plain.TINY)
SOFTPLUS_FLOOR = tl.constexpr(plain.SOFTPLUS_FLOOR)
TAKEN = tl.constexpr(-(2**31) + 1)  # below the rank of any score


def _tile(experts: int) -> dict[str, Any]:
    padded = max(power_of_two(experts), 16)
    return {"E": experts, "EP": padded, "BT": max(TILE // padded, 1), "num_warps": max(padded // 256, 4)}


def _form(gating: Gating) -> dict[str, Any]:
    return {"K": gating.top_k, "SCORE": gating.score, "RENORMALIZE": gating.renormalize}


def route(logits: Tensor, bias: Tensor, real: Tensor, given: Tensor | None, gating: Gating) -> tuple[Tensor, ...]:
    (tokens, experts), (sequences, length), new = logits.shape, real.shape, logits.new_empty
    tile, k, losses = _tile(experts), gating.top_k, (float(gating.balance), float(gating.z))
    blocks = ceil_div(length, tile["BT"])
    weights, scores, chosen = new(tokens, k), new(tokens, experts), new(tokens, k, dtype=torch.int64)
    # Each block's slots and probabilities by expert, its squared logsumexps and its tokens. The counts are exact.
    sums = new(sequences, blocks, 2 * experts + 2)
    tensors = logits, bias, real.view(torch.uint8), chosen if given is None else given, weights, scores, chosen, sums
    numbers = length, int(given is not None), float(gating.scale), *losses
    choice = {"KP": power_of_two(k), "GROUPS": gating.groups, "KEEP": gating.keep}
    launch(route_kernel, (sequences * blocks,), *tensors, *numbers, **tile, **_form(gating), **choice)
    loss, counts, slopes = new(()), new(experts, dtype=torch.int64), new(sequences, experts + 1)
    launch(route_loss_kernel, (1,), sums.sum(1), loss, counts, slopes, sequences, *losses, **tile)
    return weights, scores, loss, chosen, counts, slopes


def route_backward(
    dweights: Tensor,
    dscores: Tensor | None,
    dloss: Tensor | None,
    logits: Tensor,
    real: Tensor,
    chosen: Tensor,
    slopes: Tensor,
    gating: Gating,
) -> Tensor:
    (sequences, length), tile, dlogits = real.shape, _tile(logits.shape[1]), logits.new_empty(logits.shape)
    grads = dweights, slopes if dscores is None else dscores, slopes if dloss is None else dloss
    tensors = *grads, logits, real.view(torch.uint8), chosen, slopes, dlogits
    flags = dscores is not None, dloss is not None and gating.balance != 0, dloss is not None and gating.z != 0
    numbers = length, *map(int, flags), float(gating.scale)
    settings = tile | _form(gating) | {"CONSTANT_TOTAL": gating.constant_total}
    launch(route_backward_kernel, (sequences * ceil_div(length, tile["BT"]),), *tensors, *numbers, **settings)
    return dlogits


@triton.jit(do_not_specialize=["length", "has_given"])
def route_kernel(
    logits, bias, real, given, weights, scores, chosen, sums, length, has_given, scale, balance, z,
    E: tl.constexpr, EP: tl.constexpr, BT: tl.constexpr, K: tl.constexpr, KP: tl.constexpr, SCORE: tl.constexpr,
    RENORMALIZE: tl.constexpr, GROUPS: tl.constexpr, KEEP: tl.constexpr,
):  # fmt: skip
    _, t, inside = _own_tokens(length, BT)
    e, j = tl.arange(0, EP)[None, :], tl.arange(0, KP)[None, :]
    counted = tl.load(real + t, inside, other=0) != 0
    logit = tl.load(logits + t * E + e, inside & (e < E), other=0.0)
    score = _scores(logit, e < E, SCORE)
    tl.store(scores + t * E + e, score, inside & (e < E))

    biased = score + tl.load(bias + e, e < E, other=0.0)
    if KEEP < GROUPS:
        biased = _within_groups(biased, e, E, GROUPS, KEEP)
    ranks = tl.where(e < E, _rank(biased), TAKEN)
    ids, picked, slots = tl.zeros((BT, KP), tl.int32), tl.zeros((BT, KP), tl.float32), tl.zeros((BT, EP), tl.float32)
    for place in range(K):
        own = _best(ranks, e)
        ranks = tl.where(e == own, TAKEN, ranks)
        asked = tl.load(given + t * K + place, inside & (has_given != 0), other=OWN_CHOICE)
        expert = tl.where(asked == OWN_CHOICE, own, asked)
        expert = tl.where(counted & (expert >= 0) & (expert < E), expert, -1).to(tl.int32)
        ids = tl.where(j == place, expert, ids)
        picked = tl.where(j == place, _row_sum(tl.where(e == expert, score, 0.0)), picked)
        slots += (e == expert).to(tl.float32)
    if RENORMALIZE:
        picked = picked / (_row_sum(picked) + TINY)
    tl.store(weights + t * K + j, picked * scale, inside & (j < K))
    tl.store(chosen + t * K + j, ids.to(tl.int64), inside & (j < K))

    sums += tl.program_id(0).to(tl.int64) * (2 * E + 2)
    probabilities = tl.where(counted & (balance != 0), score / (_row_sum(score) + TINY), 0.0)
    tl.store(sums + e, tl.sum(slots, 0, keep_dims=True), e < E)
    tl.store(sums + E + e, tl.sum(probabilities, 0, keep_dims=True), e < E)
    logsumexp = _softmax(logit, e < E)[1]
    tl.store(sums + 2 * E, tl.sum(tl.where(counted & (z != 0), logsumexp * logsumexp, 0.0)))
    tl.store(sums + 2 * E + 1, tl.sum(counted.to(tl.float32)))


@triton.jit(do_not_specialize=["sequences"])
def route_loss_kernel(
    sums, loss, counts, slopes, sequences, balance, z, E: tl.constexpr, EP: tl.constexpr, BT: tl.constexpr
):
    """One program, from the sums of each sequence."""
    e = tl.arange(0, EP)[None, :]
    squares, tokens, filled = tl.zeros((BT,), tl.float32), tl.zeros((BT,), tl.float32), tl.zeros((BT,), tl.float32)
    for block in range(tl.cdiv(sequences, BT)):
        row = span(block, BT)
        own = tl.load(sums + row * (2 * E + 2) + 2 * E + 1, row < sequences, other=0.0)
        squares += tl.load(sums + row * (2 * E + 2) + 2 * E, row < sequences, other=0.0)
        tokens += own
        filled += tl.minimum(own, 1.0)
    z_slope, factor = z / tl.maximum(tl.sum(tokens), 1.0), balance * E / tl.maximum(tl.sum(filled), 1.0)

    terms, all_slots = tl.zeros((BT, EP), tl.float32), tl.zeros((BT, EP), tl.float32)
    for block in range(tl.cdiv(sequences, BT)):
        s = span(block, BT)[:, None]
        at, mask = sums + s * (2 * E + 2), (s < sequences) & (e < E)
        slots, length = tl.load(at + e, mask, other=0.0), tl.load(at + 2 * E + 1, s < sequences, other=0.0)
        slope = factor * slots / (tl.maximum(_row_sum(slots), 1.0) * tl.maximum(length, 1.0))
        tl.store(slopes + s * (E + 1) + e, slope, mask)
        tl.store(slopes + s * (E + 1) + E, z_slope + tl.zeros((BT, 1), tl.float32), s < sequences)
        terms += slope * tl.load(at + E + e, mask, other=0.0)
        all_slots += slots
    tl.store(counts + e, tl.sum(all_slots, 0, keep_dims=True).to(tl.int64), e < E)
    tl.store(loss, tl.sum(terms) + z_slope * tl.sum(squares))


@triton.jit(do_not_specialize=["length", "has_dscores", "has_balance", "has_z"])
def route_backward_kernel(
    dweights, dscores, dloss, logits, real, chosen, slopes, dlogits, length, has_dscores, has_balance, has_z, scale,
    E: tl.constexpr, EP: tl.constexpr, BT: tl.constexpr, K: tl.constexpr, SCORE: tl.constexpr,
    RENORMALIZE: tl.constexpr, CONSTANT_TOTAL: tl.constexpr,
):  # fmt: skip
    sequence, t, inside = _own_tokens(length, BT)
    e = tl.arange(0, EP)[None, :]
    counted = tl.load(real + t, inside, other=0) != 0
    logit = tl.load(logits + t * E + e, inside & (e < E), other=0.0)
    score = _scores(logit, e < E, SCORE)

    grad, slots = tl.zeros((BT, EP), tl.float32), tl.zeros((BT, EP), tl.float32)
    for place in range(K):
        hit = e == tl.load(chosen + t * K + place, inside, other=-1).to(tl.int32)
        grad += tl.where(hit, scale * tl.load(dweights + t * K + place, inside, other=0.0), 0.0)
        slots += hit.to(tl.float32)
    if RENORMALIZE:
        total = _row_sum(slots * score) + TINY
        if not CONSTANT_TOTAL:
            grad -= slots * (_row_sum(grad * score) / total)
        grad = grad / total
    grad += tl.load(dscores + t * E + e, inside & (e < E) & (has_dscores != 0), other=0.0)

    slopes += sequence * (E + 1)
    if has_balance != 0:
        slope, all_scores = tl.load(dloss) * tl.load(slopes + e, e < E, other=0.0), _row_sum(score) + TINY
        grad += tl.where(counted, (slope - _row_sum(slope * score) / all_scores) / all_scores, 0.0)
    if SCORE == "softmax":
        grad = score * (grad - _row_sum(grad * score))
    elif SCORE == "sigmoid":
        grad *= score * (1 - score)
    elif SCORE == "sqrt-softplus":
        grad *= tl.where(logit < SOFTPLUS_FLOOR, 0.0, tl.sigmoid(logit) / (2 * score))
    if has_z != 0:
        softmax, logsumexp = _softmax(logit, e < E)
        grad += tl.where(counted, 2 * tl.load(dloss) * tl.load(slopes + E) * logsumexp * softmax, 0.0)
    tl.store(dlogits + t * E + e, grad, inside & (e < E))


@triton.jit
def _own_tokens(length, BT: tl.constexpr):
    """This program's sequence, its tokens [BT, 1], and which of them lie within the sequence."""
    blocks = tl.cdiv(length, BT)
    sequence, position = (tl.program_id(0) // blocks).to(tl.int64), span(tl.program_id(0) % blocks, BT)[:, None]
    return sequence, sequence * length + position, position < length


@triton.jit
def _row_sum(values):
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def _softmax(logit, is_expert):
    """The softmax, and the logsumexp."""
    logit = tl.where(is_expert, logit, -float("inf"))
    top = tl.max(logit, 1, keep_dims=True)
    powers = tl.exp(logit - top)
    total = _row_sum(powers)
    return powers / total, top + tl.log(total)


@triton.jit
def _scores(logit, is_expert, SCORE: tl.constexpr):
    if SCORE == "softmax":
        score = _softmax(logit, is_expert)[0]
    elif SCORE == "sigmoid":
        score = tl.sigmoid(logit)
    elif SCORE == "sqrt-softplus":
        # log(1 + u) is 2 atanh(u / (2 + u)), whose series is short for u up to 1, and exact for a tiny u.
        u = tl.exp(-tl.abs(logit))
        s, series = u / (2 + u), tl.zeros_like(u)
        for n in tl.static_range(8):
            series = series * s * s + 1.0 / (15 - 2 * n)
        softplus = tl.where(logit < 0, 0.0, logit) + 2 * s * series
        score = tl.sqrt(tl.where(softplus < 1e-30, 1e-30, softplus))
    else:
        score = logit
    return tl.where(is_expert, score, 0.0)


@triton.jit
def _rank(values):
    """Whole numbers in the order of a stable sort: the zeros are equal, and a NaN is highest."""
    bits = values.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    return tl.where(size > 0x7F800000, 0x7FFFFFFF, tl.where(bits < 0, -size, size))


@triton.jit
def _best(ranks, e):
    """Each row's first place with its highest rank: [BT, 1]."""
    return tl.min(tl.where(ranks == tl.max(ranks, 1, keep_dims=True), e, 0x7FFFFFFF), 1, keep_dims=True)


@triton.jit
def _within_groups(biased, e, E: tl.constexpr, GROUPS: tl.constexpr, KEEP: tl.constexpr):
    """The scores, with -inf outside the KEEP groups whose two best sum highest."""
    group, ranks, merits = e // (E // GROUPS), _rank(biased), tl.zeros_like(biased)
    for g in range(GROUPS):
        members = tl.where(group == g, ranks, TAKEN)
        first = _best(members, e)
        second = _best(tl.where(e == first, TAKEN, members), e)
        merit = _row_sum(tl.where((group == g) & ((e == first) | (e == second)), biased, 0.0))
        merits = tl.where(group == g, merit, merits)
    left = tl.where(e < E, _rank(merits), TAKEN)
    for _ in range(KEEP):
        left = tl.where(group == _best(left, e) // (E // GROUPS), TAKEN, left)
    return tl.where(left == TAKEN, biased, -float("inf"))

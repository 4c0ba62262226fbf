"""Sampling from a language model."""

import math

import torch
from torch import Tensor

from mhc.errors import UsageError
from mhc.models.attention import KVCache
from mhc.models.transformer import Transformer
from mhc.ops import checks


@torch.no_grad()
def generate(
    model: Transformer,
    ids: Tensor,
    max_new_tokens: int,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    seed: int | None = None,
    stop_id: int | None = None,
    window: int | None = None,
) -> Tensor:
    """Continue the prompts `ids` [B, T], with a key-value cache: [B, T + new tokens], prompts included.

    temperature: 0 is greedy. top_k: sample among this many of the likeliest tokens.
    seed: gives the same sample each time, and leaves the global random state alone.
    stop_id: a row that has drawn it repeats it, and generation ends when all rows have.
    window: the most tokens the model sees, such as its training length, past which rotary positions fail.
        When the cache is full it starts again from the latest half.
    """
    checks.whole("max_new_tokens", max_new_tokens, 0)
    checks.number("temperature", temperature, zero=True)
    for name, value in (("top_k", top_k), ("window", window)):
        if value is not None:
            checks.whole(name, value)
    if ids.ndim != 2 or ids.shape[1] == 0:
        raise UsageError(f"ids must be [batch, length] with at least one token, not {list(ids.shape)}")
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    stopped = torch.zeros(len(ids), 1, dtype=torch.bool, device=ids.device)
    cache, unseen = KVCache(), ids if window is None else ids[:, -window:]

    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        for _ in range(max_new_tokens):
            if window is not None and cache.length >= window:
                cache, unseen = KVCache(), ids[:, -max(1, window // 2) :]
            unseen = _sample(model(unseen, cache)[:, -1], temperature, top_k, generator).to(ids)
            if stop_id is not None:
                unseen = unseen.masked_fill(stopped, stop_id)
                stopped = unseen == stop_id
            ids = torch.cat([ids, unseen], dim=1)
            if stopped.all():
                break
    finally:
        for module, training in modes.items():
            module.training = training
    return ids


def _sample(logits: Tensor, temperature: float, top_k: int | None, generator: torch.Generator | None) -> Tensor:
    """[B, vocab] -> [B, 1], on the CPU so that a seed means the same on any device."""
    logits = logits.cpu().double()
    if temperature == 0:
        return logits.argmax(-1, keepdim=True)
    if top_k is not None and top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -math.inf)
    return torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator)

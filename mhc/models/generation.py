"""Sampling from a language model."""

import math

import torch
from torch import Tensor, nn

from mhc.errors import UsageError
from mhc.models.attention import KVCache
from mhc.models.packing import check_documents, checked_mask, document_starts
from mhc.models.transformer import Transformer
from mhc.ops import checks


@torch.no_grad()
def generate(
    model: nn.Module,
    ids: Tensor,
    max_new_tokens: int,
    *,
    mask: Tensor | None = None,
    document_ids: Tensor | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    seed: int | None = None,
    stop_id: int | None = None,
    window: int | None = None,
) -> Tensor:
    """Continue the prompts `ids` [B, T], with a key-value cache: [B, T + new tokens], prompts included.

    model: a `Transformer`; or any module from ids to logits or `.logits`, which runs without a cache.
    mask: True on real tokens; prompts may be padded on either side. New tokens follow the last column.
    document_ids: each row continues its last document.
    temperature: 0 is greedy. top_k: sample among this many of the likeliest tokens.
    seed: gives the same sample each time, and leaves the global random state alone.
    stop_id: a row that has drawn it repeats it, and generation ends when all rows have.
    window: the most tokens the model sees, such as its training length, past which rotary positions fail.
        A row that has filled it starts again from the latest half.
    """
    checks.integer("max_new_tokens", max_new_tokens, 0)
    checks.number("temperature", temperature, zero=True)
    for name, value in (("top_k", top_k), ("window", window)):
        if value is not None:
            checks.integer(name, value)
    if ids.ndim != 2 or ids.shape[1] == 0:
        raise UsageError(f"ids must be [batch, length] with at least one token, not {list(ids.shape)}")
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    stopped = torch.zeros(len(ids), 1, dtype=torch.bool, device=ids.device)
    text, seen = _right_aligned(ids, mask, document_ids)  # Each row sees the last `seen` tokens of its text.
    seen = [min(count, window or count) for count in seen]
    cache, width = None, text.shape[1]

    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        for _ in range(max_new_tokens):
            if window is not None and max(seen) > window:
                cache, seen = None, [max(1, window // 2) if count > window else count for count in seen]
            if not isinstance(model, Transformer):
                logits = _uncached(model, text, seen)
            elif cache is None:
                cache, longest = KVCache(), max(seen)
                real = torch.arange(longest, 0, -1) <= torch.tensor(seen)[:, None]
                logits = model(text[:, -longest:], cache, **({} if real.all() else {"mask": real.to(ids.device)}))
            else:
                logits = model(text[:, -1:], cache)
            new = _sample(logits[:, -1], temperature, top_k, generator).to(ids)
            if stop_id is not None:
                new = new.masked_fill(stopped, stop_id)
                stopped = new == stop_id
            text, seen = torch.cat([text, new], dim=1), [count + 1 for count in seen]
            if stopped.all():
                break
    finally:
        for module, training in modes.items():
            module.training = training
    return torch.cat([ids, text[:, width:]], dim=1)


def _right_aligned(ids: Tensor, mask: Tensor | None, document_ids: Tensor | None) -> tuple[Tensor, list[int]]:
    """The ids with the real tokens of each row's last document moved to its end, and how many those are."""
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else checked_mask(mask, ids)
    if document_ids is not None:
        check_documents(document_ids, ids)
        documents = document_starts(document_ids).cumsum(1)
        real = real & (documents == (documents * real).amax(1, keepdim=True))
    counts = real.sum(1).tolist()
    if 0 in counts:
        raise UsageError(f"mask leaves no token in row {counts.index(0)}: every prompt needs at least one")
    return ids.gather(1, real.float().argsort(dim=1, stable=True)), counts


def _uncached(model: nn.Module, text: Tensor, seen: list[int]) -> Tensor:
    """The last token's logits [B, 1, vocab]. Such a model may take no mask, so rows of unequal length go one by one."""
    batches = [text[:, -seen[0] :]] if len(set(seen)) == 1 else [text[i, None, -n:] for i, n in enumerate(seen)]
    return torch.cat([getattr(out, "logits", out)[:, -1:] for out in map(model, batches)])


def _sample(logits: Tensor, temperature: float, top_k: int | None, generator: torch.Generator | None) -> Tensor:
    """[B, vocab] -> [B, 1], on the CPU so that a seed means the same on any device."""
    logits = logits.cpu().double()
    if temperature == 0:
        return logits.argmax(-1, keepdim=True)
    if top_k is not None and top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -math.inf)
    return torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator)

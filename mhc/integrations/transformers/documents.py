"""Keeping the documents of a packed row apart in DeepSeek-V4.

Given `position_ids` that restart, transformers masks V4's sliding window by document. Its compressors, however, pool
tokens from the start of the row, and show every earlier entry to every query. So we run them on each document alone.

Shapes: B rows of T tokens; N compressed entries.
"""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mhc.integrations.transformers import layers

COMPRESSOR = "DeepseekV4Compressor"
ARGUMENTS = ["self", "hidden_states", "q_residual", "position_ids", "attention_mask", "cache", "kwargs"]


def keep_apart(model: Any) -> None:
    """Where a model needs it and we know how. `traits.masks_documents` tells whether the result is exact."""
    compressors = [
        module
        for module in model.modules()
        if type(module).__name__ == COMPRESSOR and list(inspect.signature(type(module).forward).parameters) == ARGUMENTS
    ]
    for compressor in compressors:
        layers.replace_forward(compressor, _compress)
    if compressors:
        model.base_model.register_forward_pre_hook(_pass_starts, with_kwargs=True)


def _pass_starts(base: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    """Send the documents' starts down as a keyword, so that the step has one host sync, and not one in each layer."""
    if kwargs.get("position_ids") is None or kwargs.get("attention_mask") is not None:
        return None
    return args, kwargs | {"document_starts": (kwargs["position_ids"].diff() != 1).cpu()}


def _compress(
    compressor: nn.Module,
    own_forward: Callable[..., Any],
    hidden_states: Tensor,
    q_residual: Tensor,
    position_ids: Tensor,
    attention_mask: Tensor,
    cache: Any = None,
    document_starts: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """The entries [B, 1, N, head_dim], and which of them each token may see [B, T, N]."""
    if document_starts is None or cache is not None:
        return own_forward(hidden_states, q_residual, position_ids, attention_mask, cache, **kwargs)
    return _by_document(own_forward, (hidden_states, q_residual, position_ids), document_starts)


@torch.compiler.disable  # Each batch has other lengths.
def _by_document(compress: Callable[..., Any], inputs: tuple[Tensor, ...], starts: Tensor) -> tuple[Tensor, Tensor]:
    """starts [B or 1, T - 1] is True where the next token begins a document."""
    entries, visible = [], []
    rows = (tensor.expand(len(inputs[0]), *tensor.shape[1:]).split(1) for tensor in (starts, *inputs))
    for row_starts, *row in zip(*rows, strict=True):
        bounds = [0, *(row_starts[0].nonzero()[:, 0] + 1).tolist(), row[0].shape[1]]
        lengths = [end - start for start, end in itertools.pairwise(bounds)]
        results = []
        for document in zip(*(tensor.split(lengths, 1) for tensor in row), strict=True):
            counts = torch.arange(document[0].shape[1] + 1, device=document[0].device)[None]  # Of tokens so far.
            results.append(compress(*document, counts))
        entries.append(torch.cat([kv[0, 0] for kv, _ in results]))
        visible.append(torch.block_diag(*(mask[0] for _, mask in results)))
    most = max(map(len, entries))
    return (
        torch.stack([F.pad(kv, (0, 0, 0, most - len(kv))) for kv in entries])[:, None],
        torch.stack([F.pad(mask, (0, most - mask.shape[1])) for mask in visible]),
    )

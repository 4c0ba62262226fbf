"""What a trainer or an export must know of a transformers model. Each fact is read or probed, not looked up by name."""

import copy
import re
from typing import Any

import torch
from torch import Tensor, nn

from mhc.integrations.transformers import layers, private
from mhc.integrations.transformers.stock_routers import find_routers

# Longer than the spans that some attentions compress into one key, such as DeepSeek-V4's 128.
FIRST_DOCUMENT, SECOND_DOCUMENT = 130, 6


def fp32_names(model: Any, dtype: torch.dtype) -> set[str]:
    """The parameters and buffers that stay fp32 in a model of `dtype`. The model may be on the meta device.

    They are those that `from_pretrained(dtype=dtype)` leaves in fp32, and every router's selection bias, whose steps
    are too small for 16 bits.
    """
    with torch.device("meta"):
        built = private.from_config(type(model), copy.deepcopy(model.config), dtype)
    wide = {name for name, tensor in _tensors(built) if tensor.dtype == torch.float32}
    wide |= {router.bias_name for router in find_routers(model) if router.bias_name}
    patterns = [pattern.replace("*", ".*") for pattern in private.fp32_patterns(built, dtype)]
    wide |= {name for name in built.state_dict() if any(re.search(pattern, name) for pattern in patterns)}
    return {name for name, tensor in _tensors(model) if name in wide and tensor.is_floating_point()}


def masks_documents(model: Any) -> bool:
    """Whether a row's documents are each read as if alone, given `position_ids` that restart at each.

    That holds for a call with `use_cache=False` and no `attention_mask`. Recurrent and convolutional layers carry
    their state across documents, and some families ignore `position_ids`.
    """
    limit = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None) or 0
    length = FIRST_DOCUMENT + SECOND_DOCUMENT
    ids = _tokens(model, min(length, limit) if limit > 0 else length)
    first = ids.shape[1] - min(SECOND_DOCUMENT, ids.shape[1] // 2)
    positions = torch.cat([torch.arange(first), torch.arange(ids.shape[1] - first)])[None].to(ids.device)
    with layers.evaluating(model), torch.random.fork_rng(devices=[]), torch.enable_grad():
        try:
            packed, gradient = _dependence(model, ids, slice(first, None), position_ids=positions)
        except TypeError:  # It takes no position_ids.
            return False
        alone = model(ids[:, first:], use_cache=False).logits[0].detach().float()
    tolerance = 1e-3 if model.dtype in (torch.float32, torch.float64) else 0.1
    return not gradient[:first].any() and bool((packed - alone).norm() <= tolerance * alone.norm())


def _tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]


def _tokens(model: Any, length: int) -> Tensor:
    """[1, length], from the middle of the vocabulary, since special tokens lie at its ends."""
    weight = model.get_input_embeddings().weight
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(len(weight) // 4, len(weight) // 2 + 1, (1, length), generator=generator, device="cpu")
    return ids.to(weight.device)


def _dependence(model: Any, ids: Tensor, where: slice, **keywords: Any) -> tuple[Tensor, Tensor]:
    """The logits [positions, vocabulary] at `where`, and their gradient [length, dim] in the tokens' embeddings.

    That is exactly zero for a token that they cannot see, in any dtype, where two forwards would differ by rounding.
    """
    embeddings: list[Tensor] = []

    def watch(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    with model.get_input_embeddings().register_forward_hook(watch):
        logits = model(ids, use_cache=False, **keywords).logits[0, where].float()
    (gradient,) = torch.autograd.grad(logits.square().mean(-1).sum(), embeddings[0])
    return logits.detach(), gradient.flatten(0, 1)

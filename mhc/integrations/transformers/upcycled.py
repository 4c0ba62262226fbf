"""Turning the MLPs of a pretrained causal LM into our MoE."""

import inspect
import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mhc.errors import UsageError
from mhc.integrations import upcycling
from mhc.integrations.transformers import families, private, retrofit, versions
from mhc.integrations.transformers.layers import check_replaceable
from mhc.integrations.transformers.stock_routers import find_routers
from mhc.nn import MoE, parts
from mhc.ops import checks

CONFIG_KEY = "upcycled"  # The config's entry: a list with one dict of these keywords for each call of `upcycle_model`.
KEYWORDS = ("layers", "num_experts", "top_k", "split", "options")


def upcycle_model(
    model: Any, num_experts: int, top_k: int, *, layers: Iterable[int] | None = None, split: int = 1, **options: Any
) -> Any:
    """Replace the MLPs of a causal LM by `mhc.MoE`s that start with their output, in place, and return the model.

    layers: the indices of the layers to change; by default all.
    split, options: as for `mhc.integrations.upcycle`. A router's parts must be our own.
    A layer that has experts already keeps them and its router: `num_experts` must be a multiple of `split` times its
    own number, and `top_k` likewise. The family's balance loss and jitter give way to `mhc.aux_loss`.
    The config gains `upcycled`. A model that is refused is left as it was.

    Shared experts start by adding nothing. With `quant` or `capacity_factor`, the output is only near the old one.
    An MLP that is no plain SwiGLU, such as GPT-2's, keeps its activation, biases and dropout, and its first matrix
    is `experts.up`. Given an `attention_mask` [batch, length], padding reaches no expert and counts in no balance.
    """
    families.check_changeable(model, "upcycle")
    stack = families.stack_of(model.base_model)
    entry = {"layers": _indices(layers, len(stack)), "num_experts": num_experts, "top_k": top_k, "split": split}
    entry["options"] = options
    loaded = not all(weight.is_meta for weight in model.parameters())  # On the meta device, only its shape changes.
    made = convert(model.base_model, entry, weights=loaded)
    for moe in made if loaded else ():
        private.mark_initialised(moe)
    calls = [*getattr(model.config, CONFIG_KEY, ()), entry | {"options": recordable(options)}]
    families.record(model, **{CONFIG_KEY: calls})
    drop_replaced_balance_loss(model.base_model)
    return model


class UpcycledMoE(MoE):
    """An `MoE` with the dropout that ended the block it replaces."""

    dropout = 0.0

    def forward(self, x: Tensor, mask: Tensor | None = None, **kwargs: Any) -> Tensor:
        return F.dropout(super().forward(x, mask, **kwargs), self.dropout, self.training)


def convert(base: Any, entry: Mapping[str, Any], weights: bool) -> list[MoE]:
    """Give a headless model its MoEs, filled if `weights`. All that can fail comes before the first change."""
    stack = families.stack_of(base)
    first = not any(isinstance(layer.mlp, MoE) for layer in stack)
    for layer in stack:
        check_replaceable(layer)
    made = {index: moe_for(stack[index].mlp, base.config, index, entry, weights) for index in entry["layers"]}

    for index, moe in made.items():
        stack[index].mlp = moe
    for layer in stack:
        retrofit.take_over(layer)
    if first:
        base.register_forward_pre_hook(_pass_mask, with_kwargs=True)
        if hasattr(base.config, "output_router_logits"):
            base.register_forward_hook(_drop_empty_router_logits)
    return list(made.values())


def moe_for(block: Any, config: Any, index: int, entry: Mapping[str, Any], weights: bool) -> MoE:
    """What takes the place of layer `index`'s MLP."""
    options = recordable(entry["options"])
    try:
        source = _source(block, config)
        if weights:
            upcycling.check_source(block, source, options.get("swiglu_limit"))
        moe: Any = upcycling.build(source, entry["num_experts"], entry["top_k"], entry["split"], options, UpcycledMoE)
    except UsageError as error:
        raise UsageError(f"cannot upcycle layer {index}: {error}") from error
    if weights:
        _draw_by_layer(moe, index)
        upcycling.fill(moe, source, entry["split"])
    moe.dropout = block.dropout.p if hasattr(block, "dropout") else 0.0
    return moe.train(block.training)


def drop_replaced_balance_loss(base: Any) -> None:
    """Once none of the family's own routers is left, its config must not ask a trainer for their loss."""
    if hasattr(base.config, "output_router_logits") and not find_routers(base):
        base.config.update({"output_router_logits": False, "router_aux_loss_coef": 0.0})


def _drop_empty_router_logits(base: nn.Module, args: Any, output: Any) -> Any:
    """The family's balance loss fails on an empty tuple, and is skipped for None."""
    if not isinstance(output, dict) or output.get("router_logits") is None or len(output["router_logits"]):
        return None
    return type(output)(**{key: value for key, value in output.items() if key != "router_logits"})


def _draw_by_layer(moe: Any, index: int) -> None:
    """Seed the weights that are no copies by their layer: an adapter is loaded on a base that is upcycled again."""
    generator = torch.Generator().manual_seed(index)

    def draw(weight: Tensor, std: float) -> None:
        weight.detach().copy_(std * torch.randn(weight.shape, generator=generator, dtype=torch.float32, device="cpu"))

    draw(moe.router.weight, 0.02)
    if moe.shared is not None:
        draw(moe.shared.gate_up, (3 * moe.shared.gate_up.shape[-1]) ** -0.5)  # As wide as nn.Linear's start.


def recordable(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options as JSON. They may name no code, since `from_pretrained` builds whatever a config says."""
    plain = {}
    for name, value in options.items():
        try:
            text = json.dumps(value, default=_described)
        except (TypeError, AttributeError):
            text = None
        if text is None or "_target_" in text:
            raise UsageError(
                f"{name}={value!r} is not one of mhc's own parts, and a transformers config can record no other: "
                "put mhc.integrations.upcycle(layer.mlp, ...) in each layer yourself"
            )
        plain[name] = json.loads(text)
    select = plain.get("select")
    if (select.get("name") if isinstance(select, dict) else select) == "hash":
        raise UsageError("select cannot be 'hash' here: a transformers layer does not know its tokens' ids")
    return plain


def _described(value: Any) -> Any:
    if isinstance(value, Mapping | Iterable):  # Such as Hydra's containers.
        return dict(value) if isinstance(value, Mapping) else list(value)
    if not type(value).__module__.startswith("mhc.nn."):
        raise TypeError
    return parts.describe(value)


def _indices(layers: Iterable[int] | None, count: int) -> list[int]:
    if layers is None:
        return list(range(count))
    if not isinstance(layers, Iterable) or not (layers := list(layers)):
        raise UsageError(f"layers must be a list of one or more layer indices, such as [0, 2], not {layers!r}")
    for index in layers:
        checks.integer("each of layers", index, -count, count - 1)
    return sorted({int(index) % count for index in layers})


def _source(block: Any, config: Any) -> upcycling.Source:
    if isinstance(block, MoE):
        raise UsageError("it is an mhc.MoE already")
    if type(block).__module__.partition(".")[0] != "transformers":
        raise UsageError(f"its MLP is a {type(block).__name__}, not the family's own: merge adapters first")
    silu = families.activation_of(config) in ("silu", "swish")
    if config.model_type == "gpt2":
        if {type(block.c_fc), type(block.c_proj)} != {versions.find("pytorch_utils", "Conv1D")}:
            raise UsageError("its MLP's maps are not plain Conv1D: merge adapters and dequantise it first")
        matrices = block.c_fc.weight.T, block.c_proj.weight.T, block.c_fc.bias, block.c_proj.bias
        return upcycling.Source(*(part[None] for part in matrices), block.act)  # type: ignore[call-arg]
    if not hasattr(block, "experts"):
        source = upcycling.dense_source(block)
        return source if silu and source.up_bias is None else source._replace(activation=block.act_fn)
    experts, names = block.experts, {name for name, _ in block.named_parameters()}
    if names != {"gate.weight", "experts.gate_up_proj", "experts.down_proj"} or experts.down_proj.element_size() < 2:
        raise UsageError(f"its experts and router are {sorted(names)}: merge adapters and dequantise them first")
    return upcycling.Source(
        experts.gate_up_proj,
        experts.down_proj,
        activation=None if silu else experts.act_fn,
        router=block.gate.weight,
        top_k=config.num_experts_per_tok,
        renormalize=getattr(config, "norm_topk_prob", True),
    )


def _pass_mask(base: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    """Send the padding mask down as a keyword, so that a checkpointed layer is given it again in backward."""
    given = kwargs
    if len(args) > 1:
        given = dict(zip(list(inspect.signature(type(base).forward).parameters)[1:], args, strict=False)) | kwargs
    mask = given.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return None
    return args, kwargs | {"router_mask": mask != 0}

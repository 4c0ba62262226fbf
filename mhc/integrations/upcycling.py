"""Growing a trained feed-forward block into a mixture of experts.

The block is cut along its hidden axis into `split` slices, and the experts are copies of those. The slices of one
copy share a row of the router, so a token takes whole copies, and their sum is the block's output.
"""

import copy
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from einops import rearrange, repeat
from torch import Tensor, nn
from torch.nn import functional as F

from mhc import reference
from mhc.errors import UsageError
from mhc.integrations.mlp_experts import MLPExperts
from mhc.nn import MoE, SwiGLU
from mhc.ops import checks
from mhc.ops.library import full_precision

# The linear maps of a dense block: the gate's, up's (or one for both), and down's.
LAYOUTS = (("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj"), ("w1", "w3", "w2"))
# The second is there to be read, in the report of a `from_pretrained` that fails on the first.
PLACEHOLDERS = ("weight", "upcycled_by_mhc__upcycle_again_and_call_load_state_dict")


class Source(NamedTuple):
    """The weights of a block with S experts of its own; a dense block has one."""

    up: Tensor  # [S, hidden, dim], or [S, 2*hidden, dim] with the gate first
    down: Tensor  # [S, dim, hidden]
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    activation: nn.Module | None = None  # None for a SwiGLU without biases
    router: Tensor | None = None  # [S, dim], with softmax scores
    top_k: int = 1
    renormalize: bool = True


@torch.no_grad()
def upcycle(dense: nn.Module, num_experts: int, top_k: int, *, split: int = 1, **options: Any) -> MoE:
    """An `MoE` whose experts are copies of a SwiGLU block, so that it starts with the block's output.

    dense: `mhc.nn.SwiGLU`, or a module with the bias-free linear maps gate_proj, up_proj and down_proj;
        gate_up_proj and down_proj; or w1, w3 and w2. It is not changed.
    split: each expert is one of this many slices of the block. If `top_k` is a multiple of it, the output is
        kept. Otherwise only its mean is, over a uniform choice of experts.
    options: `MoE`'s other keywords. Shared experts start by adding nothing. `quant` rounds and
        `capacity_factor` drops, so with those the output is only near the block's.
    """
    source = dense_source(dense)
    if source.up_bias is not None:
        raise UsageError(f"this {type(dense).__name__} has biases, which our SwiGLU experts lack")
    limit = options.setdefault("swiglu_limit", getattr(dense, "limit", None))
    check_source(dense, source, limit)
    moe = build(source, num_experts, top_k, split, options)
    fill(moe, source, split)
    if type(dense).__module__.startswith("transformers"):
        _refuse_dense_loading(moe, next(name for name, part in dense.named_children() if isinstance(part, nn.Linear)))
    return moe.train(dense.training)


def _refuse_dense_loading(moe: nn.Module, linear: str) -> None:
    """Put a weight of the wrong shape in the state dict, under the name of one of the dense block's maps.

    No config records this change, and `from_pretrained` starts the weights that it lacks at random with only a
    warning. It does refuse a wrong shape. The owner is no child module, or adapters would take it for that map.
    """
    owner = nn.Module()
    for name in PLACEHOLDERS:
        owner.register_buffer(name, torch.zeros(1))
    vars(moe)[linear] = owner
    moe.register_state_dict_post_hook(functools.partial(_add_placeholders, linear))
    moe.register_load_state_dict_pre_hook(functools.partial(_drop_placeholders, linear))


def _add_placeholders(linear: str, moe: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name in PLACEHOLDERS:
        state[f"{prefix}{linear}.{name}"] = torch.zeros(1, device=moe.router.bias.device)


def _drop_placeholders(linear: str, moe: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name in PLACEHOLDERS:
        state.pop(f"{prefix}{linear}.{name}", None)


def build(
    source: Source, num_experts: int, top_k: int, split: int, options: Mapping[str, Any], layer: type[MoE] = MoE
) -> MoE:
    """An MoE that `fill` can make equal to the source. Only the source's shapes are read."""
    for name, value in (("num_experts", num_experts), ("top_k", top_k), ("split", split)):
        checks.integer(name, value)
    (own, dim, hidden_dim), options = source.down.shape, dict(options)
    if hidden_dim % split:
        raise UsageError(f"split={split} does not divide the block's hidden width, {hidden_dim}")
    if num_experts % (own * split):
        raise UsageError(
            f"num_experts={num_experts} must be a multiple of {own * split}: the block has {own} "
            f"expert{'s' * (own > 1)}, and split={split}"
        )
    for name, size in (("dim", dim), ("hidden_dim", hidden_dim // split)):
        if (given := options.pop(name, size)) != size:
            raise UsageError(
                f"{name}={given} is not possible, as the block gives {name}={size}: "
                "leave it out, and for narrower experts use split"
            )
    if options.get("experts") is not None:
        raise UsageError("the experts are copies of the block: leave out experts")
    if options.get("router") is not None and (source.router is not None or split > 1):
        raise UsageError(
            "the block's output is kept only by a router whose weights are copied, since it has a router already or "
            "split is over 1: leave out router"
        )
    if source.router is not None:
        options |= _same_routing(source, num_experts, top_k, split, options)
    elif not options.get("renormalize", True):
        raise UsageError("with renormalize=False a token's weights do not sum to 1, so its output would change")
    options.setdefault("routed_scale", _output_scale(source, num_experts, top_k, split))
    with torch.device(source.down.device):
        if source.activation is not None:
            form = {"gated": source.up.shape[1] != hidden_dim, "bias": source.up_bias is not None}
            options["experts"] = MLPExperts(
                dim, hidden_dim // split, num_experts, copy.deepcopy(source.activation), **form
            )
        return layer(dim, hidden_dim // split, num_experts, top_k, **options).to(source.down.dtype)


@torch.no_grad()
def fill(moe: Any, source: Source, split: int) -> None:
    """Copy the source's weights into what `build` made of it."""
    router, experts, (own, _, hidden_dim) = moe.router, moe.experts, source.down.shape
    scale = _output_scale(source, router.num_experts, router.top_k, split) / router.routed_scale
    sizes = {"split": split, "hidden": hidden_dim // split}

    def put(target: Tensor, one_copy: Tensor) -> None:
        target.unflatten(0, (-1, own * split)).copy_(one_copy)

    by_row = "s (part split hidden) ... -> (s split) (part hidden) ..."
    put(experts.gate_up if source.activation is None else experts.up, rearrange(source.up, by_row, **sizes))
    put(experts.down, rearrange(source.down * scale, "s dim (split hidden) -> (s split) dim hidden", **sizes))
    if source.up_bias is not None and source.down_bias is not None:
        put(experts.up_bias, rearrange(source.up_bias, by_row, **sizes))
        put(experts.down_bias, repeat(source.down_bias * (scale / split), "s dim -> (s split) dim", split=split))
    if source.router is not None:
        put(router.weight, source.router.repeat_interleave(split, 0))
    elif split > 1 and router.top_k % split == 0:
        router.weight.copy_(router.weight[::split].repeat_interleave(split, 0))
    if moe.shared is not None:
        moe.shared.down.zero_()


def _output_scale(source: Source, num_experts: int, top_k: int, split: int) -> float:
    """What a token's weights must be multiplied by, now that they are spread over slices and copies."""
    return float(split) if source.renormalize else num_experts / len(source.down) * source.top_k * split / top_k


def _same_routing(source: Source, num_experts: int, top_k: int, split: int, options: Mapping[str, Any]) -> dict:
    """The options under which a token takes the source's own choice of experts, from one copy or from several."""
    copies, chosen = num_experts // (len(source.down) * split), source.top_k * split
    if top_k % chosen or top_k > copies * chosen:
        raise UsageError(
            f"the block already routes each token to {source.top_k} of {len(source.down)} experts, so with "
            f"num_experts={num_experts} and split={split} its output is kept only by top_k of "
            f"{', '.join(str(chosen * n) for n in range(1, copies + 1))}"
        )
    select = "top-k" if top_k == copies * chosen else {"name": "groups", "groups": copies, "keep": top_k // chosen}
    needed = {"score": "softmax", "renormalize": source.renormalize, "select": select}
    for name, value in needed.items():
        if options.get(name, value) != value:
            raise UsageError(f"the block has its own router, whose choices {name}={options[name]!r} would change")
    return needed


def dense_source(dense: nn.Module) -> Source:
    """The weights of a gated block."""
    if isinstance(dense, SwiGLU):
        return Source(dense.gate_up[None], dense.down[None])
    for names in LAYOUTS:
        maps: list[Any] = [getattr(dense, name, None) for name in names]
        if all(isinstance(linear, nn.Linear) and linear.weight.is_floating_point() for linear in maps):
            source = Source(torch.cat([linear.weight for linear in maps[:-1]])[None], maps[-1].weight[None])
            if all(linear.bias is None for linear in maps):
                return source
            biases = [part.weight.new_zeros(part.out_features) if part.bias is None else part.bias for part in maps]
            return source._replace(up_bias=torch.cat(biases[:-1])[None], down_bias=biases[-1][None])
    known = "; ".join(", ".join(names) for names in LAYOUTS)
    raise UsageError(
        f"{type(dense).__name__} is not a SwiGLU block with plain nn.Linear maps named one of: {known}. "
        "Merge adapters and dequantise it first"
    )


@torch.no_grad()
def check_source(dense: nn.Module, source: Source, limit: float | None) -> None:
    """Names do not show the activation, so run the block on tokens scaled to reach where GELU and SiLU differ."""
    if source.down.is_meta:
        raise UsageError("the block is on the meta device, or offloaded: load its weights before upcycling it")
    if source.router is not None:
        return
    up, down, up_bias, down_bias = (None if part is None else part[0] for part in source[:4])
    assert up is not None
    assert down is not None
    modes = {module: module.training for module in dense.modules()}
    x = torch.randn(8, len(down), generator=torch.Generator().manual_seed(0), device="cpu").to(down)
    try:
        with full_precision(down.device):
            x = x / F.linear(x, up).std().clamp(min=1e-3)
            pre, width = F.linear(x, up, up_bias), down.shape[1]
            if source.activation is None:
                hidden = reference.swiglu(pre.float(), limit).to(pre.dtype)
            else:
                hidden = source.activation(pre[:, :width]) * (pre[:, width:] if len(up) > width else 1)
            got, wanted = dense.eval()(x).float(), F.linear(hidden, down, down_bias).float()
    finally:
        for module, training in modes.items():
            module.training = training
    if not (got - wanted).norm() <= max(3 * torch.finfo(down.dtype).eps, 5e-3) * wanted.norm():
        formula = "down(silu(gate(x)) * up(x))" if source.activation is None else "what its parts are named for"
        raise UsageError(f"this {type(dense).__name__} does not compute {formula}, so no MoE can start as it")

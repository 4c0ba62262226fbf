"""Our experts implementations.

Shapes: hidden_states [T, dim]; top_k_index, top_k_weights [T, k]; rows [T*k, ...], sorted by expert.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mhc import ops
from mhc.integrations.transformers import private, versions
from mhc.integrations.transformers.gates import swiglu_form
from mhc.nn.dispatcher import Rows
from mhc.nn.experts import sorted_rows
from mhc.ops.moe.lora import factors

# The implementation for each `quant` and `expert_quant`.
NAMES = {
    ("none", "none"): "mhc",
    ("int8", "none"): "mhc_int8",
    ("fp8", "none"): "mhc_fp8",
    ("int8", "int8"): "mhc_int8_matmul",
    ("fp8", "fp8"): "mhc_fp8_matmul",
    ("none", "int8"): "mhc_none_int8_matmul",
    ("none", "fp8"): "mhc_none_fp8_matmul",
    ("int8", "fp8"): "mhc_int8_fp8_matmul",
    ("fp8", "int8"): "mhc_fp8_int8_matmul",
}


def register() -> None:
    unknown = {name: value for name, value in versions.expert_options().items() if name not in versions.EXPERT_FLAGS}
    for quants, name in NAMES.items():
        versions.find("integrations.moe", "ExpertsInterface").register(name, partial(_forward, *quants, unknown))


def is_stock(module: nn.Module) -> bool:
    """Whether these are experts that run whichever implementation their config names."""
    return {"config", "has_bias", "is_transposed"} <= vars(module).keys()


def _forward(
    quant: str,
    expert_quant: str,
    unknown: dict[str, Any],
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """An id that names no expert, as expert parallelism's sentinel does, adds nothing and gets no gradient.

    `experts.mhc_lora`, if it is set, returns an `ops.LoRA` or None for each of the two matrices.
    `experts.dispatcher` is set by `shard_model`, and the module's weights are then this rank's.
    """
    for option, default in unknown.items():
        if getattr(experts, option, default) != default:
            raise versions.moved(f"{type(experts).__name__} sets {option}, an option that is new to us")
    lora = getattr(experts, "mhc_lora", None)
    adapters = (None, None) if lora is None else lora()
    # Adapters train in fp32 over frozen 16-bit experts, if that is how the tokens come.
    widens = lora is not None or getattr(experts, "mhc_widens", False)
    stays = widens and hidden_states.dtype == torch.float32 and not experts.down_proj.requires_grad
    x = hidden_states if stays else hidden_states.to(experts.down_proj.dtype)
    if (dispatcher := vars(experts).get("dispatcher")) is None:
        out = _compute(experts, quant, expert_quant, adapters, x, top_k_index, top_k_weights)
    else:
        held = tuple(_held_part(adapter, len(experts.down_proj), dispatcher.group.rank()) for adapter in adapters)
        compute = partial(_compute, experts, quant, expert_quant, held)
        out = dispatcher.run(compute, None, x, top_k_index, top_k_weights, quant)
    return out.to(hidden_states.dtype)


def _held_part(adapter: ops.LoRA | None, held: int, rank: int) -> ops.LoRA | None:
    """PEFT keeps its adapters outside the experts, so they are not split with them."""
    if adapter is None or len(adapter.a) == held:
        return adapter
    own = slice(rank * held, (rank + 1) * held)
    return ops.LoRA(adapter.a[own], adapter.b[own], adapter.scale)


def _compute(experts: Any, quant: str, expert_quant: str, adapters: tuple[Any, ...], *arguments: Any) -> Tensor:
    """`mhc.nn.Experts.forward` for these experts, or for this rank's part of them."""
    rows = Rows(*arguments)
    plain = experts.has_gate and not (experts.has_bias or experts.is_transposed or _has_norm(experts))
    fused, limit = swiglu_form(experts) if plain else (False, None)
    if not fused:
        return _in_steps(experts, rows, quant, expert_quant, adapters)
    options: dict[str, Any] = {"quant": quant, "limit": limit, "expert_quant": expert_quant, "received": rows.received}
    options |= {"gate_up_lora": adapters[0], "down_lora": adapters[1]}
    return ops.routed_swiglu(rows.x, rows.expert_idx, rows.weights, experts.gate_up_proj, experts.down_proj, **options)


def _in_steps(experts: Any, tokens: Rows, quant: str, expert_quant: str, adapters: tuple[Any, ...]) -> Tensor:
    """Any family's experts: our dispatch, matmuls and combine around the module's own gate and norm."""
    count, (x, expert_idx, weights, received, _) = len(experts.down_proj), tokens
    if received is None:
        sent = ops.dispatch(x, expert_idx, count, quant=quant, dequantize=quant != "none", check_ids=False)
    else:  # Most of their slots are for other ranks.
        sent = sorted_rows(tokens, count, quant)
        sent.rows, sent.order = sent.rows[: received.slots], sent.order[: received.slots]
    # Rows past the kept ones are never combined, so any expert will do for them.
    row_experts = expert_idx.flatten()[sent.order.clamp(min=0)].clamp(0, count - 1)

    def project(rows: Tensor, name: str, adapter: ops.LoRA | None) -> Tensor:
        weight = getattr(experts, name).mT if experts.is_transposed else getattr(experts, name)
        out = ops.grouped_linear(rows, weight, sent.counts, quant=expert_quant)
        if adapter is not None:
            a, b = factors(f"{name}'s adapter", adapter, weight.shape, rows)
            out = out.add_(ops.grouped_linear(ops.grouped_linear(rows, a, sent.counts), b, sent.counts))
        if experts.has_bias:
            out = out.add_(getattr(experts, f"{name}_bias").index_select(0, row_experts))
        return out

    name, activation = ("gate_up_proj", private.gate_of(experts)) if experts.has_gate else ("up_proj", experts.act_fn)
    rows = project(sent.rows, name, adapters[0])
    # A gate is a few cheap elementwise steps, each of which would keep a copy of the rows.
    rows = checkpoint(activation, rows, use_reentrant=False) if torch.is_grad_enabled() else activation(rows)
    rows = project(rows, "down_proj", adapters[1])
    if _has_norm(experts):
        rows = private.norm_after_experts(experts, rows, row_experts)
    return ops.combine(rows, sent.dest, weights, check_dest=False)


def _has_norm(experts: Any) -> bool:
    return getattr(experts, "has_post_expert_norm", False)  # Older versions of transformers have no such flag.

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
    """
    for option, default in unknown.items():
        if getattr(experts, option, default) != default:
            raise versions.moved(f"{type(experts).__name__} sets {option}, an option that is new to us")
    lora = getattr(experts, "mhc_lora", None)
    first, second = adapters = (None, None) if lora is None else lora()
    # Adapters train in fp32 over frozen 16-bit experts, if that is how the tokens come.
    stays = lora is not None and hidden_states.dtype == torch.float32 and not experts.down_proj.requires_grad
    x = hidden_states if stays else hidden_states.to(experts.down_proj.dtype)
    plain = experts.has_gate and not (experts.has_bias or experts.is_transposed or _has_norm(experts))
    fused, limit = swiglu_form(experts) if plain else (False, None)
    if fused:
        matrices = experts.gate_up_proj, experts.down_proj
        options: dict[str, Any] = {"quant": quant, "limit": limit, "expert_quant": expert_quant}
        out = ops.routed_swiglu(
            x, top_k_index, top_k_weights, *matrices, **options, gate_up_lora=first, down_lora=second
        )
    else:
        out = _in_steps(experts, x, top_k_index, top_k_weights, quant, expert_quant, adapters)
    return out.to(hidden_states.dtype)


def _in_steps(
    experts: Any,
    x: Tensor,
    expert_idx: Tensor,
    weights: Tensor,
    quant: str,
    expert_quant: str,
    adapters: tuple[Any, Any],
) -> Tensor:
    """Any family's experts: our dispatch, matmuls and combine around the module's own gate and norm."""
    count = len(experts.down_proj)
    sent = ops.dispatch(x, expert_idx, count, quant=quant, dequantize=quant != "none", check_ids=False)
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

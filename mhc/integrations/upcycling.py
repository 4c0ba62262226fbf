"""Growing a trained dense block into a mixture of experts."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mhc.backends.portable.experts import swiglu
from mhc.errors import UsageError
from mhc.nn import MoE, SwiGLU
from mhc.ops.library import full_precision

# The linear maps of a dense block: the gate's, up's (or one for both), and down's.
LAYOUTS = (("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj"), ("w1", "w3", "w2"))


@torch.no_grad()
def upcycle(dense: nn.Module, num_experts: int, top_k: int, **options: Any) -> MoE:
    """An `MoE` whose experts are copies of a SwiGLU block, so that it starts with the block's output.

    dense: `mhc.nn.SwiGLU`, or a module with the bias-free linear maps gate_proj, up_proj and down_proj;
        gate_up_proj and down_proj; or w1, w3 and w2. It is not changed.
    options: `MoE`'s other keywords. Shared experts start by adding nothing. `quant` rounds and
        `capacity_factor` drops, so with those the output is only near the block's.
    """
    if not options.get("renormalize", True):
        raise UsageError("with renormalize=False a token's weights do not sum to 1, so its output would change")
    gate_up, down = _matrices(dense)
    limit = options.setdefault("swiglu_limit", getattr(dense, "limit", None))
    _check_swiglu(dense, gate_up, down, limit)

    dim, hidden_dim = down.shape
    with torch.device(down.device):
        moe = MoE(dim, hidden_dim, num_experts, top_k, **options).to(down.dtype)
    moe.experts.gate_up.copy_(gate_up)
    moe.experts.down.copy_(down / moe.router.routed_scale)
    if moe.shared is not None:
        moe.shared.down.zero_()
    return moe.train(dense.training)


def _matrices(dense: nn.Module) -> tuple[Tensor, Tensor]:
    """gate_up [2*hidden, dim] and down [dim, hidden]."""
    if isinstance(dense, SwiGLU):
        return dense.gate_up, dense.down
    for names in LAYOUTS:
        maps: list[Any] = [getattr(dense, name, None) for name in names]
        if all(isinstance(linear, nn.Linear) and linear.weight.is_floating_point() for linear in maps):
            if any(linear.bias is not None for linear in maps):
                raise UsageError(f"this {type(dense).__name__} has biases, which our experts lack")
            return torch.cat([linear.weight for linear in maps[:-1]]), maps[-1].weight
    known = "; ".join(", ".join(names) for names in LAYOUTS)
    raise UsageError(
        f"{type(dense).__name__} is not a SwiGLU block with plain nn.Linear maps named one of: {known}. "
        "Merge adapters and dequantise it first"
    )


def _check_swiglu(dense: nn.Module, gate_up: Tensor, down: Tensor, limit: float | None) -> None:
    """Names do not show the activation, so run the block on tokens scaled to reach where GELU and SiLU differ."""
    if down.is_meta:
        raise UsageError("the block is on the meta device: load its weights before upcycling it")
    modes = {module: module.training for module in dense.modules()}
    x = torch.randn(8, len(down), generator=torch.Generator().manual_seed(0), device="cpu").to(down)
    try:
        with full_precision(down.device):
            x = x / F.linear(x, gate_up).std().clamp(min=1e-3)
            got, wanted = dense.eval()(x).float(), F.linear(swiglu(F.linear(x, gate_up), limit), down).float()
    finally:
        for module, training in modes.items():
            module.training = training
    if not (got - wanted).norm() <= max(3 * torch.finfo(down.dtype).eps, 5e-3) * wanted.norm():
        raise UsageError(
            f"this {type(dense).__name__} does not compute down(silu(gate(x)) * up(x)), so no MoE can start as it"
        )

"""The mixture-of-experts layer."""

from typing import Any

import torch
from torch import Tensor, nn

from mhc.errors import UsageError
from mhc.nn.experts import Experts, SwiGLU
from mhc.nn.router import Router
from mhc.ops import checks


class MoE(nn.Module):
    """A drop-in for a feed-forward block: [..., length, dim] -> the same shape.

    quant: "int8" or "fp8" rounds what the routed experts see, with a straight-through gradient.
    shared_experts: this many more experts take every token, unquantised.
    swiglu_limit: caps the gate, and clamps `up`, in every expert.
    Any other keyword, like `score` and `capacity_factor`, is the `Router`'s.

    While training, add `mhc.aux_loss(model)` to the loss, and call `mhc.update_balance(model)` after each step.
    """

    def __init__(
        self,
        dim: int,
        hidden_dim: int,
        num_experts: int,
        top_k: int,
        *,
        quant: str = "none",
        score: str = "softmax",
        shared_experts: int = 0,
        capacity_factor: float | None = None,
        swiglu_limit: float | None = None,
        **routing: Any,
    ) -> None:
        super().__init__()
        checks.whole("shared_experts", shared_experts, 0)
        self.dim = dim
        self.router = Router(dim, num_experts, top_k, score=score, capacity_factor=capacity_factor, **routing)
        self.experts = Experts(dim, hidden_dim, num_experts, quant=quant, limit=swiglu_limit)
        self.shared = SwiGLU(dim, shared_experts * hidden_dim, limit=swiglu_limit) if shared_experts else None

    def reset_parameters(self) -> None:
        for part in (self.router, self.experts, self.shared):
            if part is not None:
                part.reset_parameters()

    def forward(self, x: Tensor, mask: Tensor | None = None, *, token_ids: Tensor | None = None) -> Tensor:
        """`mask` and `token_ids` (for hash routing) have x's leading shape. Where mask is False the output is 0."""
        mask = self._checked(x, mask, token_ids)
        if mask is not None:
            x = torch.where(mask[..., None], x, 0)  # Not a product: padding may hold NaN.
        tokens = x.reshape(-1, self.dim)
        if not torch.compiler.is_compiling():
            x = tokens.view(x.shape)  # So that autograd adds the router's gradient to the experts' in place.
        routing = self.router(x, mask, token_ids=token_ids)
        out = self.experts(tokens, routing.expert_idx, routing.weights)
        if self.router.capacity_factor is not None:  # A NaN stays visible though no expert took its token.
            out = out + 0 * routing.weights.detach().sum(-1, keepdim=True).to(out.dtype)
        if self.shared is not None:
            out = out + self.shared(tokens)
        return out.view(x.shape)

    def _checked(self, x: Tensor, mask: Tensor | None, token_ids: Tensor | None) -> Tensor | None:
        checks.floating("x", x)
        if x.shape[-1:] != (self.dim,):
            raise UsageError(f"x must have shape [..., {self.dim}], not {list(x.shape)}")
        if token_ids is not None:
            checks.indices("token_ids", token_ids)
            checks.shape("token_ids", token_ids, x.shape[:-1], x)
        if mask is None:
            return None
        if mask.is_floating_point():  # An additive attention mask would be read backwards.
            raise UsageError(f"mask must be bool or integer, True on real tokens, not {mask.dtype}")
        checks.shape("mask", mask, x.shape[:-1], x)
        return mask.bool()

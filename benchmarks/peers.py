"""transformers' layers, given the weights of ours. The tests check that both compute the same."""

import torch
from torch import Tensor, nn
from transformers import DeepseekV4Config, Qwen3MoeConfig
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeForCausalLM, Qwen3MoeSparseMoeBlock

import mhc


class V4Connection(nn.Module):
    """DeepSeek-V4's connection around a branch, mixed as its decoder layer does: [B, T, n, dim] -> the same."""

    def __init__(self, ours: mhc.HyperConnection) -> None:
        super().__init__()
        config = DeepseekV4Config(hidden_size=ours.dim, hc_mult=ours.streams, rms_norm_eps=ours.norm_eps)
        self.connection, self.branch = DeepseekV4HyperConnection(config), ours.branch
        self.connection.load_state_dict({"fn": ours.weight, "base": ours.bias, "scale": ours.scale})

    def forward(self, x: Tensor) -> Tensor:
        post, comb, h = self.connection(x)
        y = self.branch(h)
        return post.to(x.dtype)[..., None] * y[..., None, :] + comb.to(x.dtype).mT @ x


def qwen3_moe(ours: mhc.MoE, implementation: str) -> Qwen3MoeSparseMoeBlock:
    config = Qwen3MoeConfig(
        hidden_size=ours.dim,
        moe_intermediate_size=ours.experts.hidden_dim,
        num_experts=ours.router.num_experts,
        num_experts_per_tok=ours.router.top_k,
        norm_topk_prob=True,
        experts_implementation=implementation,
    )
    block = Qwen3MoeSparseMoeBlock(config)
    weights = {"gate.weight": ours.router.weight, "experts.gate_up_proj": ours.experts.gate_up}
    block.load_state_dict(weights | {"experts.down_proj": ours.experts.down})
    return block


def qwen3_moe_model(
    vocab_size: int, dim: int, layers: int, heads: int, num_experts: int, top_k: int, hidden_dim: int
) -> Qwen3MoeForCausalLM:
    """The stock model in the shape of `mhc.models.Transformer` with these keywords."""
    config = Qwen3MoeConfig(
        vocab_size=vocab_size,
        hidden_size=dim,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        head_dim=dim // heads,
        moe_intermediate_size=hidden_dim,
        num_experts=num_experts,
        num_experts_per_tok=top_k,
        norm_topk_prob=True,
        use_cache=False,
        experts_implementation="grouped_mm",
    )
    return Qwen3MoeForCausalLM(config)


@torch.no_grad()
def randomised(connection: mhc.HyperConnection) -> mhc.HyperConnection:
    """Give a connection asymmetric weights, as training would."""
    connection.weight.normal_(std=connection.weight.shape[1] ** -0.5)
    connection.bias.normal_()
    connection.scale.uniform_(0.5, 1.5)
    return connection

"""Adapters on a stock model's experts, against transformers' own forward on the weights `W + sBA`."""

import copy

import pytest
import torch
from transformers import GptOssConfig, Qwen3MoeConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from mhc import ops
from mhc.integrations.transformers.experts import register
from tests.compare import assert_near, forward_backward
from tests.experts import adapter_inputs, expert_inputs

FAMILIES = {
    "fused": lambda: Qwen3MoeExperts(Qwen3MoeConfig(hidden_size=12, moe_intermediate_size=5, num_experts=5)),
    "in steps": lambda: GptOssExperts(GptOssConfig(hidden_size=12, intermediate_size=5, num_local_experts=5)),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_fp32_adapters_on_frozen_bf16_experts(family):
    register()
    experts = FAMILIES[family]().requires_grad_(False).bfloat16()
    for weight in experts.parameters():
        weight.normal_(std=0.3)
    stock, factors = copy.deepcopy(experts).float(), [factor.requires_grad_() for factor in adapter_inputs(12, 5, 2)]
    experts.config._experts_implementation, stock.config._experts_implementation = "mhc", "eager"
    experts.mhc_lora = lambda: (ops.LoRA(*factors[:2], 2), ops.LoRA(*factors[2:], 2))

    def merged(*inputs):
        deltas = {"gate_up_proj": 2 * factors[1] @ factors[0], "down_proj": 2 * factors[3] @ factors[2]}
        weights = {name: getattr(stock, name) + (d.mT if stock.is_transposed else d) for name, d in deltas.items()}
        return torch.func.functional_call(stock, weights, inputs)

    inputs = expert_inputs(9, 12, 5, torch.float32)[:3]
    assert_near(*(forward_backward(function, *inputs, parameters=factors) for function in (experts, merged)))

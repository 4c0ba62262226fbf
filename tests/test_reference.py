"""mhc.reference, which every back end is held to, is itself held to transformers' layers and to NumPy."""

import ast
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import DeepseekV3Config, DeepseekV4Config
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as v3
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

import mhc
from benchmarks import peers
from mhc import reference
from tests.compare import assert_near, forward_backward
from tests.reference import quantize


def same(formula, layer, x, parameters):
    assert_near(*(forward_backward(f, x, parameters=parameters) for f in (formula, layer)))


def test_it_imports_only_torch():
    nodes = list(ast.walk(ast.parse(Path(reference.__file__).read_text(encoding="utf-8"))))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {name.split(".")[0] for name in names} - sys.stdlib_module_names == {"torch"}


def test_connection():
    theirs = peers.V4Connection(peers.randomised(mhc.HyperConnection(7, torch.sin, streams=3)))
    parameters = theirs.connection.fn, theirs.connection.base, theirs.connection.scale
    same(lambda x: reference.connection(x, torch.sin, *parameters), theirs, torch.randn(2, 5, 3, 7), parameters)


def test_learned_reduce():
    theirs = v4.DeepseekV4HyperHead(DeepseekV4Config(hidden_size=7, hc_mult=3))
    parameters = [torch.nn.init.normal_(weight, std=0.5) for weight in theirs.parameters()]
    same(lambda x: reference.learned_reduce(x, *parameters), theirs, torch.randn(2, 5, 3, 7), parameters)


def test_qwen3_moe():
    theirs = peers.qwen3_moe(mhc.MoE(16, 8, 6, 2), "eager")
    gate, *experts = theirs.gate.weight, theirs.experts.gate_up_proj, theirs.experts.down_proj
    torch.nn.init.normal_(gate, std=0.3)
    same(lambda x: reference.moe(x, gate, torch.zeros(6), *experts, 2), theirs, torch.randn(2, 9, 16), [gate, *experts])


def test_deepseek_v3_moe_with_groups_a_bias_and_a_shared_expert():
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "n_routed_experts": 12, "num_experts_per_tok": 3}
    theirs = v3.DeepseekV3MoE(DeepseekV3Config(**sizes, n_group=4, topk_group=2, experts_implementation="eager"))
    for tensor in theirs.state_dict().values():
        tensor.normal_(std=0.3)
    router, shared = (theirs.gate.weight, theirs.gate.e_score_correction_bias), theirs.shared_experts

    def formula(x):
        both = torch.cat([shared.gate_proj.weight, shared.up_proj.weight]), shared.down_proj.weight
        experts = theirs.experts.gate_up_proj, theirs.experts.down_proj
        return reference.moe(x, *router, *experts, 3, both, score="sigmoid", routed_scale=2.5, groups=4, keep=2)

    same(formula, theirs, torch.randn(2, 9, 16), list(theirs.parameters()))


@pytest.mark.parametrize("quant", ["int8", "fp8"])
def test_quantised_linear(quant):
    def matmul(left, right):
        (a, a_scales), (b, b_scales) = (quantize(part.detach().numpy(), quant) for part in (left, right))
        return torch.from_numpy(a.astype(np.float64) @ b.T * a_scales[:, None] * b_scales)

    a, w, dy = torch.randn(5, 9, requires_grad=True), torch.randn(7, 9, requires_grad=True), torch.randn(5, 7)
    y = reference.linear(a, w, quant)
    assert_near([y, *torch.autograd.grad(y, [a, w], dy)], [matmul(a, w), matmul(dy, w.T), dy.T @ a], 1e-6)


@pytest.mark.parametrize("drop_by", ["position", "score"])
def test_the_router_drops_as_the_reference_does(drop_by):
    routing = mhc.nn.Router(8, 4, 2, capacity_factor=0.5, drop_by=drop_by)(torch.randn(20, 8))
    priority = routing.weights if drop_by == "score" else None
    assert torch.equal(routing.expert_idx, reference.drop_overflow(routing.chosen, 4, 5, priority))


@pytest.mark.parametrize("option", ["score", "quant", "expert_quant"])
def test_an_unknown_option_of_the_experts_is_an_error(option):
    moe = mhc.MoE(8, 4, 4, 2)
    with pytest.raises(ValueError, match=f"^{option} must be one of .*'other'"):
        reference.moe(
            torch.randn(3, 8), moe.router.weight, moe.router.bias, *moe.experts.parameters(), 2, **{option: "other"}
        )


def test_an_unknown_kind_is_an_error():
    with pytest.raises(ValueError, match=r"kind must be one of mhc, .*'mHC'"):
        reference.connection(torch.randn(3, 4, 8), torch.sin, *mhc.HyperConnection(8).parameters(), kind="mHC")

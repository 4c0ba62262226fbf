import pytest
import torch
from transformers import DeepseekV3Config, DeepseekV4Config
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as v3
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

import mhc
from benchmarks.peers import V4Connection, qwen3_moe, randomised
from tests.compare import assert_near, forward_backward


@pytest.mark.parametrize(("tokens", "n", "dim"), [(32, 4, 64), (7, 3, 37), (1, 2, 5), (9, 16, 3)])
def test_connection(on_cpu, tokens, n, dim):
    ours = randomised(mhc.HyperConnection(dim, torch.nn.Linear(dim, dim), streams=n))
    theirs, x = V4Connection(ours), torch.randn(3, tokens, n, dim)
    assert_near(*(forward_backward(layer, x, parameters=layer.parameters()) for layer in (ours, theirs)))


@pytest.mark.parametrize(
    ("tokens", "dim", "hidden", "experts", "k"), [(32, 64, 32, 8, 2), (7, 37, 11, 5, 3), (1, 3, 1, 9, 2)]
)
def test_moe(on_cpu, tokens, dim, hidden, experts, k):
    ours = mhc.MoE(dim, hidden, experts, k)
    torch.nn.init.normal_(ours.router.weight, std=dim**-0.5)
    theirs, x = qwen3_moe(ours, "eager"), torch.randn(3, tokens, dim)
    same_order = [theirs.gate.weight, theirs.experts.gate_up_proj, theirs.experts.down_proj]
    assert_near(
        forward_backward(ours, x, parameters=ours.parameters()), forward_backward(theirs, x, parameters=same_order)
    )


def test_learned_head():
    ours, theirs = (
        mhc.ReduceStreams(7, 3, learned=True),
        v4.DeepseekV4HyperHead(DeepseekV4Config(hidden_size=7, hc_mult=3)),
    )
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        other.data.copy_(mine.data.normal_(std=0.5))
    x = torch.randn(2, 5, 3, 7)
    assert_near(*(forward_backward(layer, x, parameters=layer.parameters()) for layer in (ours, theirs)))


def assert_routes_alike(ours, theirs, ids=None):
    """Each token's weight on each expert, and its gradients."""
    theirs.weight.data.copy_(ours.weight.data.normal_(std=0.3))
    if ids is None:
        theirs.e_score_correction_bias.copy_(ours.bias.normal_(std=0.2))
    else:
        theirs.tid2eid.copy_(ours.table)

    def dense(weights, expert_idx):
        return torch.zeros(len(weights), ours.num_experts).scatter(1, expert_idx, weights)

    def mine(x):
        routing = ours(x, token_ids=ids)
        return dense(routing.weights, routing.expert_idx)

    def other(x):
        return dense(*theirs(x, *([] if ids is None else [ids]))[1:])

    x = torch.randn(3, 20, 16)
    assert_near(
        forward_backward(mine, x, parameters=[ours.weight]), forward_backward(other, x, parameters=[theirs.weight])
    )


SIZES = {"hidden_size": 16, "n_routed_experts": 12, "num_experts_per_tok": 3, "routed_scaling_factor": 2.5}


@pytest.mark.parametrize("renormalize", [True, False])
def test_v3_router(renormalize):
    theirs = v3.DeepseekV3TopkRouter(DeepseekV3Config(**SIZES, n_group=4, topk_group=2, norm_topk_prob=renormalize))
    select = mhc.nn.GroupLimited(groups=4, keep=2)
    ours = mhc.nn.Router(16, 12, 3, score="sigmoid", select=select, renormalize=renormalize, routed_scale=2.5)
    assert_routes_alike(ours, theirs)


def test_v4_router():
    ours = mhc.nn.Router(16, 12, 3, score="sqrt-softplus", routed_scale=2.5)
    assert_routes_alike(ours, v4.DeepseekV4TopKRouter(DeepseekV4Config(**SIZES)))


def test_v4_hash_router():
    ours = mhc.nn.Router(16, 12, 3, score="sqrt-softplus", routed_scale=2.5, select={"name": "hash", "vocab_size": 50})
    assert_routes_alike(
        ours, v4.DeepseekV4HashRouter(DeepseekV4Config(**SIZES, vocab_size=50)), torch.randint(50, (3, 20))
    )


def test_v4_block_with_clamping_and_a_shared_expert(on_cpu):
    ours = mhc.MoE(16, 8, 12, 3, score="sqrt-softplus", routed_scale=2.5, shared_experts=1, swiglu_limit=0.5)
    config = DeepseekV4Config(**SIZES, moe_intermediate_size=8, swiglu_limit=0.5, experts_implementation="eager")
    theirs = v4.DeepseekV4SparseMoeBlock(config, config.num_hidden_layers - 1)
    gate, up = ours.shared.gate_up.chunk(2)
    routed = {"experts.gate_up_proj": ours.experts.gate_up, "experts.down_proj": ours.experts.down}
    shared = {
        f"shared_experts.{name}_proj.weight": w for name, w in [("gate", gate), ("up", up), ("down", ours.shared.down)]
    }
    theirs.load_state_dict(
        {"gate.weight": ours.router.weight, "gate.e_score_correction_bias": ours.router.bias} | routed | shared
    )
    x = torch.randn(2, 9, 16)
    assert_near(forward_backward(ours, x), forward_backward(theirs, x))

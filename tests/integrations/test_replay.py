"""Recording and replaying the routing of stock families, of upcycled models and of our export."""

import copy
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import mhc
from mhc.data import load_tokenizer
from mhc.errors import UsageError
from mhc.formats.export import export_model
from mhc.integrations.transformers import upcycle_model
from tests.compare import assert_near
from tests.formats.samples import scrambled
from tests.integrations import survey, tiny


def random_ids(*shape, experts=4):
    return torch.rand(*shape, experts).argsort()[..., :2]


def qwen(router, x, ids):
    weights = (x @ router.weight.T).softmax(-1).gather(1, ids)
    return weights / weights.sum(-1, keepdim=True) if router.norm_topk_prob else weights


def deepseek_v2(router, x, ids):
    return (x @ router.weight.T).softmax(-1).gather(1, ids) * router.routed_scaling_factor


def normalised(score):
    def weigh(router, x, ids):
        weights = score(x @ router.weight.T).gather(1, ids)
        return weights / weights.sum(-1, keepdim=True) * router.routed_scaling_factor

    return weigh


GROUPS = {"n_group": 4, "topk_group": 2}
# Each family's small model, and its weights at given ids as its paper states them.
FAMILIES = {
    "qwen3_moe": (lambda: tiny.model("qwen3_moe", norm_topk_prob=True, num_hidden_layers=3, mlp_only_layers=[1]), qwen),
    "gpt_oss": (lambda: tiny.model("gpt_oss"), lambda r, x, ids: (x @ r.weight.T + r.bias).gather(1, ids).softmax(-1)),
    "deepseek_v2": (lambda: survey.model("deepseek_v2", **GROUPS, topk_method="group_limited_greedy"), deepseek_v2),
    "deepseek_v3": (lambda: survey.model("deepseek_v3", **GROUPS), normalised(torch.sigmoid)),
    "deepseek_v4": (lambda: tiny.model("deepseek_v4"), normalised(lambda z: torch.nn.functional.softplus(z).sqrt())),
}


def blocks_of(model):
    """By decoder layer."""
    return {index: layer.mlp for index, layer in enumerate(model.model.layers) if hasattr(layer.mlp, "experts")}


def forced(model, expert_idx, weigh):
    """A copy whose experts are handed these ids, by decoder layer, and the formula's weights."""
    model = copy.deepcopy(model)
    for index, block in blocks_of(model).items():
        router, ids = block.router if hasattr(block, "router") else block.gate, expert_idx[:, :, index].flatten(0, 1)
        block.experts.register_forward_pre_hook(lambda _, a, r=router, ids=ids: (a[0], ids, weigh(r, a[0], ids)))
    return model


def assert_same(got, want):
    assert got[1].keys() == want[1].keys()
    assert_near([got[0], *got[1].values()], [want[0], *want[1].values()], 2e-4)


def after_the_block(model, expert_idx, call=None):
    with mhc.replay_routing(model, expert_idx):
        out = (model if call is None else call)(tiny.tokens(), labels=tiny.tokens(), use_cache=False)
    model.zero_grad()
    out.loss.backward()
    return out.logits, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stock_family_weighs_the_replayed_experts_by_its_live_scores(family):
    model = FAMILIES[family][0]().train()
    ids = random_ids(2, 10, len(model.model.layers))
    want = tiny.logits_and_gradients(forced(model, ids, FAMILIES[family][1]))
    assert_same(after_the_block(model, ids), want)
    for reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_same(after_the_block(model, ids), want)


def test_a_compiled_stock_model():
    torch.compiler.reset()
    model, ids = tiny.model("olmoe", num_hidden_layers=1).train(), random_ids(2, 10, 1)
    model.set_experts_implementation("mhc")
    want = tiny.logits_and_gradients(forced(model, ids, qwen))
    call = torch.compile(model, backend="aot_eager", fullgraph=True)
    with mhc.record_routing(call) as routing:
        assert_same(after_the_block(model, ids, call), want)
    assert torch.equal(routing.expert_idx, ids)


def test_a_stock_generation_records_what_its_experts_got_and_replays_it():
    model, seen, prompt = tiny.model("mixtral"), [], tiny.tokens(1, 4)
    blocks_of(model)[1].experts.register_forward_pre_hook(lambda _, args: seen.append(args[1]))
    with mhc.record_routing(model) as routing:
        text = model.generate(prompt, max_new_tokens=4, do_sample=False)
    assert routing.expert_idx.shape == (1, text.shape[1] - 1, 2, 2)
    assert torch.equal(routing.expert_idx[0, :, 1], torch.cat(seen))

    ids = random_ids(7, 2)
    with mhc.replay_routing(model, ids.numpy()):
        out = model.generate(
            prompt, max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        assert_near(torch.cat(out.logits), model(out.sequences).logits[0, 3:-1])
    assert torch.equal(seen[-1][:7], ids[:, 1])


def test_an_upcycled_layer_among_stock_ones():
    model = tiny.model("qwen3_moe", mlp_only_layers=[0]).train()
    upcycle_model(model, 4, 2, layers=[0])
    torch.nn.init.normal_(model.model.layers[0].mlp.experts.down, std=0.3)
    ids, twin = random_ids(2, 10, 2), copy.deepcopy(model)
    ours, stock = (layer.mlp for layer in twin.model.layers)
    ours.router.register_forward_pre_hook(lambda _, a, k: (a, k | {"expert_idx": ids[:, :, 0]}), with_kwargs=True)
    flat = ids[:, :, 1].flatten(0, 1)
    stock.experts.register_forward_pre_hook(lambda _, args: (args[0], flat, qwen(stock.gate, args[0], flat)))
    model.gradient_checkpointing_enable()
    assert_same(after_the_block(model, ids), tiny.logits_and_gradients(twin))


def assert_replays_as_ours(ours, folder):
    theirs = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    ids = random_ids(2, 10, ours.config["layers"], experts=ours.config["num_experts"])
    with mhc.record_routing(ours) as want, mhc.record_routing(theirs) as got:
        usual, _ = ours(tiny.tokens()), theirs(tiny.tokens())
    assert torch.equal(got.expert_idx, want.expert_idx)
    with mhc.replay_routing(ours, ids):
        logits = ours(tiny.tokens())
    assert not torch.equal(logits, usual)
    torch.nn.functional.cross_entropy(logits[:, :-1].mT, tiny.tokens()[:, 1:]).backward()
    got, grads = after_the_block(theirs, ids)
    assert_near(got, logits)
    routers = [weight.grad for name, weight in ours.named_parameters() if name.endswith("router.weight")]
    assert_near([grad for name, grad in grads.items() if name.endswith("gate.weight")], routers, 1e-3)


def test_our_export(tmp_path):
    ours = scrambled(layers=3, dense_layers=1, hash_layers=1, select={"name": "groups", "groups": 2, "keep": 1})
    export_model(ours, load_tokenizer("bytes"), tmp_path, format="transformers", seq_len=64)
    assert_replays_as_ours(ours, tmp_path)


def test_a_released_export():
    folder = Path(__file__).parents[1] / "fixtures/v2/transformers"
    assert_replays_as_ours(mhc.load_model(folder), folder)


def test_a_family_that_picks_in_another_way_is_refused():
    model = survey.model("phimoe")
    with pytest.raises(UsageError, match="does not pick its experts in one top-k"), mhc.record_routing(model):
        model(survey.tokens())

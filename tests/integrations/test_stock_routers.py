"""Each family is balanced in its own way, or refused."""

import functools

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from mhc.errors import UsageError
from mhc.integrations.transformers import upcycle_model
from mhc.integrations.transformers.stock_routers import StockRouters
from tests.integrations import stock_jobs, survey, tiny
from tests.integrations.stock_jobs import biases, step
from tests.parallel.launcher import launch

IDS = survey.tokens()
MASK = torch.tensor([[1] * 12, [1] * 5 + [0] * 7])
# Their classes have no bias and no loss, and their default configs declare none.
REFUSED = {"aria_text", "cohere2_moe", "deepseek_v2", "gemma4", "gemma4_text", "hunyuan_v1_moe"}


def expert_loads(model, ids):
    """For each bias, the slots that the experts beside it are given."""
    loads, hooks = {}, []
    for name in biases(model):
        block = name
        while not hasattr(model.get_submodule(block := block.rpartition(".")[0]), "experts"):
            pass

        def count(_, args, name=name):
            loads[name] = args[1][args[2] != 0].bincount(minlength=survey.EXPERTS)[: survey.EXPERTS]

        hooks.append(model.get_submodule(block).experts.register_forward_pre_hook(count))
    with torch.no_grad():
        model(ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    return loads


@pytest.mark.parametrize(
    "family",
    survey.cases("dbrx", "deepseek_v2", "deepseek_v3", "deepseek_v4", "jetmoe", "llama", "longcat_flash", "minimax_m2"),
)
def test_every_family(family):
    model = survey.model(family)
    if family in REFUSED:
        with pytest.raises(UsageError, match=rf"\({family}\).*router_aux_loss_coef"):
            StockRouters(model)
        model.config.get_text_config().router_aux_loss_coef = 0.01
    routers = StockRouters(model)
    sparse = any("experts" in name or "router_gate" in name for name, _ in model.named_parameters())
    assert bool(routers) == (sparse or family in ("granitemoe", "jetmoe"))
    assert routers.moves_bias == bool(biases(model))
    if not routers:
        assert (routers.forward_kwargs, routers.loss(None)) == ({}, None)
        return
    assert routers.weight or routers.moves_bias

    before, loads = {name: bias.clone() for name, bias in biases(model).items()}, expert_loads(model, IDS)
    with routers.recording():
        output = model(IDS, labels=IDS, use_cache=False, **routers.forward_kwargs)
    loss, added = routers.loss(output), output.loss - model(IDS, labels=IDS, use_cache=False).loss
    if routers.forward_kwargs:
        assert_close(loss, added, atol=2e-6, rtol=1e-4)
    else:  # Then the class has no loss that we could have missed.
        assert_close(model(IDS, labels=IDS, use_cache=False, output_router_logits=True).loss, output.loss)
    if routers.weight:
        loss.backward()
        assert any(p.grad is not None and p.grad.any() for p in model.parameters())

    routers.update()
    for name, bias in biases(model).items():
        wanted = 1e-3 * (loads[name].double().mean() - loads[name]).sign().float()
        if spare := bias.numel() - survey.EXPERTS:
            wanted = torch.cat([wanted - wanted.mean(), torch.zeros(spare)])
        assert wanted.any()
        assert_close((bias - before[name]).flatten(), wanted, atol=1e-7, rtol=0)
        bias.data.view(-1)[3] = 100  # It is a selection bias: every token now takes that expert.
    assert all(load[3] == IDS.numel() for load in expert_loads(model, IDS).values())


def test_the_bias_evens_the_load():
    model, ids = survey.model("deepseek_v3"), survey.tokens(8, 32)
    routers = StockRouters(model, bias_rate=5e-3)

    def imbalance():
        return max(load.max() / load.float().mean() for load in expert_loads(model, ids).values())

    assert imbalance() > 1.5
    with torch.no_grad():
        for _ in range(60):
            with routers.recording():
                model(ids)
            routers.update()
    assert imbalance() < 1.25


@pytest.mark.parametrize("family", ["deepseek_v3", "ernie4_5_moe"])
def test_micro_batches_padding_recomputation_and_skipped_steps(family):
    """Only real tokens of the step count, once each. One micro-batch is recomputed, so counting that would show."""
    whole = survey.model(family).train()
    step(whole, StockRouters(whole), [IDS[:1], IDS[1:, :5]])

    model = survey.model(family).train()
    routers = StockRouters(model)
    with routers.recording():
        model(IDS.flip(1)[:, :3].repeat(9, 1))
    routers.discard()
    model(torch.full((4, 12), 5))  # Such as a validation batch.
    with routers.recording():
        model(IDS[:1])
    model.gradient_checkpointing_enable()
    with routers.recording(MASK[1:]):
        output = model(IDS[1:], attention_mask=MASK[1:], use_cache=False)
    output.logits.sum().backward()
    routers.update()
    assert_close(biases(model), biases(whole), rtol=0, atol=0)
    routers.update()
    assert_close(biases(model), biases(whole), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "key"), [("deepseek_v2", "aux_loss_alpha"), ("llama4_text", "router_aux_loss_coef")]
)
def test_a_loss_that_only_the_config_declares(family, key):
    model = survey.model(family, **{key: 0.25})
    routers = StockRouters(model)
    with routers.recording(MASK):
        output = model(IDS, attention_mask=MASK, output_router_logits=True)
    wanted = 0
    for logits in output.router_logits:
        probabilities = logits.view(24, -1)[MASK.flatten() == 1].double().softmax(-1)
        chosen = probabilities.topk(model.config.num_experts_per_tok).indices.flatten()
        wanted += 8 * (chosen.bincount(minlength=8) / len(chosen) * probabilities.mean(0)).sum()
    assert_close(routers.loss(output), 0.25 * wanted.float())


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ["deepseek_v3", "llama4_text", "mixtral"])
def test_recomputed_blocks_give_the_same_gradients_and_biases(family, compiled):
    def run(model):
        routers = StockRouters(model.train())
        for seed in range(3):
            with routers.recording():
                output = model(survey.tokens(seed=seed), use_cache=False, **routers.forward_kwargs)
            balance = routers.loss(output)
            (output.logits.square().mean() + (0 if balance is None else 100 * balance)).backward()
            routers.update()
        return {name: p.grad for name, p in model.named_parameters()}, biases(model)

    model = survey.model(family, num_hidden_layers=2)
    for layer in model.model.layers:
        forward = torch.compile(layer.forward, backend="aot_eager") if compiled else layer.forward
        layer.forward = functools.partial(checkpoint, forward, use_reentrant=False)
    assert_close(run(model), run(survey.model(family, num_hidden_layers=2)), atol=1e-5, rtol=1e-4)


def test_a_declared_zero_trains_without_balancing():
    routers = StockRouters(survey.model("deepseek_v2", router_aux_loss_coef=0.0))
    assert (routers.forward_kwargs, routers.loss(None)) == ({}, None)


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_reentrant_checkpointing_cannot_drop_the_loss_s_gradient(family):
    model = survey.model(family).train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    routers = StockRouters(model)
    with routers.recording():
        output = model(IDS, use_cache=False, **routers.forward_kwargs)
    with pytest.raises(UsageError, match="use_reentrant=False"):
        routers.loss(output)


def test_hash_layers_and_our_own_need_nothing():
    assert not StockRouters(tiny.model("deepseek_v4", mlp_layer_types=["hash_moe"] * 2))
    assert not StockRouters(upcycle_model(tiny.model("mixtral"), 4, 2))
    assert StockRouters(upcycle_model(tiny.model("mixtral"), 4, 2, layers=[0])).weight == 0.001


def test_experts_whose_routers_are_not_declared_are_refused(monkeypatch):
    model = tiny.model("mixtral")
    monkeypatch.setattr(type(model.model).__mro__[1], "_can_record_outputs", {})
    with pytest.raises(UsageError, match=r"\(mixtral\).*does not declare its routers"):
        StockRouters(model)


def test_a_bias_that_a_cast_has_narrowed_still_moves():
    model = survey.model("deepseek_v3").bfloat16()
    for bias in biases(model).values():
        bias.fill_(4)  # bf16 has no value between 3.99 and 4.01 but this one.
    step(model, StockRouters(model), [IDS])
    assert all(((bias - 4).abs().max() - 1e-3).abs() < 1e-6 for bias in biases(model).values())


@pytest.mark.parametrize(
    ("family", "saved"), [("deepseek_v3", []), ("deepseek_v3", ["gate"]), ("minimax_m2", ["gate"])]
)
def test_under_peft_only_a_bias_that_the_adapter_holds_moves(tmp_path, family, saved):
    model = get_peft_model(survey.model(family), LoraConfig(target_modules=["o_proj"], modules_to_save=saved))
    routers = StockRouters(model, bias_rate=0.5)
    with routers.recording():
        model(IDS)
    routers.update()
    assert any(bias.any() for bias in biases(model).values()) == (family == "deepseek_v3" and bool(saved))
    model.save_pretrained(tmp_path)
    assert_close(PeftModel.from_pretrained(survey.model(family), tmp_path)(IDS).logits, model(IDS).logits)


@pytest.mark.slow
def test_two_ranks_move_the_biases_as_one_process_does(tmp_path):
    ranks = launch(2, {"buffer": stock_jobs.buffer, "sharded": stock_jobs.sharded_parameter}, tmp_path)
    for job, family in (("buffer", "deepseek_v3"), ("sharded", "ernie4_5_moe")):
        model = survey.model(family)
        step(model, StockRouters(model), [IDS])
        assert_close(ranks[job], [biases(model)] * 2, rtol=0, atol=0)

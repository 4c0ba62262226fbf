"""Patched, upcycled and exported models under TRL, whose trainers build their loss from the backbone's output."""

import copy
from functools import partial

import pytest
import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import mhc
from mhc.data import load_tokenizer
from mhc.formats.export import export_model
from mhc.integrations.transformers import BalanceCallback, patch_model
from tests.compare import assert_near
from tests.formats.samples import scrambled
from tests.integrations import tiny
from tests.integrations.balance import ONE_SGD_STEP, balance_gradient, flat, gradient_added, moes, upcycled

STEP = ONE_SGD_STEP | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(tiny.VOCAB)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def texts(first):
    """Four of unequal lengths."""
    return ["".join(f" w{i}" for i in row[first : first + 2 + n]) for n, row in enumerate(tiny.tokens(4, 20).tolist())]


def run(kind, model, arguments, data, **options):
    data, callbacks = Dataset.from_dict(data), [BalanceCallback()]
    kind(
        model, args=arguments, train_dataset=data, processing_class=tokenizer(), callbacks=callbacks, **options
    ).train()


def sft(folder, model):
    run(trl.SFTTrainer, model, trl.SFTConfig(folder, **STEP), {"text": texts(0)})


def dpo(folder, model):
    data = {"prompt": texts(0), "chosen": texts(6), "rejected": texts(12)}
    run(trl.DPOTrainer, model, trl.DPOConfig(folder, **STEP), data, ref_model=copy.deepcopy(model))


def grpo(folder, model):
    def reward(completions, **_):
        return [float(sum(map(ord, text)) % 7) for text in completions]

    arguments = trl.GRPOConfig(folder, num_generations=2, max_completion_length=4, **STEP)
    run(trl.GRPOTrainer, model, arguments, {"prompt": texts(0)}, reward_funcs=reward)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


make = partial(upcycled, vocab_size=tiny.VOCAB + 2)


@pytest.mark.parametrize(
    ("train", "family"),
    [(sft, "llama"), slow(sft, "qwen3_moe"), slow(dpo, "llama"), slow(grpo, "llama")],
)
def test_the_balance_loss_reaches_the_routers_once(tmp_path, train, family):
    def train_and_check(model):
        train(str(tmp_path), patch_model(model))
        assert moes(model)[0].router.bias.abs().max().item() == pytest.approx(1e-3)

    got, batches = gradient_added(train_and_check, partial(make, family=family))
    assert len(batches) == 2
    assert_near(got, balance_gradient(make(1.0, family), batches, [1 / 2] * 2), 1e-3)


def test_an_upcycled_moe_does_not_get_its_familys_loss_as_well(tmp_path):
    models = [make(1.0, "qwen3_moe", router_aux_loss_coef=weight) for weight in (0.0, 1.0)]
    for model in models:
        sft(str(tmp_path), model)
    assert_near(*(flat(model.parameters()) for model in models), 1e-6)


def stock(weight, family="qwen3_moe"):
    return tiny.disturb(tiny.model(family, router_aux_loss_coef=weight, vocab_size=tiny.VOCAB + 2))


@pytest.mark.parametrize("train", [slow(sft), slow(dpo), grpo])
@pytest.mark.parametrize("source", ["stock", slow("export")])
def test_a_loss_that_trl_adds_is_not_added_again(tmp_path, train, source):
    def exported(weight):
        return AutoModelForCausalLM.from_pretrained(
            tmp_path / "export", trust_remote_code=True, router_aux_loss_coef=weight
        )

    if source == "export":
        export_model(scrambled(), load_tokenizer("bytes"), tmp_path / "export", format="transformers", seq_len=64)
    build = stock if source == "stock" else exported
    mhc.backends.clear_used()
    got, batches = gradient_added(lambda model: train(str(tmp_path), patch_model(model)), build)
    assert "grouped_mm" in mhc.backends.used()
    assert len(batches) == 2

    model, want = build(1.0), 0
    for ids, mask in batches:
        logits = model(ids, attention_mask=mask, output_router_logits=True).router_logits
        want = want + load_balancing_loss_func(logits, 4, 2, mask) / 2
    assert_near(got, flat(torch.autograd.grad(want, list(model.parameters()), materialize_grads=True)), 1e-3)


@pytest.mark.parametrize("train", [slow(sft), dpo, slow(grpo)])
def test_a_patched_deepseek_v4_takes_the_stock_step_and_moves_its_biases(tmp_path, train):
    start, plain, patched = (stock(0.01, "deepseek_v4") for _ in range(3))
    train(str(tmp_path), plain)
    mhc.backends.clear_used()
    train(str(tmp_path), patch_model(patched))
    assert {"grouped_mm", "write_streams"} <= mhc.backends.used().keys()
    assert_near(*(flat(model.parameters()) - flat(start.parameters()) for model in (patched, plain)), 1e-3)
    biases = [model.model.layers[1].mlp.gate.e_score_correction_bias for model in (patched, plain)]
    assert torch.equal(*biases)
    assert biases[0].abs().max().item() == pytest.approx(1e-3)

"""`BalanceCallback` under TRL, whose trainers build their loss from the backbone's output."""

from functools import partial

import pytest
import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mhc.integrations.transformers import BalanceCallback
from tests.compare import assert_near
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
    run(trl.DPOTrainer, model, trl.DPOConfig(folder, **STEP), data, ref_model=make(0.0))


def grpo(folder, model):
    def reward(completions, **_):
        return [float(sum(map(ord, text)) % 7) for text in completions]

    arguments = trl.GRPOConfig(folder, num_generations=2, max_completion_length=4, **STEP)
    run(trl.GRPOTrainer, model, arguments, {"prompt": texts(0)}, reward_funcs=reward)


make = partial(upcycled, vocab_size=tiny.VOCAB + 2)


@pytest.mark.parametrize(
    ("train", "family"),
    [(sft, "llama"), (sft, "qwen3_moe"), (dpo, "llama"), (grpo, "llama")],
)
def test_the_balance_loss_reaches_the_routers_once(tmp_path, train, family):
    def train_and_check(model):
        train(str(tmp_path), model)
        assert moes(model)[0].router.bias.abs().max().item() == pytest.approx(1e-3)

    got, batches = gradient_added(train_and_check, partial(make, family=family))
    assert len(batches) == 2
    assert_near(got, balance_gradient(make(1.0, family), batches, [1 / 2] * 2), 1e-3)


def test_an_upcycled_moe_does_not_get_its_familys_loss_as_well(tmp_path):
    models = [make(1.0, "qwen3_moe", router_aux_loss_coef=weight) for weight in (0.0, 1.0)]
    for model in models:
        sft(str(tmp_path), model)
    assert_near(*(flat(model.parameters()) for model in models), 1e-6)


def test_a_stock_loss_that_trl_adds_is_not_added_again(tmp_path):
    def stock(weight):
        return tiny.model("qwen3_moe", router_aux_loss_coef=weight, vocab_size=tiny.VOCAB + 2)

    got, batches = gradient_added(partial(sft, str(tmp_path)), stock)
    model = stock(1.0)
    want = sum(model(ids, attention_mask=mask, output_router_logits=True).aux_loss for ids, mask in batches) / 2
    assert_near(got, flat(torch.autograd.grad(want, list(model.parameters()), materialize_grads=True)), 1e-3)

"""`BalanceCallback` under transformers' Trainer, with the loss computed in every way that it allows."""

import copy
from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import mhc
from mhc.data import load_tokenizer
from mhc.errors import UsageError
from mhc.formats.export import export_model
from mhc.integrations.transformers import BalanceCallback
from tests.compare import assert_near
from tests.formats.samples import scrambled
from tests.integrations import tiny
from tests.integrations.balance import ONE_SGD_STEP, balance_gradient, flat, gradient_added, moes, upcycled

IDS, MASK = tiny.tokens(8), (torch.arange(10) < 7).long().expand(8, -1)
LABELS = IDS.masked_fill(MASK == 0, -100)
ROWS = [
    {"input_ids": ids, "attention_mask": mask, "labels": labels}
    for ids, mask, labels in zip(IDS, MASK, LABELS, strict=True)
]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


@pytest.fixture
def train(tmp_path):
    def train(model, batch=2, accumulation=4, loss=None, scaler=None, data=ROWS, callback=BalanceCallback, **options):
        sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
        arguments = TrainingArguments(tmp_path, **ONE_SGD_STEP | sizes | options)
        trainer = Trainer(model, arguments, train_dataset=data, callbacks=[callback()])
        if loss is not None:
            trainer.compute_loss = lambda model, inputs, num_items_in_batch: loss(model, **inputs)
        trainer.accelerator.scaler = scaler  # As `fp16=True` sets it on a GPU.
        return trainer.train()

    return train


def cross_entropy(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def from_logits(model, labels, **inputs):
    return cross_entropy(model(**inputs).logits, labels)


def ignoring_the_models_loss(model, **inputs):
    return cross_entropy(model(**inputs).logits, inputs["labels"])


def from_the_backbone(model, labels, **inputs):
    return cross_entropy(model.lm_head(model.model(**inputs).last_hidden_state), labels)


def adding_it_too(model, **inputs):
    return from_logits(model, **inputs) + mhc.aux_loss(model) / 4


def only_logging_it(model, **inputs):
    loss = from_logits(model, **inputs)
    assert mhc.aux_loss(model).item() >= 0
    return loss


def with_passes_that_train_nothing(model, **inputs):
    model.generate(inputs["input_ids"][:, :3], max_new_tokens=2)
    loss = from_logits(model, **inputs)
    with torch.no_grad():
        frozen = model(**inputs).loss
    return loss + 0 * frozen


def twice(model, **inputs):
    return from_logits(model, **inputs) + from_logits(model, **inputs | {"input_ids": inputs["input_ids"].flip(1)})


def checkpointing(reentrant):
    return {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}


WAYS = {
    "the model's loss": {},
    "label smoothing": {"label_smoothing_factor": 0.1},
    "checkpointing": checkpointing(False) | {"loss": from_logits},
    "reentrant checkpointing": checkpointing(True),
    "a step cut short by the epoch's end": {"loss": from_logits, "accumulation": 6},
    **{
        loss.__name__: {"loss": loss}
        for loss in (
            ignoring_the_models_loss,
            from_the_backbone,
            adding_it_too,
            only_logging_it,
            with_passes_that_train_nothing,
            twice,
        )
    },
}


@pytest.mark.parametrize("way", WAYS)
def test_each_forwards_balance_loss_counts_once(train, way):
    got, batches = gradient_added(partial(train, **WAYS[way]))
    assert len(batches) == (8 if way == "twice" else 4)
    assert_near(got, balance_gradient(upcycled(1.0), batches, [1 / 4] * len(batches)), 1e-3)


@pytest.mark.parametrize("loss", [None, from_logits])
def test_it_follows_fp16s_loss_scale(train, loss):
    got, batches = gradient_added(lambda model: train(model, loss=loss, scaler=torch.amp.GradScaler("cpu", 512.0)))
    assert_near(got, balance_gradient(upcycled(1.0), batches, [1 / 4] * 4), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [None, ignoring_the_models_loss])
def test_it_counts_once_in_a_compiled_model(train, loss):
    torch.compiler.reset()
    got, batches = gradient_added(partial(train, loss=loss, torch_compile_backend="aot_eager"))
    assert_near(got, balance_gradient(upcycled(1.0), batches, [1 / 4] * 4), 1e-3)


def test_a_stream_that_ends_within_a_step_gives_weights_that_sum_to_1(train):
    got, batches = gradient_added(partial(train, loss=from_logits, accumulation=5, data=Stream()))
    assert_near(got, balance_gradient(upcycled(1.0), batches, [0.2, 0.2, 0.2, 0.4]), 1e-3)


@pytest.mark.parametrize("scope", ["sequence", "global"])
@pytest.mark.parametrize("loss", [None, from_logits, ignoring_the_models_loss])
def test_several_steps_and_epochs_equal_a_plain_loop(train, scope, loss):
    model, by_hand = upcycled(1.0, scope=scope), upcycled(1.0, scope=scope).train()
    start, batches = copy.deepcopy(model), []
    model.register_forward_pre_hook(lambda _, args, kwargs: batches.append(kwargs["input_ids"]), with_kwargs=True)
    result = train(model, accumulation=3, loss=loss, max_steps=3, learning_rate=0.1, **checkpointing(False))

    losses = []
    for step in (batches[:3], batches[3:4], batches[4:]):
        for ids in step:
            task = from_logits(by_hand, ids.masked_fill(MASK[:2] == 0, -100), input_ids=ids, attention_mask=MASK[:2])
            losses.append((task / (len(step) if loss is None else 1)) + mhc.aux_loss(by_hand) / len(step))
            losses[-1].backward()
        torch.optim.SGD(by_hand.parameters(), lr=0.1).step()
        by_hand.zero_grad()
        mhc.update_balance(by_hand)
    for name in ("weight", "bias"):
        got, want, first = (getattr(moes(net)[0].router, name) for net in (model, by_hand, start))
        assert (want - first).any()
        assert_near(got - first, want - first, 1e-3)
    assert_close(model.state_dict(), by_hand.state_dict(), atol=1e-4, rtol=0)
    if loss is None:
        assert result.training_loss == pytest.approx(sum(losses).item() / 3, rel=1e-4)


@pytest.mark.parametrize("counts_labels", [True, False])
def test_with_the_models_loss_a_micro_batch_weighs_as_it_does_there(train, counts_labels):
    def with_three_rows_at_a_time(model):
        model.accepts_loss_kwargs = counts_labels
        train(model, 3, 3)

    got, batches = gradient_added(with_three_rows_at_a_time)
    weights = [3 / 8, 3 / 8, 2 / 8] if counts_labels else [1 / 3] * 3
    assert_near(got, balance_gradient(upcycled(1.0), batches, weights), 1e-3)


def test_nothing_stays_on_the_model(train):
    model, fresh = upcycled(1.0), upcycled(0.0).train()
    train(model)
    fresh.load_state_dict(model.state_dict())
    assert_close(tiny.logits_and_gradients(model), tiny.logits_and_gradients(fresh))


def test_without_add_loss_only_the_biases_move(train):
    model, without = upcycled(1.0), upcycled(0.0)
    for each in (model, without):
        train(each, callback=partial(BalanceCallback, add_loss=False))
    assert moes(model)[0].router.bias.any()
    assert torch.equal(flat(model.parameters()), flat(without.parameters()))


def test_a_step_that_overflows_moves_no_bias_and_its_load_is_forgotten(train):
    model = upcycled(1.0)
    train(model, scaler=torch.amp.GradScaler("cpu", float("inf")))
    mhc.update_balance(model)
    assert not moes(model)[0].router.bias.any()


def test_a_global_loss_that_would_be_dropped_is_refused(train):
    with pytest.raises(UsageError, match=r"add mhc\.aux_loss"):
        train(upcycled(1.0, scope="global"), loss=from_the_backbone)


def test_a_model_with_no_router_is_refused(train):
    with pytest.raises(UsageError, match="upcycle_model"):
        train(tiny.model("llama"))


@pytest.mark.parametrize("loss", [None, from_logits, ignoring_the_models_loss])
@pytest.mark.parametrize("family", ["qwen3_moe", "our export"])
def test_a_stock_familys_own_loss_counts_once(train, tmp_path, monkeypatch, family, loss):
    def stock(weight):
        if family == "our export":
            return AutoModelForCausalLM.from_pretrained(
                tmp_path / "export", trust_remote_code=True, router_aux_loss_coef=weight
            )
        return tiny.model(family, router_aux_loss_coef=weight)

    if family == "our export":
        monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
        monkeypatch.syspath_prepend(tmp_path / "modules")
        export_model(scrambled(), load_tokenizer("bytes"), tmp_path / "export", format="transformers", seq_len=64)

    got, batches = gradient_added(partial(train, loss=loss), stock)
    model = stock(1.0)
    want = sum(model(ids, attention_mask=mask, output_router_logits=True).aux_loss for ids, mask in batches) / 4
    assert_near(got, flat(torch.autograd.grad(want, list(model.parameters()), materialize_grads=True)), 1e-3)


def test_a_stock_familys_bias_moves_against_its_load(train):
    model, chosen = tiny.model("deepseek_v4"), []
    gate = model.model.layers[1].mlp.gate
    with gate.register_forward_hook(lambda module, args, out: chosen.append(out[-1])):
        model(IDS, attention_mask=MASK)
    load = chosen[0][MASK.flatten().bool()].flatten().bincount(minlength=4)
    train(model, **checkpointing(False))
    assert_close(gate.e_score_correction_bias, 1e-3 * (load.float().mean() - load).sign())

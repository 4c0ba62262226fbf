"""`model=pretrained` runs a stock MoE on our kernels, and measures it."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import mhc
from mhc import adapters
from mhc.data.batches import Batch
from mhc.diagnostics import HealthMonitor
from mhc.errors import UsageError
from mhc.integrations.transformers import patch_model
from mhc.training.optim import hidden_matrices
from tests.integrations import tiny
from tests.training import jobs


def source(folder, family):
    model = tiny.model(family, vocab_size=257)
    model.save_pretrained(folder / "source")
    return "model=pretrained", f"model.name={folder / 'source'}", "data.tokenizer=bytes"


@pytest.mark.parametrize("family", ["deepseek_v4", "qwen3_moe"])
def test_the_summary_names_our_kernels_and_health_is_logged(tmp_path, family):
    run, words = tmp_path / "run", (*source(tmp_path, family), "model.quant=int8")
    mhc.backends.clear_used()
    jobs.job(run, words=words, trainer__max_steps=1, health__every=1, data__mask_documents=True)
    used, row = jobs.summary(run)["backends"], jobs.rows(run)[0]
    assert {"dispatch", "grouped_mm", "swiglu", "combine"} <= used.keys()
    assert ("write_streams" in used) == bool(row.get("gain_forward")) == (family == "deepseek_v4")
    assert float(row["overload"]) > 0
    assert 1e-3 < float(row["quant_error"]) < 2e-2

    jobs.job(
        run,
        words=(*words[:-1], "model.expert_quant=int8"),
        trainer__max_steps=2,
        resume="auto",
        data__mask_documents=True,
    )
    assert jobs.summary(run)["step"] == 2


def test_a_dense_model_cannot_be_quantised(tmp_path):
    with pytest.raises(UsageError, match="quant='int8' is for experts"):
        jobs.job(tmp_path / "run", words=(*source(tmp_path, "llama"), "model.quant=int8"))


def test_the_load_is_that_of_the_familys_router():
    model, ids = tiny.model("qwen3_moe"), tiny.tokens()
    mask = torch.arange(10) < torch.tensor([[10], [4]])
    chosen = model(ids, output_router_logits=True).router_logits[1].topk(2).indices[mask.flatten()]
    monitor = HealthMonitor(patch_model(model).train())
    model.gradient_checkpointing_enable()
    with monitor.watch(mask):
        model(ids, labels=ids).loss.backward()
    layer = monitor.read().experts["model.layers.1.mlp"]
    assert layer["tokens"] == 14
    assert layer["load"] == pytest.approx((chosen.flatten().bincount(minlength=4) / 28).tolist())


def test_muon_takes_the_same_matrices_after_patching():
    model = tiny.model("deepseek_v4")
    before = [id(weight) for weight in hidden_matrices(model, model.lm_head.weight)]
    assert [id(weight) for weight in hidden_matrices(patch_model(model), model.lm_head.weight)] == before


@pytest.mark.parametrize("mode", ["plain", "checkpointed", pytest.param("compiled", marks=pytest.mark.slow)])
def test_packed_documents_give_deepseek_v4_the_loss_and_gradients_of_each_alone(mode):
    rates = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 6}
    stock = tiny.disturb(tiny.model("deepseek_v4", layer_types=list(rates), compress_rates=rates))
    adapter = adapters.from_model_config({"pretrained": stock.config.to_dict(), "upcycle": None, "connections": None})
    model = adapter.load({name: weight.clone() for name, weight in stock.state_dict().items()}).train()
    adapter.check_documents(model)
    if mode == "checkpointed":
        model.gradient_checkpointing_enable()
    for block in adapter.blocks(model) if mode == "compiled" else ():
        block.compile(backend="aot_eager")

    ids, lengths = tiny.tokens(3, 40), [(7, 1, 29, 3), (13, 27), (40,)]
    documents = [part for row, sizes in zip(ids, lengths, strict=True) for part in row.split(sizes)]
    alone = sum(
        F.cross_entropy(stock(part[None], use_cache=False).logits[0], part, reduction="sum") for part in documents
    )
    document_ids = torch.stack([torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)) for sizes in lengths])
    packed = adapter.cross_entropy(model, Batch(ids, ids, document_ids))
    assert_close(packed, alone)
    for loss in (packed, alone):
        (loss / ids.numel()).backward()
    got, wanted = ({name: p.grad for name, p in one.named_parameters() if p.grad is not None} for one in (model, stock))
    assert any("compressor" in name for name in wanted)
    assert_close(got, wanted, atol=1e-5, rtol=1e-5)

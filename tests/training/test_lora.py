"""`lora.rank` in the trainer: against PEFT, against the base model, and against a run that was never stopped."""

import copy
import shutil

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from peft import AutoPeftModelForCausalLM
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from mhc import adapters
from mhc.adapters.lora import add_lora
from mhc.config.schema import Config, LoraConfig
from mhc.diagnostics import HealthMonitor
from mhc.errors import UsageError
from mhc.formats.checkpoint import read_checkpoint
from mhc.formats.convert import export_saved
from mhc.formats.folders import read_json, write_json
from mhc.formats.load import load_model
from mhc.formats.lora import merged
from mhc.integrations.transformers import upcycle_model
from mhc.models import Transformer
from mhc.training.lora import lora_sizes
from mhc.training.ranks import RunStopped
from tests.training import jobs
from tests.training.lora_jobs import on_reference, on_stock, stock_base

IDS = torch.randint(2, 200, (2, 7), generator=torch.Generator().manual_seed(0))
REFERENCE = {"model__dense_layers": 1, "model__shared_experts": 1, "model__kv_heads": 1}


def logits(model):
    with torch.no_grad():
        out = model.eval()(IDS)
    return getattr(out, "logits", out)


def assert_same_logits(model, expected):
    torch.testing.assert_close(logits(model), expected, rtol=1e-4, atol=1e-4)


class AtTheEnd(Callback):
    """The logits of the live model, whose adapters are not merged, and its tensors."""

    def on_train_end(self, trainer, module):
        self.logits, self.state = logits(module.model), module.model.state_dict()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    run = tmp_path_factory.mktemp("lora") / "base"
    jobs.job(run, **REFERENCE)
    return run


@pytest.mark.parametrize(
    ("family", "targets", "adapted"),
    [
        ("qwen3_moe", None, {"q_proj", "k_proj", "v_proj", "o_proj", "experts"}),
        ("gpt_oss", ["v_proj", "experts"], {"v_proj", "experts"}),
        ("upcycled", ["experts", "mlp"], {"experts", "shared"}),
        ("gpt2", ["attention", "mlp"], {"c_attn", "c_proj", "c_fc"}),
    ],
)
def test_a_stock_model_from_training_to_peft(tmp_path, family, targets, adapted):
    base, run, end = stock_base(tmp_path / "base", family.replace("upcycled", "llama")), tmp_path / "run", AtTheEnd()
    if family == "upcycled":
        upcycle_model(AutoModelForCausalLM.from_pretrained(base), 4, 2, shared_experts=1).save_pretrained(base)
    on_stock(run, base, end, lora__targets=targets, lora__alpha=3)
    before = AutoModelForCausalLM.from_pretrained(base)
    assert (end.logits - logits(before)).abs().max() > 0.1
    torch.testing.assert_close({name: end.state[name] for name in before.state_dict()}, dict(before.state_dict()))
    assert {name.partition(".lora.")[0].rpartition(".")[2] for name in jobs.tensors(run)} == adapted

    assert_same_logits(load_model(run), end.logits)
    export_saved(run, tmp_path / "whole", format="transformers")
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "whole"), end.logits)
    assert export_saved(run, tmp_path / "adapter", format="peft")["base"] == str(base)
    assert_same_logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), end.logits)
    ours, theirs = (AutoTokenizer.from_pretrained(folder) for folder in (tmp_path / "adapter", base))
    assert ours.chat_template == theirs.chat_template
    assert ours.encode("2 + 2") == theirs.encode("2 + 2")


def test_a_bf16_base_stays_so_and_a_run_of_it_can_be_the_next_base(tmp_path):
    base, end = stock_base(tmp_path / "base", "qwen3_moe", dtype=torch.bfloat16), AtTheEnd()
    on_stock(tmp_path / "first", base, end)
    assert end.state["model.layers.0.mlp.experts.down_proj"].dtype == torch.bfloat16
    assert_same_logits(load_model(tmp_path / "first"), end.logits)
    on_stock(tmp_path / "second", base, end, init_from=tmp_path / "first", model__name=tmp_path / "first")
    export_saved(tmp_path / "second", tmp_path / "adapter", format="peft")
    assert_same_logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), end.logits)


def test_the_reference_model_from_training_to_peft(tmp_path, reference):
    run, end, best = tmp_path / "run", AtTheEnd(), ModelCheckpoint(tmp_path / "best", "model")
    summary = on_reference(run, reference, end, best, **REFERENCE, lora__targets=["attention", "experts", "mlp"])
    before = load_model(reference).state_dict()
    assert any(name.endswith("router.bias") and tensor.any() for name, tensor in before.items())
    torch.testing.assert_close({name: end.state[name] for name in before}, dict(before), rtol=0, atol=0)
    stored = read_checkpoint(run).state_dict
    assert stored.keys() == end.state.keys() - before.keys()
    assert summary["trained_parameters"] == sum(end.state[name].numel() for name in stored)
    assert all(tensor.read().any() for tensor in stored.values())

    export_saved(run, tmp_path / "whole")
    for path in (run, tmp_path / "whole", tmp_path / "best" / "model.ckpt"):
        assert_same_logits(load_model(path), end.logits)
    assert export_saved(run, tmp_path / "adapter", format="peft")["base"] == str(tmp_path / "adapter" / "base")
    opened = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", trust_remote_code=True)
    assert_same_logits(opened, end.logits)

    again = AtTheEnd()  # New adapters on the merged ones, which learn nothing.
    on_reference(tmp_path / "again", run, again, **REFERENCE, optim__lr=0, trainer__max_steps=1)
    assert_same_logits(load_model(tmp_path / "again"), end.logits)
    torch.testing.assert_close(again.logits, end.logits, rtol=1e-4, atol=1e-4)

    whole = merged(read_checkpoint(run)).state_dict["sublayers.3.branch.moe.experts.gate_up"]
    torch.testing.assert_close(whole.read([1, 3, 2], [2, 5, 7]), whole.read()[1:3, 3:8, 2:9])


@pytest.mark.parametrize("sharded", [False, True])
def test_a_resume_is_exact_while_the_base_run_trains_on(tmp_path, reference, sharded):
    base = shutil.copytree(reference, tmp_path / "base")
    settings = REFERENCE | {"checkpoint__sharded": sharded}
    average = (lambda: [EMAWeightAveraging(decay=0.5)]) if sharded else list
    on_reference(tmp_path / "straight", base, *average(), **settings)
    with pytest.raises(RuntimeError, match="power cut"):
        on_reference(tmp_path / "run", base, *average(), jobs.During([4], jobs.crash), **settings)
    jobs.job(base, **REFERENCE, resume="auto", trainer__max_steps=7)
    on_reference(tmp_path / "run", base, *average(), **settings, resume="auto")
    jobs.assert_identical(tmp_path / "run", tmp_path / "straight")
    assert all(".lora." in name for name in jobs.tensors(tmp_path / "run"))


def test_a_base_may_move_but_not_change(tmp_path):
    base, run = stock_base(tmp_path / "base", "llama"), tmp_path / "run"
    on_stock(tmp_path / "straight", base)
    with pytest.raises(RuntimeError, match="power cut"):
        on_stock(run, base, jobs.During([4], jobs.crash))
    uses = (
        lambda: load_model(run),
        lambda: export_saved(run, tmp_path / "out", format="peft"),
        lambda: export_saved(run, tmp_path / "out", format="transformers"),
        lambda: on_stock(run, base, resume="auto"),
    )
    moved = base.rename(tmp_path / "moved")
    for use in uses:
        with pytest.raises(UsageError, match=f"{base}, is gone"):
            use()
    stock_base(base, "llama", seed=1)
    for use in uses:
        with pytest.raises((UsageError, RunStopped), match=f"{base} .*sha256"):
            use()
    on_stock(run, moved, resume="auto")
    jobs.assert_identical(run, tmp_path / "straight")
    for change in ({"lora__rank": 4}, {"lora__rank": 0}, {"lora__alpha": 1}):
        with pytest.raises(RunStopped, match=r"lora\.\w+ was"):
            on_stock(run, moved, resume="auto", **change)


def test_a_run_outlives_a_change_to_its_base_on_the_hub(tmp_path, monkeypatch):
    def publish(revision, seed):
        stock_base(repository / "snapshots" / revision, "llama", seed=seed)
        (repository / "refs/main").write_text(revision)

    repository, run, end = tmp_path / "hub/models--owner--model", tmp_path / "run", AtTheEnd()
    (repository / "refs").mkdir(parents=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    publish("a" * 40, seed=0)
    on_stock(run, "owner/model", end)
    publish("b" * 40, seed=1)
    assert_same_logits(load_model(run), end.logits)
    with pytest.raises((UsageError, RunStopped), match=f"revision {'a' * 40} of owner/model"):
        on_stock(run, "owner/model", resume="auto")


def test_an_adapter_brings_its_base_if_that_ones_config_was_edited(tmp_path):
    base, run, end = stock_base(tmp_path / "base", "qwen3_moe", dtype=torch.bfloat16), tmp_path / "run", AtTheEnd()
    on_stock(run, base, end, trainer__max_steps=1)
    write_json(base / "config.json", read_json(base / "config.json") | {"num_experts_per_tok": 1})
    adapter = tmp_path / "adapter"
    assert export_saved(run, adapter, format="peft")["base"] == str(adapter / "base")
    assert_same_logits(AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32), end.logits)

    with pytest.raises(UsageError, match="only an adapter for PEFT: give the run"):
        load_model(adapter)
    for name, message in ((adapter, "only an adapter for PEFT"), (run, f"init_from={run}")):
        with pytest.raises(UsageError, match=message):
            on_stock(tmp_path / "other", name)
    with pytest.raises(UsageError, match=r"^LoRA finds no gate "):
        on_stock(tmp_path / "other", base, lora__targets=["gate"])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"lora": {"rank": 2}}, "adapts a trained model"),
        ({"lora": {"alpha": 2}}, "add lora.rank"),
        ({"lora": {"rank": 2}, "init_from": "x", "optim": {"name": "muon"}}, "use optim=adamw"),
        ({"lora": {"rank": 2}, "init_from": "x", "parallel": {"stages": 2}}, "pipeline"),
        ({"lora": {"rank": 2}, "model": {"name": "x", "upcycle": {"num_experts": 4}}}, "freeze the new layers"),
    ],
)
def test_mistakes_in_the_config(values, message):
    with pytest.raises(UsageError, match=message):
        Config.from_dict(values | {"run_dir": "x"})


def test_other_mistakes(tmp_path, reference):
    with pytest.raises(UsageError, match=r"no q_proj .* attention, experts, mlp, qkv, out"):
        on_reference(tmp_path / "run", reference, **REFERENCE, lora__targets=["q_proj"])
    assert not (tmp_path / "run").exists()
    with pytest.raises(UsageError, match="has no adapters"):
        export_saved(reference, tmp_path / "out", format="peft")


def test_health_metrics_see_the_adapters():
    model = Transformer(64, 16, 1, 2, num_experts=4, hidden_dim=16, expert_quant="int8")
    whole = copy.deepcopy(model)
    add_lora(model, LoraConfig(rank=2, targets=["experts"]))
    factors = model.sublayers[1].branch.moe.experts.lora.gate_up
    with torch.no_grad():
        whole.sublayers[1].branch.moe.experts.gate_up += 2 * factors.b.normal_() @ factors.a.normal_()

    def reading(watched):
        with (monitor := HealthMonitor(watched)).watch():
            watched(IDS % 64)
        (layer,) = monitor.read().experts.values()
        return {name: value for name, value in layer.items() if name.startswith("down_")}

    assert reading(whole)
    assert reading(model) == pytest.approx(reading(whole), rel=1e-2)


def test_flops_leave_out_the_frozen_gradients():
    model = Transformer(64, 32, 4, 2, connection="residual", num_experts=4, hidden_dim=64, tie_embeddings=True)
    adapter, ids = adapters.from_model(model), IDS % 64

    def counted():
        model(ids).sum().backward()  # A kernel's first use is checked, which would be counted.
        with FlopCounterMode(display=False) as counter:
            model(ids).sum().backward()
        return counter.get_total_flops() / ids.numel()

    full, claimed = counted(), adapter.flops_per_token(model, 7)
    add_lora(model, LoraConfig(rank=4))
    model.embedding.register_forward_hook(lambda module, inputs, output: output.requires_grad_())
    assert claimed - lora_sizes(adapter, model, 7)["flops_per_token"] == pytest.approx(full - counted())

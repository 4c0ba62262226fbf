import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

import mhc
from mhc.errors import UsageError
from mhc.integrations import upcycle
from mhc.integrations.transformers import BalanceCallback, add_hyper_connections, families, upcycle_model
from tests.integrations import tiny

IDS = tiny.tokens()
MASK = torch.tensor([[0] * 3 + [1] * 7, [1] * 8 + [0] * 2])


def moes(model):
    return [module for module in model.modules() if isinstance(module, mhc.MoE)]


def trained(model):
    """Experts, routers, biases and connections that are all away from their start."""
    for name, tensor in model.state_dict().items():
        if ".mlp." in name:
            tensor += 0.05 * torch.randn_like(tensor)
    return tiny.disturb(model)


@pytest.mark.parametrize("family", families.STRUCTURES)
@pytest.mark.parametrize(("experts", "top_k", "split"), [(4, 2, 1), (8, 2, 1), (16, 8, 2)])
def test_every_family_keeps_its_logits(family, experts, top_k, split):
    model = tiny.model(family)
    for name, weight in model.named_parameters():
        if name.endswith(("c_fc.bias", "c_proj.bias")):
            weight.data.normal_()
    expected = model(IDS).logits
    assert upcycle_model(model, experts, top_k, split=split) is model
    assert [(moe.router.num_experts, moe.router.top_k) for moe in moes(model)] == [(experts, top_k)] * 2
    assert_close(model(IDS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"mlp_bias": True}),
        ("llama", {"hidden_act": "gelu"}),
        ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": True}),
        ("mixtral", {"hidden_act": "gelu", "output_router_logits": True}),
    ],
)
def test_a_family_s_options(family, changes):
    model = tiny.model(family, **changes)
    expected = model(IDS).logits
    assert_close(upcycle_model(model, 8, 4, split=2)(IDS, labels=IDS).logits, expected, atol=1e-4, rtol=0)


def test_some_layers_then_others(tmp_path):
    model = upcycle_model(tiny.model("llama"), 4, 2, layers=[-1])
    assert moes(model) == [model.model.layers[1].mlp]
    trained(upcycle_model(model, 2, 2, layers=[0])).save_pretrained(tmp_path)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_a_model_on_the_meta_device_gets_the_same_shapes():
    with torch.device("meta"):
        meta_model = upcycle_model(AutoModelForCausalLM.from_config(tiny.config("llama")), 4, 2)
    assert all(weight.is_meta for weight in meta_model.parameters())
    assert not any(meta_model.load_state_dict(upcycle_model(tiny.model("llama"), 4, 2).state_dict(), assign=True))


def test_gpt2_keeps_its_dropout():
    (moe, _), x = moes(upcycle_model(tiny.model("gpt2", resid_pdrop=0.5), 4, 2)), torch.randn(20, tiny.DIM)
    assert moe(x).all()
    assert 0.3 < (moe.train()(x) == 0).float().mean() < 0.7


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("connected", [False, True])
def test_routers_get_each_call_s_padding_mask_also_when_recomputed(family, connected):
    results = []
    for checkpointed in (False, True):
        model = upcycle_model(tiny.model(family), 4, 2, losses=[{"name": "balance", "weight": 1.0}])
        model, seen = trained(add_hyper_connections(model) if connected else model).train(), []
        moes(model)[1].router.register_forward_hook(lambda _, args, out, seen=seen: seen.append(out.real))
        if checkpointed:
            model.gradient_checkpointing_enable()
        loss = 0
        for mask in (MASK, MASK.flip(0)):
            loss = loss + model(IDS, attention_mask=mask, labels=IDS, use_cache=False).loss + mhc.aux_loss(model)
        assert torch.equal(torch.stack(seen), torch.stack([MASK, MASK.flip(0)]).bool())
        results.append(torch.autograd.grad(loss, list(model.parameters())))
    assert_close(*results)


@pytest.mark.slow
def test_compiled_with_a_mask_and_checkpointing():
    model = trained(add_hyper_connections(upcycle_model(tiny.model("gpt2"), 4, 2))).train()
    model.gradient_checkpointing_enable()
    results = []
    for run in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        loss = run(IDS, attention_mask=MASK, use_cache=False).logits.square().mean() + mhc.aux_loss(model)
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    assert_close(*results)


def test_a_mask_given_by_position():
    model, seen = upcycle_model(tiny.model("llama"), 4, 2), []
    moes(model)[0].router.register_forward_hook(lambda _, args, out: seen.append(out.real))
    model.model(IDS, MASK)
    assert torch.equal(seen[0], MASK.bool())


def test_left_padded_generation():
    model, options = trained(upcycle_model(tiny.model("qwen3"), 4, 2)), {"max_new_tokens": 5, "do_sample": False}
    together = model.generate(IDS, attention_mask=torch.stack([MASK[0], MASK[0] | 1]), **options)
    assert torch.equal(together[0, 3:], model.generate(IDS[:1, 3:], use_cache=False, **options)[0])


@pytest.mark.parametrize("family", families.STRUCTURES)
def test_either_order_with_connections_saves_and_loads(family, tmp_path):
    options = {"shared_experts": 1, "losses": [mhc.nn.ZLoss(0.1)]}
    model = add_hyper_connections(upcycle_model(tiny.model(family), 4, 2, **options))
    other = upcycle_model(add_hyper_connections(tiny.model(family)), 4, 2, **options)
    for changed in (model, other):
        assert_close(changed(IDS).logits, tiny.model(family)(IDS).logits, atol=3e-4, rtol=0)
    expected = trained(model)(IDS, attention_mask=MASK).logits
    other.load_state_dict(model.state_dict())
    other.save_pretrained(tmp_path)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert moes(loaded)[0].router.losses == (mhc.nn.ZLoss(0.1),)
    for twin in (other, loaded, copy.deepcopy(other), pickle.loads(pickle.dumps(model))):
        assert_close(twin(IDS, attention_mask=MASK).logits, expected)
    narrow = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert_close(moes(narrow)[0].router.bias, moes(model)[0].router.bias, rtol=0, atol=0)
    assert narrow(IDS).logits.dtype == torch.bfloat16


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_its_config_builds_a_model_that_is_initialised(family):
    config = upcycle_model(tiny.model(family), 4, 2).config
    built = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config.to_dict()))
    assert moes(built)[0].experts.down.std().item() == pytest.approx(config.initializer_range, rel=0.1)
    assert built(IDS).logits.isfinite().all()


WITHOUT_MHC = """
import json, os, sys, peft, transformers
for folder in sys.argv[1:]:
    if os.path.exists(folder + "/adapter_config.json"):
        try:
            peft.AutoPeftModelForCausalLM.from_pretrained(folder)
        except OSError as error:
            print("adapter refused:", "PeftModel.from_pretrained" in str(error))
        continue
    own_class = json.load(open(folder + "/config.json"))["architectures"][0]
    for loader in ("AutoModelForCausalLM", own_class):
        try:
            getattr(transformers, loader).from_pretrained(folder)
        except KeyError as error:
            print(error)
assert "mhc" not in sys.modules
"""


@pytest.mark.filterwarnings("ignore:Could not find a config file")
@pytest.mark.slow
def test_without_mhc_loading_fails_and_says_why(tmp_path):
    for family in families.STRUCTURES:
        upcycle_model(tiny.model(family), 4, 2).save_pretrained(tmp_path / f"{family}-upcycled")
        add_hyper_connections(tiny.model(family)).save_pretrained(tmp_path / f"{family}-connected")
    folders = [*tmp_path.iterdir(), tmp_path / "adapter"]
    tiny.model("llama").save_pretrained(tmp_path / "plain")
    base = add_hyper_connections(AutoModelForCausalLM.from_pretrained(tmp_path / "plain"))
    get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", modules_to_save=["attn_hc"])).save_pretrained(folders[-1])
    result = subprocess.run([sys.executable, "-c", WITHOUT_MHC, *folders], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("import mhc.integrations.transformers") == 4 * len(families.STRUCTURES)
    assert "adapter refused: True" in result.stdout


def by_hand(model):
    model.model.layers[1].mlp = upcycle(model.model.layers[1].mlp, 4, 2)
    return model


@pytest.mark.parametrize(
    ("family", "changes"), [("llama", {}), ("phi3", {}), ("gemma2", {"hidden_activation": "silu"})]
)
def test_a_block_upcycled_by_hand_does_not_come_back_as_a_random_mlp(tmp_path, family, changes):
    model = trained(by_hand(tiny.model(family, **changes)))
    pickle.loads(pickle.dumps(copy.deepcopy(model))).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatched"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    assert any("upcycled_by_mhc" in key for key in saved)
    without_placeholders = {key: tensor for key, tensor in saved.items() if tensor.shape != (1,)}  # As first stored.
    for state in (saved, without_placeholders):
        again = by_hand(tiny.model(family, **changes))
        again.load_state_dict(state, strict=not model.config.tie_word_embeddings)
        assert_close(again(IDS).logits, model(IDS).logits)


def test_a_subclass_that_upcycles_as_it_is_built_loads_whole(tmp_path):
    class Sparse(type(tiny.model("llama"))):
        def post_init(self):
            block = self.model.layers[1].mlp
            with torch.device("cpu"):
                self.model.layers[1].mlp = upcycle(type(block)(self.config), 4, 2)
            super().post_init()

    model = trained(Sparse(tiny.config("llama"))).eval()
    model.save_pretrained(tmp_path)
    assert_close(Sparse.from_pretrained(tmp_path)(IDS).logits, model(IDS).logits)


def test_the_placeholders_are_no_target_for_adapters_and_pass_through_distributed_checkpoints():
    model = by_hand(tiny.model("llama"))
    set_model_state_dict(model, get_model_state_dict(model))
    tuned = get_peft_model(model, LoraConfig(target_modules=["gate_proj"]))
    assert sum("lora_A" in name for name, _ in tuned.named_parameters()) == 1


@pytest.mark.parametrize(
    ("family", "changes", "layers"),
    [
        *[(family, {}, None) for family in families.STRUCTURES],
        ("qwen3_moe", {"mlp_only_layers": [0]}, [1]),
        ("qwen3_moe", {"output_router_logits": True}, None),
    ],
)
def test_asking_for_router_logits_when_no_stock_router_is_left(tmp_path, family, changes, layers):
    model = tiny.model(family, **changes)
    expected = model(IDS, labels=IDS, output_router_logits=False).loss
    upcycle_model(model, 8, 2, layers=layers).save_pretrained(tmp_path)
    if changes.get("output_router_logits"):
        edit_config(tmp_path, lambda config: config.update(router_aux_loss_coef=0.001))  # As first stored.
    for changed in (model, AutoModelForCausalLM.from_pretrained(tmp_path)):
        output = changed(IDS, labels=IDS, output_router_logits=True)
        assert_close(output.loss, expected)
        assert output.get("aux_loss") is None
        assert not getattr(changed.config, "router_aux_loss_coef", 0)  # TRL would ask for that loss.


def test_the_stock_routers_that_are_left_keep_their_loss():
    model = tiny.model("qwen3_moe")
    expected = model(IDS, output_router_logits=True).router_logits[:1]
    output = upcycle_model(model, 8, 2, layers=[1])(IDS, labels=IDS, output_router_logits=True)
    assert_close(output.router_logits, expected)
    assert_close(output.loss - model(IDS, labels=IDS).loss, 0.001 * output.aux_loss)


def test_upcycling_again_gives_the_same_base_whatever_the_seed():
    states = []
    for seed in (1, 2):
        model = tiny.model("llama")
        torch.manual_seed(seed)
        states.append(upcycle_model(model, 4, 2, shared_experts=1).state_dict())
    assert_close(*states, rtol=0, atol=0)
    assert not torch.equal(*(moe.router.weight for moe in moes(model)))


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def test_a_model_saved_without_the_mark_loads_and_gains_it(tmp_path):
    model = trained(add_hyper_connections(tiny.model("llama")))
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config.update(hidden_act="silu"))
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(loaded(IDS).logits, model(IDS).logits)
    assert loaded.config.hidden_act == model.config.hidden_act != "silu"


def test_a_config_cannot_name_code(tmp_path):
    upcycle_model(tiny.model("llama"), 4, 2).save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config["upcycled"][0]["options"].update(select={"_target_": "absent.Part"}))
    with pytest.raises(UsageError, match="not one of mhc's own parts"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


class OwnSelector(mhc.nn.TopK):
    pass


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gemma2", {}, r"cannot upcycle Gemma2ForCausalLM"),
        ("llama", {"layers": [2]}, "from -2 to 1"),
        ("llama", {"layers": 1}, "list of one or more"),
        ("llama", {"hidden_dim": 24}, "use split"),
        ("llama", {"select": OwnSelector()}, "select=.*own parts"),
        ("llama", {"score": torch.sigmoid}, "score=.*own parts"),
        ("llama", {"select": mhc.nn.HashTable(64)}, "hash"),
        ("mixtral", {"num_experts": 6}, "multiple of 4"),
        ("mixtral", {"num_experts": 8, "top_k": 3}, "top_k of 2, 4"),
        ("mixtral", {"score": "sigmoid"}, "own router"),
    ],
)
def test_a_refused_model_is_untouched(family, options, message):
    model = tiny.model(family)
    before = str(model), model.config.to_dict()
    with pytest.raises(UsageError, match=message):
        upcycle_model(model, **{"num_experts": 4, "top_k": 2} | options)
    assert (str(model), model.config.to_dict()) == before


def test_upcycling_twice_or_over_adapters_is_refused():
    with pytest.raises(UsageError, match=r"layer 1.*already"):
        upcycle_model(upcycle_model(tiny.model("llama"), 4, 2, layers=[1]), 4, 2)
    with pytest.raises(UsageError, match="before get_peft_model"):
        upcycle_model(get_peft_model(tiny.model("llama"), LoraConfig(target_modules=["q_proj"])), 4, 2)


def trainer(model, folder, batch, accumulation, **options):
    data = [
        {"input_ids": row, "attention_mask": MASK[1], "labels": row.masked_fill(MASK[1] == 0, -100)}
        for row in tiny.tokens(8)
    ]
    arguments = TrainingArguments(
        folder,
        max_steps=2,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=accumulation,
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
        **options,
    )
    return Trainer(model, arguments, train_dataset=data, callbacks=[BalanceCallback()])


@pytest.mark.parametrize(("family", "first"), [("llama", "gate_up"), ("gpt2", "up")])
def test_lora_on_the_experts(tmp_path, family, first):
    upcycle_model(tiny.model(family), 4, 2).save_pretrained(tmp_path / "base")
    config = LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=[],
        target_parameters=[f"experts.{first}", "experts.down"],
        modules_to_save=["router"],
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config)
    trainer(model, tmp_path, 4, 2).train()
    assert [bool(weight.any()) for name, weight in model.named_parameters() if "lora_B" in name] == [True] * 4
    assert moes(model)[0].router.bias.any()
    expected = model.eval()(IDS).logits
    model.save_pretrained(tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    assert_close(loaded(IDS).logits, expected)
    assert_close(loaded.merge_and_unload()(IDS).logits, expected, atol=1e-4, rtol=0)

"""`patch_model`, against transformers' own eager code."""

import copy
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import mhc
from mhc.errors import UsageError
from mhc.integrations.transformers import add_hyper_connections, fuse_hyper_connections, patch_model, upcycle_model
from tests.integrations import tiny

CONNECTED = ("deepseek_v4", "glm5_next", "hy_v4")


def stock(family, **changes):
    model = tiny.disturb(tiny.model(family, **changes))
    model.set_experts_implementation("eager")
    return model


def loss_and_gradients(model):
    model.zero_grad()
    loss = model(input_ids=tiny.tokens(), labels=tiny.tokens(), use_cache=False).loss
    loss.backward()
    return loss, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def tensors(model):
    return [(name, id(tensor)) for name, tensor in model.state_dict(keep_vars=True).items()]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in ("qwen3_moe", "gpt_oss", *CONNECTED)),
        ("deepseek_v4", {"hc_mult": 3, "hc_sinkhorn_iters": 2, "hc_eps": 1e-2, "rms_norm_eps": 0.1}),
        ("hy_v4", {"hc_mult": 3, "hc_eps": 1e-2, "rms_norm_eps": 0.1}),
    ],
)
def test_same_parameters_keys_loss_and_gradients(family, changes):
    model = stock(family, **changes)
    expected, before = loss_and_gradients(model), tensors(model)
    kept = tiny.kept_bytes(model, lambda: model(tiny.tokens()))
    assert patch_model(patch_model(model)) is model
    assert tensors(model) == before
    mhc.backends.clear_used()
    assert_close(loss_and_gradients(model), expected, atol=1e-5, rtol=1e-5)
    used = set(mhc.backends.used())
    assert {"dispatch", "grouped_mm", "combine"} <= used
    assert ({"read_streams", "write_streams"} <= used) == (family in CONNECTED)
    assert tiny.kept_bytes(model, lambda: model(tiny.tokens())) < kept

    model = pickle.loads(pickle.dumps(model)).train()
    model.gradient_checkpointing_enable()
    assert_close(loss_and_gradients(model), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.filterwarnings("error:mhc")
@pytest.mark.parametrize("family", CONNECTED)
def test_generates_the_same_and_saves_a_stock_checkpoint(family, tmp_path):
    model = patch_model(stock(family), quant="int8")
    model.save_pretrained(tmp_path)
    assert "mhc" not in (tmp_path / "config.json").read_text().replace('"mhc": true', "")
    loaded = type(model).from_pretrained(tmp_path)
    assert not any(isinstance(module, mhc.HyperConnection) for module in loaded.modules())
    assert_close(loaded.state_dict(), model.state_dict())
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(patch_model(model).generate(tiny.tokens(), **options), loaded.generate(tiny.tokens(), **options))

    narrow = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    expected = narrow(tiny.tokens()).logits
    assert (patch_model(narrow)(tiny.tokens()).logits - expected).abs().median() < 0.05


def test_under_peft():
    lora = LoraConfig(r=2, target_modules=["q_a_proj"], modules_to_save=["attn_hc"], init_lora_weights=False)
    model = get_peft_model(stock("deepseek_v4"), lora)
    expected, before = loss_and_gradients(model), tensors(model)
    assert patch_model(model) is model
    assert tensors(model) == before
    assert not any(type(module).__name__ == "DeepseekV4HyperConnection" for module in model.modules())
    assert any("attn_hc" in name for name in expected[1])
    assert_close(loss_and_gradients(model), expected, atol=1e-5, rtol=1e-5)


def test_replays_a_routing_as_the_stock_model_does_under_checkpointing():
    model, results = stock("deepseek_v4").train(), []
    model.gradient_checkpointing_enable()
    usual, expert_idx = loss_and_gradients(model)[0], torch.rand(2, 10, 2, 4).argsort()[..., :2]
    for one in (model, patch_model(copy.deepcopy(model))):
        with mhc.replay_routing(one, expert_idx), mhc.record_routing(one) as routing:
            results.append(loss_and_gradients(one))
        assert torch.equal(routing.expert_idx, expert_idx)
    assert results[0][0] != usual
    assert_close(*results, atol=1e-5, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v4", "hy_v4"])
def test_a_layer_compiles(family):
    torch.compiler.reset()
    model = stock(family)
    expected = loss_and_gradients(model)
    patch_model(model).model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert_close(loss_and_gradients(model), expected, atol=1e-5, rtol=1e-5)


def test_on_the_meta_device():
    source = stock("deepseek_v4")
    with torch.device("meta"):
        model = patch_model(AutoModelForCausalLM.from_config(tiny.config("deepseek_v4"))).eval()
    model.load_state_dict(source.state_dict(), assign=True)
    for name, buffer in source.named_buffers():
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, buffer)
    assert isinstance(model.model.layers[0].ffn_hc, mhc.HyperConnection)
    assert_close(loss_and_gradients(model), loss_and_gradients(source), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("quant", ["none", "int8", "fp8"])
@pytest.mark.parametrize("expert_quant", ["none", "int8", "fp8"])
def test_quantises_as_our_own_layer_does(quant, expert_quant):
    theirs = patch_model(stock("qwen3_moe"), quant=quant, expert_quant=expert_quant).model.layers[0].mlp.experts
    ours = mhc.nn.Experts(tiny.DIM, 24, 4, quant=quant, expert_quant=expert_quant)
    ours.load_state_dict({"gate_up": theirs.gate_up_proj, "down": theirs.down_proj})
    inputs = torch.randn(9, tiny.DIM), torch.rand(9, 4).argsort()[:, :2], torch.rand(9, 2)
    assert torch.equal(theirs(*inputs), ours(*inputs))


def test_a_model_that_shares_the_config_is_not_changed():
    config = tiny.config("mixtral")
    first, second = (AutoModelForCausalLM.from_config(config) for _ in range(2))
    before = second(tiny.tokens()).logits
    patch_model(first, quant="int8")
    assert torch.equal(second(tiny.tokens()).logits, before)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_our_own_layers_are_counted_and_quantised(family, capsys):
    model = patch_model(add_hyper_connections(upcycle_model(tiny.model(family), 4, 2)), quant="int8")
    assert "has 2 experts modules and 4 hyper-connections on mhc's kernels\n" in capsys.readouterr().err
    expected = add_hyper_connections(upcycle_model(tiny.model(family), 4, 2, quant="int8"))(tiny.tokens()).logits
    assert torch.equal(patch_model(model)(tiny.tokens()).logits, expected)
    if family == "gpt2":
        with pytest.raises(UsageError, match="expert_quant='int8' is for SwiGLU experts"):
            patch_model(model, expert_quant="int8")


def test_what_is_left_alone_is_named(capsys):
    patch_model(stock("deepseek_v4"))
    assert "4 hyper-connections on mhc's kernels. Left alone: 1 x DeepseekV4HyperHead" in capsys.readouterr().err

    model = stock("deepseek_v4")
    model.model.layers[1].forward = model.model.layers[1].forward
    patch_model(model)
    assert "2 experts modules on mhc's kernels. Left alone: 4 x DeepseekV4HyperConnection (" in capsys.readouterr().err

    model = stock("deepseek_v4")
    experts = model.model.layers[0].mlp.experts
    experts.down_proj = torch.nn.Parameter(experts.down_proj.to(torch.float8_e4m3fn))
    patch_model(model)
    assert "2 x DeepseekV4Experts (the model has quantised weights)" in capsys.readouterr().err


def test_refusals():
    with pytest.raises(UsageError, match=r"found nothing to patch: LlamaForCausalLM.*upcycle_model"):
        patch_model(tiny.model("llama"))
    with pytest.raises(UsageError, match=r"LlamaForCausalLM \(llama\).*add_hyper_connections"):
        fuse_hyper_connections(tiny.model("llama"))
    with pytest.raises(UsageError, match="quant='int8' is for experts"):
        patch_model(add_hyper_connections(tiny.model("llama")), quant="int8")
    with pytest.raises(UsageError, match=r"expert_quant.*int4"):
        patch_model(tiny.model("mixtral"), expert_quant="int4")
    with pytest.raises(UsageError, match="expected a transformers model"):
        patch_model(torch.nn.Linear(2, 2))


def test_fusing_alone_leaves_the_experts():
    model = stock("deepseek_v4")
    expected = loss_and_gradients(model)
    mhc.backends.clear_used()
    assert_close(loss_and_gradients(fuse_hyper_connections(copy.deepcopy(model))), expected, atol=1e-5, rtol=1e-5)
    assert "write_streams" in mhc.backends.used()
    assert "dispatch" not in mhc.backends.used()

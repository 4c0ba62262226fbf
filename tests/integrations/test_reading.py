"""Reading a pretrained model by parts, and writing it back, against `from_pretrained` and `save_pretrained`."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from mhc import adapters, lazy
from mhc.adapters.lora import add_lora, draw_lora
from mhc.adapters.stand_ins import stand_ins
from mhc.config import with_defaults
from mhc.config.schema import LoraConfig
from mhc.data import load_tokenizer
from mhc.errors import UsageError
from mhc.formats.export import write_export
from mhc.integrations.transformers import add_hyper_connections, reading, upcycle_model
from tests.integrations import survey, tiny

# Between them: renamed, fused, transposed and tied weights, recurrent layers, and legacy constructors.
FAMILIES = ("qwen3_moe", "deepseek_v4", "gpt_oss", "gpt2", "bert", "mixtral", "jamba", "diffllama")


def cases(*quick):
    return [pytest.param(family, marks=() if family in quick else pytest.mark.slow) for family in FAMILIES]


def describe(folder, stored=None, lora=None, **keys):
    return adapters.describe(with_defaults({"model": {"name": str(folder), **keys}})["model"], None, stored, lora)


def stock(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def assert_same_tensors(model, expected):
    """Buffers that no file holds, and ties, too."""
    torch.testing.assert_close(lazy.sources(model), lazy.sources(expected), rtol=0, atol=0)
    assert len(list(model.parameters())) == len(list(expected.parameters()))


def in_files(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


@pytest.mark.parametrize("family", cases("qwen3_moe", "deepseek_v4"))
def test_a_family_is_read_stored_and_exported_as_transformers_would(family, tmp_path):
    survey.model(family).bfloat16().save_pretrained(source := tmp_path / "source", max_shard_size="40kB")
    expected, adapter = stock(source), describe(source)
    model = adapter.build_unread(0)
    sources = lazy.sources(model)
    for name, whole in expected.state_dict().items():
        block = tuple(slice(size // 2, size) for size in whole.shape)
        assert torch.equal(lazy.read(sources[name], block), whole[block]), name
    assert model.get_input_embeddings().weight.is_meta
    lazy.read_all(model)
    assert_same_tensors(model, expected)
    assert model.generation_config.to_dict() == expected.generation_config.to_dict()

    resumed = describe(source, adapter.model_config)
    assert_same_tensors(resumed.build(0, model.state_dict), expected)
    on_meta, out = resumed.meta_for(model.state_dict()), tmp_path / "out"
    write_export(on_meta, resumed, model.state_dict(), load_tokenizer("bytes"), out, format="transformers")
    AutoModelForCausalLM.from_config(expected.config).save_pretrained(
        tmp_path / "keys", state_dict=expected.state_dict()
    )
    torch.testing.assert_close(in_files(out), in_files(tmp_path / "keys"), rtol=0, atol=0)


def test_one_experts_block_reads_only_that_experts_tensors(tmp_path, monkeypatch):
    tiny.model("qwen3_moe").save_pretrained(tmp_path)
    keys, read = [], reading._read
    monkeypatch.setattr(reading, "_read", lambda file, key, block: keys.append(key) or read(file, key, block))
    fused = lazy.sources(describe(tmp_path).build_unread(0))["model.layers.1.mlp.experts.gate_up_proj"]
    assert all("norm" in key for key in keys)
    keys.clear()
    lazy.read(fused, (slice(2, 3), slice(0, 48), slice(0, 32)))
    assert keys == [f"model.layers.1.mlp.experts.2.{name}_proj.weight" for name in ("gate", "up")]


@pytest.mark.parametrize(("family", "top_k"), [("llama", 2), ("gpt2", 2), ("qwen3_moe", 2)])
def test_added_layers_start_as_on_a_loaded_model(family, top_k, tmp_path):
    tiny.model(family).save_pretrained(tmp_path)
    adapter = describe(tmp_path, upcycle={"num_experts": 8, "top_k": top_k}, connections={"kind": "mhc"})
    expected = add_hyper_connections(upcycle_model(stock(tmp_path), 8, top_k))
    assert_same_tensors(adapter.build(0), expected)
    resumed = describe(tmp_path, adapter.model_config, **adapter.model_settings(str(tmp_path)))
    assert_same_tensors(resumed.build(0, expected.state_dict), expected)


def test_pickled_weights_and_missing_ones_load_as_they_do_in_transformers(tmp_path):
    model = tiny.model("qwen3_moe").bfloat16()
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same_tensors(describe(tmp_path).build(0), stock(tmp_path))
    assert describe(tmp_path, lora=LoraConfig(2)).build(0).lm_head.weight.dtype == torch.bfloat16
    save_file(
        {name: t for name, t in model.state_dict().items() if "lm_head" not in name}, tmp_path / "model.safetensors"
    )
    torch.manual_seed(3)
    expected = stock(tmp_path)
    assert_same_tensors(describe(tmp_path).build(3), expected)


def quantise(folder, settings, convert):
    tensors = {}
    for key, tensor in in_files(folder).items():
        tensors |= convert(key, tensor) or {key: tensor}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def test_fp8_is_dequantised_block_by_block(tmp_path):
    model = tiny.model("qwen3_moe")
    model.save_pretrained(tmp_path / "plain")
    model.save_pretrained(tmp_path / "fp8")
    plain = in_files(tmp_path / "plain")

    def convert(key, tensor):
        if key.endswith("_proj.weight"):
            scales = torch.exp2(-torch.randint(4, 8, [size // 8 for size in tensor.shape]).float())
            each = scales.repeat_interleave(8, 0).repeat_interleave(8, 1)
            plain[key] = (values := (tensor / each).to(torch.float8_e4m3fn)).float() * each
            return {key: values, f"{key}_scale_inv": scales}
        return None

    quantise(tmp_path / "fp8", {"quant_method": "fp8", "weight_block_size": [8, 8]}, convert)
    save_file(plain, tmp_path / "plain/model.safetensors")
    assert_same_tensors(describe(tmp_path / "fp8").build(0), stock(tmp_path / "plain"))
    frozen = describe(tmp_path / "fp8", lora=LoraConfig(2)).build_unread(0)
    assert (frozen.model.layers[0].mlp.experts.down_proj.dtype, frozen.lm_head.weight.dtype) == (
        torch.bfloat16,
        torch.float32,
    )


def test_mxfp4_is_dequantised(tmp_path):
    tiny.model("gpt_oss", intermediate_size=32).save_pretrained(tmp_path)
    table, expected = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), {}

    def convert(key, tensor):
        if key.endswith(("gate_up_proj", "down_proj")):
            codes = torch.randint(16, tensor.mT.shape)
            expected[key] = (torch.cat([table, -table])[codes] / 8).mT
            packed = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)[:, :, None]
            return {f"{key}_blocks": packed, f"{key}_scales": torch.full(packed.shape[:3], 124, dtype=torch.uint8)}
        return None

    quantise(tmp_path, {"quant_method": "mxfp4"}, convert)
    weights = describe(tmp_path).build(0).state_dict()
    torch.testing.assert_close({key: weights[key] for key in expected}, expected, rtol=0, atol=0)


def test_other_quantisations_and_damaged_files_are_refused_by_name(tmp_path):
    tiny.model("llama").save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes((whole := (tmp_path / "model.safetensors").read_bytes())[:-8])
    with pytest.raises(UsageError, match=r"model\.safetensors is damaged"):
        describe(tmp_path).build(0)
    (tmp_path / "model.safetensors").write_bytes(whole)
    quantise(tmp_path, {"quant_method": "awq"}, lambda *_: None)
    with pytest.raises(UsageError, match="quantised with awq"):
        describe(tmp_path).build(0)


@pytest.mark.parametrize("family", cases("bert"))
def test_a_trial_on_stand_ins_finds_what_one_on_the_weights_does(family, tmp_path):
    def findings(model):
        objective = adapter.objective(model)
        try:
            objective.check(survey.tokens(1, 8), survey.VOCAB, False)
        except UsageError as error:
            return str(error)
        return objective.masks_documents()

    survey.model(family).save_pretrained(tmp_path)
    adapter = describe(tmp_path)
    with stand_ins(unread := adapter.build_unread(0)):
        found = findings(unread)
    assert unread.get_input_embeddings().weight.is_meta
    assert found == findings(adapter.build(0))


@pytest.mark.parametrize("family", cases("gpt_oss"))
def test_frozen_weights_stay_in_16_bits_and_compute_as_in_fp32(family, tmp_path):
    def results(model, autocast):
        draw_lora(model, 0)
        for name, weight in model.named_parameters():
            if name.endswith(".b"):
                weight.data.fill_(0.01)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            logits = model.eval()(survey.tokens(), use_cache=False).logits.float()
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        return logits, torch.autograd.grad(logits.square().mean(), trained, allow_unused=True, materialize_grads=True)

    with_attention = {"attn_layer_offset": 2} if family == "jamba" else {}  # Its first four layers have none.
    survey.model(family, **with_attention).bfloat16().save_pretrained(tmp_path)
    wide = describe(tmp_path).build(0)
    add_lora(wide, lora := LoraConfig(2))
    narrow = describe(tmp_path, lora=lora).build(0)
    torch.testing.assert_close(results(narrow, False), results(wide, False), rtol=1e-5, atol=1e-5)
    if family in FAMILIES[:3]:
        torch.testing.assert_close(results(narrow, True), results(wide, True), rtol=2e-2, atol=2e-2)
        frozen = [weight for weight in narrow.parameters() if not weight.requires_grad]
        assert sum(w.numel() for w in frozen if w.dtype == torch.bfloat16) > 0.75 * sum(w.numel() for w in frozen)

"""What an export takes over from its run and its source: the tokenizer, generation, the config and fp32 tensors."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import mhc
from mhc.data import load_tokenizer
from mhc.formats.checkpoint import read_checkpoint, write_part
from mhc.formats.convert import export_saved
from mhc.formats.export import export_model, read_export
from mhc.formats.load import find_tokenizer, load_saved
from mhc.integrations.transformers import patch
from mhc.training.evaluate import evaluate
from tests.formats.samples import stock_config
from tests.formats.tokenizer_samples import GENERATION, save_chat_tokenizer
from tests.integrations import tiny
from tests.training import jobs

BYTES = load_tokenizer("bytes")
CHAT = [{"role": "user", "content": "Is <s>12</s> 1234?"}, {"role": "assistant", "content": "No."}]
ONE_STEP = {"trainer__max_steps": 1}


def fine_tune(run, source, **changes):
    changes = {"model__name": source, "data__tokenizer": source} | ONE_STEP | changes
    jobs.job(run, words=("model=pretrained",), **changes)


def assert_same_declarations(folder, source):
    got, want = (AutoTokenizer.from_pretrained(path, trust_remote_code=True) for path in (folder, source))
    for name in ("special_tokens_map", "all_special_ids", "added_tokens_decoder", "chat_template", "padding_side"):
        assert getattr(got, name) == getattr(want, name), name
    assert got.apply_chat_template(CHAT) == want.apply_chat_template(CHAT)
    assert got(CHAT[0]["content"]) == want(CHAT[0]["content"])
    got, want = (GenerationConfig.from_pretrained(path).to_diff_dict() for path in (folder, source))
    for key in want.keys() - {"_from_model_config", "transformers_version"}:
        assert got[key] == want[key], key


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    tiny.model("llama", vocab_size=112, bos_token_id=2, eos_token_id=1).save_pretrained(folder)
    save_chat_tokenizer(folder)
    return folder


@pytest.mark.parametrize("model", ["reference", "pretrained"])
def test_a_chat_tokenizer_and_its_generation_config_reach_every_export(tmp_path, source, model):
    if model == "pretrained":
        fine_tune(tmp_path / "run", source)
    else:
        jobs.job(tmp_path / "run", data__tokenizer=source, **ONE_STEP)
    previous = tmp_path / "run"
    for format in ("safetensors", "tensor-cache", "transformers"):
        export_saved(previous, previous := tmp_path / format, format=format)
        back = find_tokenizer(previous)
        assert back.identity() == load_tokenizer(source).identity()
        assert back.declared.chat_templates == load_tokenizer(source).declared.chat_templates
        assert back.declared.generation.items() >= GENERATION.items()
    assert_same_declarations(previous, source)
    theirs = AutoModelForCausalLM.from_pretrained(previous, trust_remote_code=True)
    ids = torch.tensor([[2, 20, 21]])
    assert theirs.generate(ids, max_new_tokens=4, sequence_bias=[[[5], 1e4]]).tolist() == [[2, 20, 21, 5]]


def test_a_model_keeps_its_generation_config_under_another_tokenizer(tmp_path):
    model = tiny.model("llama", vocab_size=257)
    model.generation_config = GenerationConfig(do_sample=True, top_p=0.7, repetition_penalty=1.1, eos_token_id=7)
    model.save_pretrained(tmp_path / "source")
    fine_tune(tmp_path / "run", tmp_path / "source", data__tokenizer="bytes")
    export_saved(tmp_path / "run", tmp_path / "out", format="transformers")
    got = GenerationConfig.from_pretrained(tmp_path / "out")
    assert (got.do_sample, got.top_p, got.repetition_penalty, got.eos_token_id) == (True, 0.7, 1.1, [7, 256])


@pytest.mark.slow
def test_smollm2_instruct_is_still_a_chat_model_after_training(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    fine_tune(tmp_path / "run", name, data__batch_size=2, data__val_fraction=0.01)
    export_saved(tmp_path / "run", tmp_path / "out", format="transformers", dtype="bf16")
    assert_same_declarations(tmp_path / "out", name)
    tokenizer, model = (auto.from_pretrained(tmp_path / "out") for auto in (AutoTokenizer, AutoModelForCausalLM))
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    answer = tokenizer.decode(model.generate(**prompt, max_new_tokens=60)[0, prompt.input_ids.shape[1] :])
    assert "Paris" in answer
    assert answer.endswith("<|im_end|>")


@pytest.fixture(scope="module")
def masked_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masked")
    (folder / "a.jsonl").write_text("".join(json.dumps({"body": line[:5]}) + "\n" for line in jobs.TEXT.splitlines()))
    data = {"path": folder / "a.jsonl", "text_field": "body", "mask_documents": True, "val_fraction": 0.05}
    with mhc.use_backend("portable"):
        changes = {f"data__{key}": value for key, value in data.items()}
        jobs.job(folder / "run", trainer__precision="bf16-mixed", model__init_std=0.5, **changes, **ONE_STEP)
    return folder


@pytest.mark.parametrize("format", ["safetensors", "transformers"])
def test_a_run_and_its_exports_score_alike(tmp_path, masked_run, format):
    def loss(source, **options):
        return evaluate(source, masked_run / "a.jsonl", accelerator="cpu", progress=False, **options)["loss"]

    export_saved(masked_run / "run", tmp_path / "first", format=format)
    export_saved(tmp_path / "first", tmp_path / "second", format="tensor-cache")
    want = loss(masked_run / "run")
    assert loss(tmp_path / "first") == loss(tmp_path / "second") == want
    assert not math.isclose(loss(masked_run / "run", mask_documents=False), want, abs_tol=1e-3)
    assert loss(masked_run / "run", precision="32-true") != want


class WithKey(torch.nn.Embedding):
    def __init__(self, vocab_size, api_key):
        super().__init__(vocab_size, vocab_size)


def test_no_secret_reaches_an_export(tmp_path, masked_run):
    """The last release wrote passwords into its checkpoints."""
    checkpoint = read_checkpoint(masked_run / "run")
    header = checkpoint.header | {"state_dict": {name: stored.read() for name, stored in checkpoint.state_dict.items()}}
    header["config"]["logger"] = {"mlflow": {"_target_": "a.B", "tracking_uri": "https://me:hunter2@127.0.0.1"}}
    header["config"]["callbacks"] = {"notify": {"_target_": "a.C", "password": "hunter2"}}
    write_part(tmp_path / "old.ckpt", header)
    for format in ("safetensors", "transformers"):
        export_saved(tmp_path / "old.ckpt", tmp_path / "out" / format, format=format)
        assert read_export(tmp_path / "out" / format).config["data"]["text_field"] == "body"
    keywords = {"_target_": f"{__name__}.WithKey", "vocab_size": 257, "api_key": "hunter2"}
    export_model(WithKey(257, "hunter2"), BYTES, tmp_path / "out/own", model_config=keywords)
    assert not [file for file in (tmp_path / "out").glob("*/*") if b"hunter2" in file.read_bytes()]


def dtypes(model):
    return {name: tensor.dtype for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("family", ["deepseek_v4", "gpt_oss", "llama"])
def test_bf16_keeps_in_fp32_what_stock_loading_keeps(tmp_path, family):
    model = tiny.model(family)
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor += 1e-3 * torch.randn(tensor.shape) if tensor.is_floating_point() else 0
    model.save_pretrained(tmp_path / "source")
    want = AutoModelForCausalLM.from_pretrained(tmp_path / "source", dtype=torch.bfloat16)
    assert (torch.float32 in dtypes(want).values()) == (family == "deepseek_v4")
    for format, load in {"transformers": AutoModelForCausalLM.from_pretrained, "safetensors": mhc.load_model}.items():
        export_model(model, BYTES, tmp_path / format, format=format, dtype="bf16", model_config=stock_config(model))
        got = load(tmp_path / format)
        assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)
        if format == "safetensors":  # `load_model` patches, and our kernels round less in bf16.
            patch.apply(want)
        assert_close(got(tiny.tokens()).logits, want(tiny.tokens()).logits)

    file = tmp_path / "safetensors/model.safetensors"  # As the last release wrote it.
    narrow = {name: w.bfloat16() if w.is_floating_point() else w for name, w in load_file(file).items()}
    save_file(narrow, tmp_path / "all")
    (tmp_path / "all").replace(file)
    assert dtypes(mhc.load_model(file)) == dtypes(want)


@pytest.mark.parametrize("checkpoint_says_tied", [False, True])
def test_a_tied_config_with_a_head_of_its_own_comes_back_as_trained(tmp_path, checkpoint_says_tied):
    model, ids = tiny.model("llama", vocab_size=257, tie_word_embeddings=False), tiny.tokens()
    model.save_pretrained(tmp_path / "source")
    config = tmp_path / "source/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    fine_tune(tmp_path / "run", tmp_path / "source", data__tokenizer="bytes")
    checkpoint = read_checkpoint(tmp_path / "run")
    weights = {name: stored.read() for name, stored in checkpoint.state_dict.items()}
    checkpoint.header["model_config"]["pretrained"]["tie_word_embeddings"] = checkpoint_says_tied
    write_part(tmp_path / "a.ckpt", checkpoint.header | {"state_dict": weights})
    model.load_state_dict(weights)
    export_saved(tmp_path / "a.ckpt", tmp_path / "ours")
    export_saved(tmp_path / "a.ckpt", tmp_path / "theirs", format="transformers")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "theirs")
    assert not theirs.config.tie_word_embeddings
    for loaded in (load_saved(tmp_path / "a.ckpt").model, mhc.load_model(tmp_path / "ours"), theirs):
        assert_close(loaded(ids).logits, model(ids).logits)

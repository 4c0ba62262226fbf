"""`mhc export` from runs: sharded ones, those of other models, and the way back through `init_from`."""

import json
import math
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

import mhc
from mhc import cli
from mhc.data import load_tokenizer
from mhc.data.tokenizer_config import as_ids
from mhc.errors import UsageError
from mhc.formats.checkpoint import StoredTensor
from mhc.formats.export import export_model
from tests.formats.samples import assert_identical, scrambled, stock_config
from tests.integrations import tiny
from tests.training import jobs

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1"
IDS = torch.tensor([list(b"7 times")])


def export(source, out, *options):
    return cli.main(["export", str(source), str(out), *options])


@pytest.fixture(scope="module", params=["version 1", "version 2"])
def sharded(request, tmp_path_factory):
    if request.param == "version 1":
        return FIXTURES / "sharded.ckpt"
    run = tmp_path_factory.mktemp("sharded") / "run"
    with mhc.use_backend("portable"):
        jobs.job(run, checkpoint__sharded=True, model__hash_layers=1, model__tie_embeddings=True, trainer__max_steps=1)
    assert list(run.glob("checkpoints/last.ckpt/*.distcp"))
    return run


@pytest.mark.parametrize("format", ["safetensors", "tensor-cache", "transformers"])
def test_a_sharded_checkpoint_is_held_one_shard_at_a_time(tmp_path, monkeypatch, sharded, format):
    want = mhc.load_model(sharded).state_dict()
    alive, held, read, clone = weakref.WeakSet(), [], StoredTensor.read, torch.Tensor.clone

    def watched(tensor):
        alive.add(tensor.untyped_storage())
        held.append(sum(storage.nbytes() for storage in alive))
        return tensor

    with monkeypatch.context() as patch:
        patch.setattr(StoredTensor, "read", lambda *args, **kwargs: watched(read(*args, **kwargs)))
        patch.setattr(torch.Tensor, "clone", lambda *args, **kwargs: watched(clone(*args, **kwargs)))
        assert export(sharded, tmp_path, "--format", format, "--shard-size", "4kB") == 0
    sizes = [tensor.nbytes for tensor in want.values()]
    assert len(held) >= len(want)
    assert max(held) <= max(*sizes, 4000) + max(sizes) < sum(sizes)
    assert_identical(mhc.load_model(tmp_path).state_dict(), want)


def test_loading_draws_no_weights(tmp_path):
    models = {"ours": (scrambled(), None), "stock": (stock := tiny.model("llama"), stock_config(stock))}
    for name, (model, config) in models.items():
        export_model(model, load_tokenizer("bytes"), tmp_path / name, model_config=config)
    drawn = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func in (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default) and not args[0].is_meta:
                drawn.append(args[0].shape)
            return func(*args, **kwargs or {})

    with Watch():
        for name in models:
            mhc.load_model(tmp_path / name)
        assert not drawn
        scrambled()
    assert drawn


def test_a_checkpoint_whose_weights_do_not_fit_its_config_is_refused(tmp_path, capsys):
    content = torch.load(FIXTURES / "last.ckpt", weights_only=True)
    del content["state_dict"]["norm.weight"]
    torch.save(content, tmp_path / "cut.ckpt")
    assert export(tmp_path / "cut.ckpt", tmp_path / "out") == 1
    assert "norm.weight" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_init_from_takes_a_transformers_export(tmp_path):
    modern = {"model__kv_heads": 1, "model__tie_embeddings": True, "model__dense_layers": 1, "trainer__max_steps": 1}
    jobs.job(tmp_path / "first", **modern)
    assert export(tmp_path / "first", tmp_path / "out", "--format", "transformers") == 0
    for name, source in (("from-run", "first"), ("from-export", "out")):
        jobs.job(tmp_path / name, init_from=tmp_path / source, **modern)
    assert_identical(*(mhc.load_model(tmp_path / name).state_dict() for name in ("from-run", "from-export")))


class Bigram(torch.nn.Embedding):
    def __init__(self, vocab_size):
        super().__init__(vocab_size, vocab_size)


def test_a_user_s_model_needs_its_config_and_trust(tmp_path, capsys):
    model, tokenizer = Bigram(257), load_tokenizer("bytes")
    with pytest.raises(UsageError, match=r"Bigram.*model_config"):
        export_model(model, tokenizer, tmp_path / "out")
    export_model(model, tokenizer, tmp_path / "out", model_config={"_target_": f"{__name__}.Bigram", "vocab_size": 257})
    for options, message in [
        ([], "--trust-code"),
        (["--format", "transformers"], "Bigram, and the transformers format"),
        (["--format", "onnx", "--trust-code"], "not a custom one"),
    ]:
        assert export(tmp_path / "out", tmp_path / "again", *options) == 1
        assert message in capsys.readouterr().err
    assert export(tmp_path / "out", tmp_path / "again", "--trust-code") == 0
    assert_close(mhc.load_model(tmp_path / "again", trust_code=True)(IDS), model(IDS))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_pretrained_model_s_run_goes_back_to_transformers(tmp_path, family):
    tiny.model(family, vocab_size=257).save_pretrained(tmp_path / "base")
    words = [word for word in jobs.arguments(tmp_path / "run", "trainer.max_steps=1") if not word.startswith("model.")]
    words += ["model=pretrained", f"model.name={tmp_path / 'base'}", "data.tokenizer=bytes"]
    assert cli.main(["train", *words, "model.upcycle.num_experts=4", "model.connections.kind=mhc"]) == 0
    want = mhc.load_model(tmp_path / "run")(IDS).logits
    assert export(tmp_path / "run", tmp_path / "ours") == 0
    assert export(tmp_path / "ours", tmp_path / "theirs", "--format", "transformers") == 0
    assert_close(mhc.load_model(tmp_path / "ours")(IDS).logits, want)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "theirs")(IDS).logits, want)
    assert AutoTokenizer.from_pretrained(tmp_path / "theirs")("7 times").input_ids == IDS[0].tolist()
    assert export(tmp_path / "run", tmp_path / "narrow", "--format", "transformers", "--dtype", "bf16") == 0
    narrow, report = AutoModelForCausalLM.from_pretrained(tmp_path / "narrow", output_loading_info=True)
    assert (narrow(IDS).logits.dtype, any(report.values())) == (torch.bfloat16, False)
    with pytest.raises(UsageError, match="model=pretrained"):
        mhc.load_model(tmp_path / "theirs")


def export_pretrained(model, tokenizer, out):
    export_model(model, tokenizer, out, format="transformers", model_config=stock_config(model))


@pytest.mark.parametrize(("own", "ends"), [(None, [256]), (2, [2, 256]), ([256, 2], [256, 2])])
def test_a_pretrained_model_stops_at_the_run_s_end_token(tmp_path, own, ends):
    export_pretrained(tiny.model("llama", vocab_size=257, eos_token_id=own), load_tokenizer("bytes"), tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert as_ids(model.generation_config.eos_token_id) == ends
    assert model.generate(IDS, max_new_tokens=3, sequence_bias=[[[256], 1e4]])[0, 7:].tolist() == [256]


@pytest.mark.parametrize("trust", [None, False, True])
def test_a_family_that_would_impose_its_tokenizer_opens_with_the_run_s(tmp_path, trust):
    export_pretrained(tiny.model("qwen2", vocab_size=257), load_tokenizer("bytes"), tmp_path / "out")
    theirs = AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=trust)
    assert theirs("e\u0301").input_ids == list("e\u0301".encode())  # Qwen2's own class would compose them.


TASK = """
task: own_text
dataset_path: json
dataset_kwargs: {data_files: {test: text.jsonl}}
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: "{{text}}"
metric_list: [{metric: bits_per_byte}]
"""


@pytest.mark.slow
def test_lm_evaluation_harness_agrees(tmp_path, capsys):
    jobs.job(tmp_path / "run", trainer__max_steps=30, trainer__val_check_interval=30, checkpoint__every=30)
    assert export(tmp_path / "run", tmp_path / "out", "--format", "transformers") == 0
    text = jobs.TEXT[:4000]
    (tmp_path / "text.jsonl").write_text(json.dumps({"text": text}))
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/own_text.yaml").write_text(TASK)
    command = "-m lm_eval --model hf --model_args pretrained=out,trust_remote_code=True --tasks own_text"
    command += " --include_path tasks --device cpu --batch_size 64 --output_path scores"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf")}
    result = subprocess.run(
        [sys.executable, *command.split()], cwd=tmp_path, env=offline, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    (scores,) = tmp_path.glob("scores/**/results*.json")
    theirs = json.loads(scores.read_text())["results"]["own_text"]["bits_per_byte,none"]
    assert theirs < 7  # An untrained model gets 8.

    # The harness starts a document with the end token, and cuts it into windows of the training length.
    ids = torch.tensor([256, *text.encode()])
    loss = mhc.load_model(tmp_path / "run").loss(ids[:-1].view(-1, 8), ids[1:].view(-1, 8))
    assert theirs == pytest.approx(loss.item() / math.log(2), rel=1e-4)
    capsys.readouterr()
    assert cli.main(["eval", str(tmp_path / "run"), str(tmp_path / "text.jsonl")]) == 0
    assert theirs == pytest.approx(json.loads(capsys.readouterr().out)["bits_per_byte"], rel=0.01)

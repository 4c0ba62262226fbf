"""`mhc prepare`, `mhc generate`, and the commands that the docs give for `mhc train`."""

import hashlib
import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import zstandard
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import mhc
from mhc.cli import main
from tests.training import jobs, nets

DOCS = Path(__file__).parents[1] / "docs"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = tmp_path_factory.mktemp("trained") / "run"
    jobs.job(run, trainer__max_steps=20, optim__lr=0.02, trainer__val_check_interval=None, checkpoint__every=0)
    return run


def test_prepare_prints_one_json_line_for_several_paths(tmp_path, capsys):
    (tmp_path / "b.txt").write_text("né", "utf-8")
    (tmp_path / "a.jsonl").write_text('{"body": "x"}\n{"body": "yz"}\n')
    assert main(["prepare", str(tmp_path / "b.txt"), str(tmp_path / "*.jsonl"), "--text-field", "body"]) == 0
    ids = np.array([*"né".encode(), 256, *b"x", 256, *b"yz"], "<u4")
    [line] = capsys.readouterr().out.splitlines()
    assert json.loads(line) == {"documents": 3, "tokens": 8, "sha256": hashlib.sha256(ids).hexdigest()}


def test_prepare_takes_the_model_s_vocabulary_for_token_files(tmp_path, capsys):
    np.array([1, 300], "<u2").tofile(tmp_path / "ids.bin")
    assert main(["prepare", str(tmp_path / "ids.bin")]) == 1
    assert main(["prepare", str(tmp_path / "ids.bin"), "--vocab-size", "301"]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == 2


def test_greedy_generation_takes_the_likeliest_tokens(run, capsys):
    assert main(["generate", str(run), "--prompt", "3 t", "--tokens", "5", "--temperature", "0"]) == 0
    model, ids = mhc.load_model(run), list(b"3 t")
    for _ in range(5):
        ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))
    assert capsys.readouterr().out == bytes(ids).decode() + "\n"


def test_a_seed_repeats_a_sample_longer_than_the_training_length(run, capsys):
    samples = []
    for seed in "001":
        assert main(["generate", str(run), "--tokens", "20", "--top-k", "5", "--seed", seed]) == 0
        samples.append(capsys.readouterr().out)
    assert samples[0] == samples[1] != samples[2]
    assert len(samples[0]) == 21


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["prepare", "nowhere.txt"], "nowhere.txt does not exist"),
        (["generate", "nowhere"], "nowhere does not exist"),
        (["generate", "."], "holds no checkpoint"),
        (["generate", ".", "--tokens", "-1"], "--tokens must be 0 or more"),
        (["generate", ".", "--temperature", "nan"], "--temperature must be"),
        (["train", "data.seq_len=0"], "data.seq_len must be"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    assert main(words) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def examples(page):
    """The page's `mhc train` commands that need only one process."""
    lines = re.findall(r"^mhc train .*", (DOCS / page).read_text("utf-8"), re.MULTILINE)
    return [shlex.split(line, comments=True)[2:] for line in lines if "trainer.devices" not in line]


@pytest.mark.parametrize(
    "words", examples("data.md") + examples("training.md") + examples("other-models.md"), ids=" ".join
)
def test_the_examples_in_the_docs_run(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    for folder in ("shards", "distilbert/distilgpt2"):  # A folder comes before the hub's model of that name.
        Path(folder).mkdir(parents=True)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.train_from_iterator([jobs.TEXT], trainers.BpeTrainer(vocab_size=40, show_progress=False))
    tokenizer.save("distilbert/distilgpt2/tokenizer.json")
    for name in ("notes.txt", "more.txt", "web", "code", "books", "papers", "old", "books-val.txt"):
        Path(name).write_text(name + jobs.TEXT[: 900 if "val" in name else None])
    Path("shards/0.jsonl.zst").write_bytes(zstandard.compress(json.dumps({"content": jobs.TEXT}).encode()))
    for name, count in (("train.bin", 500), ("val.bin", 30)):
        np.array(tokenizer.encode(jobs.TEXT).ids[:count], "<u2").tofile(name)

    tiny = jobs.arguments(tmp_path / "run", "trainer.max_steps=1", "sample.tokens=2")
    if "init_from=runs/first" in words:
        assert main(["train", *tiny, "run_dir=runs/first"]) == 0
    if any(word.startswith("model=") for word in words):
        tiny = [word for word in tiny if not word.startswith("model.")]
        monkeypatch.setitem(sys.modules, "my", nets)
        config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        transformers.GPT2LMHeadModel(config).save_pretrained("distilbert/distilgpt2")
    keys = {word.lstrip("+").partition("=")[0] for word in words} - {"trainer.max_steps"}
    words = [word for word in words if not word.startswith("trainer.max_steps")]
    assert main(["train", *words, *(word for word in tiny if word.partition("=")[0] not in keys)]) == 0
    assert [path for path in tmp_path.rglob("summary.json") if path.parent.name != "first"]

"""`mhc eval`, against a run's own validation and against a plain loop over the windows."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from torch import nn

import mhc
from mhc import cli, data
from mhc.errors import UsageError
from mhc.formats.load import find_tokenizer
from mhc.training.evaluate import evaluate
from mhc.training.run import train
from tests.training import jobs

DOCUMENTS = ["7 times 8 is 56.", "Café 专家", "x", "3 times 3 is 9, and no more."]
FIXTURE = Path(__file__).parents[1] / "fixtures/v1"


class Bigram(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.table = nn.Embedding(vocab_size, vocab_size)

    def forward(self, ids):
        return self.table(ids)

    def loss(self, ids, targets):
        return 2 * F.cross_entropy(self(ids).flatten(0, 1), targets.flatten())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluate")
    (folder / "val.jsonl").write_text("".join(json.dumps({"body": text}) + "\n" for text in DOCUMENTS))
    (folder / "train.jsonl").write_text("".join(json.dumps({"body": line}) + "\n" for line in jobs.TEXT.splitlines()))
    return folder


def trained(folder, name, model=None, **changes):
    changes = {"trainer__max_steps": 2, "data__val_path": folder / "val.jsonl", "data__text_field": "body"} | changes
    config = jobs.settings(folder / name, data__path=folder / "train.jsonl", **changes)
    config["model"] = model or config["model"]
    return folder / name, train(config)["val_loss"]


@pytest.fixture(scope="module")
def masked(folder):
    return trained(folder, "masked", data__mask_documents=True, optim__lr=0.05)


def test_the_command_prints_one_line_that_agrees_with_the_run(folder, masked, capsys):
    run, val_loss = masked
    capsys.readouterr()
    assert cli.main(["eval", str(run), str(folder / "val.jsonl"), "--batch-size", "3"]) == 0
    out, err = capsys.readouterr()
    size = len("".join(DOCUMENTS).encode()) - 1
    targets = size + len(DOCUMENTS) - 1
    bits = val_loss * targets / math.log(2)
    expected = {"loss": val_loss, "perplexity": math.exp(val_loss), "bits_per_byte": bits / size, "tokens": targets}
    assert json.loads(out) == pytest.approx(expected, rel=1e-5)
    assert "Scoring" in err
    assert abs(evaluate(run, folder / "val.jsonl", mask_documents=False)["loss"] - val_loss) > 1e-4


@pytest.mark.parametrize("name", ["last.ckpt", "safetensors"])
@pytest.mark.parametrize("seq_len", [None, 5])
def test_what_the_release_saved_scores_as_a_plain_loop_does(tmp_path, name, seq_len):
    (tmp_path / "a.txt").write_text(text := "é: 7 times 8 is 56, and 3 times 3 is 9.")
    ids, model, window = torch.tensor(list(text.encode())), mhc.load_model(FIXTURE / name), seq_len or 16
    logits = torch.cat([model(part[None])[0] for part in ids[:-1].split(window)])
    loss = F.cross_entropy(logits.double(), ids[1:]).item()
    scores = evaluate(FIXTURE / name, tmp_path / "a.txt", seq_len=seq_len)
    assert (scores["loss"], scores["bits_per_byte"]) == pytest.approx((loss, loss / math.log(2)), rel=1e-5)


def test_token_files_score_as_their_text_does(folder, masked, tmp_path):
    tokens = data.prepare(folder / "val.jsonl", find_tokenizer(masked[0]), text_field="body").tokens
    for index, part in enumerate(np.split(tokens, [20])):
        part.tofile(tmp_path / f"{index}.bin")
    assert evaluate(masked[0], tmp_path) == evaluate(masked[0], folder / "val.jsonl")


@pytest.mark.parametrize("format", ["safetensors", "transformers"])
def test_an_export_scores_as_its_run_does(folder, masked, tmp_path, format):
    assert cli.main(["export", str(masked[0]), str(tmp_path / "out"), "--format", format]) == 0
    assert evaluate(tmp_path / "out", folder / "val.jsonl")["loss"] == pytest.approx(masked[1], rel=1e-5)


def test_a_window_is_no_longer_than_the_corpus(tmp_path):
    (tmp_path / "a.txt").write_text("7 times 8 " * 50)
    lengths = set()

    def note(module, args):
        if isinstance(module, nn.Embedding):
            lengths.add(args[0].shape)
            assert args[0].numel() < 1000  # Before the attention would take minutes.

    with nn.modules.module.register_module_forward_pre_hook(note):
        scores = evaluate(FIXTURE / "last.ckpt", tmp_path / "a.txt", seq_len=100_000, batch_size=10**9)
    assert (lengths, scores["tokens"]) == ({(1, 499)}, 499)


def test_the_precision_is_that_of_the_run(folder):
    run, val_loss = trained(folder, "bf16", trainer__precision="bf16-mixed", optim__lr=0.05)
    assert evaluate(run, folder / "val.jsonl")["loss"] == pytest.approx(val_loss, abs=1e-5)
    assert 1e-5 < abs(evaluate(run, folder / "val.jsonl", precision="32-true")["loss"] - val_loss) < 0.05


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-true", torch.bfloat16), ("64-true", torch.float64)])
def test_a_true_precision_converts_the_weights(folder, masked, precision, dtype):
    seen = set()

    def note(module, args):
        if isinstance(module, nn.Embedding):
            seen.add(module.weight.dtype)

    with mhc.use_backend("portable"), nn.modules.module.register_module_forward_pre_hook(note):
        loss = evaluate(masked[0], folder / "val.jsonl", precision=precision)["loss"]
    assert seen == {dtype}
    assert loss == pytest.approx(masked[1], abs=0.05)


def test_a_custom_model_needs_trust_and_only_scored_bytes_count(folder):
    """This tokenizer drops white space and knows few words, and its decoder puts spaces between them."""
    words = Tokenizer(models.WordLevel(unk_token="[UNK]"))
    words.normalizer, words.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    words.train_from_iterator([jobs.TEXT], trainers.WordLevelTrainer(special_tokens=["[UNK]"], show_progress=False))
    words.save(str(folder / "words.json"))
    with pytest.warns(UserWarning, match="unknown token"):
        run, val_loss = trained(
            folder, "custom", {"_target_": f"{__name__}.Bigram"}, data__tokenizer=folder / "words.json"
        )
    with pytest.raises(UsageError, match="--trust-code"):
        evaluate(run, folder / "val.jsonl")
    with pytest.warns(UserWarning, match="unknown token"):
        scores = evaluate(run, folder / "val.jsonl", trust_code=True)
    assert scores["loss"] == pytest.approx(val_loss, rel=1e-5)
    known = [word for text in DOCUMENTS for word in words.encode(text).tokens if word != "[UNK]"]
    assert known == ["7", "times", "8", "is", "56", ".", "3", "times", "3", "is", "9", "."]
    size = len("7 times 8 is 56 .") + len("3 times 3 is 9 .") - len("7")  # The text has at least these ten spaces.
    assert scores["bits_per_byte"] == pytest.approx(val_loss * scores["tokens"] / math.log(2) / size, rel=1e-5)

    (folder / "words.json").unlink()
    for path in [run, run / "checkpoints", run / "checkpoints/last.ckpt"]:
        assert find_tokenizer(path).encode("7 times") == words.encode("7 times").ids


def test_a_pretrained_model_agrees_with_its_run(folder):
    from transformers import GPT2Config, GPT2LMHeadModel

    shape = {"vocab_size": 300, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=256, eos_token_id=256)).save_pretrained(folder / "gpt2")
    model = jobs.composed("model=pretrained", f"model.name={folder / 'gpt2'}")["model"]
    run, val_loss = trained(folder, "pretrained", model, data__mask_documents=True)
    assert evaluate(run, folder / "val.jsonl")["loss"] == pytest.approx(val_loss, rel=1e-5)
    with pytest.raises(UsageError, match="--seq-len=9 is more than the 8 positions"):
        evaluate(run, folder / "val.jsonl", seq_len=9)


@pytest.mark.device
def test_an_accelerator_is_used_and_agrees_with_the_cpu(folder, masked):
    devices = set()
    with nn.modules.module.register_module_forward_pre_hook(lambda _, args: devices.add(args[0].device.type)):
        scores = evaluate(masked[0], folder / "val.jsonl", precision="32-true")
    assert "cpu" not in devices
    assert scores == pytest.approx(evaluate(masked[0], folder / "val.jsonl", accelerator="cpu"), rel=1e-3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.txt"], "missing.txt does not exist"),
        (["one.txt"], "too short"),
        (["ids.bin", "--mask-documents"], "--mask-documents finds no end token (256)"),
        (["one.txt", "--seq-len", "0"], "--seq-len must be 1 or more"),
        (["one.txt", "--accelerator", "abacus"], "--accelerator=abacus is not available"),
        (["one.txt", "--precision", "3"], "--precision must be"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    Path("one.txt").write_text("x")
    Path("ids.bin").write_bytes(bytes(20))
    assert cli.main(["eval", str(FIXTURE / "last.ckpt"), *words]) == 1
    out, err = capsys.readouterr()
    assert not out
    assert message in err.splitlines()[-1]


@pytest.mark.parametrize("name", ["last.ckpt", "safetensors", "tensor-cache/config.json", "."])
def test_find_tokenizer_takes_what_the_release_saved(name):
    assert find_tokenizer(FIXTURE / name).name == "bytes"

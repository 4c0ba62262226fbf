"""Files that earlier versions wrote still open, export and resume. tests/fixtures/make.py writes a new set."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from lightning.pytorch import Callback
from safetensors.torch import load_file
from torch.testing import assert_close

import mhc
from mhc import cli, data
from mhc.data import cache
from mhc.formats import checkpoint, export
from mhc.formats.load import load_saved
from tests.training import jobs

FIXTURES = Path(__file__).parents[1] / "fixtures"
SETS = sorted(FIXTURES.glob("v[0-9]*"))
every_set = pytest.mark.parametrize("folder", SETS, ids=lambda folder: folder.name)
RECORDS = sorted(FIXTURES.rglob("*.resumed.safetensors"))
every_checkpoint = pytest.mark.parametrize(
    "record", RECORDS, ids=lambda path: path.relative_to(FIXTURES).as_posix().partition(".")[0]
)


def test_each_format_version_has_a_fixture():
    checkpoints = {torch.load(folder / "last.ckpt", weights_only=True)["format_version"] for folder in SETS}
    assert checkpoints == set(range(1, checkpoint.FORMAT_VERSION + 1))
    folders = {torch.load(path, weights_only=True)["format_version"] for path in FIXTURES.rglob("header.pt")}
    assert folders == set(range(1, checkpoint.SHARDED_VERSION + 1))
    for format in ("safetensors", "tensor-cache"):
        exports = {json.loads((folder / format / "config.json").read_text())["format_version"] for folder in SETS}
        assert exports == set(range(1, export.FORMAT_VERSION + 1))
    assert list(FIXTURES.glob(f"*/tokens/*.v{cache.FORMAT_VERSION}.tokens"))


@every_set
@pytest.mark.parametrize(("name", "dtype"), [("last.ckpt", "fp32"), ("safetensors", "fp32"), ("tensor-cache", "bf16")])
def test_a_stored_model_gives_the_logits_it_gave(folder, name, dtype):
    saved, expected = load_saved(folder / name), load_file(folder / "expected.safetensors")
    assert saved.model.head.weight.dtype == export.DTYPES[dtype]
    assert saved.tokenizer.encode("7 times") == expected["ids"][0].tolist()
    assert saved.seq_len == 16
    assert_close(saved.model.float()(expected["ids"]), expected[dtype], atol=1e-4, rtol=0)


@every_set
def test_a_token_cache_is_used_if_of_this_version_and_rebuilt_if_not(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("MHC_CACHE_DIR", str(tmp_path))
    (entry,) = shutil.copytree(folder / "tokens", tmp_path / "tokens").iterdir()
    current = entry.name.endswith(f".v{cache.FORMAT_VERSION}.tokens")
    corpus = data.prepare(folder / "corpus.txt", data.load_tokenizer("bytes"), progress=False)
    assert corpus.tokens.tolist() == list((folder / "corpus.txt").read_bytes())
    assert (list(entry.parent.iterdir()) == [entry]) == current  # Building takes a lock file.


def source_of(record):
    """The run folder or the checkpoint that a record was made from."""
    run = record.with_name(record.name.partition(".")[0])
    return run if run.exists() else run.with_suffix(".ckpt")


def assert_logits(model, record):
    expected = load_file(record)
    output = model(expected["inputs"][0, :1])
    assert_close(getattr(output, "logits", output)[0, -4:], expected["logits"], atol=1e-4, rtol=0)


@every_checkpoint
def test_a_checkpoint_and_its_export_give_the_logits_it_gave(record, tmp_path):
    assert_logits(mhc.load_model(source_of(record)), record)
    assert cli.main(["export", str(source_of(record)), str(tmp_path / "out"), "--format", "safetensors"]) == 0
    assert_logits(mhc.load_model(tmp_path / "out"), record)


@pytest.mark.parametrize("name", ["top-1", "pretrained"])
def test_a_run_exports_to_transformers(name, tmp_path):
    run, out = FIXTURES / "v2/runs" / name, tmp_path / "out"
    assert cli.main(["export", str(run), str(out), "--format", "transformers"]) == 0
    assert_logits(open_in_transformers(out), run.with_suffix(".resumed.safetensors"))


def open_in_transformers(folder):
    import mhc.integrations.transformers  # noqa: F401 (it registers the connections)

    return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)


@pytest.fixture(autouse=True)
def _own_code_cache(tmp_path, monkeypatch):
    """transformers copies an export's code into a package, whose place Python remembers."""
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "modules"), *sys.path])
    monkeypatch.delitem(sys.modules, "transformers_modules", raising=False)
    yield
    sys.modules.pop("transformers_modules", None)


def test_stored_transformers_exports_give_the_logits_they_gave():
    expected = load_file(FIXTURES / "v2/expected.safetensors")
    logits = open_in_transformers(FIXTURES / "v2/transformers")(expected["ids"]).logits
    assert_close(logits, expected["fp32"], atol=1e-4, rtol=0)
    tuned = open_in_transformers(FIXTURES / "v2/transformers-pretrained")
    assert_logits(tuned, FIXTURES / "v2/runs/pretrained.resumed.safetensors")


class Recorder(Callback):
    batches = []  # noqa: RUF012 (the command line makes the instance)

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append(batch)


@every_checkpoint
def test_a_run_resumes_on_the_batches_that_it_would_have_had(record, tmp_path, monkeypatch):
    version, *inside = source_of(record).relative_to(FIXTURES).parts
    monkeypatch.chdir(shutil.copytree(FIXTURES / version, tmp_path / version))
    monkeypatch.setattr(Recorder, "batches", [])
    if inside[0] == "runs":
        run = Path(*inside)
        words = ["resume=auto"]
    else:
        run = Path("run")
        words = [*Path("settings.txt").read_text().split(), f"resume={inside[0]}", "trainer.max_steps=24"]
    words += ["trainer.devices=1", "parallel.experts=1"]
    words += [f"run_dir={run}", "sample.tokens=0", f"+callbacks.record._target_={__name__}.Recorder"]
    assert cli.main(["train", *words]) == 0

    expected = load_file(record)
    for part in expected.keys() & {"inputs", "targets", "document_ids"}:
        assert torch.equal(torch.stack([getattr(batch, part) for batch in Recorder.batches]), expected[part])
    steps = len(expected["step"])
    for name in ("step", "tokens"):
        assert jobs.column(run, name)[-steps:] == expected[name].tolist()
    losses = jobs.column(run, "loss")[-steps:]
    assert losses[0] == pytest.approx(expected["loss"][0].item(), abs=1e-4)
    if run.name == "top-1":  # The task's loss now trains its router, so the updates are others.
        return
    assert losses == pytest.approx(expected["loss"].tolist(), abs=2e-3)
    assert jobs.summary(run)["val_loss"] == pytest.approx(expected["val_loss"].item(), abs=2e-3)

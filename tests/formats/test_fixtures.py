"""Files that earlier versions wrote still open. tests/fixtures/make.py writes a new set."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from mhc import data
from mhc.data import cache
from mhc.formats import checkpoint, export
from mhc.formats.load import load_saved

FIXTURES = Path(__file__).parents[1] / "fixtures"
SETS = sorted(FIXTURES.glob("v[0-9]*"))
every_set = pytest.mark.parametrize("folder", SETS, ids=lambda folder: folder.name)


def test_each_format_version_has_a_fixture():
    checkpoints = {torch.load(folder / "last.ckpt", weights_only=True)["format_version"] for folder in SETS}
    assert checkpoints == set(range(1, checkpoint.FORMAT_VERSION + 1))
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


@every_set
@pytest.mark.slow
def test_a_run_goes_on_from_a_stored_checkpoint(folder, tmp_path):
    for name in ("corpus.txt", "last.ckpt"):
        shutil.copy(folder / name, tmp_path)
    settings = [*(folder / "settings.txt").read_text().split(), "run_dir=run", "resume=last.ckpt"]
    command = [sys.executable, "-m", "mhc.cli", "train", *settings, "trainer.max_steps=22"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "after step 20" in result.stdout + result.stderr
    assert json.loads((tmp_path / "run/summary.json").read_text())["step"] == 22

"""docs/fine-tuning.md: its commands as written but for the number of steps, and its job on two ranks."""

import io
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

import mhc
from mhc import cli
from tests.integrations import tiny
from tests.training import jobs
from tests.training.lora_jobs import comparable_jobs, stock_base

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_recipe_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/fine-tuning.md").read_text()
    shell, python = (re.findall(rf"```{kind}\n(.*?)```", page, re.DOTALL)[0] for kind in ("sh", "python"))
    shorter = {"train": ["trainer.max_steps=3", "data.batch_size=1", "data.val_fraction=0.01"]}
    for words in map(shlex.split, shell.replace("\\\n", " ").splitlines()):
        if words[0] == "python":
            runpy.run_path(str(ROOT / words[1]), run_name="__main__")
            Path("test.jsonl").write_text("".join(Path("test.jsonl").read_text().splitlines(keepends=True)[:3]))
            continue
        if words[0] == "echo":
            monkeypatch.setattr(sys, "stdin", io.StringIO(f"{words[1]}\n"))
            words = [*words[3:], "--tokens=5"]
        assert cli.main([*words[1:], *shorter.get(words[1], [])]) == 0, words

    before, after = (json.loads(line)["loss"] for line in capsys.readouterr().out.splitlines() if "perplexity" in line)
    assert after < before - 0.1
    exec(python.replace('"runs/adapter"', '"runs/adapter", dtype="float32"'), opened := {})
    ids = torch.arange(100, 108)[None]
    with torch.no_grad():
        ours, theirs = mhc.load_model("runs/bookings")(ids).logits, opened["model"](ids).logits
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    jobs.job(folder / "reference", model__quant="none")
    stock_base(folder / "llama", "llama")
    stock_base(folder / "deepseek_v4", "deepseek_v4", config=tiny.config("deepseek_v4"))
    for name, (job, _) in comparable_jobs(folder).items():
        job(folder / f"{name}-alone")
    meeting = ["--master-addr=127.0.0.1", f"--master-port={find_free_network_port()}", "--nproc-per-node=2"]
    command = [sys.executable, "-m", "torch.distributed.run", *meeting, "-m", "tests.training.lora_jobs", str(folder)]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, timeout=540)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", ["experts", "fsdp", "v4"])
def test_two_ranks_train_as_one_process_and_resume_exactly(two_ranks, name):
    run, alone = two_ranks / name, two_ranks / f"{name}-alone"
    assert jobs.summary(run)["ranks"] == 2
    assert any(".experts.lora." in key for key in jobs.tensors(run)) == (name != "fsdp")
    torch.testing.assert_close(jobs.tensors(run), jobs.tensors(alone), rtol=0, atol=1e-4)
    for column in ("loss", "val_loss", "grad_norm"):
        assert jobs.column(run, column) == pytest.approx(jobs.column(alone, column), rel=1e-4), column
    torch.testing.assert_close(jobs.tensors(run), jobs.tensors(two_ranks / f"{name}-resumed"), rtol=0, atol=0)

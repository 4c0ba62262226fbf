"""What whole steps of `mhc train` ask of a GPU, seen on a fake one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from tests.training import jobs


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    pytest.importorskip("triton")
    folder = tmp_path_factory.mktemp("fake")
    command = [sys.executable, "-m", "tests.training.fake_gpu_jobs", folder]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "seen.json").read_text())


def names(work, measure="name"):
    return [item["name"] for item in work if item[measure]]


@pytest.mark.slow
@pytest.mark.parametrize("job", ["adamw", "muon, documents", "graph", "chat", "graph, recomputed int8"])
def test_a_step_has_one_host_sync(steps, job):
    assert names(steps[job], "syncs") == ["copy to the host"]
    assert len(names(steps[job], "uploads")) >= 2  # The next batch, which waits for nothing.
    clipping, optimizers = "reciprocal", {"_fused_adamw_", *(["baddbmm"] if "muon" in job else [])}
    assert {"dispatch_kernel", clipping, *optimizers} <= set(names(steps[job]))


@pytest.mark.slow
@pytest.mark.parametrize("job", ["graph", "graph, recomputed int8"])
def test_a_capture_holds_the_passes_and_nothing_of_the_host_s(steps, job):
    begin, end = (names(steps[job]).index(f"{edge} capture") for edge in ("begin", "end"))
    captured = steps[job][begin:end]
    assert names(captured, "syncs") == names(captured, "uploads") == []
    assert names(captured).count("embedding_dense_backward") == 2  # Both micro-batches, to their end.


@pytest.mark.slow
def test_the_fake_gpu_notices_each_kind_of_sync(steps):
    assert {name: len(names(work, "syncs")) for name, work in steps["syncs"].items()} == dict.fromkeys(
        ["item", "tolist", "mask", "nonzero", "unique", "tensor", "pageable", "blocking", "within an op"], 1
    )


@pytest.mark.device
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_step_on_a_real_gpu_has_one_host_sync(tmp_path, recwarn):
    class Watch(Callback):
        def on_train_batch_start(self, trainer, *_):
            torch.cuda.set_sync_debug_mode("warn" if trainer.global_step == 2 else "default")

    keys = {"trainer__accelerator": "cuda", "trainer__devices": 1, "trainer__val_check_interval": None}
    keys |= {"data__mask_documents": True, "data__micro_batch_size": 4, "checkpoint__every": 0}
    jobs.job(tmp_path / "run", Watch(), optim="muon", **keys)
    assert sum("called a synchronizing CUDA operation" in str(each.message) for each in recwarn) == 1

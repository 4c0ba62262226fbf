"""Sharded checkpoints: PyTorch's format, background writes, and the folders of version 1."""

import errno
import shutil
import threading
from copy import copy
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import mhc
from mhc.errors import UsageError
from mhc.training.cli.app import main
from mhc.training.ranks import RunStopped
from tests.training import jobs

V1 = Path(__file__).parents[1] / "fixtures/v1"
SHARDED = {"checkpoint__sharded": True, "checkpoint__every": 1, "checkpoint__keep": 3, "trainer__max_steps": 3}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = tmp_path_factory.mktemp("sharded") / "run"
    jobs.job(run, **SHARDED)
    return run


@pytest.fixture
def copied(trained, tmp_path):
    return Path(shutil.copytree(trained / "checkpoints/last.ckpt", tmp_path / "copy.ckpt"))


def test_pytorch_s_converter_reads_what_we_read(trained, tmp_path):
    dcp_to_torch_save(trained / "checkpoints/last.ckpt", tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt", weights_only=True)
    torch.testing.assert_close(whole["state_dict"] | whole["optimizer"], jobs.tensors(trained), rtol=0, atol=0)


def test_the_pickled_metadata_is_never_opened(trained, copied):
    (copied / ".metadata").write_bytes(b"not a pickle")
    torch.testing.assert_close(jobs.tensors(copied), jobs.tensors(trained), rtol=0, atol=0)


def test_one_flipped_bit_in_a_shard_is_noticed(copied):
    content = bytearray((copied / "__0_0.distcp").read_bytes())
    content[content.index(mhc.load_model(copied).head.weight.detach().numpy().tobytes())] ^= 1
    (copied / "__0_0.distcp").write_bytes(content)
    with pytest.raises(UsageError, match=r"damaged.*checksum"):
        mhc.load_model(copied)


def test_a_background_write_keeps_its_own_step_while_training_goes_on(trained, tmp_path, monkeypatch):
    run, stepped, write = tmp_path / "run", threading.Event(), dcp.FileSystemWriter.write_data

    class Release(jobs.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 2:
                assert not (run / "checkpoints/last.ckpt").exists()
                stepped.set()

    def write_later(*args):
        assert stepped.wait(120)
        return write(*args)

    monkeypatch.setattr(dcp.FileSystemWriter, "write_data", write_later)
    jobs.job(run, Release(), checkpoint__background=True, **SHARDED)
    for name in ("step-00000001.ckpt", "last.ckpt"):
        ours, theirs = (jobs.tensors(folder / "checkpoints" / name) for folder in (run, trained))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("background", [False, True])
def test_a_failed_write_stops_the_run_and_leaves_the_last_one(tmp_path, monkeypatch, background):
    run, write = tmp_path / "run", dcp.FileSystemWriter.write_data

    def write_once(*args):
        if (run / "checkpoints/last.ckpt").exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(*args)

    monkeypatch.setattr(dcp.FileSystemWriter, "write_data", write_once)
    with pytest.raises(RunStopped, match=r"step-00000002.*No space left.*step 1 is whole"):
        jobs.job(run, checkpoint__background=background, **SHARDED)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["last.ckpt", "step-00000001.ckpt"]


@pytest.mark.parametrize("background", [False, True])
def test_saving_does_not_need_torch_to_fill_in_the_metadata_it_returns(trained, tmp_path, monkeypatch, background):
    """torch 2.11's writer fills in a copy."""
    finish = dcp.FileSystemWriter.finish
    monkeypatch.setattr(dcp.FileSystemWriter, "finish", lambda self, data, results: finish(self, copy(data), results))
    jobs.job(tmp_path / "run", checkpoint__background=background, **SHARDED)
    torch.testing.assert_close(jobs.tensors(tmp_path / "run"), jobs.tensors(trained), rtol=0, atol=0)


def test_a_folder_of_version_1_resumes_as_it_did_then(tmp_path, monkeypatch):
    """Two ranks of version 0.1 wrote both folders, at steps 18 and 20 of one run."""
    monkeypatch.setenv("MHC_BACKEND", "portable")  # Its odd shapes would need kernels of their own.
    settings = [*(V1 / "settings.txt").read_text().split(), f"data.path={V1}/corpus.txt", "sample.tokens=0"]
    settings += ["trainer.devices=1", "parallel.experts=1"]
    assert main([*settings, f"run_dir={tmp_path}/run", f"resume={V1}/sharded.ckpt", "checkpoint.sharded=true"]) == 0
    assert jobs.column(tmp_path / "run", "step") == [19, 20]
    later = jobs.tensors(V1 / "sharded-2-steps-later.ckpt")
    torch.testing.assert_close(jobs.tensors(tmp_path / "run"), later, rtol=0, atol=2e-4)

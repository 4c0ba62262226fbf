"""Tiny jobs, and readers of what they leave behind."""

import copy
import csv
import functools
import gc
import json
import os
import signal
from pathlib import Path

import torch
from hydra import compose, initialize_config_dir
from lightning.pytorch import Callback
from omegaconf import OmegaConf

from mhc.formats.checkpoint import read_checkpoint
from mhc.training.presets import config_dir
from mhc.training.run import train

TINY = {
    "model.dim": 16,
    "model.layers": 2,
    "model.heads": 2,
    "model.sinkhorn_iters": 4,
    "model.num_experts": 4,
    "model.hidden_dim": 16,
    "data.seq_len": 8,
    "data.batch_size": 8,
    "data.val_fraction": 0.006,
    "optim.warmup_steps": 2,
    "trainer.max_steps": 6,
    "trainer.accelerator": "cpu",
    "trainer.val_check_interval": 2,
    "trainer.enable_progress_bar": False,
    "checkpoint.every": 2,
    "sample.tokens": 0,
}
TEXT = "".join(f"{a} times {b} is {a * b}.\n" for a in range(20) for b in range(20))

gc.freeze()  # Each job starts with a collection, which need not walk through all that torch has imported.


def corpus(folder):
    path = Path(folder, "corpus.txt")
    if not path.exists():
        path.write_text(TEXT)
    return path


def arguments(run, *extra):
    """The command line of a tiny job, whose corpus lies beside its run folder."""
    words = [f"{key}={value}" for key, value in TINY.items()]
    keys = {word.partition("=")[0] for word in extra}
    words += [f"data.path={corpus(run.parent)}", f"run_dir={run}"]
    return [*(word for word in words if word.partition("=")[0] not in keys), *extra]


@functools.cache
def composed(*overrides):
    with initialize_config_dir(str(config_dir()), version_base="1.3"):
        return OmegaConf.to_container(compose("train", list(overrides)), resolve=True)


def settings(run, optim="adamw", words=(), **changes):
    """The settings of a tiny job. `words` choose presets; in `changes`, two underscores stand for a dot."""
    config = copy.deepcopy(composed(f"optim={optim}", *words))
    tiny = {key: value for key, value in TINY.items() if "dim" in config["model"] or not key.startswith("model.")}
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    for key, value in (tiny | {"data.path": corpus(run.parent), "run_dir": run} | changes).items():
        section, _, name = key.rpartition(".")
        (config[section] if section else config)[name] = str(value) if isinstance(value, Path) else value
    return config


def job(run, *callbacks, **changes):
    return train(settings(run, **changes), callbacks)


def tensors(path):
    checkpoint = read_checkpoint(path)
    return {name: stored.read() for name, stored in (checkpoint.state_dict | checkpoint.optimizer).items()}


def saved_step(path):
    return read_checkpoint(path).header["global_step"]


def rows(run):
    return list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))


def column(run, name):
    return [float(row[name]) for row in rows(run) if row[name]]


def summary(run):
    return json.loads((run / "summary.json").read_text())


def assert_identical(run, other):
    torch.testing.assert_close(tensors(run), tensors(other), rtol=0, atol=0)
    for name in ("step", "tokens", "loss", "val_loss", "grad_norm", "lr"):
        assert [row[name] for row in rows(run)] == [row[name] for row in rows(other)], name


class During(Callback):
    """Calls `action(module)` inside the given steps, which count from 1: after backward, before the update."""

    def __init__(self, steps, action, rank=0):
        self.steps, self.action, self.rank = steps, action, rank

    def on_after_backward(self, trainer, module):
        if trainer.global_step + 1 in self.steps and trainer.global_rank == self.rank:
            self.action(module)


def terminate(module):
    os.kill(os.getpid(), signal.SIGTERM)


def crash(module):
    raise RuntimeError("power cut")

"""Kill a run with SIGKILL at random moments, resume it each time, and compare it with an unbroken run.

    python benchmarks/kills.py [--kills 20] [--seed 0] [KEY=VALUE ...]

The run saves after every step, so that many kills land in the middle of a write. KEY=VALUE are settings of
train.py, such as trainer.devices=2 parallel.stages=2 checkpoint.sharded=true checkpoint.background=true.
The exit status is 1 if anything was lost.
"""

import argparse
import csv
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from mhc.formats.checkpoint import last_checkpoint, numbered_checkpoints, read_checkpoint

SETTINGS = [
    *("model.dim=32", "model.layers=2", "model.hidden_dim=32", "data.seq_len=16", "data.batch_size=4"),
    *("optim=muon", "checkpoint.every=1", "trainer.val_check_interval=5", "data.val_fraction=0.0005"),
    *("trainer.accelerator=cpu", "trainer.enable_progress_bar=false", "sample.tokens=0", "resume=auto"),
]
STEPS_PER_KILL = 5
TIMEOUT_SECONDS = 600


@dataclass
class Outcome:
    kills: int = 0
    in_mid_write: int = 0
    losses: list[str] = field(default_factory=list)


def train(settings: list[str]) -> None:
    from mhc.training.cli.app import main

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.exit(main(settings))


def start(run: Path, settings: list[str]) -> Any:
    """A new process, forked from one that has loaded Lightning: kills then land in the run, not in imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mhc.training.cli.app", "mhc.training.run"])
    process = context.Process(target=train, args=([*settings, f"run_dir={run}"],))
    process.start()
    return process


def wait_until(process: Any, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while process.is_alive() and not condition():
        if time.monotonic() > deadline:
            process.kill()
            raise TimeoutError("the run hangs")
        time.sleep(0.002)
    if process.exitcode:
        raise RuntimeError(f"the run failed with status {process.exitcode}")


def saved_step(run: Path) -> int:
    """The step that resume=auto would go on from. Raises if that checkpoint is damaged."""
    path = last_checkpoint(run / "checkpoints")
    return 0 if path is None else read_checkpoint(path).header["global_step"]


def written_step(run: Path) -> int:
    return max(numbered_checkpoints(run / "checkpoints"), default=0)


def differences(run: Path, unbroken: Path) -> list[str]:
    found = []
    ours, theirs = read_checkpoint(run), read_checkpoint(unbroken)
    for mine, other in ((ours.state_dict, theirs.state_dict), (ours.optimizer, theirs.optimizer)):
        found += [name for name in other if not torch.equal(mine[name].read(), other[name].read())]
    tables = [list(csv.DictReader((path / "metrics.csv").read_text().splitlines())) for path in (run, unbroken)]
    for column in ("step", "tokens", "loss", "val_loss", "grad_norm", "lr"):
        if [row[column] for row in tables[0]] != [row[column] for row in tables[1]]:
            found.append(f"{column} in metrics.csv")
    return [f"{name} differs from the unbroken run's" for name in found]


def survive(folder: Path, kills: int, seed: int, extra: Sequence[str] = ()) -> Outcome:
    settings = [*SETTINGS, f"trainer.max_steps={STEPS_PER_KILL * (kills + 1)}", *extra]
    unbroken, run = folder / "unbroken", folder / "killed"
    process = start(unbroken, settings)
    began = time.monotonic()
    wait_until(process, lambda: written_step(unbroken) >= 1)
    start_up = time.monotonic() - began
    wait_until(process, lambda: written_step(unbroken) >= 1 + STEPS_PER_KILL)
    step_time = (time.monotonic() - began - start_up) / STEPS_PER_KILL
    wait_until(process, lambda: False)

    chance, outcome, safe = random.Random(seed), Outcome(), 0
    for _ in range(kills):
        before = written_step(run)
        process = start(run, settings)
        if chance.random() < 0.25:  # While it starts and resumes.
            deadline = time.monotonic() + chance.uniform(0, start_up)
            wait_until(process, lambda: time.monotonic() > deadline or written_step(run) > before)  # noqa: B023
        else:
            wait_until(process, lambda: written_step(run) > before)  # noqa: B023
            time.sleep(chance.uniform(0, 3 * step_time))
        process.kill()
        process.join()
        if run.exists():
            with FileLock(run / ".lock", timeout=TIMEOUT_SECONDS):  # Its ranks, if it had any, are gone too.
                pass
        outcome.kills += process.exitcode == -9
        outcome.in_mid_write += any(run.glob("checkpoints/.*.partial"))
        # The newest file may not have become last.ckpt yet; the one before it must have.
        safe, step = max(safe, written_step(run) - 1), saved_step(run)
        if step < safe:
            outcome.losses.append(f"step {safe} had been saved, but the run is back at {step}")
        safe = step
    wait_until(start(run, settings), lambda: False)
    outcome.losses += differences(run, unbroken)
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        outcome = survive(Path(folder), args.kills, args.seed, args.settings)
    print(f"{outcome.kills} kills, {outcome.in_mid_write} of them in the middle of a write")
    print("\n".join(outcome.losses) or "Nothing lost: weights, optimiser and metrics equal the unbroken run's")
    return int(bool(outcome.losses))


if __name__ == "__main__":
    sys.exit(main())

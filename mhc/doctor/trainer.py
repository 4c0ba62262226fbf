"""Short runs of `mhc train`, with Muon, packed documents and micro-batches, which must end as a plain run does."""

import contextlib
import io
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from mhc.doctor.errors import WrongResultError, judge, whole_error
from mhc.doctor.sizes import Size
from mhc.doctor.training import optimizer_settings
from mhc.fields import merge

STEPS, SAVED = 3, 2
STATE_LIMIT, LOSS_LIMIT = 0.1, 5e-3


def resume(size: Size, sharded: bool) -> str:
    """A run, and another from its checkpoint."""
    with _folder() as folder:
        plain, other = folder / "plain", folder / "other"
        _train(size, plain, checkpoint={"sharded": sharded})
        _train(size, other, checkpoint={"sharded": sharded}, resume=str(_checkpoint(plain, SAVED)))
        return _compare(plain, other, "after a resume")


def graph(size: Size) -> str:
    """The first step is eager, the second is captured, and the third only replays."""
    with _folder() as folder:
        plain, other = folder / "plain", folder / "other"
        _train(size, plain)
        _train(size, other, compile="cuda-graph")
        return _compare(plain, other, "with a CUDA graph")


@contextlib.contextmanager
def _folder() -> Iterator[Path]:
    """A scratch folder with a corpus."""
    with tempfile.TemporaryDirectory(prefix="mhc-doctor-") as name:
        texts = (" ".join(f"{a} times {b} is {a * b}." for b in range(1 + a % 7)) for a in range(500))
        Path(name, "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        yield Path(name)


def _train(size: Size, run: Path, **changes: Any) -> None:
    from mhc.training.run import train  # It needs Lightning.

    seq_len = 4 * size.seq_len
    rows, precision = max(1, size.tokens // seq_len), "bf16-mixed" if size.dtype == torch.bfloat16 else "32-true"
    data = {"path": str(run.with_name("corpus.jsonl")), "mask_documents": True, "val_fraction": 0.02}
    trainer = {"max_steps": STEPS, "accelerator": size.device.type, "precision": precision}
    config = {
        "run_dir": str(run),
        "data": data | {"seq_len": seq_len, "batch_size": 2 * rows, "micro_batch_size": rows},
        "model": size.model_options() | {"layers": 1, "hidden_dim": min(size.hidden, 128)},  # for small checkpoints
        "optim": optimizer_settings("muon", size) | {"warmup_steps": 0, "final_fraction": 1.0},
        "trainer": trainer | {"enable_progress_bar": False},
        "checkpoint": {"every": SAVED},
        "health": {"every": 0},  # A step that reads it is never replayed from a graph.
        "sample": {"tokens": 0},
    }
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        summary = train(merge(config, changes))
    if summary["skipped_steps"]:
        raise WrongResultError(f"{summary['skipped_steps']} of {STEPS} steps had a loss or gradient that is not finite")


def _checkpoint(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}.ckpt"


def _compare(plain: Path, other: Path, how: str) -> str:
    """Not by their weights: a GPU's sums are not deterministic, and Muon magnifies rounding where gradients are 0."""
    from mhc.formats.checkpoint import read_checkpoint  # It needs NumPy.

    def state(run: Path) -> torch.Tensor:
        stored = read_checkpoint(_checkpoint(run, STEPS)).optimizer
        tensors = (stored[name].read() for name in sorted(stored))
        return torch.cat([tensor.flatten().float() for tensor in tensors if tensor.ndim])

    got, want = (json.loads((run / "summary.json").read_text())["val_loss"] for run in (other, plain))
    optimizer = judge(whole_error(state(other), state(plain)), f"the optimiser's state {how}", STATE_LIMIT)
    return f"optimiser: {optimizer}; loss: {judge(abs(got / want - 1), f'the validation loss {how}', LOSS_LIMIT)}"

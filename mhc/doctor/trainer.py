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

STEPS, SAVED = 4, 2
# Of the weights' change since step SAVED. A GPU's sums are not deterministic; a lost optimiser state gives far more.
LIMIT = 0.1


def resume(size: Size, sharded: bool) -> str:
    """A run, and another from its checkpoint half way."""
    with _folder() as folder:
        _train(size, folder / "plain", checkpoint={"sharded": sharded})
        _train(
            size, folder / "other", checkpoint={"sharded": sharded}, resume=str(_checkpoint(folder / "plain", SAVED))
        )
        return _compare(folder, "after a resume")


def graph(size: Size) -> str:
    with _folder() as folder:
        _train(size, folder / "plain")
        _train(size, folder / "other", compile="cuda-graph")
        return _compare(folder, "in a CUDA graph")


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
        "sample": {"tokens": 0},
    }
    with contextlib.redirect_stdout(io.StringIO()):
        summary = train(merge(config, changes))
    if summary["skipped_steps"]:
        raise WrongResultError(f"{summary['skipped_steps']} of {STEPS} steps had a loss or gradient that is not finite")


def _checkpoint(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}.ckpt"


def _compare(folder: Path, how: str) -> str:
    from mhc.formats.checkpoint import read_checkpoint  # It needs NumPy.

    def weights(run: str, step: int) -> torch.Tensor:
        stored = read_checkpoint(_checkpoint(folder / run, step)).state_dict
        return torch.cat([stored[name].read().flatten().float() for name in sorted(stored) if "bias" not in name])

    start = weights("plain", SAVED)
    error = whole_error(weights("other", STEPS) - start, weights("plain", STEPS) - start)
    return judge(error, f"the weights' change {how}", LIMIT)

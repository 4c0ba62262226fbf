"""Which of a sweep's numbered folders is a job's. Hydra's numbers shift when a sweep gains or loses a value."""

import itertools
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mhc.training.checkpoint.resume import comparable
from mhc.training.checkpoint.run_dir import WRITTEN, RunFolder
from mhc.training.presets import with_defaults
from mhc.training.settings import Config

# How long a job runs, where, and what it logs. A job that differs only in these goes on, unless they are swept.
INCIDENTAL = (
    *("trainer.max_steps", "trainer.max_time", "trainer.accelerator", "trainer.devices", "trainer.num_nodes"),
    *("trainer.val_check_interval", "trainer.limit_val_batches", "trainer.log_every_n_steps", "trainer.profiler"),
    *("trainer.enable_progress_bar", "trainer.peak_flops", "data.micro_batch_size", "model.recompute"),
    *("parallel.experts", "parallel.shard", "parallel.exchange_chunks"),
    *("parallel.stages", "parallel.schedule", "parallel.stages_per_rank"),
    *("checkpoint", "health", "sample", "logger", "tensorboard", "compile", "checkpoint_blocks", "max_skipped_steps"),
)


class Sweep:
    """The folders of one command's jobs: those that Hydra has `offered`, and those that are `taken`."""

    def __init__(self) -> None:
        self.offered: list[Path] = []
        self.taken: set[Path] = set()

    def folder(self, settings: Config, offered: Path, swept: Iterable[str]) -> Path:
        """The folder whose run has these settings; else Hydra's, `offered`, if that is free; else a new number.

        swept: the keys and the groups that this sweep varies.
        """
        numbered = sorted(
            (path for path in offered.parent.iterdir() if path.name.isdecimal()), key=lambda p: int(p.name)
        )
        ours, swept = comparable(with_defaults(settings)), tuple(swept)
        same, near = [], []
        for path in numbered:
            if path not in self.taken and (saved := RunFolder(path).settings()):
                theirs = comparable(with_defaults(saved))
                keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
                if not keys:
                    same.append(path)
                elif "experiment" not in swept and all(_in(key, INCIDENTAL) and not _in(key, swept) for key in keys):
                    near.append(path)
        others = (offered.with_name(str(number)) for number in itertools.count())
        free = (path for path in itertools.chain([offered], others) if path not in self.taken and _is_free(path))
        chosen = same[0] if same else near[0] if len(near) == 1 else next(free)
        self.taken.add(chosen)
        return chosen

    def tidy(self) -> None:
        """Remove the folders that Hydra made and no job used."""
        for path in self.offered:
            with suppress(OSError):
                path.rmdir()
        for parent in {path.parent for path in self.offered}:
            if [path.name for path in parent.glob("*")] == ["multirun.yaml"]:
                (parent / "multirun.yaml").unlink()
                with suppress(OSError):
                    parent.rmdir()


def _in(key: str, groups: Iterable[str]) -> bool:
    return any(key == group or key.startswith(f"{group}.") for group in groups)


def _is_free(path: Path) -> bool:
    """Hydra's launchers may have put their own files there."""
    return not path.exists() or (
        path.is_dir() and not any((path / name).exists() for name in (*WRITTEN, "checkpoints"))
    )

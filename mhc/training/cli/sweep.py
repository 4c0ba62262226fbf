"""Which of a sweep's numbered folders is a job's. Hydra's numbers shift when a sweep gains or loses a value."""

import itertools
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from mhc.config import find_key, keys_for, redact
from mhc.fields import Tag
from mhc.files import atomic_write
from mhc.training.checkpoint.resume import comparable
from mhc.training.checkpoint.run_dir import WRITTEN, RunFolder


class Sweep:
    """The folders of one command's jobs: those that Hydra has `offered`, and those that are `taken`."""

    def __init__(self) -> None:
        self.offered: list[Path] = []
        self.taken: set[Path] = set()

    def offer(self, folder: Path, sweep_dir: Path) -> None:
        """Note a job's folder. Hydra has just recorded the whole command in `sweep_dir`, secrets and all."""
        self.offered.append(folder)
        if (record := sweep_dir / "multirun.yaml").exists():
            content = yaml.safe_load(record.read_text("utf-8"))
            if redact(content) != content:
                with atomic_write(record) as partial:
                    partial.write_text(yaml.safe_dump(redact(content), sort_keys=False), "utf-8")

    def folder(self, config: Mapping[str, Any], offered: Path, swept: Iterable[str]) -> Path:
        """The folder whose run has this config; else Hydra's, `offered`, if that is free; else a new number.

        A job may differ from its folder's in how long it runs, where, and what it logs, unless the sweep varies that.
        swept: the keys and the groups that this sweep varies.
        """
        numbered = sorted(
            (path for path in offered.parent.iterdir() if path.name.isdecimal()), key=lambda p: int(p.name)
        )
        ours, keys, swept = comparable(config), keys_for(config), tuple(swept)

        def incidental(name: str) -> bool:
            key = find_key(keys, name)
            # These came from `init_from`, which may be gone by now.
            inherited = ours["init_from"] and _in(name, ("model", "data.tokenizer")) and ours.get(name) == key.default
            return bool(not key.affects_result or Tag.LENGTH in key.tags or inherited) and not _in(name, swept)

        same, near = [], []
        for path in numbered:
            if path not in self.taken and (saved := RunFolder(path).settings()):
                theirs = comparable(saved)
                differing = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
                if not differing:
                    same.append(path)
                elif "experiment" not in swept and all(map(incidental, differing)):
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

"""Reading run folders, whether they are finished, stopped, resumed or still being written."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from mhc.adapters import adapter_class
from mhc.config import redact, with_defaults
from mhc.diagnostics.log import HEALTH_FILE, read_readings
from mhc.diagnostics.metrics_file import STEP_COLUMNS, read_table
from mhc.errors import UsageError
from mhc.fields import flatten, nest

Row = dict[str, float]


@dataclass
class Run:
    name: str
    config: dict[str, Any]  # under dotted keys
    rows: list[Row]  # metrics.csv without its empty cells, in order of step
    readings: list[dict[str, Any]]  # health.jsonl
    summary: dict[str, Any] | None  # only a finished run has one

    def __post_init__(self) -> None:
        if math.isfinite(cost := self.flops_per_token):
            self.rows = [row | {"flops": row["tokens"] * cost} if "tokens" in row else row for row in self.rows]

    @property
    def flops_per_token(self) -> float:
        """NaN for a run that logged none."""
        rated = (row for row in self.rows if "flops_per_s" in row and row.get("tokens_per_s"))
        logged = next((row["flops_per_s"] / row["tokens_per_s"] for row in rated), math.nan)
        return float((self.summary or {}).get("flops_per_token", logged))

    @property
    def step(self) -> int:
        return int(self.rows[-1]["step"]) if self.rows else 0

    @property
    def state(self) -> str:
        if self.summary is not None:
            return "finished"
        if not self.rows:
            return "no steps yet"
        finite = all(math.isfinite(self.rows[-1].get(key, 0)) for key in ("loss", "grad_norm", "val_loss"))
        return "unfinished" if finite else "diverged"

    @property
    def val_loss(self) -> float:
        """The final validation loss, or the latest."""
        if self.summary is not None:
            return float(self.summary["val_loss"])
        return next((row["val_loss"] for row in reversed(self.rows) if "val_loss" in row), math.nan)

    @property
    def tokens_per_s(self) -> float:
        """The median, which neither a slow first step nor the health readings move."""
        rates = self.series("tokens_per_s")[1]
        return float(np.median(rates)) if len(rates) else math.nan

    @property
    def peak_memory_mb(self) -> float:
        """Over all starts of the run."""
        peaks = [*self.series("peak_memory_mb")[1], (self.summary or {}).get("peak_memory_mb", math.nan)]
        return max(filter(math.isfinite, peaks), default=math.nan)

    def series(self, key: str, along: str = "tokens") -> np.ndarray:
        """[2, points]: `along`, and the finite values of a column or of a health metric."""
        rows = [row for row in self.rows if along in row and math.isfinite(row.get(key, math.nan))]
        return np.array([(row[along], row[key]) for row in rows], dtype=float).reshape(-1, 2).T

    def health(self, key: str) -> float:
        """A metric of the last reading. A plain residual has no matrix to read: its gain is 1 by definition."""
        if "gain" in key and self.is_residual:
            return 1.0
        value = self.readings[-1]["summary"].get(key) if self.readings else None
        return math.nan if value is None else value

    def layers(self, kind: str) -> dict[str, dict[str, Any]]:
        """The last reading's "connections" or "experts"."""
        return self.readings[-1][kind] if self.readings else {}

    @property
    def is_residual(self) -> bool:
        model = nest(self.config)["model"]
        return adapter_class(model).is_residual(model)

    @property
    def model_key(self) -> str:
        """The key that names the model: a user's class, a pretrained one, or the reference model's connection."""
        return f"model.{adapter_class(nest(self.config)['model']).name_key}"


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[Run]:
    """The runs in these folders, each once. A folder may be a run's, or hold runs at any depth, as a sweep's does."""
    folders: dict[Path, Path] = {}
    for path in map(Path, paths):
        if not path.exists():
            raise UsageError(f"{path} does not exist: give a run's folder, or a sweep's")
        if not (found := list(_run_folders(path))) and not path.name.endswith("multirun.yaml"):  # SWEEP/* has it.
            raise UsageError(f"{path} holds no run: give a folder with a config.yaml and a metrics.csv, or its parent")
        for folder in found:
            folders.setdefault(folder.resolve(), folder)
    if not folders:
        raise UsageError("there is no run to report on: give a run's folder, or a sweep's")
    return [_read_run(folder) for folder in folders.values()]


def _run_folders(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (path / "config.yaml").is_file() and ((path / "metrics.csv").is_file() or (path / "checkpoints").is_dir()):
        yield path
    elif path.is_dir() and path.resolve() not in above:  # A link may lead back up.
        for child in sorted(path.iterdir(), key=lambda child: (len(child.name), child.name)):  # 9 before 10
            yield from _run_folders(child, (*above, path.resolve()))


def _read_run(folder: Path) -> Run:
    config = dict(flatten(redact(with_defaults(_read_mapping(folder / "config.yaml", yaml.safe_load)))))
    summary = _read_mapping(folder / "summary.json", json.loads) if (folder / "summary.json").exists() else None
    if summary is not None and not isinstance(summary.get("val_loss"), int | float):
        raise UsageError(f"{folder / 'summary.json'} has no val_loss: remove it to report the run as unfinished")
    name = os.fsencode(folder).decode("utf-8", "replace")
    return Run(name, config, _read_rows(folder / "metrics.csv"), read_readings(folder / HEALTH_FILE), summary)


def _read_mapping(path: Path, parse: Any) -> dict[str, Any]:
    try:
        content = parse(path.read_text("utf-8"))
    except (ValueError, yaml.YAMLError) as error:
        raise UsageError(f"{path} is damaged, so leave its run out: {error}") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} is damaged, so leave its run out: it holds no keys and values")
    return content


def _read_rows(path: Path) -> list[Row]:
    table = read_table(path, STEP_COLUMNS)
    rows: list[Row] = []
    for cells in table.rows if table.terminated else table.rows[:-1]:  # A last line with no end is cut short.
        row: Row = {}
        step = int(cells["step"])
        for key, cell in cells.items():
            try:
                row |= {key: float(cell)} if cell else {}
            except ValueError as error:
                if key in STEP_COLUMNS:  # A column that the user has added may hold anything.
                    raise UsageError(
                        f"step {step} of {path} has {cell!r} as its {key}: fix or remove that row"
                    ) from error
        while rows and rows[-1]["step"] >= step:  # The run went back, and took these steps again.
            rows.pop()
        rows.append(row)
    return rows

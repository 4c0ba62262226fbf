"""The callback that validates, keeps time, and writes metrics.csv, TensorBoard and the progress bar."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from tqdm import tqdm

from mhc.diagnostics.health import SUMMARY
from mhc.errors import require
from mhc.files import written_whole
from mhc.training import ranks
from mhc.training.data import TextData
from mhc.training.folder import RunFolder
from mhc.training.hardware import peak_memory_mb
from mhc.training.module import LanguageModel

STEP_COLUMNS = ("step", "tokens", "seconds", "loss", "val_loss", "grad_norm", "lr", "tokens_per_s", "peak_memory_mb")
COLUMNS = (*STEP_COLUMNS, *SUMMARY)
WRITE_EVERY_SECONDS = 2.0


class MetricsFile:
    """metrics.csv. Rows wait in memory until `write`."""

    def __init__(self, path: Path, step: int) -> None:
        """Keep the rows up to `step`. Later ones are from steps that were lost, and will be taken again."""
        self.path = path
        self.waiting: list[str] = []
        self._replace([row for row in self._read() if int(row[0]) <= step])

    def add(self, row: dict[str, float]) -> None:
        self.waiting.append(",".join(_cell(row.get(column)) for column in COLUMNS) + "\n")

    def write(self, durable: bool = False) -> None:
        with self.path.open("a", encoding="ascii") as file:
            file.writelines(self.waiting)
            file.flush()
            self.waiting.clear()
            if durable:
                os.fsync(file.fileno())

    def set_val_loss(self, row: dict[str, float]) -> None:
        """Put `row`'s validation loss in the last row, which `row` becomes if its step has none."""
        self.write()
        rows = self._read()
        if not rows or int(rows[-1][0]) != row["step"]:
            rows.append([_cell(row.get(column)) for column in COLUMNS])
        rows[-1][COLUMNS.index("val_loss")] = _cell(row["val_loss"])
        self._replace(rows)

    def _read(self) -> list[list[str]]:
        text = self.path.read_text("ascii", "replace") if self.path.exists() else ""
        lines = text.split("\n")[1:-1]  # A kill may have cut the last line short.
        rows = (line.split(",") for line in lines)
        return [row for row in rows if len(row) == len(COLUMNS) and row[0].isdigit()]

    def _replace(self, rows: list[list[str]]) -> None:
        with written_whole(self.path) as partial:
            partial.write_text("".join(",".join(row) + "\n" for row in [COLUMNS, *rows]), "utf-8")


def _cell(value: float | None) -> str:
    return "" if value is None else str(value) if isinstance(value, int) else f"{value:.9g}"


class Metrics(Callback):
    """All ranks validate and keep time; rank 0 writes."""

    def __init__(self, module: LanguageModel, data: TextData, folder: RunFolder) -> None:
        self.module, self.data, self.folder = module, data, folder
        self.settings = module.config["trainer"]
        self.file: MetricsFile | None = None
        self.tensorboard: Any = None
        self.bar: Any = None
        self.health: dict[str, float] = {}  # a reading of this step, for its row
        self._shown: dict[str, str] = {}
        self._ticked = self._written = time.perf_counter()

    def open(self, step: int) -> None:
        """Start the logs of a run that goes on after `step`. Rank 0 calls this once it holds the folder."""
        self.file = MetricsFile(self.folder.metrics, step)
        if self.module.config["tensorboard"]:
            writer = require("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self.tensorboard = writer(self.folder.path / "tensorboard", purge_step=step + 1)

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        progress = self.module.progress
        if trainer.is_global_zero and self.settings["enable_progress_bar"]:
            interval = 0.25 if sys.stderr.isatty() else 15  # A log file keeps every redraw.
            self.bar = tqdm(
                total=trainer.max_steps, initial=progress.step, unit="step", mininterval=interval, miniters=1
            )
        self._logged = (progress.tokens, progress.seconds)
        self._ticked = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        progress, result, now = self.module.progress, self.module.result, time.perf_counter()
        progress.seconds += now - self._ticked
        self._ticked = now
        last = progress.step == trainer.max_steps
        interval, limit = self.settings["val_check_interval"], self.settings["limit_val_batches"]
        val_loss = None
        if interval and limit != 0 and progress.step % interval == 0 and not last:
            with self.clock_stopped():
                val_loss = self.module.validation_loss(self.data.validation_batches(limit))
        due = progress.step % self.settings["log_every_n_steps"] == 0
        if self.file and (due or last or self.health or val_loss is not None or not result.finite):
            self._log(self.file, val_loss)
        if self.bar is not None:
            self.bar.update()
        if self.file and now - self._written > WRITE_EVERY_SECONDS:
            self._written = now
            self.file.write()

    def on_train_end(self, *_: Any) -> None:
        if self.bar is not None:
            self.bar.close()

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Leave the time that the block takes out of `seconds`."""
        start = time.perf_counter()
        yield
        self._ticked += time.perf_counter() - start

    def sync(self) -> None:
        if self.file:
            self.file.write(durable=True)

    def record_final_validation(self, val_loss: float) -> None:
        progress = self.module.progress
        if self.file:
            row = {"step": progress.step, "tokens": progress.tokens, "seconds": progress.seconds}
            self.file.set_val_loss(row | {"val_loss": val_loss})
        if self.tensorboard:
            self.tensorboard.add_scalar("val_loss", val_loss, progress.step)

    def close(self) -> None:
        self.on_train_end()
        if self.tensorboard:
            self.tensorboard.close()
        if self.file and self.file.waiting:
            try:
                self.file.write()
            except OSError as error:  # The run has ended on an error already, which this must not hide.
                ranks.say(f"the last rows of {self.file.path} are lost: {error}")

    def _log(self, file: MetricsFile, val_loss: float | None) -> None:
        progress = self.module.progress
        tokens, seconds = self._logged
        self._logged = (progress.tokens, progress.seconds)
        row = {
            "step": progress.step,
            "tokens": progress.tokens,
            "seconds": progress.seconds,
            **vars(self.module.result),
            **self.health,
            "tokens_per_s": (progress.tokens - tokens) / (progress.seconds - seconds),
            "peak_memory_mb": peak_memory_mb(self.module.device),
        } | ({} if val_loss is None else {"val_loss": val_loss})
        file.add(row)
        self.health = {}
        if self.tensorboard:
            for name in row.keys() - {"step"}:
                self.tensorboard.add_scalar(name, row[name], progress.step)
        if self.bar is not None:
            self._shown |= {name: f"{row[name]:.3f}" for name in ("loss", "val_loss") if name in row}
            self.bar.set_postfix(self._shown | {"tokens/s": f"{row['tokens_per_s']:,.0f}"}, refresh=False)

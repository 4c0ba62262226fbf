"""The callback that measures the model's health every `health.every` steps, and logs it."""

import warnings
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, Trainer

from mhc.diagnostics import HealthMonitor
from mhc.diagnostics.log import HEALTH_FILE, append_reading, keep_readings
from mhc.diagnostics.monitor import can_watch
from mhc.training import ranks
from mhc.training.callbacks.metrics import Metrics
from mhc.training.checkpoint.run_dir import RunFolder
from mhc.training.module import LanguageModel


class HealthLog(Callback):
    """It comes before `Metrics`, which logs its summary."""

    def __init__(self, module: LanguageModel, folder: RunFolder, metrics: Metrics) -> None:
        self.module, self.folder, self.metrics = module, folder, metrics
        self.every = module.config.health.every
        self.watching: ExitStack | None = None

    def on_fit_start(self, *_: Any) -> None:
        if can_watch(self.module.model):
            self.monitor = HealthMonitor(self.module.model)
        else:
            self.every = 0
        path = self.folder.path / HEALTH_FILE
        ranks.on_first_rank(lambda: keep_readings(path, self.module.progress.step, self.folder.superseded(path)))

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        step = self.module.progress.step + 1
        if self.every and (step % self.every == 0 or step in (1, trainer.max_steps)):
            self.watching = ExitStack()
            self.watching.enter_context(self.monitor.watch())

    def on_train_batch_end(self, *_: Any) -> None:
        if self.watching is None:
            return
        self._stop_watching()
        progress, path = self.module.progress, self.folder.path / HEALTH_FILE
        with warnings.catch_warnings(record=True, action="always") as caught:
            health = self.monitor.read()
        for warning in caught or []:
            ranks.log(f"warning: at step {progress.step}, {warning.message}")
        with self.metrics.clock_stopped():
            ranks.on_first_rank(lambda: append_reading(path, progress.step, progress.tokens, health))
        self.metrics.health = health.summary

    def on_exception(self, *_: Any) -> None:
        self._stop_watching()

    def _stop_watching(self) -> None:
        if self.watching is not None:
            self.watching.close()
            self.watching = None

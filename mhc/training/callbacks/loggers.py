"""The `logger` settings: Lightning's loggers, by `_target_`."""

import inspect
import json
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger

from mhc.config import Config
from mhc.errors import UsageError, require
from mhc.fields import flatten
from mhc.files import atomic_write
from mhc.formats.architecture import TARGET, instantiate, locate
from mhc.training import ranks
from mhc.training.callbacks.user import entries
from mhc.training.checkpoint.run_dir import RunFolder
from mhc.training.module import LanguageModel

TENSORBOARD = {
    TARGET: "lightning.pytorch.loggers.TensorBoardLogger",
    "name": "tensorboard",
    "version": "",
    "default_hp_metric": False,
}
EXTRAS: dict[type, str] = {TensorBoardLogger: "tensorboard", WandbLogger: "wandb", MLFlowLogger: "mlflow"}
# The keyword by which a logger goes on with an earlier run. The runs' ids are kept in this file of the run folder.
ID_KEYWORDS: dict[type, str] = {WandbLogger: "id", MLFlowLogger: "run_id"}
IDS_FILE = "loggers.json"


class Loggers(Callback):
    """Checks the loggers' settings at once, but makes the loggers only when the run folder is claimed.

    Lightning would have them create their files, and their runs on a server, before that.
    """

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self.config, self.folder = config, folder
        self.settings = entries(config, "logger")
        if config.tensorboard:
            self.settings.setdefault("logger.tensorboard", TENSORBOARD)
        self.loggers: dict[str, Any] = {}
        for key, settings in self.settings.items():
            kind: Any = locate(settings[TARGET])
            if isinstance(kind, type) and not issubclass(kind, Logger):
                raise UsageError(f"{key}._target_={settings[TARGET]} is no lightning.pytorch.loggers.Logger: name one")
            if kind in EXTRAS:
                require(EXTRAS[kind], EXTRAS[kind])
            try:
                keywords = {name: value for name, value in self._placed(settings).items() if name[0] != "_"}
                inspect.signature(kind).bind(*settings.get("_args_", ()), **keywords)
            except TypeError as error:
                raise UsageError(f"the {key}.* settings do not fit {settings[TARGET]}: {error}") from error

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if self.settings:
            ranks.on_every_rank(lambda: self._open(pl_module))
            trainer.loggers = list(self.loggers.values())

    def close(self, failed: bool = False) -> None:
        """Lightning leaves a W&B run open, and the next job of a sweep would log into it."""
        for logger in self.loggers.values():
            if isinstance(logger, WandbLogger):
                logger.experiment.finish(exit_code=int(failed))

    def _open(self, module: LanguageModel) -> None:
        path, step = self.folder.path / IDS_FILE, module.progress.step
        earlier = json.loads(path.read_text("utf-8")) if step and ranks.rank() == 0 and path.exists() else {}
        ids = {}
        for key, settings in self.settings.items():
            kind: Any = locate(settings[TARGET])
            settings = self._placed(settings)
            if kind is TensorBoardLogger:
                settings.setdefault("purge_step", step + 1 if step else 0)  # Hides the steps that were lost.
            if kind in ID_KEYWORDS and key in earlier and not settings.get(ID_KEYWORDS[kind]):
                settings[ID_KEYWORDS[kind]] = earlier[key]
            try:
                logger = self.loggers[key] = instantiate(settings)
                if not (kind is MLFlowLogger and key in earlier):  # MLflow refuses a parameter that has changed.
                    logger.log_hyperparams(dict(flatten(self.config.stored() | {"logger": {}})))
            except Exception as error:  # Each service has its own kinds: no login, no server, no such run.
                raise UsageError(f"{key} cannot start: {error}") from error
            if kind in ID_KEYWORDS:
                ids[key] = logger.version
        if ids and ranks.rank() == 0:
            with atomic_write(path) as partial:
                partial.write_text(json.dumps(earlier | ids), "utf-8")

    def _placed(self, settings: dict[str, Any]) -> dict[str, Any]:
        """A logger that is given no `save_dir` saves in the run folder."""
        kind = locate(settings[TARGET])
        if settings.get("save_dir") is None and "save_dir" in inspect.signature(kind).parameters:
            # MLflow's is the store, which is of use only if runs share it.
            return dict(settings) if kind is MLFlowLogger else settings | {"save_dir": str(self.folder.path)}
        return dict(settings)

"""The `logger` config: Lightning's loggers, by `_target_`."""

import inspect
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger

from mhc.config import Config, redact
from mhc.errors import UsageError, require
from mhc.fields import flatten
from mhc.files import atomic_write
from mhc.nn.parts import TARGET, instantiate, locate
from mhc.training import ranks
from mhc.training.callbacks.user import entries, without_secrets
from mhc.training.checkpoint.run_dir import RunFolder

TENSORBOARD = {
    TARGET: "lightning.pytorch.loggers.TensorBoardLogger",
    "name": "tensorboard",
    "version": "",
    "default_hp_metric": False,
}
EXTRAS: dict[type, str] = {TensorBoardLogger: "tensorboard", WandbLogger: "wandb", MLFlowLogger: "mlflow"}
# The keyword by which a logger resumes an earlier run. The runs' ids are kept in this file of the run folder.
ID_KEYWORDS: dict[type, str] = {WandbLogger: "id", MLFlowLogger: "run_id"}
IDS_FILE = "loggers.json"
MLFLOW_VALUE_LENGTH = 250  # Lightning cuts a parameter off here.


class Loggers(Callback):
    """Checks the loggers' config at once, but makes the loggers only when the run folder is claimed.

    Lightning would have them create their files, and their runs on a server, before that.
    """

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self.config, self.folder = config, folder
        self.entries = entries(config.logger, "logger")
        if config.tensorboard:
            self.entries.setdefault("logger.tensorboard", TENSORBOARD)
        self.loggers: dict[str, Any] = {}
        for key, entry in self.entries.items():
            kind: Any = locate(entry[TARGET])
            if isinstance(kind, type) and not issubclass(kind, Logger):
                raise UsageError(f"{key}._target_={entry[TARGET]} is no lightning.pytorch.loggers.Logger: name one")
            if kind in EXTRAS:
                require(EXTRAS[kind], EXTRAS[kind])
            try:
                keywords = {name: value for name, value in self._completed(entry, 0).items() if name[0] != "_"}
                inspect.signature(kind).bind(*entry.get("_args_", ()), **keywords)
            except TypeError as error:
                raise UsageError(f"the {key}.* keys do not fit {entry[TARGET]}: {error}") from error

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if self.entries:
            ranks.on_every_rank(lambda: self._open(pl_module.progress.step))
            trainer.loggers = list(self.loggers.values())

    def close(self, failed: bool = False) -> None:
        """Lightning leaves a W&B run open, and the next job of a sweep would log into it."""
        for key, logger in self.loggers.items():
            if isinstance(logger, WandbLogger):
                with self._explained(f"{key} cannot finish"):
                    logger.experiment.finish(exit_code=int(failed))

    def _open(self, step: int) -> None:
        path, first = self.folder.path / IDS_FILE, ranks.rank() == 0
        earlier = json.loads(path.read_text("utf-8")) if step and first and path.exists() else {}
        hyperparameters, ids = dict(flatten(self.config.stored() | {"logger": {}})), {}
        for key, entry in self.entries.items():
            keyword, entry = _id_keyword(locate(entry[TARGET])), self._completed(entry, step)
            if keyword and key in earlier and not entry.get(keyword):
                entry[keyword] = earlier[key]
            with self._explained(f"{key} cannot start"), _redacted_command_line():
                logger = instantiate(entry)
                if isinstance(logger, MLFlowLogger) and entry.get("run_id") and first:
                    _reopen_mlflow_run(logger, hyperparameters)
                else:
                    logger.log_hyperparams(dict(hyperparameters))
                if keyword:
                    ids[key] = logger.version
            for name in ("log_metrics", "save", "after_save_checkpoint", "finalize"):  # Lightning calls these too.
                setattr(logger, name, self._explained(f"{key} failed")(getattr(logger, name)))
            self.loggers[key] = logger
        if ids and first:
            with atomic_write(path) as partial:
                partial.write_text(json.dumps(earlier | ids), "utf-8")

    def _completed(self, entry: dict[str, Any], step: int) -> dict[str, Any]:
        """With the keywords that a run which resumes after `step` adds."""
        kind, entry = locate(entry[TARGET]), dict(entry)
        # A logger saves in the run folder. But MLflow's `save_dir` is the store, which runs share.
        if "save_dir" in inspect.signature(kind).parameters and kind is not MLFlowLogger:
            entry["save_dir"] = entry.get("save_dir") or str(self.folder.path)
        if kind is TensorBoardLogger:
            entry.setdefault("purge_step", step + 1 if step else 0)  # Hides the steps that were lost.
        if kind is WandbLogger and entry.get("offline"):  # For `offline`, Lightning sets WANDB_MODE and leaves it set.
            entry |= {"offline": False, "mode": entry.get("mode") or "offline"}
        return entry

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        """Each service has its own errors: no login, no server, no such run. They may quote a password."""
        try:
            yield
        except Exception as error:
            raise UsageError(f"{what}: {without_secrets(error, self.config.logger)}") from None


@contextmanager
def _redacted_command_line() -> Iterator[None]:
    """W&B records it with the run."""
    typed, sys.argv = sys.argv, redact(sys.argv)
    try:
        yield
    finally:
        sys.argv = typed


def _id_keyword(kind: Any) -> str | None:
    return next((ID_KEYWORDS[base] for base in getattr(kind, "__mro__", ()) if base in ID_KEYWORDS), None)


def _reopen_mlflow_run(logger: MLFlowLogger, hyperparameters: dict[str, Any]) -> None:
    """MLflow never lets a parameter change, so the present value of one that has is the tag of the same name."""
    client, run_id = logger.experiment, logger.run_id
    client.update_run(run_id, status="RUNNING")
    logged = client.get_run(run_id).data
    logger.log_hyperparams({name: value for name, value in hyperparameters.items() if name not in logged.params})
    for name, value in hyperparameters.items():
        text = str(value)[:MLFLOW_VALUE_LENGTH]
        if logged.tags.get(name, logged.params.get(name, text)) != text:
            client.set_tag(run_id, name, text)

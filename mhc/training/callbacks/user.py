"""The `callbacks` config: a user's Lightning callbacks, by `_target_`."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, callbacks

from mhc.config import MASK, Config, redact
from mhc.errors import UsageError
from mhc.fields import flatten
from mhc.nn.parts import TARGET, instantiate

# These take over the optimiser or the batches.
UNFIT_CALLBACKS = {
    callbacks.GradientAccumulationScheduler: "data.micro_batch_size sets accumulation",
    callbacks.LearningRateFinder: "sweep instead, as in -m optim.lr=1e-3,3e-3",
    callbacks.BatchSizeFinder: "sweep instead, as in -m data.micro_batch_size=4,8",
    callbacks.StochasticWeightAveraging: "it counts epochs, and a run has none",
}


def build_callbacks(config: Config) -> list[Callback]:
    """A ModelCheckpoint that is given no `dirpath` saves in `RUN/lightning`, whatever the loggers."""
    built = []
    for key, entry in entries(config.callbacks, "callbacks").items():
        try:
            callback = instantiate(entry)
        except (MisconfigurationException, TypeError, ValueError, ModuleNotFoundError) as error:
            raise UsageError(f"in {key}: {without_secrets(error, entry)}") from None
        if not isinstance(callback, Callback):
            raise UsageError(f"{key}._target_={entry[TARGET]} is no lightning.pytorch.Callback: name one")
        for kind, remedy in UNFIT_CALLBACKS.items():
            if isinstance(callback, kind):
                raise UsageError(f"{key} is a {kind.__name__}, which this trainer cannot serve: {remedy}")
        if isinstance(callback, callbacks.ModelCheckpoint) and config.parallel.stages > 1:
            raise UsageError(f"{key} would save only the first of parallel.stages: raise checkpoint.keep instead")
        if isinstance(callback, callbacks.ModelCheckpoint) and callback.dirpath is None:
            callback.dirpath = os.path.realpath(Path(str(config.run_dir), "lightning").expanduser())
        built.append(callback)
    return built


def check_monitors(own: Sequence[Callback], sets: Collection[str]) -> None:
    """Lightning would find a misnamed validation loss only at the first validation, and before any checkpoint."""
    if not all(type(callback).__module__.startswith("lightning.") for callback in own):
        return  # A user's callback may log any name.
    known = ["val_loss", *(f"val_loss/{name}" for name in sets if len(sets) > 1)]
    for callback in own:
        if (monitor := str(getattr(callback, "monitor", ""))).lower().startswith("val") and monitor not in known:
            raise UsageError(
                f"in callbacks.*, {type(callback).__name__} has monitor={monitor}, which this run does not log: "
                f"give {' or '.join(known)}"
            )


def entries(given: Any, group: str) -> dict[str, dict[str, Any]]:
    """The objects of the config's `group`, by key. It is one object's keywords, or names with those; null is off."""
    if not isinstance(given := given or {}, dict):
        raise UsageError(f"{group} is a group of keys: add one as +{group}.NAME._target_=package.Class")
    found = {group: given} if TARGET in given else {f"{group}.{name}": value for name, value in given.items()}
    for key, entry in found.items():
        if entry is not None and not (isinstance(entry, dict) and TARGET in entry):
            raise UsageError(f"{key} names no class: add +{key}._target_=package.Class")
    return {key: entry for key, entry in found.items() if entry is not None}


def without_secrets(error: Exception, keywords: dict[str, Any]) -> str:
    """The message of an error from a user's object, which may quote a secret of its `keywords` out of context."""
    message, masked = str(error), dict(flatten(redact(keywords)))
    for key, value in flatten(keywords):
        around = map(re.escape, str(masked.get(key, MASK)).split(MASK))
        found = re.fullmatch("(.+)".join(around), str(value), re.DOTALL)
        for secret in found.groups() if found else ():
            message = message.replace(secret, MASK).replace(secret.rpartition(":")[2] or secret, MASK)
    return redact(message)

"""The `callbacks` settings: a user's Lightning callbacks, by `_target_`, and their states in a checkpoint."""

import io
import os
import pickle
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, callbacks

from mhc.config import Config
from mhc.errors import UsageError
from mhc.formats.architecture import TARGET, instantiate
from mhc.training import ranks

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
    for key, settings in entries(config, "callbacks").items():
        try:
            callback = instantiate(settings)
        except (MisconfigurationException, TypeError, ValueError, ModuleNotFoundError) as error:
            raise UsageError(f"in {key}: {error}") from error
        if not isinstance(callback, Callback):
            raise UsageError(f"{key}._target_={settings[TARGET]} is no lightning.pytorch.Callback: name one")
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


def entries(config: Config, group: str) -> dict[str, dict[str, Any]]:
    """The group's objects under their keys. It is one object's settings, or names with settings; null is off."""
    given = getattr(config, group) or {}
    if not isinstance(given, dict):
        raise UsageError(f"{group} is a group of settings: add one as +{group}.NAME._target_=package.Class")
    entries = {group: given} if TARGET in given else {f"{group}.{name}": value for name, value in given.items()}
    for key, settings in entries.items():
        if settings is not None and not (isinstance(settings, dict) and TARGET in settings):
            raise UsageError(f"{key} names no class: add +{key}._target_=package.Class")
    return {key: settings for key, settings in entries.items() if settings is not None}


def pack_states(stateful: Iterable[Callback]) -> dict[str, bytes]:
    """Each state is packed on its own, so that one which is not plain data cannot keep a checkpoint from loading."""
    packed = {}
    for callback in stateful:
        if state := callback.state_dict():
            try:
                torch.save(state, buffer := io.BytesIO())
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise UsageError(f"the state_dict of {callback.state_key} cannot be saved: {error}") from error
            packed[callback.state_key] = buffer.getvalue()
    return packed


def unpack_states(stateful: Iterable[Callback], packed: Mapping[str, bytes]) -> None:
    for callback in stateful:
        if callback.state_key in packed:
            try:
                state = torch.load(io.BytesIO(packed[callback.state_key]), map_location="cpu", weights_only=True)
            except pickle.UnpicklingError:
                ranks.log(f"  note: {callback.state_key} starts afresh: its state is not plain values and tensors")
            else:
                callback.load_state_dict(state)

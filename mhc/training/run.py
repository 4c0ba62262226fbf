"""One job, from its settings to its summary."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer

from mhc import backends
from mhc.errors import UsageError, require
from mhc.models import Transformer
from mhc.training.checkpoints import Checkpoints
from mhc.training.cluster import adopt_slurm_ranks, ranks_together, started_as_a_rank
from mhc.training.data import TextData
from mhc.training.folder import RunFolder
from mhc.training.hardware import Hardware, choose_hardware, reset_peak_memory
from mhc.training.health import HealthLog
from mhc.training.launch import launch
from mhc.training.metrics import Metrics
from mhc.training.module import LanguageModel
from mhc.training.settings import TRAINER_EXTRAS, Config, check_layout, check_settings
from mhc.training.summary import Summary


def train(config: Config, callbacks: Sequence[Callback] = ()) -> dict[str, Any]:
    """Train as `config` says, which is configs/train.yaml as plain values, and return summary.json's content.

    `callbacks` are added to Lightning's. With several devices they need ranks started by torchrun.
    """
    check_settings(config)
    adopt_slurm_ranks()
    hardware = choose_hardware(config["trainer"])
    hardware.check_model(config["model"])
    model_config = _checked_model(config)
    check_layout(config, model_config["num_experts"], hardware.world_size)
    if config["tensorboard"]:
        require("tensorboard", "tensorboard")
    if hardware.world_size > 1 and not started_as_a_rank():
        if callbacks:
            raise UsageError("callbacks cannot be sent to other processes: start the ranks with torchrun")
        if hardware.num_nodes == 1:  # With no other node to meet, tokenise here, on all cores.
            TextData(config)
        return launch(config, len(hardware.local_devices), hardware.num_nodes)
    with ranks_together(hardware) as fail_fast:
        return _fit(config, model_config, hardware, [*fail_fast, *callbacks])


def _fit(
    config: Config, model_config: dict[str, Any], hardware: Hardware, callbacks: Sequence[Callback]
) -> dict[str, Any]:
    data = TextData(config)
    module = LanguageModel(config, model_config | {"vocab_size": data.vocab_size})
    folder = RunFolder(str(config["run_dir"]))
    metrics = Metrics(module, data, folder)
    checkpoints = Checkpoints(module, data, folder, metrics)
    summary = Summary(module, data, folder, metrics)
    health = HealthLog(module, folder, metrics)
    # In this order, a step is validated and logged before it is saved, and saved before the last validation.
    trainer = _build_trainer(config, hardware, [health, metrics, *callbacks, checkpoints, summary])
    reset_peak_memory(trainer.strategy.root_device)
    backends.clear_used()
    with closing(checkpoints), closing(metrics), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec.*")  # Lightning's use of torch, not the user's.
        trainer.fit(module, datamodule=data)
    return summary.values


def _checked_model(config: Config) -> dict[str, Any]:
    """All of the Transformer's keywords, once it has accepted them. This allocates nothing."""
    keywords = {name: value for name, value in config["model"].items() if name != "vocab_size"}
    try:
        with torch.device("meta"):
            return dict(Transformer(**keywords).config)
    except (ValueError, TypeError) as error:
        raise UsageError(f"in the model.* settings: {error}") from error


def _build_trainer(config: Config, hardware: Hardware, callbacks: list[Callback]) -> Trainer:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.INFO if config["trainer"].get("profiler") else logging.WARNING)
    extras = {name: value for name, value in config["trainer"].items() if name in TRAINER_EXTRAS}
    extras.setdefault("enable_model_summary", False)
    try:
        trainer = Trainer(
            **hardware.trainer_arguments(),
            **extras,
            max_steps=config["trainer"]["max_steps"],
            callbacks=callbacks,
            # The callbacks and the data module do these.
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            use_distributed_sampler=False,
        )
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise UsageError(f"in the trainer.* settings: {error}") from error
    # Lightning's SIGTERM handler saves nothing, exits with 0, and can leave ranks waiting for each other.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    return trainer

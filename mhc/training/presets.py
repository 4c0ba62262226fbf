"""The files of `configs/`, and their defaults for settings that were written before a key existed."""

import copy
import functools
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from mhc.formats.architecture import TARGET

Config = dict[str, Any]


def config_dir() -> Path:
    """`configs/`: beside the package in a checkout, and inside it in a wheel."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def model_kind(config: Config) -> str:
    """Which of reference, custom and pretrained the `model.*` settings describe."""
    return "custom" if TARGET in config["model"] else "pretrained" if "name" in config["model"] else "reference"


def with_defaults(config: Config) -> Config:
    """A copy of `config` with the settings that it is too old for, at their defaults."""
    filled = copy.deepcopy(config)
    for name, default in copy.deepcopy(_defaults()).items():
        given = filled.setdefault(name, default)
        if isinstance(given, dict) and isinstance(default, dict):
            given |= {key: value for key, value in default.items() if key not in given}
    if isinstance(filled.get("model"), dict) and model_kind(filled) == "reference":
        model = copy.deepcopy(preset("model/default"))
        filled["model"] |= {key: value for key, value in model.items() if key not in filled["model"]}
    return filled


@functools.cache
def preset(name: str) -> Any:
    """One file of `configs/` as it is written. Do not change the result."""
    return OmegaConf.to_container(OmegaConf.load(config_dir() / f"{name}.yaml"))


@functools.cache
def _defaults() -> Config:
    """Where to read and where to write have no default here."""
    top = {name: value for name, value in preset("train").items() if name not in ("defaults", "hydra", "run_dir")}
    data = {name: value for name, value in preset("data/default").items() if name != "path"}
    return top | {"data": data, "optim": preset("optim/adamw"), "trainer": preset("trainer/default")}

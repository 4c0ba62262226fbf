"""A run's own settings as the base of a command, in place of configs/train.yaml.

That is so for `--config-path RUN --config-name config`, and for a resume that names neither a corpus nor a preset.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from mhc.errors import UsageError
from mhc.formats.checkpoint import read_checkpoint
from mhc.nn.parts import targets
from mhc.training.checkpoint.run_dir import CONFIG_FILE, RunFolder, read_settings
from mhc.training.presets import config_dir, preset, with_defaults
from mhc.training.settings import Config

NAME = "saved-settings"  # in Hydra's store
OPTIONS = {"--config-path": "path", "-cp": "path", "--config-name": "name", "-cn": "name"}
# A command that has one of these describes a run by itself.
DESCRIBING = ("data.path", "experiment", "model", "data", "optim", "trainer")
ADDED_GROUPS = ("logger", "callbacks")


def on_saved_settings(words: Sequence[str], sweep: bool) -> list[str]:
    """The command line `words`, pointed at a run's settings if it means them."""
    options, rest = _config_options(words)
    if "path" in options:
        folder = Path(options["path"]).expanduser().absolute()  # Hydra would look beside our own source.
        saved = _from_file(folder, options.get("name", "train"))
        if saved is None:
            return [f"--config-path={folder}", f"--config-name={options.get('name', 'train')}", *rest]
    elif options or (saved := _from_resumed_run(rest, sweep)) is None:
        return list(words)
    train = preset("train")
    defaults = [*({group: None} for group in ADDED_GROUPS), "_self_"]
    defaults += [entry for entry in train["defaults"] if "override hydra/" in str(entry)]
    ConfigStore.instance().store(NAME, with_defaults(saved) | {"defaults": defaults, "hydra": train["hydra"]})
    # What was added to the defaults with + is in the saved settings already.
    added = re.compile(rf"\+(?!\+|({'|'.join(ADDED_GROUPS)})=)")
    return [f"--config-name={NAME}", *(f"+{word}" if added.match(word) else word for word in rest)]


def _config_options(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    options, rest, left = {}, [], iter(words)
    for word in left:
        option, equals, value = word.partition("=")
        if option in OPTIONS:
            options[OPTIONS[option]] = value if equals else next(left, "")
        else:
            rest.append(word)
    return options, rest


def _from_file(folder: Path, name: str) -> Config | None:
    """None for a config that is Hydra's to compose."""
    file = folder / f"{name.removesuffix('.yaml')}.yaml"
    saved = read_settings(file)
    if saved is None or {"defaults", "hydra"} & saved.keys():
        return None
    if file.name == CONFIG_FILE and RunFolder(folder).settings():
        # The run may have been moved; and a checkpoint that it once went back to is no longer where it stands.
        saved |= {"run_dir": _literal(str(folder)), "resume": "auto" if saved.get("resume") == "auto" else None}
    return saved


def _from_resumed_run(words: Sequence[str], sweep: bool) -> Config | None:
    typed = _typed(words)
    resume, run_dir = typed.get("resume"), typed.get("run_dir")
    if not isinstance(resume, str) or "${" in resume or typed.keys() & set(DESCRIBING):
        return None
    if resume != "auto":
        source, saved = resume, read_checkpoint(resume, verify=False).header.get("config")
    elif isinstance(run_dir, str) and not sweep:
        source, saved = run_dir, RunFolder(run_dir).settings()
        if saved is None and Path(run_dir, "multirun.yaml").expanduser().exists():
            raise UsageError(
                f"run_dir={run_dir} is a sweep's folder: give the sweep's command again, or one job's folder"
            )
    else:
        return None
    if saved is None:
        return None
    files = (file for group in ADDED_GROUPS for file in (config_dir() / group).glob("*.yaml"))
    ours = targets([preset(f"{file.parent.name}/{file.stem}") for file in files])
    known = {*ours, *targets(typed), *(str(value) for key, value in typed.items() if key.endswith("._target_"))}
    if (named := sorted(set(targets(saved)) - known)) and typed.get("trust_code") is not True:
        raise UsageError(
            f"the settings of {source} name {', '.join(named)}, and importing that runs its code: "
            "if you trust them, add trust_code=true"
        )
    return _literal(saved) | {"run_dir": preset("train")["run_dir"], "trust_code": False}


def _typed(words: Sequence[str]) -> dict[str, Any]:
    """The overrides' values by key. A swept one has None."""
    try:
        overrides = OverridesParser.create().parse_overrides([w for w in words if "=" in w and w[0] != "-"])
    except HydraException:  # Hydra will say what is wrong.
        return {}
    return {one.key_or_group: None if one.is_sweep_override() else one.value() for one in overrides}


def _literal(value: Any) -> Any:
    """With `${` escaped: saved settings are resolved already, and a resolver could make a `_target_` unseen."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value

"""The Hydra program behind `python train.py` and `mhc train`."""

import argparse
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from mhc.errors import UsageError, plain_warnings
from mhc.formats.architecture import search_working_directory
from mhc.training.cli.overrides import as_typed
from mhc.training.cli.saved_config import on_saved_settings
from mhc.training.cli.sweep import Sweep
from mhc.training.launch.signals import outliving_the_reader
from mhc.training.presets import config_dir
from mhc.training.ranks import EXPECTED_ERRORS, Interrupted, RunStopped, launcher_rank
from mhc.training.settings import Config, check_settings


def main(arguments: Sequence[str]) -> int:
    """Run the job or the sweep that Hydra's command line `arguments` ask for; return the exit status."""
    failures, sweep = 0, Sweep()
    search_working_directory()

    def job(config: DictConfig) -> float:
        """Returns the validation loss, for Hydra's sweepers. A job that fails does not end its sweep."""
        nonlocal failures
        try:
            settings = _settings(config, sweep, arguments)
            check_settings(settings)
            from mhc.training.run import train  # Lightning is slow to load: a typo should not wait for it.

            return train(settings)["val_loss"]
        except Interrupted as stop:
            _report(f"stopped: {stop}", shared=True)
            raise SystemExit(128 + stop.signal_number) from None
        except (*EXPECTED_ERRORS, RunStopped) as error:
            _report(f"error: {error}", shared=isinstance(error, RunStopped))
            failures += 1
            return float("inf")

    try:
        with outliving_the_reader(), plain_warnings(), _command_line(arguments):
            hydra.main(str(config_dir()), "train", version_base="1.3")(job)()
    except EXPECTED_ERRORS as error:
        _report(f"error: {error}", shared=True)
        return 1
    except SystemExit as stop:  # Hydra's way to end --help, and a bad override.
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except KeyboardInterrupt:
        return 130
    finally:
        sweep.tidy()
    return 1 if failures else 0


def _report(message: str, shared: bool) -> None:
    if not shared or launcher_rank() == 0:
        print(message, file=sys.stderr, flush=True)


def _settings(config: DictConfig, sweep: Sweep, arguments: Sequence[str]) -> Config:
    """The job's settings as plain values, with its own folder if this is a sweep."""
    job = HydraConfig.get()
    in_sweep, folder = job.mode == RunMode.MULTIRUN, Path(job.runtime.output_dir)
    if in_sweep:
        sweep.offered.append(folder)
    try:
        settings: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise UsageError(f"this experiment needs {error.full_key}: add {error.full_key}=...") from error
    except OmegaConfBaseException as error:
        if missing := re.search(r"Missing mandatory value: (\S+)", str(error)):  # Another setting refers to it.
            raise UsageError(f"this experiment needs {missing[1]}: add {missing[1]}=...") from error
        raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    if in_sweep and folder.name == str(job.job.num):
        folder = sweep.folder(settings, folder, _swept_keys(arguments, job.sweeper.get("params") or {}))
    if in_sweep or job.run.dir != ".":
        here = Path.cwd()
        settings["run_dir"] = str(folder.relative_to(here) if folder.is_relative_to(here) else folder)
    return settings


def _swept_keys(arguments: Sequence[str], params: Iterable[str]) -> list[str]:
    words = [as_typed(word, sweep=True) for word in arguments if "=" in word and not word.startswith("-")]
    overrides = OverridesParser.create().parse_overrides(words)
    return [*(one.key_or_group for one in overrides if one.is_sweep_override()), *(key.lstrip("+") for key in params)]


@contextmanager
def _command_line(arguments: Sequence[str]) -> Iterator[None]:
    """Put `arguments` where Hydra reads them, with -m first: it cannot stand amid the overrides."""
    sweep = [word for word in arguments if word in ("-m", "--multirun")]
    many = bool(sweep) or "hydra.mode=MULTIRUN" in arguments
    words = on_saved_settings([as_typed(word, many) for word in arguments if word not in sweep], many)
    with ExitStack() as stack:
        if launcher_rank() != 0:
            # Hydra makes a sweep's folders on every rank, each by its own clock. Only rank 0's are used.
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            words = [word for word in words if not word.startswith("hydra.sweep.dir=")]
            first = next((index for index, word in enumerate(words) if "=" in word and word[0] != "-"), len(words))
            words.insert(first, f"hydra.sweep.dir='{scratch}'")
        if hasattr(argparse.ArgumentParser, "_check_help"):  # Python 3.14 rejects Hydra's lazy help texts.
            stack.enter_context(patch.object(argparse.ArgumentParser, "_check_help"))
        stack.enter_context(patch.object(sys, "argv", [sys.argv[0], *sweep, *words]))
        yield

"""The Hydra program behind `python train.py` and `mhc train`."""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from mhc.errors import UsageError
from mhc.training.ranks import EXPECTED_ERRORS, Interrupted, RunStopped, launcher_rank
from mhc.training.settings import Config, check_settings, config_dir

# Their values are paths or prose, in which Hydra's grammar refuses brackets, accents and much else.
TEXT_KEYS = ("data.path", "data.val_path", "data.tokenizer", "run_dir", "resume", "sample.prompt")


def main(arguments: Sequence[str]) -> int:
    """Run the job or the sweep that Hydra's command line `arguments` ask for; return the exit status."""
    failures = 0

    def job(config: DictConfig) -> float:
        """Returns the validation loss, for Hydra's sweepers. A job that fails does not end its sweep."""
        nonlocal failures
        try:
            settings = _settings(config)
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
        with _command_line(arguments):
            hydra.main(str(config_dir()), "train", version_base="1.3")(job)()
    except SystemExit as stop:  # Hydra's way to end --help, and a bad override.
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except KeyboardInterrupt:
        return 130
    return 1 if failures else 0


def _report(message: str, shared: bool) -> None:
    if not shared or launcher_rank() == 0:
        print(message, file=sys.stderr, flush=True)


def _settings(config: DictConfig) -> Config:
    """The job's settings as plain values, with the folder that Hydra chose if this is a sweep."""
    try:
        settings: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise UsageError(f"this experiment needs {error.full_key}: add {error.full_key}=...") from error
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    job = HydraConfig.get()
    if job.mode == RunMode.MULTIRUN or job.run.dir != ".":
        folder, here = Path(job.runtime.output_dir), Path.cwd()
        settings["run_dir"] = str(folder.relative_to(here) if folder.is_relative_to(here) else folder)
    return settings


@contextmanager
def _command_line(arguments: Sequence[str]) -> Iterator[None]:
    """Put `arguments` where Hydra reads them, with -m first: it cannot stand amid the overrides."""
    sweep = [word for word in arguments if word in ("-m", "--multirun")]
    words = [_quoted(word) for word in arguments if word not in sweep]
    with ExitStack() as stack:
        if launcher_rank() != 0:
            # Hydra makes a sweep's folders on every rank, each by its own clock. Only rank 0's are used.
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            words = [word for word in words if not word.startswith("hydra.sweep.dir=")]
            first = next((index for index, word in enumerate(words) if "=" in word), len(words))
            words.insert(first, f"hydra.sweep.dir='{scratch}'")
        if hasattr(argparse.ArgumentParser, "_check_help"):  # Python 3.14 rejects Hydra's lazy help texts.
            stack.enter_context(patch.object(argparse.ArgumentParser, "_check_help"))
        stack.enter_context(patch.object(sys, "argv", [sys.argv[0], *sweep, *words]))
        yield


def _quoted(word: str) -> str:
    key, _, value = word.partition("=")
    if key in TEXT_KEYS:
        try:
            OverridesParser.create().parse_overrides([word])
        except OverrideParseException:
            return "{}='{}'".format(key, value.replace("'", r"\'"))
    return word

"""The Hydra program behind `python train.py` and `mhc train`."""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig

from mhc.adapters import search_working_directory
from mhc.config import Config, redact
from mhc.errors import plain_warnings
from mhc.training.cli.compose import explained, job_config, literal, plain, resolved, with_primary_config
from mhc.training.cli.help import help_text
from mhc.training.cli.overrides import as_typed, forced
from mhc.training.cli.sweep import Sweep
from mhc.training.launch.signals import outliving_the_reader
from mhc.training.presets import config_dir
from mhc.training.ranks import EXPECTED_ERRORS, Interrupted, RunStopped, launcher_rank


def main(arguments: Sequence[str]) -> int:
    """Run the job or the sweep that Hydra's command line `arguments` ask for; return the exit status."""
    if {"-h", "--help"} & set(arguments):
        print(help_text())
        return 0
    failures, sweep = 0, Sweep()
    search_working_directory()

    def job(composed: DictConfig) -> float:
        """Returns the validation loss, for Hydra's sweepers. A job that fails does not end its sweep."""
        nonlocal failures
        try:
            with explained():
                config = _config(composed, sweep, arguments)
            from mhc.training.run import train  # Lightning is slow to load: a typo should not wait for it.

            return train(config)["val_loss"]
        except Interrupted as stop:
            _report(f"stopped: {stop}", shared=True)
            raise SystemExit(128 + stop.signal_number) from None
        except (*EXPECTED_ERRORS, RunStopped) as error:
            _report(f"error: {error}", shared=isinstance(error, RunStopped))
            failures += 1
            return float("inf")

    try:
        with outliving_the_reader(), plain_warnings(), explained(), _command_line(arguments):
            hydra.main(str(config_dir()), "train", version_base="1.3")(job)()
    except EXPECTED_ERRORS as error:
        _report(f"error: {error}", shared=True)
        return 1
    except SystemExit as stop:  # Hydra's way to end --cfg, and argparse's on a bad option.
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except KeyboardInterrupt:
        return 130
    finally:
        sweep.tidy()
    return 1 if failures else 0


def _report(message: str, shared: bool) -> None:
    if not shared or launcher_rank() == 0:
        print(redact(message), file=sys.stderr, flush=True)


def _config(composed: DictConfig, sweep: Sweep, arguments: Sequence[str]) -> Config:
    """The job's config, with its own folder if this is a sweep."""
    job, values = HydraConfig.get(), plain(composed)
    in_sweep, folder = job.mode == RunMode.MULTIRUN, Path(job.runtime.output_dir)
    if in_sweep:
        sweep.offer(folder, Path(job.sweep.dir))
        if folder.name == str(job.job.num):
            swept = _swept_keys(arguments, job.sweeper.get("params") or {})
            folder = sweep.folder(resolved(values, lenient=True), folder, swept)
    if in_sweep or job.run.dir != ".":
        here = Path.cwd()
        values["run_dir"] = literal(str(folder.relative_to(here) if folder.is_relative_to(here) else folder))
    return job_config(values, job.job.config_name, list(job.overrides.task))


def _swept_keys(arguments: Sequence[str], params: Iterable[str]) -> list[str]:
    words = [as_typed(word, sweep=True) for word in arguments if "=" in word and not word.startswith("-")]
    overrides = OverridesParser.create().parse_overrides(words)
    return [*(one.key_or_group for one in overrides if one.is_sweep_override()), *(key.lstrip("+") for key in params)]


@contextmanager
def _command_line(arguments: Sequence[str]) -> Iterator[None]:
    """Put `arguments` where Hydra reads them, with -m first: it cannot stand amid the overrides."""
    sweep = [word for word in arguments if word in ("-m", "--multirun")]
    many = bool(sweep) or "hydra.mode=MULTIRUN" in arguments
    words = with_primary_config([forced(as_typed(word, many)) for word in arguments if word not in sweep])
    with ExitStack() as stack:

        def replace(owner: object, name: str, value: object) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if launcher_rank() != 0:
            # Hydra makes a sweep's folders on every rank, each by its own clock. Only rank 0's are used.
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            words = [word for word in words if not word.startswith("hydra.sweep.dir=")]
            first = next((index for index, word in enumerate(words) if "=" in word and word[0] != "-"), len(words))
            words.insert(first, f"hydra.sweep.dir='{scratch}'")
        if hasattr(argparse.ArgumentParser, "_check_help"):  # Python 3.14 rejects Hydra's lazy help texts.
            replace(argparse.ArgumentParser, "_check_help", lambda *_: None)
        if "HYDRA_FULL_ERROR" not in os.environ:  # Hydra then raises its errors, for us to explain.
            os.environ["HYDRA_FULL_ERROR"] = "1"
            stack.callback(os.environ.pop, "HYDRA_FULL_ERROR")
        replace(sys, "argv", [sys.argv[0], *sweep, *words])
        yield

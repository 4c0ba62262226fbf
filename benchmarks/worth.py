"""Are experts and mHC worth their cost? Five arms, tuned alike, compared at equal steps, time and FLOPs.

python benchmarks/worth.py corpus.txt [model.dim=128 ...] --minutes 60 --out runs/worth

If it is stopped, repeat the command. docs/ablation.md has the method.
"""

import argparse
import hashlib
import io
import json
import math
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from matplotlib.lines import Line2D
from omegaconf import OmegaConf

from mhc.adapters import adapter_class
from mhc.errors import UsageError
from mhc.files import atomic_write
from mhc.report import plots, tables
from mhc.report.groups import Group
from mhc.report.runs import Run, find_runs
from mhc.training.presets import config_dir
from mhc.training.ranks import Interrupted, RunStopped
from mhc.training.run import train

MOE = {"connection": "residual", "single_pass": False, "quant": "none", "expert_quant": "none"}
MHC = MOE | {"connection": "mhc"}
ARMS: dict[str, dict[str, Any]] = {
    "dense": MOE,  # with all its layers dense
    "moe": MOE,
    "mhc": MHC,
    "single-pass": MHC | {"single_pass": True},
    "int8": MHC | {"quant": "int8", "expert_quant": "int8"},
}
HELD_OUT, MOST_HELD_OUT = 0.05, 32_768  # each of two splits: a share of the text, and characters
TIMED_STEPS, FEWEST_STEPS, VALIDATIONS = 7, 4, 10


class Study:
    """The folder `args.out`: the three splits, plan.json, tuning/ARM/RATE and runs/ARM/SEED."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.out: Path = args.out.absolute()
        self.rates, self.seeds = sorted(set(args.rates)), args.seeds
        self.step_seconds: dict[str, float] = {}
        with initialize_config_dir(str(config_dir()), version_base="1.3"):
            self.base: Any = OmegaConf.to_container(compose("train", args.settings), resolve=True)
        if not adapter_class(self.base["model"]).has_stages:
            raise UsageError("the arms are settings of the reference model: leave out model=custom or pretrained")
        self.steps = self._plan(args)

    def _plan(self, args: argparse.Namespace) -> int:
        """The steps of a reported run. They are chosen once, so that a study goes on as it began."""
        text, path = args.text.read_text("utf-8-sig"), self.out / "plan.json"
        asked = {"text": hashlib.sha256(text.encode()).hexdigest(), "settings": args.settings, "rates": self.rates}
        asked |= {"seeds": self.seeds, "minutes": args.minutes, "steps": args.steps}
        if path.exists():
            plan = json.loads(path.read_text())
            if changed := [key for key in asked if asked[key] != plan["asked"][key]]:
                raise UsageError(f"the study in {self.out} differs in {', '.join(changed)}: choose another --out")
            return plan["steps"]
        size = max(1, min(int(HELD_OUT * len(text)), MOST_HELD_OUT))
        splits = {"train": text[: -2 * size], "tune": text[-2 * size : -size], "report": text[-size:]}
        for name, part in splits.items():
            if (file := self.out / f"{name}.txt").exists() and file.read_bytes() != part.encode():
                raise UsageError(f"this study would overwrite {file}: choose another --out")
            with atomic_write(file) as partial:
                partial.write_bytes(part.encode())
        self._warm_up()
        runs = self.seeds + len(self.rates) / 2  # A tuning run is half as long.
        steps = args.steps or max(FEWEST_STEPS, int(60 * args.minutes / runs / sum(self.step_seconds.values())))
        with atomic_write(path) as partial:
            partial.write_text(json.dumps({"asked": asked, "steps": steps}, indent=2))
        return steps

    def _warm_up(self) -> None:
        """Time each arm's step, once a process. No run that counts then pays for building or loading a kernel."""
        for arm in [] if self.step_seconds else ARMS:
            with tempfile.TemporaryDirectory() as folder:
                self._train(Path(folder), arm, self.rates[0], 0, TIMED_STEPS, "tune")
                (run,) = find_runs([folder])
            self.step_seconds[arm] = run.rows[0]["tokens"] / run.tokens_per_s

    def _train(self, folder: Path, arm: str, rate: float, seed: int, steps: int, split: str) -> None:
        changes = {
            "model": ARMS[arm] | ({"dense_layers": self.base["model"]["layers"]} if arm == "dense" else {}),
            "data": {"path": str(self.out / "train.txt"), "val_path": str(self.out / f"{split}.txt")},
            # With no decay, a run that is read halfway is as good as one that was planned to end there.
            "optim": {"lr": rate, "warmup_steps": max(1, steps // 20), "final_fraction": 1.0},
            "trainer": {
                "max_steps": steps,
                "val_check_interval": max(1, steps // VALIDATIONS) if split == "report" else None,
                "limit_val_batches": None,
                "log_every_n_steps": 1,
                "enable_progress_bar": False,
            },
            "checkpoint": {"every": 0},
            "health": {"every": 0},
            "sample": {"tokens": 0},
        }
        config = self.base | {section: self.base[section] | values for section, values in changes.items()}
        with redirect_stdout(io.StringIO()):
            train(config | {"seed": seed, "run_dir": str(folder), "resume": "auto"})

    def run(self, folder: Path, arm: str, rate: float, seed: int, steps: int, split: str) -> Run:
        """Train unless that is done. A run that diverges is a result; any other failure ends the study."""
        if not _is_over(folder):
            self._warm_up()
            try:
                self._train(folder, arm, rate, seed, steps, split)
            except RunStopped as error:
                if isinstance(error, Interrupted) or not _is_over(folder):
                    raise
        (run,) = find_runs([folder])
        result = f"{run.val_loss:.4f}" if run.summary else run.state
        print(f"{folder.relative_to(self.out)}: {result} after {run.step:,} steps", flush=True)
        return run

    def tune(self) -> dict[str, float]:
        """Each arm's best rate on the tuning split, with a seed that no reported run has."""
        losses: dict[str, dict[float, float]] = {arm: {} for arm in ARMS}
        for index, arm in interleaved(len(self.rates)):
            rate, steps = self.rates[index], math.ceil(self.steps / 2)
            run = self.run(self.out / "tuning" / arm / str(rate), arm, rate, self.seeds, steps, "tune")
            if run.summary:
                losses[arm][rate] = run.val_loss
        if failed := [arm for arm in ARMS if not losses[arm]]:
            raise UsageError(f"{failed[0]} diverged at every rate: give lower --rates, and another --out")
        return {arm: min(tried, key=tried.__getitem__) for arm, tried in losses.items()}

    def compare(self, rates: dict[str, float]) -> list[Group]:
        arms = {name: Group(name, {}, []) for name in ARMS}
        for seed, arm in interleaved(self.seeds):
            arms[arm].runs.append(
                self.run(self.out / "runs" / arm / str(seed), arm, rates[arm], seed, self.steps, "report")
            )
        return list(arms.values())


def _is_over(folder: Path) -> bool:
    return (folder / "metrics.csv").exists() and find_runs([folder])[0].state in ("finished", "diverged")


def interleaved(rounds: int) -> Iterator[tuple[int, str]]:
    """All arms in each round, from another one each time, so that a slow spell of the machine favours none."""
    names = list(ARMS)
    for index in range(rounds):
        for place in range(len(names)):
            yield index, names[(2 * index + place) % len(names)]


def write_figure(arms: Sequence[Group], path: Path) -> None:
    figure = plots.new_figure(10, 3.3)
    figure.set_layout_engine("constrained")
    labels = {"step": "steps", "seconds": "seconds of training", "flops": "FLOPs"}
    for axes, (along, label) in zip(figure.subplots(1, 3, sharey=True), labels.items(), strict=True):
        plots.draw(axes, arms, plots.Panel("", label, plots.over_training("val_loss", along)))
    figure.axes[0].set_ylabel("validation loss")
    lines = [Line2D([], [], **plots.line_style(index)) for index in range(len(arms))]
    figure.legend(lines, [arm.label for arm in arms], loc="outside lower center", ncols=len(arms), frameon=False)
    with atomic_write(path) as partial:
        figure.savefig(partial, format="png", dpi=110)


def print_results(study: Study, arms: Sequence[Group], rates: dict[str, float]) -> None:
    print("\nValidation loss ± its deviation over seeds. Differences are paired by seed, ± their 95% interval.")
    for compared in (arms, arms[1:]):  # What experts and mHC add together, and then what mHC adds to experts.
        heading, *rows = tables.budget_table(compared)
        heading[1], heading[2::2] = f"equal steps ({study.steps:,})", [f"against {compared[0].label}"] * 3
        heading += ["learning rate", "finished"]
        for arm, row in zip(compared, rows, strict=True):
            row += [f"{rates[arm.label]:g}", f"{len(arm.finished)} of {len(arm.runs)}"]
        print("", *(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *rows]), sep="\n")
    if edge := [arm for arm, rate in rates.items() if rate in (study.rates[0], study.rates[-1])]:
        print(f"\nThe best rate is at the edge of the search for {', '.join(edge)}: wider --rates may do better.")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="the trainer's, for every arm")
    parser.add_argument("--out", type=Path, default=Path("runs/worth"))
    parser.add_argument("--minutes", type=float, default=60, help="of training steps, over all runs")
    parser.add_argument("--steps", type=int, help="of a reported run, in place of --minutes")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-3, 1e-2], help="that each arm tries")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_intermixed_args(arguments)
    if not all(
        0 < value < math.inf for value in (args.minutes, args.seeds, args.steps, *args.rates) if value is not None
    ):
        parser.error("--minutes, --steps, --rates and --seeds must be above 0")
    try:
        study = Study(args)
        rates = study.tune()
        arms = study.compare(rates)
    except Interrupted as stop:
        sys.exit(f"stopped: {stop}. Repeat the command to go on")
    except (UsageError, RunStopped, HydraException, OSError, UnicodeDecodeError) as error:
        sys.exit(f"error: {error}")
    print_results(study, arms, rates)
    write_figure(arms, study.out / "worth.png")
    print(f"\nWrote {study.out / 'worth.png'}")


if __name__ == "__main__":
    main()

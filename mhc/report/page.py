"""One self-contained page that compares runs. It has no script and fetches nothing."""

import base64
import os
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path

from mhc.errors import UsageError
from mhc.files import atomic_write
from mhc.report import heatmaps, plots, tables
from mhc.report.groups import Arm, group_arms, shared_settings
from mhc.report.plots import Panel, over_training, through_depth
from mhc.report.runs import find_runs

LOSS_PANELS = (
    Panel("Training loss against tokens", "tokens", over_training("loss")),
    Panel("Validation loss against tokens", "tokens", over_training("val_loss")),
    Panel("Training loss against time", "seconds of training", over_training("loss", "seconds")),
    Panel("Validation loss against time", "seconds of training", over_training("val_loss", "seconds")),
    Panel("Training loss against FLOPs", "FLOPs", over_training("loss", "flops")),
    Panel("Validation loss against FLOPs", "FLOPs", over_training("val_loss", "flops")),
    Panel("Gradient norm, before clipping", "tokens", over_training("grad_norm"), log=True),
    Panel("Worst expert overload", "tokens", over_training("overload")),
)
GAIN_PANELS = (
    Panel("Composite forward gain through depth", "sublayer", through_depth("composite_gain_forward"), log=True),
    Panel("Composite backward gain through depth", "sublayer", through_depth("composite_gain_backward"), log=True),
    Panel("Forward gain of each sublayer", "sublayer", through_depth("gain_forward"), log=True),
    Panel("Backward gain of each sublayer", "sublayer", through_depth("gain_backward"), log=True),
    Panel("Composite forward gain over training", "tokens", over_training("composite_gain_forward"), log=True),
    Panel("Composite backward gain over training", "tokens", over_training("composite_gain_backward"), log=True),
    Panel("Distance from doubly stochastic, worst sublayer", "tokens", over_training("sum_error")),
    Panel("Stream similarity through depth", "sublayer", through_depth("stream_similarity")),
)
ARMS_NOTE = (
    "Loss is in nats per token, and ± is the standard deviation over seeds. Against the first arm, runs are paired "
    "by seed and ± is the 95% interval. Gains are those of the last reading, with their range over seeds."
)
BUDGET_NOTE = (
    "Loss at the most that every finished run spent, and its difference from the first arm, paired by seed. "
    "A costlier arm is read before its learning rate has decayed, which counts against it. "
    "Times compare only if the runs had the same machine to themselves."
)
BUDGET_LOSSES = {
    "val_loss": "Validation loss, interpolated between validations of the same batches. "
    "If a cell is empty, validate more often, with a lower trainer.val_check_interval.",
    "loss": "Training loss, averaged over the last tenth of the budget.",
}
NO_FLOPS = "Some runs logged no FLOPs, as in mhc 0.1. They are left out wherever loss is set against FLOPs."
LOSS_NOTE = (
    "A line is the mean of an arm's finished runs, and its band goes from the lowest to the highest. "
    "A thin line that ends in a cross is one unfinished run. The last validation reads the whole split."
)
GAIN_NOTE = (
    "Gain is the largest absolute row sum (forward) or column sum (backward) of H_res, taken per token and then "
    "averaged. The composite is that of the product up to a sublayer. A plain residual's is 1 by definition."
)
MAPS_NOTE = (
    "At the last reading. In the mean H_res, row j shows what stream j takes from each stream: blue is positive and "
    "red negative. Expert load is a multiple of the even share: blue is under it and red over."
)
NO_READINGS = "These runs have no health readings: train with health.every above 0."


def write_report(runs: Iterable[str | os.PathLike[str]], out: str | os.PathLike[str]) -> None:
    """Write the page for these run or sweep folders to the file `out`."""
    if Path(out).is_dir() or Path(out).suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"cannot write the report to {out}: name a file that ends in .html")
    arms = group_arms(find_runs([runs] if isinstance(runs, str | os.PathLike) else runs))
    page = "\n".join(_page(arms))
    with atomic_write(out) as partial:
        partial.write_text(page, "utf-8")


def _page(arms: Sequence[Arm]) -> Iterator[str]:
    runs = [run for arm in arms for run in arm.runs]
    yield '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>mhc report</title>'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
    yield f"<style>\n{files('mhc.diagnostics').joinpath('report.css').read_text('utf-8')}</style></head><body>"
    yield f"<h1>mhc report</h1><p>Arms: {len(arms)}. Runs: {len(runs)}.</p>"
    yield _heading("Arms", ARMS_NOTE) + _table(tables.arms_table(arms), arms)
    if sources := tables.sources_table(arms):
        yield _heading("Sources", "The final validation loss on each source.") + _table(sources, arms)
    if len(arms) > 1:
        yield _heading("At equal cost", BUDGET_NOTE)
        for key, note in BUDGET_LOSSES.items():
            yield f"<p>{note}</p>{_table(tables.budget_table(arms, key), arms)}"
    if any(run.rows and "flops" not in run.rows[-1] for run in runs):
        yield f"<p>{NO_FLOPS}</p>"
    yield _heading("Training", LOSS_NOTE) + _panels(arms, LOSS_PANELS)
    if any(run.readings for run in runs):
        yield _heading("Gain and streams", GAIN_NOTE) + _panels(arms, GAIN_PANELS)
        yield _heading("Health", "The last reading, averaged over seeds.") + _table(tables.health_table(arms), arms)
        yield _heading("Mixing matrices and expert load", MAPS_NOTE)
        for index, arm in enumerate(arms):
            yield f"<h3>{_swatch(index)}{escape(arm.label)}</h3>{_maps(arm)}"
    else:
        yield _heading("Gain and streams", NO_READINGS)
    yield "<h2>Runs</h2>" + _table(tables.runs_table(arms), arms, text_columns=2)
    shared = [["setting", "value"], *map(list, shared_settings(arms).items())]
    yield f"<details><summary>Settings that all arms share</summary>{_table(shared, [], text_columns=2)}</details>"
    yield "</body></html>\n"


def _heading(title: str, note: str) -> str:
    return f"<h2>{title}</h2><p>{note}</p>"


def _swatch(index: int) -> str:
    return f'<span class="swatch" style="background:{plots.colour(index)}"></span>'


def _table(table: tables.Table, arms: Sequence[Arm], text_columns: int = 1) -> str:
    swatches = {arm.label: _swatch(index) for index, arm in enumerate(arms)}
    rows = []
    for number, row in enumerate(table):
        tag, texts = "td" if number else "th", [swatches.get(row[0], "") + escape(row[0]), *map(escape, row[1:])]
        cells = [f'<{tag} class="text">{text}</{tag}>' for text in texts[:text_columns]]
        cells += [f"<{tag}>{text.replace(' (', '<br>(')}</{tag}>" for text in texts[text_columns:]]
        rows.append(f"<tr>{''.join(cells)}</tr>\n")
    return f'<div class="scroll"><table class="data">{"".join(rows)}</table></div>'


def _panels(arms: Sequence[Arm], panels: Sequence[Panel]) -> str:
    """The legend is HTML, so no name passes through matplotlib, which reads dollar signs as mathematics."""
    images = [
        f'<img alt="{panel.title}" src="data:image/svg+xml;base64,{_base64(plots.svg(arms, panel))}">\n'
        for panel in panels
        if plots.has_points(arms, panel)
    ]
    if not images:
        return "<p>Nothing is logged yet.</p>"
    legend = "".join(f"<span>{_swatch(index)}{escape(arm.label)}</span>" for index, arm in enumerate(arms))
    return f'<div class="legend">{legend}</div><div class="panels">{"".join(images)}</div>'


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _maps(arm: Arm) -> str:
    """One run at a time: stream 2 or expert 5 of one seed has nothing to do with that of another."""
    runs = sorted((run for run in arm.runs if run.readings), key=lambda run: run.summary is None)
    parts = [
        f"<details{'' if index else ' open'}><summary>{escape(run.name)}, step {escape(str(run.readings[-1]['step']))}"
        f'</summary><div class="maps">{heatmaps.mixing_maps(run)}{heatmaps.load_map(run)}</div></details>'
        for index, run in enumerate(runs)
    ]
    return "".join(parts) or f"<p>{NO_READINGS}</p>"

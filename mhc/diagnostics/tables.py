"""The report's tables, as rows of plain text with the heading first."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence

from mhc.diagnostics.arms import Arm

Table = list[list[str]]
NOTHING = "\N{EN DASH}"
# Losses compare only if they are of the same tokens.
VALIDATION = ("data.path", "data.val_path", "data.val_fraction", "data.tokenizer", "data.text_field")
# Student's t for a two-sided 95% interval, from 1 degree of freedom up.
STUDENT_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)
HEALTH_COLUMNS = {
    "sum_error": "sum error",
    "sum_error_max": "worst token's",
    "stream_similarity": "stream similarity",
    "overload": "worst overload",
    "dead_experts": "dead experts",
    "dropped_tokens": "dropped tokens",
    "router_entropy": "router entropy",
    "quant_error": "quant. error",
    "quant_clipped": "clipped",
}


def arms_table(arms: Sequence[Arm]) -> Table:
    heading = ["arm", "runs", "validation loss", "against the first arm", "composite gain, forward", "backward"]
    table = [[*heading, "tokens/s", "peak MiB"]]
    for arm in arms:
        runs, finished = arm.counted, len(arm.finished)
        loss = mean_and_deviation([run.val_loss for run in runs], "{:.4f}".format)
        table.append(
            [
                arm.label,
                str(finished) if finished == len(arm.runs) else f"{finished} of {len(arm.runs)} finished",
                loss if finished or loss == NOTHING else f"{loss} so far",
                NOTHING if arm is arms[0] else loss_difference(arm, arms[0]),
                mean_and_range(run.health("composite_gain_forward") for run in runs),
                mean_and_range(run.health("composite_gain_backward") for run in runs),
                mean_and_deviation([run.tokens_per_s for run in runs], "{:,.0f}".format),
                mean_and_deviation([run.peak_memory_mb for run in runs], "{:,.0f}".format),
            ]
        )
    return table


def health_table(arms: Sequence[Arm]) -> Table:
    """The mean over seeds of the last reading."""
    rows = [[arm.label, *(_mean(run.health(key) for run in arm.counted) for key in HEALTH_COLUMNS)] for arm in arms]
    return [["arm", *HEALTH_COLUMNS.values()], *rows]


def runs_table(arms: Sequence[Arm]) -> Table:
    table = [["arm", "run", "seed", "state", "step", "skipped steps", "validation loss"]]
    for arm in arms:
        for run in arm.runs:
            step = f"{run.step:,} of {run.settings.get('trainer.max_steps', 0):,}".removesuffix(" of 0")
            skipped = sum(not math.isfinite(row.get("loss", 0) + row.get("grad_norm", 0)) for row in run.rows)
            loss = mean_and_deviation([run.val_loss], "{:.4f}".format)
            seed = str(run.settings.get("seed", NOTHING))
            table.append([arm.label, run.name, seed, run.state, step, str(skipped), loss])
    return table


def loss_difference(arm: Arm, baseline: Arm) -> str:
    """The mean difference and its 95% interval. A seed fixes weights and batches, so runs are paired by seed."""
    if any(arm.settings.get(key) != baseline.settings.get(key) for key in VALIDATION):
        return "other data"
    ours, theirs = ({run.settings.get("seed"): run.val_loss for run in one.finished} for one in (arm, baseline))
    differences = _finite(ours[seed] - theirs[seed] for seed in ours if seed in theirs)
    if not differences:
        return NOTHING
    mean, freedom = statistics.mean(differences), len(differences) - 1
    if not freedom:
        return f"{mean:+.4f} (one seed)"
    t = STUDENT_T[freedom - 1] if freedom <= len(STUDENT_T) else 1.96 + 2.37 / freedom + 2.82 / freedom**2
    margin = t * statistics.stdev(differences) / math.sqrt(len(differences))
    return f"{mean:+.4f} ± {margin:.4f}" + (" (within noise)" if abs(mean) <= margin else "")


def mean_and_deviation(values: Iterable[float], show: Callable[[float], str]) -> str:
    if len(finite := _finite(values)) < 2:
        return show(finite[0]) if finite else NOTHING
    return f"{show(statistics.mean(finite))} ± {show(statistics.stdev(finite))}"


def mean_and_range(values: Iterable[float]) -> str:
    """For values that differ by factors, where a deviation would exceed the mean."""
    finite = _finite(values)
    if not finite or short(min(finite)) == short(max(finite)):
        return _mean(finite)
    return f"{_mean(finite)} ({short(min(finite))} to {short(max(finite))})"


def short(value: float) -> str:
    if 0.9 < value < 1.1:  # Gains and cosines matter by how far they are from 1.
        return f"{value:.4g}"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def _mean(values: Iterable[float]) -> str:
    return short(statistics.mean(finite)) if (finite := _finite(values)) else NOTHING


def _finite(values: Iterable[float]) -> list[float]:
    return [float(value) for value in values if math.isfinite(value)]

"""Grouping runs into arms: those whose settings differ in nothing that matters but the seed."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mhc.report.runs import Run

# Where a run is kept and what it logs. A name with a dot at its end is a whole group.
BOOKKEEPING = (
    *("seed", "run_dir", "resume", "tensorboard", "checkpoint.", "sample.", "health."),
    *("logger.", "trust_code", "trainer.peak_flops"),
    *("trainer.enable_", "trainer.log_every_n_steps", "trainer.val_check_interval", "trainer.limit_val_batches"),
)
# Settings that mhc 0.1 lacked, at the values that do what it did.
ADDED = {
    **dict.fromkeys(["init_from", "data.weights", "parallel.shard", "parallel.stages_per_rank"]),
    **dict.fromkeys(["compile", "checkpoint_blocks", "data.mask_documents"], False),
    **{"parallel.stages": 1, "parallel.schedule": "1f1b", "parallel.exchange_chunks": 1},
}
ADDED_TO_MODEL = {
    **dict.fromkeys(["model.kv_heads", "model.dense_hidden_dim", "model.experts"]),
    **dict.fromkeys(["model.qk_norm", "model.tie_embeddings", "model.single_pass", "model.drop_in_eval"], False),
    **{"model.dense_layers": 0, "model.expert_quant": "none"},
}


@dataclass
class Arm:
    label: str
    settings: dict[str, str]  # all that are not bookkeeping, as text
    runs: list[Run]

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.summary is not None]

    @property
    def counted(self) -> list[Run]:
        """The runs behind the arm's numbers: an unfinished one is never averaged with finished ones."""
        return self.finished or self.runs


def group_arms(runs: Sequence[Run]) -> list[Arm]:
    """The arms in the order of their first runs, but with a plain residual first, as the baseline."""
    arms: list[Arm] = []
    for run in runs:
        settings = _compared_settings(run)
        if arm := next((arm for arm in arms if arm.settings == settings), None):
            arm.runs.append(run)
        else:
            arms.append(Arm("", settings, [run]))
    shared = shared_settings(arms)
    for arm in arms:
        # Another kind of model shares no model.* key, and a label should not list them all.
        name = arm.runs[0].model_key
        alike = [other for other in arms if other.runs[0].model_key == name]
        hidden = shared.keys() | {key for key in shared_settings(alike) if key.startswith("model.")}
        if len(arms) == 1 or len(alike) < len(arms):
            hidden -= {name}
        arm.label = ", ".join(f"{key}={text}" for key, text in arm.settings.items() if key not in hidden) or "defaults"
        arm.runs = _join_continuations(arm.runs)
    return sorted(arms, key=lambda arm: not arm.runs[0].is_residual)


def shared_settings(arms: Sequence[Arm]) -> dict[str, str]:
    first = arms[0].settings
    return {key: value for key, value in first.items() if all(arm.settings.get(key) == value for arm in arms)}


def _compared_settings(run: Run) -> dict[str, str]:
    added = ADDED | (ADDED_TO_MODEL if run.model_key == "model.connection" else {})
    settings = run.settings | {key: value for key, value in added.items() if key not in run.settings}
    if settings.get("optim.schedule") == "constant-linear":
        settings["optim.schedule"] = "wsd"
    return {key: _text(value) for key, value in settings.items() if not key.startswith(BOOKKEEPING)}


def _text(value: Any) -> str:
    """As on the command line; 1.0 and 1 are the same setting."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)


def _join_continuations(runs: list[Run]) -> list[Run]:
    """A run that was resumed into another folder is still one run, not two seeds."""
    joined: list[Run] = []
    for run in sorted(runs, key=_first_step):
        start, seed = _first_step(run), run.settings.get("seed")
        earlier = [
            index
            for index, other in enumerate(joined)
            if other.settings.get("seed") == seed and other.rows and _first_step(other) < start
        ]
        if earlier and run.settings.get("resume") is not None:
            before = joined[earlier[-1]]
            joined[earlier[-1]] = replace(
                run,
                name=f"{before.name} → {run.name}",
                rows=[row for row in before.rows if row["step"] < start] + run.rows,
                readings=[reading for reading in before.readings if reading["step"] < start] + run.readings,
            )
        else:
            joined.append(run)
    return joined


def _first_step(run: Run) -> float:
    return run.rows[0]["step"] if run.rows else 0

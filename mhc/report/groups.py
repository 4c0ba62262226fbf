"""Grouping the runs whose configs differ in nothing that matters but the seed."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mhc.config import find_key, keys_for
from mhc.fields import Tag, nest
from mhc.report.runs import Run


@dataclass
class Group:
    label: str
    config: dict[str, str]  # all that are not bookkeeping, as text
    runs: list[Run]

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.summary is not None]

    @property
    def counted(self) -> list[Run]:
        """The runs behind the group's numbers: an unfinished one is never averaged with finished ones."""
        return self.finished or self.runs


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """The groups in the order of their first runs, but with a plain residual first, as the baseline."""
    groups: list[Group] = []
    for run in runs:
        config = _compared_config(run)
        if group := next((group for group in groups if group.config == config), None):
            group.runs.append(run)
        else:
            groups.append(Group("", config, [run]))
    shared = shared_config(groups)
    for group in groups:
        # Another kind of model shares no model.* key, and a label should not list them all.
        name = group.runs[0].model_key
        alike = [other for other in groups if other.runs[0].model_key == name]
        hidden = shared.keys() | {key for key in shared_config(alike) if key.startswith("model.")}
        if len(groups) == 1 or len(alike) < len(groups):
            hidden -= {name}
        group.label = (
            ", ".join(f"{key}={text}" for key, text in group.config.items() if key not in hidden) or "defaults"
        )
        group.runs = _join_continuations(group.runs)
    return sorted(groups, key=lambda group: not group.runs[0].is_residual)


def shared_config(groups: Sequence[Group]) -> dict[str, str]:
    first = groups[0].config
    return {key: value for key, value in first.items() if all(group.config.get(key) == value for group in groups)}


def _compared_config(run: Run) -> dict[str, str]:
    keys, ignored = keys_for(nest(run.config)), Tag.BOOKKEEPING | Tag.START
    compared = (name for name in run.config if name != "seed" and not find_key(keys, name).tags & ignored)
    return {name: _text(run.config[name]) for name in compared}


def _text(value: Any) -> str:
    """As on the command line; 1.0 and 1 are the same setting."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)


def _join_continuations(runs: list[Run]) -> list[Run]:
    """A run that was resumed into another folder is still one run, not two seeds."""
    joined: list[Run] = []
    for run in sorted(runs, key=_first_step):
        start, seed = _first_step(run), run.config.get("seed")
        earlier = [
            index
            for index, other in enumerate(joined)
            if other.config.get("seed") == seed and other.rows and _first_step(other) < start
        ]
        if earlier and run.config.get("resume") is not None:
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

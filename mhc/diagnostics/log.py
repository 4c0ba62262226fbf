"""health.jsonl: one line of JSON for each reading of a run."""

import json
import math
import os
from pathlib import Path
from typing import Any

from mhc.diagnostics.health import Health
from mhc.files import atomic_write

HEALTH_FILE = "health.jsonl"


def append_reading(path: Path, step: int, tokens: int, health: Health) -> None:
    """The line is on the disk on return, so the log reaches as far as any later checkpoint."""
    with path.open("a", encoding="utf-8") as file:
        file.write(_line({"step": step, "tokens": tokens, "summary": health.summary} | vars(health)))
        file.flush()
        os.fsync(file.fileno())


def read_readings(path: Path) -> list[dict[str, Any]]:
    """The readings in order of step, with None for what was not finite. Of two for one step, the later holds."""
    readings = {}
    for line in path.read_text("utf-8", "replace").splitlines() if path.exists() else []:
        try:
            reading = json.loads(line)
        except json.JSONDecodeError:  # A kill has cut the line short, or the run is writing it now.
            continue
        if isinstance(reading, dict) and {"step", "tokens", "summary", "connections", "experts"} <= reading.keys():
            readings[reading["step"]] = reading
    return [readings[step] for step in sorted(readings)]


def keep_readings(path: Path, step: int) -> None:
    """Drop the readings after `step`: a resumed run takes those steps again."""
    if path.exists():
        lines = [_line(reading) for reading in read_readings(path) if reading["step"] <= step]
        with atomic_write(path) as partial:
            partial.write_text("".join(lines), "utf-8")


def _line(reading: dict[str, Any]) -> str:
    return json.dumps(_plain(reading), separators=(",", ":")) + "\n"


def _plain(value: Any) -> Any:
    """Six digits are plenty, and JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value

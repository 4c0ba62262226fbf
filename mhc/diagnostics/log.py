"""Logs with a line for each step, and health.jsonl, which has one line of JSON for each reading of a run."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

from mhc.diagnostics.health import Health
from mhc.files import atomic_write, naming

HEALTH_FILE = "health.jsonl"


def append(path: Path, text: str, durable: bool = False) -> None:
    """Add all of `text` to a log, or none of it. With `durable`, it is on the disk on return."""
    size = path.stat().st_size if path.exists() else 0
    with naming(path):
        try:
            with _open(path, "a") as file:
                file.write(text)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
        except OSError:
            with suppress(OSError):
                os.truncate(path, size)
            raise


def rewind(path: Path, lines: Iterable[tuple[int, str]], step: float, superseded: Path, header: str = "") -> str:
    """Rewrite a log from its (step, line) pairs, moving those after `step` to `superseded`. Returns its last line."""
    last, later = "", None
    # In this order, the later lines are on the disk before they leave the log.
    with atomic_write(path) as partial, ExitStack() as aside, _open(partial, "w") as kept:
        kept.write(header)
        for number, line in lines:
            if number <= step:
                kept.write(last := line)
                continue
            if later is None:
                later = aside.enter_context(_open(aside.enter_context(atomic_write(superseded)), "w"))
                later.write(header)
            later.write(line)
    return last


def append_reading(path: Path, step: int, tokens: int, health: Health) -> None:
    """The line is on the disk on return, so the log reaches as far as any later checkpoint."""
    reading = {"step": step, "tokens": tokens, "summary": health.summary} | vars(health)
    append(path, json.dumps(_plain(reading), separators=(",", ":")) + "\n", durable=True)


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


def keep_readings(path: Path, step: int, superseded: Path) -> None:
    """Move the readings after `step` to `superseded`: a resumed run takes those steps again."""

    def lines() -> Iterator[tuple[int, str]]:
        with _open(path, "r") as file:
            for line in file:
                found = re.search(r'"step": ?(\d+),', line)
                if line.rstrip().endswith("}"):  # Otherwise a kill has cut it short.
                    yield int(found[1]) if found else 0, line.rstrip() + "\n"

    if path.exists():
        rewind(path, lines(), step, superseded)


def _open(path: Path, mode: str) -> IO[str]:
    return path.open(mode, encoding="utf-8", errors="surrogateescape", newline="")


def _plain(value: Any) -> Any:
    """Six digits are plenty, and JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value

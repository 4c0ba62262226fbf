"""metrics.csv, which its user may open in a spreadsheet and save again."""

import codecs
import csv
import io
import os
import re
import shutil
import uuid
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mhc.files import atomic_write

Cells = dict[str, str]
STEP_COLUMNS = ("step", "tokens", "seconds", "loss", "val_loss", "grad_norm", "lr", "tokens_per_s", "peak_memory_mb")
DELIMITERS = ",;\t"


@dataclass
class Table:
    """`rows` have a whole number under "step". `strays` are the numbers of the other lines that hold anything."""

    columns: list[str] = field(default_factory=list)
    rows: list[Cells] = field(default_factory=list)
    strays: list[int] = field(default_factory=list)
    terminated: bool = True  # False if the last row has no line end, so that it may be cut short


def read_table(path: Path, known: Iterable[str] = ()) -> Table:
    """Columns go by their names, in any order; those in `known` in any letter case."""
    raw = path.read_bytes() if path.exists() else b""
    text = raw.decode("utf-16" if raw.startswith(codecs.BOM_UTF16) else "utf-8-sig", "surrogateescape")
    lines = io.StringIO(text, newline=None).readlines()
    found = ((at, mark) for at, line in enumerate(lines) for mark in DELIMITERS if _is_header(line, mark))
    start, delimiter = next(found, (None, ","))
    if start is None:
        return Table(strays=[number for number, line in enumerate(lines, 1) if line.strip()])

    reader, ours = csv.reader(lines[start:], delimiter=delimiter), {"step", *known}
    table = Table()
    for index, name in enumerate(map(str.strip, next(reader))):
        name = name.lower() if name.lower() in ours else name
        table.columns.append(name if name and name not in table.columns else f"{name}_{index}")
    for cells in reader:
        number = start + reader.line_num
        whole = lines[number - 1].endswith("\n")
        if not any(map(str.strip, cells)) or (len(cells) == 1 and not whole):  # A kill may cut "12," to "1".
            continue
        if delimiter != ",":  # Where commas do not separate, they may be decimal points.
            cells = [re.sub(r"(?i)^(-?\d+),(\d+(e[+-]?\d+)?)$", r"\1.\2", cell) for cell in cells]
        table.columns += [f"_{index}" for index in range(len(table.columns), len(cells))]
        row = dict(zip(table.columns, cells, strict=False))
        if step := re.fullmatch(r"(\d+)(\.0*)?", row.get("step", "").strip()):
            table.rows.append(row | {"step": step[1]})
            table.terminated = whole
        else:
            table.strays.append(number)
    return table


def _is_header(line: str, delimiter: str) -> bool:
    names = [name.strip().strip('"').lower() for name in line.split(delimiter)]
    return len(names) > 1 and "step" in names


class MetricsFile:
    """Writes the file. Rows wait in memory until `write`, and other people's columns are kept."""

    def __init__(self, path: Path, step: int, columns: Iterable[str] = ("step",)) -> None:
        """Keep the rows up to `step`. Later ones are from steps that were lost, and will be taken again."""
        self.path, self.columns = path, list(columns)
        self.waiting: list[Mapping[str, float]] = []
        self._replace([row for row in self._read() if int(row["step"]) <= step])

    def add(self, row: Mapping[str, float]) -> None:
        self.waiting.append(row)

    def amend(self, row: Mapping[str, float]) -> None:
        """Fill `row` into the last row, which it becomes if its step has none."""
        if self.waiting and self.waiting[-1]["step"] == row["step"]:
            self.waiting[-1] = {**self.waiting[-1], **row}
        elif self.waiting or row["step"] != self._last_step:
            self.add(row)
        else:
            rows = self._read() or [{}]
            self._replace([*rows[:-1], rows[-1] | _cells(row)])

    def write(self, durable: bool = False) -> None:
        rows = [_cells(row) for row in self.waiting]
        if self._stamp() != self._written:  # Someone has saved it meanwhile, perhaps in another layout.
            self._replace(self._read() + rows)
        elif rows or durable:
            with self.path.open("a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self.columns, lineterminator="\n").writerows(rows)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            self._note(rows)
        self.waiting.clear()

    def _read(self) -> list[Cells]:
        table = read_table(self.path, self.columns)
        if table.strays:
            copy = self.path.with_name(f"{self.path.name}.kept-{uuid.uuid4().hex[:6]}")
            shutil.copyfile(self.path, copy)
            warnings.warn(f"line {table.strays[0]} of {self.path} is no step's row: it is kept in {copy}", stacklevel=2)
        used = {name for row in table.rows for name, cell in row.items() if cell}
        self.columns += [name for name in table.columns if name not in self.columns and name in used]
        return [{name: cell for name, cell in row.items() if cell} for row in table.rows]

    def _replace(self, rows: list[Cells]) -> None:
        with (
            atomic_write(self.path) as partial,
            partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
        ):
            writer = csv.DictWriter(file, self.columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
        self._last_step = 0
        self._note(rows)

    def _note(self, rows: list[Cells]) -> None:
        self._written = self._stamp()
        self._last_step = int(rows[-1]["step"]) if rows else self._last_step

    def _stamp(self) -> tuple[int, int] | None:
        return (self.path.stat().st_size, self.path.stat().st_mtime_ns) if self.path.exists() else None


def _cells(row: Mapping[str, float]) -> Cells:
    return {name: str(value) if isinstance(value, int) else f"{value:.9g}" for name, value in row.items()}

"""What the export formats share: JSON indexes, and shards that stay inside their folder."""

import json
import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from mhc.errors import UsageError


def damaged(path: Path, reason: object) -> UsageError:
    return UsageError(f"{path} is damaged ({reason}): copy it again, or export it again")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise damaged(path, "it is not a JSON object")
    return content


def shard_path(index: Path, name: object) -> Path:
    """The file that `index` calls `name`. It must exist, and lie in the index's folder."""
    if not isinstance(name, str) or "\0" in name:
        raise damaged(index, f"{name!r} is no file name")
    written, path = PureWindowsPath(name), index.parent / name  # Windows's rules know both kinds of slash.
    # A hub's cache holds links into one folder of blobs, for the index and the shards alike.
    homes = (index.parent.resolve(), index.resolve().parent)
    if written.anchor or ".." in written.parts or not any(map(path.resolve().is_relative_to, homes)):
        raise UsageError(f"{index} names the shard {name!r}, which leaves its folder: keep every shard inside it")
    if not path.is_file():
        raise damaged(index.parent, f"the shard {name} is missing")
    return path


def in_shards(sizes: Mapping[str, int], cap: int) -> list[list[str]]:
    """The names, in order, in groups of at most `cap` bytes. A tensor is never cut: a larger one is alone."""
    shards: list[list[str]] = []
    used = 0
    for name, size in sizes.items():
        if not shards or used + size > cap:
            shards.append([])
            used = 0
        shards[-1].append(name)
        used += size
    return shards


def parse_size(text: str) -> int:
    """The bytes in a size such as "500MB" or "2GiB"."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:b|([kmg])(i?)b?)", text.strip().lower())
    if not match:
        raise UsageError(f"the shard size must be a number and a unit, such as 64kB, 500MB or 2GiB, not {text!r}")
    number, prefix, binary = match.groups()
    return round(float(number) * (1024 if binary else 1000) ** " kmg".index(prefix or " "))

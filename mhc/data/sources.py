"""Which files a path stands for, and in which order."""

import glob
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from mhc.errors import UsageError

# What Windows, archivers and Python leave in folders without a leading dot.
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "_success"}


def find_files(path: str | os.PathLike[str] | None) -> list[Path]:
    """The files of a file, folder or glob, sorted by path. None stands for the default corpus."""
    if path is None:
        return _standard_library()
    name = os.path.expanduser(path)
    if not name:
        raise UsageError("the corpus path is empty; give a file, a folder or a glob")
    # A name that exists is taken literally, brackets and all.
    matches = [Path(name)] if os.path.lexists(name) else _glob(Path(name))
    if not matches:
        raise UsageError(f"the corpus {name} does not exist: no file, folder or glob match (in {Path.cwd()})")
    try:
        files = sorted({file for match in matches for file in _walk(match)}, key=lambda file: file.parts)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
    if not files:
        raise UsageError(f"the corpus {name} is empty: it has no files, hidden ones aside")
    return files


def _glob(pattern: Path) -> list[Path]:
    root = next((parent for parent in pattern.parents if os.path.isdir(parent)), Path())
    found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    return [root / name for name in found if _LITTER.isdisjoint(Path(name.lower()).parts)]


def _walk(path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.exists():
        raise UsageError(f"{path} is a broken link to {os.readlink(path)}; mend or remove it")
    elif not path.is_dir():
        raise UsageError(f"{path} is a pipe or device, and a corpus is read twice; save it to a file first")
    elif (real := path.resolve()) not in above:  # A link back to a folder above adds nothing.
        for child in path.iterdir():
            if not child.name.startswith((".", "~$")) and child.name.lower() not in _LITTER:
                yield from _walk(child, above | {real})


def _standard_library() -> list[Path]:
    """The top-level modules of the running Python, less those written for this installation."""
    folder = Path(sysconfig.get_path("stdlib"))
    local = ("_sysconfigdata", "sitecustomize", "usercustomize")
    files = [file for file in folder.glob("*.py") if not file.name.startswith(local)]
    if not files:
        raise UsageError(f"this Python has no sources in {folder} to serve as the corpus; set data.path")
    return sorted(files, key=lambda file: file.name)

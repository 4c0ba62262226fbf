"""Which files a path stands for, and in which order."""

import glob
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from mhc.errors import UsageError

# What Windows, archivers, Python and Spark leave in folders without a leading dot.
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "_success"}

# A file, a folder or a glob; several of those; or None for the default corpus.
Source = str | os.PathLike[str] | Sequence["Source"] | None


def find_files(source: Source) -> list[Path]:
    """A list's entries in their order, and the files of each entry sorted by path. A file may come twice."""
    if source is None:
        return _standard_library()
    return [file for name in entries(source) for file in _files_of(os.path.expanduser(name))]


def entries(source: Source) -> list[str]:
    """The names in a path, a list of paths, or a list of lists."""
    if isinstance(source, Sequence) and not isinstance(source, str):
        names = [name for entry in source for name in entries(entry)]
    else:  # YAML makes a number of a folder named 2024.
        names = [os.fspath(source) if isinstance(source, os.PathLike) else "" if source is None else str(source)]
    if not names or "" in names:
        raise UsageError("the corpus path is empty; give a file, a folder or a glob")
    return names


def _files_of(name: str) -> list[Path]:
    # A name that exists is taken literally, brackets and all.
    matches = [Path(name)] if os.path.lexists(name) else _glob(Path(name))
    if not matches and os.path.exists(f"{name}.idx"):  # Megatron names a pair of files by their prefix.
        matches = [Path(f"{name}.idx")]
    if not matches:
        raise UsageError(f"the corpus {name} does not exist: no file, folder or glob match (in {Path.cwd()})")
    try:
        files = sorted({_indexed(file) for match in matches for file in _walk(match)}, key=lambda file: file.parts)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
    if not files:
        raise UsageError(f"the corpus {name} is empty: it has no files, hidden ones aside")
    return files


def _indexed(file: Path) -> Path:
    """An index stands for the token file that it describes."""
    return file.with_suffix(".bin") if file.suffix == ".idx" and file.with_suffix(".bin").is_file() else file


def _glob(pattern: Path) -> list[Path]:
    root = next((parent for parent in pattern.parents if os.path.isdir(parent)), Path())
    found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    return [root / name for name in found if not any(map(_is_litter, Path(name).parts))]


def _is_litter(name: str) -> bool:
    """Also Office's lock files, and the download marks that Windows leaves on a Linux disk."""
    return name.lower() in _LITTER or name.startswith("~$") or name.endswith("Zone.Identifier")


def _walk(path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.exists():
        raise UsageError(f"{path} is a broken link to {os.readlink(path)}; fix or remove it")
    elif not path.is_dir():
        raise UsageError(f"{path} is a pipe or device, and a corpus is read twice; save it to a file first")
    elif (real := path.resolve()) not in above:  # A link back to a folder above adds nothing.
        for child in path.iterdir():
            if not child.name.startswith(".") and not _is_litter(child.name):
                yield from _walk(child, above | {real})


def _standard_library() -> list[Path]:
    """The top-level modules of the running Python, less those written for this installation."""
    folder = Path(sysconfig.get_path("stdlib"))
    local = ("_sysconfigdata", "sitecustomize", "usercustomize")
    files = [file for file in folder.glob("*.py") if not file.name.startswith(local)]
    if not files:
        raise UsageError(f"this Python has no sources in {folder} to serve as the corpus; set data.path")
    return sorted(files, key=lambda file: file.name)


def source_names(sources: Sequence[Source]) -> list[str]:
    """A distinct name for each source: the last part of their paths that tells them apart, less suffixes."""
    paths = []
    for source in sources:
        parts = [part for part in Path(entries(source or "corpus")[0]).parts if not re.search(r"[*?]", part)]
        words = [re.sub(r"[^\w-]+", "_", part.lstrip(".").partition(".")[0]).strip("_") for part in parts]
        paths.append([word for word in words if word] or ["corpus"])
    for depth in range(1, max(map(len, paths)) + 1):
        names = [words[max(len(words) - depth, 0)] for words in paths]
        if len(set(names)) == len(names):
            return names
    return [f"{words[-1]}_{index}" for index, words in enumerate(paths)]

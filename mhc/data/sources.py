"""Which files a path stands for, and in which order."""

import glob
import os
import re
import sysconfig
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from mhc.errors import UsageError

# What Windows, archivers, Python and Spark leave in folders without a leading dot.
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "_success"}

# A file, a folder or a glob; several of those; or None for the default corpus.
Source = str | os.PathLike[str] | Sequence["Source"] | None


def find_files(source: Source) -> list[Path]:
    """Each file once: a list's entries in their order, and the files of each entry sorted by path."""
    if source is None:
        return _standard_library()
    files = Counter(_named(source))
    if repeated := [file for file, count in files.items() if count > 1]:
        warnings.warn(
            f"{_some(repeated)} is named more than once, and is read once. To see more of a source, give "
            "data.weights, as in data.path=[a,b] data.weights=[3,1]",
            stacklevel=2,
        )
    return list(files)


def entries(source: Source) -> list[str]:
    """The names in a path, a list of paths, or a list of lists."""
    if isinstance(source, Sequence) and not isinstance(source, str):
        names = [name for entry in source for name in entries(entry)]
    else:  # YAML makes a number of a folder named 2024.
        names = [os.fspath(source) if isinstance(source, os.PathLike) else "" if source is None else str(source)]
    if not names or "" in names:
        raise UsageError("the corpus path is empty; give a file, a folder or a glob")
    return names


def without(files: list[Path], held_out: Source) -> list[Path]:
    """`files` less the validation files `held_out`, under whatever name or link either reaches them."""
    barred = {_inode(file) for file in _named(held_out)}
    inside = dict.fromkeys(file for file in files if _inode(file) in barred)
    if len(inside) == len(files):
        warnings.warn(f"{_some(files)} is both trained and validated on, so val_loss is a training loss", stacklevel=2)
        return files
    if inside:
        warnings.warn(f"{_some(list(inside))} is in data.val_path, so it is left out of training", stacklevel=2)
    return [file for file in files if file not in inside]


def warn_of_overlap(sources: Sequence[Source]) -> None:
    """What one source holds out for validation, another that has the same file may train on."""
    seen: set[tuple[int, int]] = set()
    for source in sources:
        files = {_inode(file): file for file in _named(source)}
        if shared := [file for inode, file in files.items() if inode in seen]:
            warnings.warn(
                f"{_some(shared)} is in two sources, so one may train on what the other holds out", stacklevel=2
            )
        seen.update(files)


def _named(source: Source) -> list[Path]:
    return [file for name in entries(source) for file in _files_of(os.path.expanduser(name))]


def _inode(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_dev, status.st_ino


def _some(files: list[Path]) -> str:
    return f"{files[0]} (with {len(files) - 1:,} more)" if files[1:] else str(files[0])


def _files_of(name: str) -> list[Path]:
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

"""Where cached things live, and writing files and folders whole or not at all."""

import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def cache_dir() -> Path:
    """`MHC_CACHE_DIR`, or `mhc` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("MHC_CACHE_DIR"):
        return Path(chosen).expanduser()
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or default)) / "mhc"


@contextmanager
def atomic_write(target: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to create as a file or folder; it takes `target`'s name only if the block succeeds.

    The path is a hidden sibling, `.NAME.*.partial`, as a rename is atomic only within one file system.
    A file replaces an older one. A folder replaces only an empty one.
    """
    target = Path(target).absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with naming(target):
            yield partial
            for path in [*partial.rglob("*"), partial]:
                flush_to_disk(path)
            os.replace(partial, target)
            flush_to_disk(target.parent)
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        else:
            partial.unlink(missing_ok=True)


@contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Give `path` to a system error that names no file, as that of a write to a full disk does not."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = os.fspath(path)
        raise


def flush_to_disk(path: Path) -> None:
    """Make a file's content, or a folder's entries, survive a power cut."""
    if os.name != "posix":  # Windows cannot sync a folder, or a file opened for reading.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

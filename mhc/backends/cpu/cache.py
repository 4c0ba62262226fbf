"""Built libraries on disk.

An entry is named `KEY.DIGEST.so`, after its key and its own content. So a damaged one is never loaded, and
processes that build at once need no lock: each renames a whole file into place.
"""

import ctypes
import hashlib
import logging
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

from mhc.files import cache_dir

log = logging.getLogger(__name__)


def kernel_folder() -> Path:
    """One for each user, so that a cache can be shared without sharing code."""
    return cache_dir() / f"kernels-{os.getuid()}"


def cached_library(key: str, build: Callable[[Path], None]) -> ctypes.CDLL:
    """Load the entry, after calling `build(path)` if there is none. An unusable cache only costs a new build."""
    try:
        return _load_from(kernel_folder(), key, build)
    except OSError as error:
        log.info("The kernel cache is unusable, so this process builds its own: %s", error)
    with tempfile.TemporaryDirectory(prefix="mhc-") as private:
        return _load_from(Path(private), key, build)


def _load_from(folder: Path, key: str, build: Callable[[Path], None]) -> ctypes.CDLL:
    for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
        missing.mkdir(mode=0o700, exist_ok=True)  # `parents=True` would leave the parents' mode to the umask.
    folder = folder.resolve()
    for path in (folder, *folder.parents):
        # In a sticky folder, such as /tmp, others may add entries but cannot replace ours.
        if _open_to_others(path, sticky_protects=path != folder):
            raise PermissionError(f"other users can write to {path}")
    for entry in folder.glob(f"{key}.*.so"):
        if not _open_to_others(entry) and entry.name == _name(key, entry):
            return ctypes.CDLL(str(entry))
    with tempfile.TemporaryDirectory(prefix=".build-", dir=folder) as scratch:
        built = Path(scratch, "kernels.so")
        build(built)
        built.chmod(0o700)
        return ctypes.CDLL(str(built.replace(folder / _name(key, built))))


def _name(key: str, library: Path) -> str:
    return f"{key}.{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"


def _open_to_others(path: Path, sticky_protects: bool = False) -> bool:
    status = path.lstat()
    if status.st_uid not in (0, os.getuid()):
        return True
    return bool(status.st_mode & 0o022) and not (sticky_protects and status.st_mode & stat.S_ISVTX)

"""What reading some files showed, remembered for as long as they stay as they are."""

import hashlib
import json
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from mhc.errors import UsageError
from mhc.files import atomic_write, cache_dir


def private_folder(name: str) -> Path:
    """A folder in the cache that only its owner can read, as tokens are the user's text in another form."""
    cache_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
    (cache_dir() / name).mkdir(mode=0o700, exist_ok=True)
    return cache_dir() / name


def remembered(question: Any, files: Sequence[Path], read: Callable[[], Any]) -> Any:
    """`read()`, or what it gave for this `question` and these unchanged `files`. Both are plain JSON values.

    Of the processes that ask together, one reads and the others wait.
    """
    before = stamps(files)
    path = _memo_path([question, before])
    with ExitStack() as stack:
        with suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
        with suppress(OSError, ValueError):  # A read-only cache remembers nothing.
            stack.enter_context(FileLock(private_folder("memos") / f"{path.stem}.lock"))
            return json.loads(path.read_bytes())
        # An edit leaves a stamp as it is until the file system's clock ticks: on some, once in two seconds.
        changed = max(stamp[-1] for stamp in before)
        tick = 0.02 if changed % 10**9 else 2
        time.sleep(min(max(changed / 1e9 + tick - time.time(), 0), tick))
        answer = read()
        check_unchanged(files, before)
        _write(path, answer)
    return answer


@contextmanager
def warnings_kept(key: str) -> Iterator[None]:
    """Store the block's warnings for `warn_again`, in place of showing them."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    _write(_memo_path(["warnings", key]), [str(one.message) for one in caught if one.category is UserWarning])


def warn_again(key: str) -> None:
    with suppress(OSError, ValueError):
        for message in json.loads(_memo_path(["warnings", key]).read_bytes()):
            warnings.warn(message, stacklevel=3)


def stamps(files: Sequence[Path]) -> list[tuple[str, int, int, int]]:
    """Each file's place, size and times. The last, its change time, is one that no program can set back."""
    found = ((file, file.stat()) for file in files)
    return [(str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns) for file, status in found]


def check_unchanged(files: Sequence[Path], before: list[tuple[str, int, int, int]]) -> None:
    for file, old, new in zip(files, before, stamps(files), strict=True):
        if old != new:
            raise UsageError(f"{file} changed while it was being read; try again once it is written")


def _memo_path(question: Any) -> Path:
    return cache_dir() / "memos" / f"{hashlib.sha256(json.dumps(question, sort_keys=True).encode()).hexdigest()}.json"


def _write(path: Path, answer: Any) -> None:
    with suppress(OSError), atomic_write(private_folder("memos") / path.name) as partial:
        partial.write_text(json.dumps(answer))

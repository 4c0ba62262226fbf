"""The error for a user's mistake, warnings on the command line, and imports of optional packages."""

import importlib
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any


class UsageError(ValueError):
    """A mistake in what the user gave us. The command line prints its message without a traceback."""


class MissingExtraError(ImportError):
    """An optional package is needed and not installed."""


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's own allocator for an accelerator has an exception type for it."""
    said = re.search(r"can't allocate memory|not enough memory|out of memory|bad_alloc|ALLOC_FAILED", str(error))
    return bool(said) or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def require(module: str, extra: str) -> ModuleType:
    """Import an optional module, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this needs {module}, which the '{extra}' extra installs: "
            f'run pip install ".[{extra}]" in a clone of mhc ({error})'
        ) from error


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Print each warning as one line. Ours are about the user's files and settings, so only others' give a place."""
    usual, package = warnings.formatwarning, os.path.dirname(__file__) + os.sep

    def plain(message: Any, category: type[Warning], filename: str, lineno: int, line: str | None = None) -> str:
        place = "" if filename.startswith(package) else f" ({filename}:{lineno})"
        return f"warning: {' '.join(str(message).splitlines())}{place}\n"

    warnings.formatwarning = plain
    try:
        yield
    finally:
        warnings.formatwarning = usual

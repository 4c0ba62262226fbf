"""The error for a user's mistake, warnings on the command line, and imports of optional packages."""

import importlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any


class UsageError(ValueError):
    """A mistake in what the user gave us. The command line prints its message without a traceback."""


class MissingExtraError(ImportError):
    """An optional package is needed and not installed."""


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

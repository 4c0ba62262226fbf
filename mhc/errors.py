"""The error for a user's mistake, and imports of optional packages."""

import importlib
from types import ModuleType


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

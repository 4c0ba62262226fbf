"""Health metrics for any model with these layers, and the report that compares runs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mhc.diagnostics.health import Health
    from mhc.diagnostics.monitor import HealthMonitor

__all__ = ["Health", "HealthMonitor", "write_report"]
_HOMES = {"Health": "diagnostics.health", "HealthMonitor": "diagnostics.monitor", "write_report": "report.page"}


def __getattr__(name: str) -> Any:
    """These need NumPy and PyYAML, and the doctor must run without them."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"mhc.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]

"""Health metrics for any model with these layers, the report that compares runs, and `mhc doctor`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mhc.diagnostics.health import Health
    from mhc.diagnostics.monitor import HealthMonitor
    from mhc.diagnostics.report import write_report

__all__ = ["Health", "HealthMonitor", "write_report"]
_HOMES = {"Health": "health", "HealthMonitor": "monitor", "write_report": "report"}


def __getattr__(name: str) -> Any:
    """These need NumPy and PyYAML, and the doctor must run without them."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]

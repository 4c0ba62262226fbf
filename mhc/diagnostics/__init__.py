"""Health metrics for any model with these layers, and the report that compares runs."""

from mhc.diagnostics.health import Health
from mhc.diagnostics.monitor import HealthMonitor
from mhc.diagnostics.report import write_report

__all__ = ["Health", "HealthMonitor", "write_report"]

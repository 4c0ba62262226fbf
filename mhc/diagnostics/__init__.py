"""Health metrics for any model with these layers, and the report that compares runs."""

from mhc.diagnostics.health import Health
from mhc.diagnostics.monitor import HealthMonitor

__all__ = ["Health", "HealthMonitor"]

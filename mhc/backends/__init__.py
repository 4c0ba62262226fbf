"""The one place that chooses who computes an op. The subpackages only compute."""

from mhc.backends.choice import NAMES, choose, clear_used, requested, use_backend, used
from mhc.backends.interface import UnavailableError

__all__ = ["NAMES", "UnavailableError", "choose", "clear_used", "requested", "use_backend", "used"]

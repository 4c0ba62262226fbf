"""Training with Lightning and Hydra. `cli.app.main` is the program; `run.train` runs one job.

`Balancing` is a callback for a LightningModule of your own.
"""

from typing import TYPE_CHECKING, Any

from mhc.training.launch.environment import adopt_pod

if TYPE_CHECKING:
    from mhc.training.callbacks.balancing import Balancing

__all__ = ["Balancing"]

adopt_pod()  # Before any module here imports Lightning.


def __getattr__(name: str) -> Any:
    """Lightning is slow to load, and a typo in the config should not wait for it."""
    if name == "Balancing":
        from mhc.training.callbacks.balancing import Balancing

        return Balancing
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

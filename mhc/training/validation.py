"""The names that run.py and module.py still import from here."""

from mhc.config import Config
from mhc.formats.checkpoint import read_checkpoint
from mhc.training.checkpoint.inherit import resumed_checkpoint
from mhc.training.data import TextData, validation_losses

__all__ = ["RunData", "validation_losses"]


class RunData(TextData):
    def __init__(self, config: Config) -> None:
        path = resumed_checkpoint(config.resume, config.run_dir)
        super().__init__(config, read_checkpoint(path, verify=False).header if path else None)

    def adopt(self, identity: object) -> None:
        """The constructor has done it."""

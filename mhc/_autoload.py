"""Importing torch so that a broken torch_npu cannot stop it. `mhc` imports this module first.

torch loads device plug-ins as it is imported, and fails if one does; torch_npu does whenever CANN is not set up.
"""

import importlib
import importlib.util
import os
import sys
import warnings

SWITCH = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def _import_torch() -> None:
    """Import torch with its plug-ins held back, then load them as it would have, but survive a failure."""
    from importlib.metadata import entry_points

    setting = os.environ.get(SWITCH)
    os.environ[SWITCH] = "0"
    try:
        importlib.import_module("torch")
        for plugin in entry_points(group="torch.backends"):
            try:
                plugin.load()()
            except Exception as error:  # ImportError without CANN, RuntimeError beside another accelerator.
                message = f"mhc: going on without {plugin.name}, which failed to load: {type(error).__name__}: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
    finally:
        if setting is None:
            os.environ.pop(SWITCH, None)
        else:
            os.environ[SWITCH] = setting


_first = "torch" not in sys.modules and "torch_npu" not in sys.modules
if _first and os.environ.get(SWITCH, "1") == "1" and importlib.util.find_spec("torch_npu"):
    _import_torch()

"""What we rely on inside transformers, and the error for when it has moved."""

import importlib
import inspect
from typing import Any

from mhc.errors import UsageError, require

TRIED = "5.20.0 and 5.27.1"
REQUIRED_FLAGS = ("has_gate", "has_bias", "is_transposed")
EXPERT_FLAGS = (*REQUIRED_FLAGS, "has_post_expert_norm")
# The gate of an interleaved layout reads it itself, and the other two say nothing about the experts.
HARMLESS_OPTIONS = ("is_concatenated", "experts_class", "experts_interface")


class UnsupportedVersionError(ImportError):
    """The installed transformers differs, in something that we rely on, from the versions we tried."""


def moved(what: str) -> UnsupportedVersionError:
    version = require("transformers", "transformers").__version__
    return UnsupportedVersionError(
        f"mhc cannot do this with transformers {version}: {what}. Install a version that was tried: {TRIED}"
    )


def check_recent(feature: str) -> None:
    """Refuse a feature that needs more than the oldest version that `patch_model` takes."""
    version = require("transformers", "transformers").__version__
    if tuple(map(int, version.split(".")[:2])) < (5, 20):
        raise UsageError(f"{feature} needs transformers 5.20 or later, not {version}: pip install -U transformers")


def find(module: str, name: str) -> Any:
    """`transformers.<module>.<name>`, where name may have dots."""
    require("transformers", "transformers")
    path = f"transformers.{module}"
    try:
        found: Any = importlib.import_module(path)
        for part in name.split("."):
            found = getattr(found, part)
    except (ModuleNotFoundError, AttributeError) as error:
        raise moved(f"it has no {path}.{name} ({error})") from error
    return found


def expert_options() -> dict[str, Any]:
    """The options with which transformers describes a family's experts, and their defaults."""
    parameters = inspect.signature(find("integrations.moe", "use_experts_implementation")).parameters
    return {name: parameter.default for name, parameter in parameters.items() if name not in HARMLESS_OPTIONS}


def check() -> None:
    """Look for every hook before any is used, so that a failed import leaves transformers as it was."""
    if missing := [flag for flag in REQUIRED_FLAGS if flag not in expert_options()]:
        raise moved(f"its experts have no {', '.join(missing)}")
    find("integrations.moe", "ExpertsInterface.register")
    find("initialization", "copy_")
    find("modeling_utils", "PreTrainedModel.post_init")
    find("activations", "ACT2CLS")

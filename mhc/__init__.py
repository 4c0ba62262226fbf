"""Manifold-constrained hyper-connections and mixture-of-experts layers with quantised dispatch."""

import os
from typing import Any

from mhc import _autoload  # noqa: F401 (it must come before anything that imports torch)

# isort: split
from mhc import backends, models, nn, ops, reference
from mhc.backends import use_backend
from mhc.nn import (
    HyperConnection,
    HyperSequential,
    MoE,
    ReduceStreams,
    SinglePassSequential,
    aux_loss,
    discard_balance,
    expand_streams,
    param_groups,
    set_balance_group,
    update_balance,
)
from mhc.ops.weight_cache import cached_weights
from mhc.replay import record_routing, replay_routing

__version__ = "0.3.0"

__all__ = [
    "HyperConnection",
    "HyperSequential",
    "MoE",
    "ReduceStreams",
    "SinglePassSequential",
    "aux_loss",
    "backends",
    "cached_weights",
    "discard_balance",
    "expand_streams",
    "load_model",
    "models",
    "nn",
    "ops",
    "param_groups",
    "record_routing",
    "reference",
    "replay_routing",
    "set_balance_group",
    "update_balance",
    "use_backend",
]


def load_model(path: str | os.PathLike[str], *, trust_code: bool = False) -> Any:
    """The model in a run folder, a checkpoint or an export, in eval mode, on the CPU.

    trust_code: import the classes that the file names. Without it, a file that names any is refused.
    """
    from mhc.formats import load

    return load.load_model(path, trust_code=trust_code)

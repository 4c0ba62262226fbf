"""The layout of the ranks that a config asks for."""

from mhc.config import Config
from mhc.errors import UsageError
from mhc.parallel.layout import Layout


def model_kind(config: Config) -> str:
    """Which of reference, custom and pretrained the `model.*` settings describe."""
    return "custom" if "_target_" in config.model else "pretrained" if "name" in config.model else "reference"


def check_layout(config: Config, num_experts: int, ranks: int) -> Layout:
    """Raise a `UsageError` unless the ranks divide the layers, the experts and the batch evenly."""
    given = config.parallel
    layout = Layout(ranks, given.stages, given.shard, given.experts, given.schedule, given.stages_per_rank, "parallel.")
    reference = model_kind(config) == "reference"
    if layout.stages > 1 and not reference:
        raise UsageError("parallel.stages cuts only the reference Transformer into stages: set it to 1")
    layout.check(config.model["layers"] if reference else 0, num_experts)
    layout.micro_batch_size(config.data.batch_size, config.data.micro_batch_size)
    return layout

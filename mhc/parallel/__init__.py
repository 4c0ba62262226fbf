"""Data and expert parallelism on `torch.distributed`."""

from mhc.parallel.sharding import shard_model

__all__ = ["shard_model"]

"""The reference language model, and sampling from it."""

from mhc.models.attention import KVCache
from mhc.models.generation import generate
from mhc.models.transformer import Transformer

__all__ = ["KVCache", "Transformer", "generate"]

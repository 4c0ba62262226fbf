"""Bridges to other libraries. These names need no extra; `mhc.integrations.transformers` does."""

from mhc.integrations.conventions import from_liger, from_transformers, to_liger, to_transformers
from mhc.integrations.upcycling import upcycle

__all__ = ["from_liger", "from_transformers", "to_liger", "to_transformers", "upcycle"]

"""Telling a real forward pass from one that activation checkpointing repeats during backward."""

from mhc.private import recomputing

__all__ = ["recomputing"]

"""Fused CPU kernels."""

OPS = ()

"""Quantised matmuls, on `kernels/quantized.cpp`."""

import math

import torch
from torch import Tensor

from mhc.backends.cpu.loader import launch, library, threads_for
from mhc.backends.cpu.memory import empty
from mhc.backends.cpu.routing import QUANTS
from mhc.backends.interface import CODE_DTYPES


def quantize_rows(rows: Tensor, quant: str) -> tuple[Tensor, Tensor]:
    results = empty(rows, dtype=CODE_DTYPES[quant]), rows.new_empty(len(rows), dtype=torch.float32)
    sizes = threads_for(rows), *rows.shape, rows.dtype, QUANTS.index(quant)
    launch(library("quantized").quantize_rows, *sizes, rows, *results)
    return results


def quantize_weight(matrices: Tensor, quant: str) -> tuple[Tensor, Tensor]:
    """[E, depth, columns] -> the quantised values, in the panels that the kernel takes, and scales [E, columns]."""
    (experts, depth, columns), kernels = matrices.shape, library("quantized")
    stored = matrices if matrices.is_contiguous() else matrices.mT.contiguous()
    shape = stored.new_empty(2, dtype=torch.int32)
    launch(kernels.panel_shape, QUANTS.index(quant), shape)
    pair, terms = shape.tolist()
    panels = empty(stored, experts, math.ceil(columns / pair), math.ceil(depth / terms), pair, terms, dtype=torch.int8)
    scales = stored.new_empty(experts, columns, dtype=torch.float32)
    sizes = threads_for(stored), experts, depth, columns, stored is not matrices, stored.dtype, QUANTS.index(quant)
    launch(kernels.quantize_weight, *sizes, stored, panels, scales)
    return panels, scales


def quantized_mm(
    codes: Tensor, scales: Tensor, weight_codes: Tensor, weight_scales: Tensor, counts: Tensor, dtype: torch.dtype
) -> Tensor:
    out = empty(scales, len(codes), weight_scales.shape[1], dtype=dtype)
    quant = QUANTS.index("int8" if codes.dtype == torch.int8 else "fp8")
    sizes = max(map(threads_for, (codes, weight_codes))), len(counts), *codes.shape, out.shape[1], dtype, quant
    launch(library("quantized").quantized_mm, *sizes, codes, scales, weight_codes, weight_scales, counts, out)
    return out

"""Quantised matmuls: `kernels/quantized.cpp`, or oneDNN's int8 matmul where the CPU has its instructions and it wins.

Both sum exactly and scale alike, so the choice changes no result.
"""

import functools
import math
import timeit
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mhc import private
from mhc.backends.cpu.loader import launch, library, threads_for
from mhc.backends.cpu.memory import empty
from mhc.backends.cpu.routing import QUANTS
from mhc.backends.interface import CODE_DTYPES, cpu_has
from mhc.backends.portable.experts import groups

# For each weight's storage: a view of it -> the fingerprint of its values when they were quantised, and the result.
_quantized: Any = WeakIdKeyDictionary()


def quantize_rows(rows: Tensor, quant: str) -> tuple[Tensor, Tensor]:
    results = empty(rows, dtype=CODE_DTYPES[quant]), rows.new_empty(len(rows), dtype=torch.float32)
    sizes = threads_for(rows), *rows.shape, rows.dtype, QUANTS.index(quant)
    launch(library("quantized").quantize_rows, *sizes, rows, *results)
    return results


def quantize_weight(matrices: Tensor, quant: str) -> tuple[Tensor, Tensor]:
    """Kept until the values change. Version counters miss edits through `.data`, so the values are fingerprinted."""
    stored = matrices if matrices.is_contiguous() else matrices.mT.contiguous()
    prints = torch.zeros(threads_for(stored), 64, dtype=torch.int32, device="cpu")
    launch(library("quantized").fingerprint, len(prints), stored.nbytes, stored, prints)
    views = _quantized.setdefault(matrices.untyped_storage(), {})
    view = matrices.storage_offset(), matrices.shape, matrices.stride(), matrices.dtype, quant
    if view not in views or not torch.equal(views[view][0], prints):
        views.pop(view, None)  # First, so that the new codes can take its memory.
        panels, scales = _panels(stored, stored is not matrices, quant)
        views[view] = (
            prints,
            _plain(panels, *matrices.shape[1:]) if quant == "int8" and onednn_wins() else panels,
            scales,
        )
    return views[view][1:]


def quantized_mm(
    codes: Tensor, scales: Tensor, weight_codes: Tensor, weight_scales: Tensor, counts: Tensor, dtype: torch.dtype
) -> Tensor:
    out = empty(scales, len(codes), weight_scales.shape[1], dtype=dtype)
    if weight_codes.ndim == 3:  # `_plain`
        for matrix, column_scales, group in zip(weight_codes, weight_scales, groups(counts), strict=True):
            if group.stop > group.start:
                torch.mul(private.int8_mm(codes[group], matrix) * scales[group, None], column_scales, out=out[group])
        out[int(counts.sum()) :] = 0
        return out
    quant = QUANTS.index("int8" if codes.dtype == torch.int8 else "fp8")
    sizes = max(map(threads_for, (codes, weight_codes))), len(counts), *codes.shape, out.shape[1], dtype, quant
    launch(library("quantized").quantized_mm, *sizes, codes, scales, weight_codes, weight_scales, counts, out)
    return out


@functools.cache
def onednn_wins() -> bool:
    """Without these instructions torch's int8 matmul is a plain loop. With them, one expert is timed both ways."""
    if not cpu_has("avx512_vnni", "amx_int8"):
        return False
    ones = torch.ones(1, 512, 512, dtype=torch.float32, device="cpu")
    panels, weight_scales = _panels(ones, False, "int8")
    rows, counts = quantize_rows(ones[0, :256], "int8"), torch.tensor([256], dtype=torch.int32, device="cpu")

    def seconds(weight: Tensor) -> float:
        return min(timeit.repeat(lambda: quantized_mm(*rows, weight, weight_scales, counts, ones.dtype), number=2))

    return seconds(_plain(panels, 512, 512)) < seconds(panels)


def _panels(stored: Tensor, transposed: bool, quant: str) -> tuple[Tensor, Tensor]:
    """Codes as the kernel takes them, and scales."""
    (experts, depth, columns), kernels = (stored.mT if transposed else stored).shape, library("quantized")
    shape = stored.new_empty(2, dtype=torch.int32)
    launch(kernels.panel_shape, QUANTS.index(quant), shape)
    pair, terms = shape.tolist()
    panels = empty(stored, experts, math.ceil(columns / pair), math.ceil(depth / terms), pair, terms, dtype=torch.int8)
    scales = stored.new_empty(experts, columns, dtype=torch.float32)
    sizes = threads_for(stored), experts, depth, columns, transposed, stored.dtype, QUANTS.index(quant)
    launch(kernels.quantize_weight, *sizes, stored, panels, scales)
    return panels, scales


def _plain(panels: Tensor, depth: int, columns: int) -> Tensor:
    """The same codes as [E, depth, columns], stored transposed."""
    lanes = panels.view(torch.int16 if panels.shape[-1] == 2 else torch.int32)[..., 0].mT.contiguous()
    return (
        lanes.flatten()
        .view(torch.int8)
        .view(len(panels), -1, panels.shape[2] * panels.shape[4])[:, :columns, :depth]
        .contiguous()
        .mT
    )

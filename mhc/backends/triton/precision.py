"""A stricter first-use check of the projection, which multiplies 16-bit streams by its fp32 weight in parts.

A compiler that lost the lower part would be off by 2e-3, which the comparison with the portable path allows.
"""

from types import ModuleType

import torch

from mhc.backends import samples
from mhc.backends.interface import HALF, Call, Mixing

LIMIT = 5e-4


def projection_fault(backend: ModuleType, call: Call) -> str | None:
    """The reference is in float64, since the user may have allowed TF32."""
    if call.op not in ("read_streams", "write_read") or call.dtype not in HALF:
        return None
    draw, t, n, mixing = samples.Inputs(call), call.tokens, call.streams, Mixing(call.kind, call.iters)
    x, (weight, *others) = draw.data(t, n, call.dim), draw.connection()
    if call.op == "read_streams":
        *_, z, inv_rms = backend.read(x, weight, *others, mixing)
    else:
        last_pre = draw.fp32(t, n) if call.single_pass else None
        written, *_, z, inv_rms = backend.write_read(x, *draw.last_write(), last_pre, weight, *others, mixing)
        x = x if written is None else written
    exact = x.flatten(1).double() @ weight.double().T * inv_rms[:, None]
    error = torch.dist(z.double(), exact).item() / exact.norm().item()
    return None if error <= LIMIT else f"its projection is off by {error:.2g}, relative"

"""Each way to quantise a dispatch, and its comparison with the formula."""

import numpy as np
import torch

from mhc import ops
from tests import reference


def quantiser(mode, dim, experts):
    return {
        "int8-smooth": {"quant": "int8", "scale": torch.rand(1, dim) + 0.5},
        "int8-smooth-each": {"quant": "int8", "scale": torch.rand(experts, dim) + 0.5},
        "int8-static": {"quant": "int8-static", "scale": torch.tensor([57.3]), "offset": torch.tensor([-3.7])},
    }.get(mode, {"quant": mode})


def check_dispatch(backend, x, expert_idx, experts, **options):
    def moved(convert):
        return {key: convert(v) if isinstance(v, torch.Tensor) else v for key, v in options.items()}

    with backend.running("dispatch"):
        got = ops.dispatch(
            x.to(backend.device), expert_idx.to(backend.device), experts, **moved(lambda v: v.to(backend.device))
        )
    rows, scales, *plan = reference.dispatch(
        x.float().numpy(), expert_idx.numpy(), experts, **moved(torch.Tensor.numpy)
    )
    for mine, wanted in zip((got.dest, got.order, got.counts), plan, strict=True):
        assert mine.dtype == torch.int32
        assert mine.tolist() == wanted.tolist()

    quant, capacity = options.get("quant", "none"), options.get("capacity")
    assert got.rows.dtype == {"none": x.dtype, "fp8": torch.float8_e4m3fn}.get(quant, torch.int8)
    assert got.rows.shape[:-1] == ((len(rows),) if capacity is None else (len(got.counts), capacity))
    codes = got.rows.cpu().float().reshape(rows.shape).numpy()
    step = {"none": 0, "fp8": np.maximum(np.abs(rows) / 8, 2.0**-9)}.get(quant, 1)
    assert (np.abs(codes - rows) <= step).all()
    assert (codes != rows).sum() <= 1 + rows.size // 100  # Truncating, or any other bias, would change half.
    assert not codes[plan[1] < 0].any()
    if scales is None:
        assert got.scales is None
    else:
        np.testing.assert_allclose(got.scales.cpu().numpy(), scales, rtol=1e-5, strict=True)
    return got


MODES = ["none", "int8", "int8-smooth", "int8-smooth-each", "int8-static", "fp8"]

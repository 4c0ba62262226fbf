"""The experts' arithmetic: SwiGLU, and matmuls over rows sorted by expert.

`counts` [E], int32, gives each expert's number of rows. Rows past their sum belong to nobody: no back end
may let them reach another row or a weight's gradient, and their own results are unspecified.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from mhc.backends.interface import compute_dtype, matmul_dtype


def _halves(pre: Tensor, limit: float | None) -> tuple[Tensor, Tensor]:
    gate, up = pre.to(compute_dtype(pre.dtype)).chunk(2, dim=-1)
    return (gate, up) if limit is None else (gate.clamp(max=limit), up.clamp(-limit, limit))


def swiglu(pre: Tensor, limit: float | None) -> Tensor:
    """`silu(gate) * up`: [R, 2H] -> [R, H]. `limit` caps the gate from above, and up on both sides."""
    gate, up = _halves(pre, limit)
    return (F.silu(gate) * up).to(pre.dtype)


def swiglu_backward(grad: Tensor, pre: Tensor, weights: Tensor, limit: float | None) -> tuple[Tensor, Tensor, Tensor]:
    """For `out = weights[:, None] * swiglu(pre)`, with weights [R]: pre's gradient, out, and the weights' gradient."""
    gate, up = _halves(pre, limit)
    sigmoid = gate.sigmoid()
    silu = gate * sigmoid
    hidden, dhidden = silu * up, grad * weights[:, None]
    dgate, dup = dhidden * up * (sigmoid + silu * (1 - sigmoid)), dhidden * silu
    if limit is not None:
        free_gate, free_up = _halves(pre, None)
        dgate, dup = dgate * (free_gate <= limit), dup * (free_up.abs() <= limit)
    dpre = torch.cat([dgate, dup], dim=-1)
    return dpre.to(pre.dtype), (hidden * weights[:, None]).to(pre.dtype), (grad * hidden).sum(-1)


def groups(counts: Tensor) -> Iterator[slice]:
    ends = list(itertools.accumulate(counts.tolist(), initial=0))
    return itertools.starmap(slice, itertools.pairwise(ends))


def _by_expert(rows: Tensor, sizes: list[int], axis: int = 0) -> Sequence[Tensor]:
    """Each expert's rows. One split costs a fraction of a slice for each."""
    return rows.split_with_sizes([*sizes, rows.shape[axis] - sum(sizes)], axis)[:-1]


def _cast_product(a: Tensor, b: Tensor, *, out: Tensor) -> None:
    """In a's dtype. One expert's matrix is cast while it is in cache, which is far cheaper than casting all first."""
    b = b.to(a.dtype)
    if matmul_dtype(a.device, a.dtype) != a.dtype:
        out.copy_(a.float() @ b.float())
    elif out.dtype != a.dtype:
        out.copy_(a @ b)
    else:
        torch.mm(a, b, out=out)


def _product_for(a: Tensor, b: Tensor, out: Tensor) -> Callable[..., object]:
    return torch.mm if a.dtype == b.dtype == out.dtype == matmul_dtype(a.device, a.dtype) else _cast_product


def grouped_mm(rows: Tensor, matrices: Tensor, counts: Tensor, out: Tensor | None = None) -> Tensor:
    """Each row [R, K] times its expert's matrix [E, K, N] -> [R, N]. `matrices` may be a transposed view."""
    out = rows.new_empty(rows.shape[0], matrices.shape[2]) if out is None else out
    sizes, product = counts.tolist(), _product_for(rows, matrices, out)
    for size, part, matrix, result in zip(
        sizes, _by_expert(rows, sizes), matrices, _by_expert(out, sizes), strict=True
    ):
        if size:
            product(part, matrix, out=result)
    if sum(sizes) < out.shape[0]:
        out[sum(sizes) :] = 0
    return out


def grouped_mm_weight(left: Tensor, right: Tensor, counts: Tensor, out: Tensor | None = None) -> Tensor:
    """For each expert, `left.T @ right` over its rows: [R, N], [R, K] -> [E, N, K]; zeros if it has none."""
    out = left.new_empty(counts.shape[0], left.shape[1], right.shape[1]) if out is None else out
    sizes, product = counts.tolist(), _product_for(left, right, out)
    for a, b, matrix in zip(_by_expert(left.T, sizes, 1), _by_expert(right, sizes), out, strict=True):
        product(a, b, out=matrix)
    return out

"""The ops that the ONNX exporter does not know, in terms of those it does.

The `mhc::` ops decompose to the portable back end's functions, which are traced with the model. Three steps are
written in ONNX directly: a stable sort, the matmul of each row with its own expert's matrix, and Sinkhorn's rounds,
whose tracing would double the time that an export takes.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from onnxscript import opset18 as onnx
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mhc import ops
from mhc.backends import portable
from mhc.backends.interface import Mixing
from mhc.backends.portable.routing import quantize, widen


def _read(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    (y, last_post, last_pre, last_res), mixing = rest[:4], Mixing(*rest[5:9])
    inputs = x, y, last_post, last_res, last_pre, weight, bias, scale
    written, h, pre, post, res, z, inv_rms = portable.write_read(*inputs, mixing, sinkhorn_by=ops)
    return h, pre, post, res, None, z, inv_rms, written


def _rounded(x: Tensor, quant: str) -> Tensor:
    return x if quant == "none" else widen(*quantize(x.flatten(0, -2), quant), x.dtype).view_as(x)


def _routed_swiglu(x: Tensor, codes: None, scales: None, ids: Tensor, weights: Tensor, *rest: Any) -> tuple[Any, ...]:
    """Rows stay in slot order, as engines sort long vectors badly or not at all."""
    gate_up, down, _, quant, expert_quant, limit, _ = rest
    x = _rounded(_rounded(x, quant), "none" if expert_quant == quant else expert_quant)
    gate_up, down = _rounded(gate_up, expert_quant), _rounded(down, expert_quant)
    experts, slot = ids.flatten(), torch.arange(ids.numel())
    pre = _by_expert(x.index_select(0, slot // ids.shape[1]), experts, gate_up)
    rows = _by_expert(_rounded(portable.swiglu(pre, limit), expert_quant), experts, down)
    dest = torch.where(experts < 0, -1, slot).view_as(ids)
    return portable.combine(rows, dest, weights), None, None, None, None  # The rest is for backward.


@torch.library.custom_op("mhc_onnx::by_expert", mutates_args=())
def _by_expert(rows: Tensor, experts: Tensor, weight: Tensor) -> Tensor:
    """Each row [R, in] through the weight [E, out, in] of its expert [R] -> [R, out]; zeros for expert -1."""
    out = rows.new_zeros(len(rows), weight.shape[1])
    for expert, matrix in enumerate(weight):
        out[experts == expert] = rows[experts == expert] @ matrix.T
    return out


_by_expert.register_fake(lambda rows, experts, weight: rows.new_empty(rows.shape[0], weight.shape[1]))


def _onnx_by_expert(rows: Any, experts: Any, weight: Any) -> Any:
    experts, places, products = onnx.Cast(experts, to=7), [], []
    for expert in range(weight.shape[0]):
        number = onnx.Constant(value_int=expert)
        places.append(onnx.Transpose(onnx.NonZero(onnx.Equal(experts, number))))
        matrix = onnx.Transpose(onnx.Gather(weight, number))
        products.append(onnx.MatMul(onnx.GatherND(rows, places[-1]), matrix))
    shape = onnx.Concat(onnx.Shape(experts), onnx.Constant(value_ints=[weight.shape[1]]), axis=0)
    return onnx.ScatterND(onnx.ConstantOfShape(shape), onnx.Concat(*places, axis=0), onnx.Concat(*products, axis=0))


def _onnx_sinkhorn(logits: Any, iters: int, eps: float, request: str) -> Any:
    column, row = (onnx.Constant(value_ints=[axis]) for axis in (1, 2))
    floor = onnx.Constant(value_float=float(eps))
    matrix = onnx.Add(onnx.Softmax(logits, axis=2), floor)
    for axis in [column] + [row, column] * (iters - 1):
        matrix = onnx.Div(matrix, onnx.Add(onnx.ReduceSum(matrix, axis), floor))
    return matrix


def _onnx_stable_sort(values: Any, stable: bool | None = None, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's TopK puts equal values in the order of their indices."""
    axis = dim % len(values.shape)
    return onnx.TopK(values, onnx.Shape(values, start=axis, end=axis + 1), axis=axis, largest=int(descending))


_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.mhc.read_streams.default: _read,
    torch.ops.mhc.write_streams.default: lambda x, y, post, res, *_: portable.write(x, y, post, res),
    torch.ops.mhc.swiglu.default: lambda pre, limit, _: portable.swiglu(pre, limit),
    torch.ops.mhc.routed_swiglu.default: _routed_swiglu,
}
TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.mhc_onnx.by_expert.default: _onnx_by_expert,
    torch.ops.mhc.sinkhorn.default: _onnx_sinkhorn,
    torch.ops.aten.sort.stable: _onnx_stable_sort,
}


class _Decomposing(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _DECOMPOSITIONS.get(func, func)(*args, **(kwargs or {}))


@contextmanager
def decomposed(module: nn.Module) -> Iterator[None]:
    """Within the block, the `mhc::` ops that `module` calls run as their decompositions, and are traced so.

    `ExportedProgram.run_decompositions` cannot do this, as the portable functions work in place.
    """
    # Entered by hooks, so that it sees each op before the tracer's own modes do.
    with ExitStack() as running:

        def enter(*_: Any) -> None:
            running.enter_context(_Decomposing())

        with (
            module.register_forward_pre_hook(enter),
            module.register_forward_hook(lambda *_: running.close(), always_call=True),
        ):
            yield

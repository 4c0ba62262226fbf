"""The bytes that the kernels move, in rows of `dim` elements: the sizes of the tensors that each one is given."""

import pytest
import torch

import mhc
from mhc import ops
from tests.backends.triton.dataless import dataless

TOKENS, N, DIM, K = 16384, 4, 4096, 8


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def rows_moved(launches):
    """Per token, in bf16 rows of width DIM. `clear_kernel` touches only the rows that the others leave out."""
    tensors = [arg for name, args in launches if name != "clear_kernel" for arg in args if torch.is_tensor(arg)]
    launches.clear()
    return sum(tensor.nbytes for tensor in tensors) / (TOKENS * DIM * 2)


def test_connection(device):
    layer, x = mhc.HyperConnection(DIM, torch.nn.Identity()).to("meta"), empty(TOKENS, N, DIM)
    with mhc.use_backend("triton"), dataless() as launches:
        out = layer(x)
        assert 4 * N + 2 <= rows_moved(launches) <= 1.02 * (4 * N + 2)
        out.backward(torch.empty_like(out))
        assert 6 * N + 4 <= rows_moved(launches) <= 1.02 * (6 * N + 4)


@pytest.mark.parametrize(("stack", "forward"), [("HyperSequential", 3 * N + 2), ("SinglePassSequential", 2 * N + 2)])
def test_each_further_connection_of_a_stack(device, stack, forward):
    def moved(count):
        layers = getattr(mhc, stack)(*(mhc.HyperConnection(DIM, torch.nn.Identity()) for _ in range(count))).to("meta")
        with mhc.use_backend("triton"), dataless() as launches:
            out = layers(empty(TOKENS, N, DIM))
            first = rows_moved(launches)
            out.backward(torch.empty_like(out))
            return torch.tensor([first, rows_moved(launches)])

    # The kernels are given a quarter of a row of partial sums, which torch then reads.
    least = torch.tensor([forward, 5 * N + 4.25])
    assert (moved(3) - moved(2)).div(least).tolist() == pytest.approx([1.015, 1.015], abs=0.015)


@pytest.mark.parametrize(("quant", "least"), [("none", 1 + K), ("int8", 1 + K / 2), ("fp8", 1 + K / 2)])
def test_dispatch(device, quant, least):
    with mhc.use_backend("triton"), dataless() as launches:
        ops.dispatch(empty(TOKENS, DIM), empty(TOKENS, K, dtype=torch.int32), 64, quant=quant, check_ids=False)
    assert least <= rows_moved(launches) <= 1.02 * least


def test_combine(device):
    with mhc.use_backend("triton"), dataless() as launches:
        out = ops.combine(
            empty(TOKENS * K, DIM), empty(TOKENS * K, dtype=torch.int32), empty(TOKENS, K), check_dest=False
        )
        assert K + 1 <= rows_moved(launches) <= 1.02 * (K + 1)
        out.backward(torch.empty_like(out))
        assert 2 * K + 1 <= rows_moved(launches) <= 1.02 * (2 * K + 1)

"""What the contract suite cannot know to try: the edges of these kernels' tiles, and their bit tricks."""

import math

import pytest
import torch

import mhc
from mhc.backends import portable, selfcheck
from mhc.backends import triton as backend
from mhc.backends.interface import OPS, Bins, Call, Mixing
from mhc.doctor import accuracy
from mhc.doctor.sizes import Size
from tests import reference
from tests.compare import assert_near

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


def assert_same_dispatch(device, x, expert_idx, *settings):
    """Bit for bit, against the portable path on the CPU."""
    moved = (value.to(device) if torch.is_tensor(value) else value for value in (x, expert_idx, *settings))
    (rows, scales, plan), want = backend.dispatch(*moved), portable.dispatch(x, expert_idx, *settings)
    for mine, wanted in zip((rows, scales, *plan), (*want[:2], *want[2]), strict=True):
        if wanted is not None and wanted.element_size() == 1:
            mine, wanted = mine.view(torch.int8), wanted.view(torch.int8)
        torch.testing.assert_close(mine, wanted, rtol=0, atol=0, equal_nan=True, check_device=False)


@pytest.mark.parametrize(
    ("tokens", "n", "dim", "dtype", "kind"),
    [
        (131, 4, 36, FP32, "identity"),  # Two splits of the tokens; the last tile has four columns.
        (35, 5, 17, FP32, "hc"),  # Two tiles of the weight's rows, whose gradient has a pass of its own.
        (2, 4, 515, BF16, "hc"),  # Two pieces of the projection, at a width that is not fused.
        (3, 5, 3, FP32, "lite"),
    ],
    ids=str,
)
def test_read_across_tiles(device, tokens, n, dim, dtype, kind):
    trial = selfcheck.trial(Call("read_streams", torch.device(device), dtype, tokens, dim, n, kind))
    assert selfcheck.error(backend, trial) < (1e-5 if dtype == FP32 else 2e-3)


@pytest.mark.parametrize(
    ("tokens", "n", "dim", "dtype", "branch", "single_pass"),
    [
        (66, 3, 20, FP32, FP32, True),  # Two tiles of tokens, and a stream of padding.
        (35, 5, 3, FP32, BF16, False),  # Too many streams for one pass.
        (67, 3, 40, BF16, BF16, False),  # Every row and column of a tile in the tensor cores' order.
        (3, 2, 40, FP16, FP16, True),
        (3, 5, 7, BF16, BF16, True),
        pytest.param(2, 4, 520, BF16, BF16, True, marks=pytest.mark.slow),  # Two pieces of the projection.
    ],
    ids=str,
)
def test_write_and_read_across_tiles(device, tokens, n, dim, dtype, branch, single_pass):
    call = Call("write_read", torch.device(device), dtype, tokens, dim, n, "hc", single_pass=single_pass)
    trial = selfcheck.trial(call._replace(branch_dtype=branch))
    assert selfcheck.error(backend, trial) < (1e-5 if branch == FP32 else 2e-3)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_half_streams_do_not_narrow_the_weight(device, dtype):
    """One bf16 product would be off by 2e-3, and one in TF32 by 3e-4."""
    x, (weight, bias, scale) = torch.randn(5, 4, 32).to(dtype), reference.parameters(4, 32, "hc")
    z = backend.read(*(t.to(device) for t in (x, weight, bias, scale)), Mixing("hc"))[3]
    v = x.double().flatten(1)
    assert_near(z, v @ weight.double().T / (v.square().mean(1, keepdim=True) + 1e-6).sqrt(), 1e-5)


@pytest.mark.parametrize(("n", "dtype"), [(4, BF16), (2, FP16), (5, BF16)], ids=str)
def test_half_streams_do_not_narrow_the_backwards_operands(device, n, dtype):
    """Only post has a gradient, so dx comes from the matmul. A lost low half would round a third of it otherwise."""
    x, parameters = torch.randn(37, n, 40).to(dtype), reference.parameters(n, 40, "hc")
    dpost, wide = torch.randn(37, n), [t.double().requires_grad_() for t in (x, *parameters)]
    v, (weight, bias, scale) = wide[0].flatten(1), wide[1:]
    z = v @ weight.T / (v.square().mean(1, keepdim=True) + 1e-6).sqrt()
    dx, *wanted = torch.autograd.grad((scale[1] * z + bias)[:, n : 2 * n], wide, dpost.double())

    inputs = [t.to(device) for t in (x, *parameters)]
    h, _, _, *saved = backend.read(*inputs, Mixing("hc"))
    got, *grads = backend.read_backward(
        *inputs, *saved, torch.zeros_like(h), dpost.to(device), None, None, Mixing("hc")
    )
    assert (got.cpu() != dx.to(dtype)).float().mean() < 0.06
    for grad, want in zip(grads, wanted, strict=True):
        assert_near(grad, want, 2e-5)


@pytest.mark.parametrize(("eps", "spread"), [(1e-6, 30), (0.0, 8)])
def test_undoing_sinkhorn_is_as_good_as_keeping_its_steps(device, eps, spread):
    logits, grad = spread * torch.randn(32, 3, 3), torch.randn(32, 3, 3)
    got = backend.sinkhorn_backward(grad.to(device), logits.to(device), 40, eps)
    assert_near(got, portable.sinkhorn_backward(grad.double(), logits.double(), 40, eps), 1e-4)


@pytest.mark.parametrize("dequantize", [False, True])
def test_fp8_at_every_value_and_every_tie(device, dequantize):
    values = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (values[1:] + values[:-1]) / 2
    sizes = torch.cat([values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1]), torch.tensor([1e-30])])
    ids = torch.zeros(1, 1, dtype=torch.int32)
    assert_same_dispatch(device, torch.cat([sizes, -sizes])[None], ids, Bins(1, 0, 1), "fp8", None, None, dequantize)


def test_static_int8_at_every_fp16(device):
    x = torch.arange(-(1 << 15), 1 << 15).short().view(FP16).view(4, -1)
    ids, scale, offset = torch.zeros(4, 1, dtype=torch.int32), torch.tensor([57.3]), torch.tensor([-3.7])
    assert_same_dispatch(device, x, ids, Bins(1, 0, 1), "int8-static", scale, offset)


@pytest.mark.parametrize("quant", ["int8", "fp8"])
@pytest.mark.parametrize("mode", ["codes", "smoothed", "dequantised"])
def test_codes_of_wide_and_broken_rows(device, quant, mode):
    x = torch.randn(4, 1100).to(BF16)
    x[0], x[1, 1050], x[2, 3] = 0, math.nan, -math.inf
    scale = torch.rand(3, 1100) + 0.5 if mode == "smoothed" else None
    ids = torch.tensor([[1, 2], [3, 0], [2, -1], [3, 1]], dtype=torch.int32)
    assert_same_dispatch(device, x, ids, Bins(5, 1, 4), quant, scale, None, mode == "dequantised")


@pytest.mark.parametrize("bins", [Bins(7, 0, 7), Bins(7, 2, 6, 20), Bins(7, 0, 7, 0), Bins(2000, 1, 2000)], ids=str)
def test_sorting_across_blocks(device, bins):
    ids = torch.randint(-2, 9, (67, 3), dtype=torch.int32)  # Unchecked ids, some of which name no expert.
    ids[0, 0], ids[1, 1] = -(1 << 31), (1 << 31) - 1
    assert_same_dispatch(device, torch.randn(67, 2), ids, bins, "none")


@pytest.mark.parametrize("capacity", [None, 2])
def test_more_experts_and_rows_than_a_few_slots_have_programs(device, capacity):
    ids = torch.tensor([[0, 149], [70, 149], [149, -1]]).int()
    assert_same_dispatch(device, torch.randn(3, 5), ids, Bins(150, 0, 150, capacity), "int8")


def test_combine_ignores_a_row_that_does_not_exist(device):
    rows, weights = torch.ones(2, 4, device=device), torch.ones(1, 2, device=device)
    dest = torch.tensor([[1, 1 << 30]], dtype=torch.int32, device=device)
    out = backend.combine(rows, dest, weights)
    drows, dweights = backend.combine_backward(out, rows, dest, weights)
    assert (out.tolist(), drows.tolist(), dweights.tolist()) == ([[1] * 4], [[0] * 4, [1] * 4], [[4, 0]])


@pytest.mark.parametrize("quant", ["int8", "fp8"])
@pytest.mark.parametrize("transposed", [False, True])
def test_quantised_weights_are_the_portable_ones(device, quant, transposed):
    matrices = torch.randn(2, 37, 70).mT if transposed else torch.randn(2, 70, 37)
    matrices[0, :, 3], matrices[1, 69, 36] = 0, math.nan
    (codes, scales), want = (
        backend.quantize_weight(matrices.to(device), quant),
        portable.quantize_weight(matrices, quant),
    )
    assert torch.equal(codes.cpu().view(torch.int8), want[0].view(torch.int8))
    torch.testing.assert_close(scales.cpu(), want[1], rtol=0, atol=0, equal_nan=True)


def test_an_input_off_a_boundary_is_copied_onto_one(device, monkeypatch):
    from mhc.backends.triton import activation

    pre, kernel, seen = torch.randn(65, device=device)[1:].view(2, 32), activation.swiglu_kernel, []
    run = kernel.run
    monkeypatch.setattr(kernel, "run", lambda *args, **settings: seen.append(args[0]) or run(*args, **settings))
    assert_near(backend.swiglu(pre, None), portable.swiglu(pre, None))
    assert [pre.data_ptr() % 16, seen[0].data_ptr() % 16] == [4, 0]


@pytest.mark.parametrize("name", ["HyperSequential, recompute", "SinglePassSequential", "MoE, int8 experts"])
def test_the_doctors_layers_pass(device, name):
    with mhc.use_backend("triton"):
        accuracy.check(name, Size(torch.device(device), BF16, 5, 32))
    assert {name for op, name in mhc.backends.used().items() if op in OPS} == {"triton"}
    assert ("quantized_mm" if "MoE" in name else "write_read") in mhc.backends.used()


@pytest.mark.device
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    assert selfcheck.fault(backend, Call("read_streams", torch.device("cuda", 1), BF16, 21, 256, 4)) is None


@pytest.mark.device
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_offsets_past_two_to_the_31():
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB free")
    x = torch.randn((1 << 17) + 8, 4, 4096, device="cuda", dtype=BF16)
    parameters = [p.cuda() for p in reference.parameters(4, 4096)]
    h, post, res, *_ = backend.read(x, *parameters, Mixing())
    tail = portable.read(x[-8:], *parameters, Mixing())[:3]
    assert_near(backend.write(x, h, post, res)[-8:], portable.write(x[-8:], *tail), 0.01)


@pytest.mark.parametrize("quant", ["int8", "fp8"])
def test_swiglu_quantises_what_it_would_have_stored(device, quant):
    """Rows are wider than a tile, and one holds a NaN. Slot 4 has no row, and row 1 no slot."""
    pre, grad = (2 * torch.randn(5, width, device=device).bfloat16() for width in (600, 300))
    pre[3, 7] = torch.nan
    weights, order = torch.rand(5, device=device), torch.tensor([2, -1, 0, 3, 1], device=device).int()
    dpre, _, dweights, *coded = backend.slot_swiglu_backward(grad, pre, weights, order, 1.5, quant)
    for (codes, scales), values in (
        (coded, dpre),
        (backend.quantized_swiglu(pre, 1.5, quant), backend.swiglu(pre, 1.5)),
    ):
        want = portable.quantize_rows(values, quant)
        torch.testing.assert_close((codes.float(), scales), (want[0].float(), want[1]), rtol=0, atol=0, equal_nan=True)
    by_row = (grad.double() * reference.swiglu(pre.double(), 1.5)).sum(-1)
    torch.testing.assert_close(dweights[:3].double(), by_row[[2, 4, 0]], rtol=1e-4, atol=1e-4)
    assert dweights[3].isnan()
    assert dweights[4] == 0

"""Adapters on experts: what frozen weights cost, the CPU's thin matmuls, and the modules that pass adapters on."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import mhc
from mhc import ops, reference
from mhc.backends import cpu
from mhc.backends.portable.routing import quantize
from mhc.errors import UsageError
from mhc.ops.library import placeholder
from mhc.ops.moe.lora import lora_op
from mhc.ops.moe.routed import Received
from tests.compare import TOLERANCE, assert_near, forward_backward
from tests.experts import adapter_inputs, expert_inputs, merged_experts, with_adapters


def doubled(inputs):
    return [x.double() if x.is_floating_point() else x for x in inputs]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("rank", "width"), [(1, 64), (8, 512), (11, 203), (16, 96), (20, 70)])
def test_the_cpus_thin_matmuls(dtype, rank, width):
    sizes = [0, 77, 1, 300, 0, 130]
    low, wide, factors = (torch.randn(shape).to(dtype) for shape in ((511, rank), (511, width), (6, rank, width)))
    low[508:] = wide[508:] = torch.nan  # Rows of no expert must reach nothing.
    counts, owner = torch.tensor(sizes).int(), torch.arange(6).repeat_interleave(torch.tensor(sizes))
    lows, wides, picked = low[:508].double(), wide[:508].double(), factors.double()[owner]
    tolerance, threads = torch.finfo(dtype).eps * (8 if dtype == torch.float32 else 1), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for layout in (factors, factors.mT.contiguous().mT):
            assert_near(cpu.grouped_mm(wide, layout.mT, counts)[:508], (picked * wides[:, None]).sum(2), tolerance)
            cpu.add_grouped_mm(total := wide.clone(), low, layout, counts)
            assert_near(total[:508], wides + (picked * lows[..., None]).sum(1), tolerance)
        want = torch.zeros(factors.shape).double().index_add(0, owner, lows[..., None] * wides[:, None])
        for result in (dtype, torch.float32):
            assert_near(cpu.grouped_mm_weight(low, wide, counts, result), want, tolerance)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("trained", ["gate_up", "down"])
def test_one_adapter_alone(on_cpu, trained):
    inputs, (a1, b1, a2, b2) = expert_inputs(9, 12, 5, torch.float32), adapter_inputs(12, 5, 2)

    def ours(*inputs):
        return ops.routed_swiglu(*inputs[:5], limit=1.0, **{f"{trained}_lora": ops.LoRA(*inputs[5:])})

    def formula(x, ids, weights, gate_up, down, a, b):
        matrices = (gate_up + b @ a, down) if trained == "gate_up" else (gate_up, down + b @ a)
        return reference.experts(x, ids, weights, *matrices, limit=1.0)

    inputs += [a1, b1] if trained == "gate_up" else [a2, b2]
    assert_near(forward_backward(ours, *inputs), forward_backward(formula, *doubled(inputs)))


def test_tokens_received_from_other_ranks(on_cpu):
    inputs = expert_inputs(13, 64, 32, torch.float32) + adapter_inputs(64, 32, 4)
    inputs[1][::2, 0] = -1
    received = Received(19, *quantize(inputs[0], "int8"))

    def ours(x, *rest):
        return with_adapters(x - x.detach() + placeholder(x), *rest, quant="int8", received=received)

    formula = partial(merged_experts, quant="int8")
    assert_near(forward_backward(ours, *inputs), forward_backward(formula, *doubled(inputs)), 2e-3)


@pytest.mark.parametrize("expert_quant", ["none", "int8"])
def test_frozen_experts_get_no_gradient_and_no_copy(monkeypatch, expert_quant):
    x, ids, weights, *matrices = expert_inputs(9, 64, 32, torch.float32)
    frozen, adapters = [m.bfloat16() for m in matrices], [m.requires_grad_() for m in adapter_inputs(64, 32, 4)]
    with_adapters(x, ids, weights, *frozen, *adapters, expert_quant=expert_quant).sum().backward()  # the first use
    made, saved, gradient = [], [], cpu.grouped_mm_weight
    monkeypatch.setattr(cpu, "grouped_mm_weight", lambda *args: made.append(gradient(*args)) or made[-1])
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        with_adapters(x, ids, weights, *frozen, *adapters, expert_quant=expert_quant).sum().backward()
    assert [result.shape[1] for result in made] == [4] * 4
    large = {tensor.data_ptr() for tensor in saved if tensor.numel() >= frozen[1].numel()}
    assert large == {matrix.data_ptr() for matrix in frozen}


def test_frozen_experts_alone_keep_no_tokens(on_cpu):
    x, ids, weights, *frozen = expert_inputs(9, 12, 5, torch.float32)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        got = forward_backward(lambda x, weights: ops.routed_swiglu(x, ids, weights, *frozen), x, weights)
    assert x.data_ptr() not in [tensor.data_ptr() for tensor in saved]
    assert_near(got, forward_backward(reference.experts, *doubled([x, ids, weights, *frozen]))[:3])


def test_flops_leave_out_frozen_weights():
    inputs = expert_inputs(9, 12, 5, torch.float32) + [m.requires_grad_() for m in adapter_inputs(12, 5, 2)]
    with FlopCounterMode(display=False) as counter:
        with_adapters(*inputs).sum().backward()
    assert counter.get_total_flops() == 2 * 18 * (2 * 3 * 12 * 5 + 3 * 2 * (12 + 10 + 5 + 12))


@pytest.mark.parametrize("frozen", [False, True])
def test_opcheck(frozen):
    x, ids, weights, *matrices = expert_inputs(3, 5, 4, torch.float32) + adapter_inputs(5, 4, 2)
    for tensor in (x, weights, *matrices[2 * frozen :]):
        tensor.requires_grad_()
    matrices[2:4] = [None, None] if frozen else matrices[2:4]
    arguments = x, None, None, ids.int(), weights, *matrices, None, "none", "none", None, "auto"
    assert set(torch.library.opcheck(lora_op.registered, arguments).values()) == {"SUCCESS"}


def test_an_adapter_of_another_shape_is_refused():
    inputs, (a1, b1, a2, b2) = expert_inputs(3, 6, 4, torch.float32), adapter_inputs(6, 4, 2)
    with pytest.raises(UsageError, match=r"gate_up_lora.b must have shape \[5, 8, 2\], not \[5, 2, 8\]"):
        with_adapters(*inputs, a1, b1.mT, a2, b2)
    with pytest.raises(UsageError, match=r"down_lora.a must be \[experts, rank, in\]"):
        with_adapters(*inputs, a1, b1, a2.flatten(0, 1), b2)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_layer_with_adapters_equals_one_with_merged_weights(compiled):
    layer, x, factors = mhc.MoE(12, 5, 5, 2), torch.randn(9, 12), adapter_inputs(12, 5, 2)
    plain, factors = copy.deepcopy(layer), [factor.requires_grad_() for factor in factors]
    layer.experts.requires_grad_(False).lora = lambda: (ops.LoRA(*factors[:2], 2), ops.LoRA(*factors[2:], 2))

    def merged(x):
        a1, b1, a2, b2 = factors
        weights = {
            "experts.gate_up": plain.experts.gate_up + 2 * b1 @ a1,
            "experts.down": plain.experts.down + 2 * b2 @ a2,
        }
        return torch.func.functional_call(plain, weights, x)

    ours = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    got, want = (forward_backward(function, x, parameters=factors) for function in (ours, merged))
    assert_near(got, want, TOLERANCE[torch.float32])

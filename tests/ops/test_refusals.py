"""Gradients are right or refused, and odd arguments mean what plain ones do."""

import threading

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import mhc
from mhc import ops, reference
from mhc.backends import requested
from mhc.errors import UsageError
from mhc.models.layers import RMSNorm
from tests.compare import assert_near, forward_backward
from tests.connections import connections

LAYERS = {
    "moe": lambda: (mhc.MoE(16, 8, 4, 2, shared_experts=1), torch.randn(2, 5, 16)),
    "connection": lambda: (connections(1)[0], torch.randn(5, 4, 16)),
    "stack": lambda: (mhc.HyperSequential(*connections(6), recompute=True), torch.randn(5, 4, 16)),
    "norm": lambda: (RMSNorm(16), torch.randn(5, 16)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_func_grad_and_vjp(name):
    layer, x = LAYERS[name]()

    def loss(weights, x):
        return torch.func.functional_call(layer, weights, x).square().sum() + mhc.aux_loss(layer)

    weights = dict(layer.named_parameters())
    want = torch.autograd.grad(loss(weights, x.requires_grad_()), [*weights.values(), x])
    dweights, dx = torch.func.grad(loss, (0, 1))(weights, x.detach())
    assert_near([*dweights.values(), dx], want)
    with torch.no_grad():
        dweights, dx = torch.func.vjp(loss, weights, x.detach())[1](torch.ones(()))
    assert_near([*dweights.values(), dx], want)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("frozen", [False, True])
def test_forward_mode_is_refused(name, frozen):
    layer, x = LAYERS[name]()
    layer.requires_grad_(not frozen)
    with pytest.raises((NotImplementedError, RuntimeError), match="jvp"):
        torch.func.jvp(layer, (x,), (x,))
    with forward_ad.dual_level(), pytest.raises((NotImplementedError, RuntimeError), match="jvp"):
        layer(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("name", LAYERS)
def test_a_second_derivative_is_refused(name):
    layer, x = LAYERS[name]()
    for loss in (torch.sum, lambda out: out.square().sum()):  # The first has a constant gradient.
        (grad,) = torch.autograd.grad(loss(layer(x.requires_grad_())), x, create_graph=True)
        with pytest.raises(RuntimeError, match="no autograd formula"):
            grad.square().sum().backward()
    with pytest.raises(RuntimeError, match="no autograd formula"):
        torch.func.grad(lambda x: torch.func.grad(lambda x: layer(x).square().sum())(x).square().sum())(x.detach())


@pytest.mark.parametrize("edit", [{"res": lambda res: res.mT}, {"x": torch.sin}, {"post": torch.cos}], ids=list)
def test_an_edited_state_has_the_edited_functions_gradient(on_cpu, edit):
    (layer,), x = connections(1), torch.randn(5, 4, 16)

    def halves(x):
        h, state = layer.read(x)
        return layer.write(state._replace(**{name: f(getattr(state, name)) for name, f in edit.items()}), h.tanh())

    def formula(x):
        pre, post, res = reference.coefficients(x, layer.weight, layer.bias, layer.scale)
        parts = {name: edit.get(name, torch.clone)(part) for name, part in {"x": x, "post": post, "res": res}.items()}
        return reference.write(y=reference.read(x, pre).tanh(), **parts)

    assert_near(*(forward_backward(f, x, parameters=layer.parameters(recurse=False)) for f in (halves, formula)))


def test_a_states_res_retains_its_gradient(on_cpu):
    (layer,), x, upstream = connections(1), *torch.randn(2, 5, 4, 16)
    h, state = layer.read(x)
    state.res.retain_grad()
    layer.write(state, h).backward(upstream)
    assert_near(state.res.grad, x @ upstream.mT)


def test_combine_refuses_a_gradient_for_a_shared_row(on_cpu):
    rows = torch.ones(2, 3, requires_grad=True)
    out = ops.combine(rows, torch.tensor([0, 0, 0, 1]), torch.ones(2, 2))
    assert out.eq(2).all()
    with pytest.raises(UsageError, match="row 0 twice"):
        out.sum().backward()


@pytest.mark.parametrize("kind", [torch.tensor, np.array, lambda value: np.array(value)[()]])
def test_numbers_of_any_type_mean_what_plain_ones_do(on_cpu, kind):
    x, ids = torch.randn(6, 8), torch.randint(4, (6, 2))

    def run(number):
        options = {"expert_range": (number(1), number(3)), "capacity": number(2), "dequantize": number(False)}
        sent = ops.dispatch(x, ids, number(4), quant="int8", check_ids=number(True), **options)
        return [sent.rows, sent.dest, ops.swiglu(x, number(0.5))]

    assert all(map(torch.equal, run(kind), run(lambda value: value)))
    with pytest.raises(UsageError, match="expert_range takes whole numbers"):
        ops.dispatch(x, ids, 4, expert_range=(kind(0.5), 3))


def test_each_threads_back_end_is_its_own():
    entered, left, seen = threading.Event(), threading.Event(), []

    def other():
        with mhc.use_backend("cpu"):
            entered.set()
            left.wait()
            seen.append(requested())
        seen.append(requested())

    thread = threading.Thread(target=other)
    with mhc.use_backend("portable"):
        thread.start()
        entered.wait()
        seen.append(requested())
    left.set()
    thread.join()
    assert [*seen, requested()] == ["portable", "cpu", "auto", "auto"]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_flop_counter_counts_what_it_counts_in_the_reference(device):
    def flops(function, x):
        with FlopCounterMode(display=False) as counter:
            function(x.clone().requires_grad_()).sum().backward()
        return counter.get_total_flops()

    moe, x = mhc.MoE(16, 8, 4, 2, shared_experts=1), torch.randn(10, 16)
    weights = moe.router.weight, moe.router.bias, *moe.experts.parameters()
    want = flops(lambda x: reference.moe(x, *weights, 2, tuple(moe.shared.parameters())), x)
    assert flops(moe.to(device), x.to(device)) == want

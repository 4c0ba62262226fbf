"""A router's loss and load under recomputation, compilation, and several calls at once."""

import copy
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import mhc
from mhc import private, reference
from mhc.errors import UsageError
from mhc.nn import BalanceLoss, router_state
from mhc.nn.step import attach_losses
from tests.compare import assert_near

recomputed = partial(checkpoint, use_reentrant=False)
compiled = partial(torch.compile, backend="aot_eager", fullgraph=True)


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def layer(scope="sequence", **options):
    torch.manual_seed(0)
    moe = mhc.MoE(16, 8, 4, 2, losses=BalanceLoss(1.0, scope), **options)
    torch.nn.init.normal_(moe.router.weight, std=0.5)
    return moe


def inputs(count):
    return [(torch.randn(2, 6, 16) + torch.randn(16)).requires_grad_() for _ in range(count)]


def step(moe, call, xs, ask_after_each=False):
    """Several forwards, one backward, and one update: the loss, the gradients, the load and the bias."""
    outs, aux = [], 0
    for x in xs:
        outs.append(call(x))
        aux = aux + (mhc.aux_loss(moe) if ask_after_each else 0)
    aux = aux + mhc.aux_loss(moe)
    grads = torch.autograd.grad(3 * aux + sum(out.square().sum() for out in outs), [*xs, *moe.parameters()])
    assert mhc.aux_loss(moe) == 0
    load = moe.router.load
    mhc.update_balance(moe)
    return [aux, *grads, load, moe.router.bias.clone()]


def saving_matmuls():
    def policy(ctx, op, *args, **kwargs):
        saved = op in (torch.ops.aten.mm.default, torch.ops.aten.add.Tensor, torch.ops.aten.sum.dim_IntList)
        return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


WAYS = {
    "checkpoint": lambda moe: partial(recomputed, moe),
    "selective": lambda moe: partial(recomputed, moe, context_fn=saving_matmuls),
    "compile": compiled,
    "compile around checkpoint": lambda moe: compiled(lambda x: recomputed(moe, x)),
    "compile around wrapper": lambda moe: compiled(checkpoint_wrapper(moe)),
    "compile around selective": lambda moe: compiled(lambda x: recomputed(moe, x, context_fn=saving_matmuls)),
    "checkpoint around compile": lambda moe: partial(recomputed, compiled(moe)),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_running_gives_eagers_step(way):
    plain, other, xs = layer("global"), layer("global"), inputs(2)
    call = WAYS[way](other)
    for ask_after_each in (True, False):
        got, want = step(other, call, xs, ask_after_each), step(plain, plain, xs, ask_after_each)
        assert_near(got, want, 1e-5)
        assert got[-2].sum() == 2 * 12 * 2


def test_aux_loss_within_the_compiled_function():
    def loss(moe, x):
        return recomputed(moe, recomputed(moe, x)).square().sum() + mhc.aux_loss(moe)

    plain, other, (x,), graph = layer(), layer(), inputs(1), compiled(loss)
    for _ in range(2):
        got, want = (torch.autograd.grad(f(moe, x), moe.router.weight) for f, moe in [(graph, other), (loss, plain)])
        assert_near(got, want, 1e-5)
    assert mhc.aux_loss(other) == 0


def test_compiled_layers_share_one_graph():
    graphs, (x,) = [], inputs(1)
    shared = torch.compile(lambda moe, x: moe(x), backend=lambda graph, _: graphs.append(graph) or graph)
    for moe in (layer(), layer(), layer()):
        for _ in range(2):
            step(moe, partial(shared, moe), [x])
    assert len(graphs) == 1


class Listing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops += [op] * (op is not torch.ops.aten.detach.default)  # Checkpointing's own.
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("options", [{}, {"balancer": "quantile", "capacity_factor": 1.0, "scope": "global"}], ids=str)
def test_a_recomputation_runs_the_ops_of_the_first_pass(options):
    moe, first, second = layer(**options), Listing(), Listing()
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        recomputed(moe, *inputs(1), context_fn=lambda: (first, second)).sum().backward()
    assert torch.ops.mhc.route.default in first.ops
    assert first.ops == second.ops


@pytest.mark.parametrize("wrap", [lambda moe: moe, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("quiet", [torch.no_grad, torch.inference_mode])
def test_a_pass_without_gradients_leaves_no_trace(wrap, quiet):
    plain, other, (x, y) = layer(), layer(), inputs(2)
    call = wrap(other)

    def with_a_reference_pass(x):
        out = call(x)
        with quiet():
            call(y)
        return out

    assert_near(step(other, with_a_reference_pass, [x]), step(plain, plain, [x]), 1e-5)


@pytest.mark.parametrize("wrap", [lambda moe: moe, compiled], ids=["eager", "compiled"])
def test_a_layer_called_three_times_balances_each_call(wrap):
    moe, (x,), want = layer("micro-batch"), inputs(1), 0
    call = wrap(moe)
    for _ in range(3):
        ids, _, scores = reference.route(x.flatten(0, 1), moe.router.weight, moe.router.bias, 2)
        want, x = want + reference.balance_loss(scores, ids), x + call(x)
    got = mhc.aux_loss(moe)
    assert_near(got, want, 1e-5)
    assert_near(*(torch.autograd.grad(loss, moe.router.weight, retain_graph=True) for loss in (got, want)), 1e-5)


@pytest.mark.parametrize(
    ("wrap", "backward", "most"), [(None, False, 1), (None, True, 1), (compiled, True, 2), (compiled, False, 10)]
)
def test_nothing_piles_up_for_one_who_never_asks(wrap, backward, most, monkeypatch):
    monkeypatch.setattr(router_state, "MOST_UNASKED", 8)
    moe, seen, kept = layer(), [], []
    call = moe if wrap is None else wrap(moe)
    gc.disable()
    try:
        for _ in range(20):
            (x,) = inputs(1)
            seen.append(weakref.ref(x))
            loss = call(x).sum()
            if backward:
                loss.backward()
        del x, loss
        kept = [ref for ref in seen if ref() is not None]
    finally:
        gc.enable()
    assert 1 <= len(kept) <= most
    with pytest.raises(UsageError, match="once before the first forward") if most == 10 else nullcontext():
        mhc.aux_loss(moe)


@pytest.mark.parametrize("calls", [12, 100])
def test_the_first_aux_loss_has_every_call_of_a_compiled_layer(calls):
    plain, other, xs = layer(), layer(), inputs(calls)
    assert_near(step(other, compiled(other), xs), step(plain, plain, xs), 1e-5)


@pytest.mark.parametrize("wrap", [lambda moe: moe, compiled], ids=["eager", "compiled"])
def test_threads_lose_no_load(wrap):
    router, x, interval = layer().router, torch.randn(6, 16), sys.getswitchinterval()
    call = wrap(router)
    warm = [call(x), call(x)]  # torch cannot compile in one thread while others run, and the second has its own graph.
    once = router.load // 2
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            routings = list(pool.map(call, [x] * 200))
    finally:
        sys.setswitchinterval(interval)
    assert torch.equal(router.load, 202 * once)
    assert_near(mhc.aux_loss(router), sum(routing.loss for routing in warm + routings), 1e-4)


class Capture(TorchDispatchMode):
    """Stands in for a CUDA graph: a replay runs the captured ops on the captured memory, and no Python of the model."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        self.calls.append((op, args, kwargs or {}, out))
        return out

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, out in self.calls:
            for captured, fresh in zip(tree_leaves(out), tree_leaves(op(*args, **kwargs)), strict=True):
                if torch.is_tensor(captured) and captured.data_ptr() != fresh.data_ptr():
                    captured.copy_(fresh)


@pytest.mark.parametrize("options", [{}, {"balancer": "quantile", "scope": "global"}], ids=str)
def test_a_replayed_graph_goes_on_moving_the_bias(options, monkeypatch):
    monkeypatch.setattr(private, "unseen_by_modes", nullcontext)  # A real capture sees every kernel.
    plain, captured, static, graph = layer(**options), layer(**options), torch.randn(2, 6, 16), Capture()

    def micro_batch(moe, x):
        (moe(x).square().sum() + mhc.aux_loss(moe)).backward()

    for context in (nullcontext(), graph):  # The warm-up, then the capture.
        with context:
            micro_batch(captured, static)
        mhc.discard_balance(captured)
    for _ in range(3):
        for moe in (plain, captured):
            moe.zero_grad(set_to_none=False)
        for x in inputs(2):
            micro_batch(plain, x)
            static.copy_(x.detach())
            graph.replay()
        assert captured.router.load.any()
        assert_near(captured.router.weight.grad, plain.router.weight.grad, 1e-5)
        for moe in (plain, captured):
            mhc.update_balance(moe)
        assert torch.equal(captured.router.bias, plain.router.bias)


def test_counting_goes_on_across_torch_func():
    moe, (x,) = layer(), inputs(1)
    for _ in range(2):
        moe(x)
        torch.func.grad(lambda x: moe(x).sum())(x)
    assert moe.router.load.sum() == 4 * 24
    mhc.update_balance(moe)
    assert not moe.router.load.any()


@pytest.mark.parametrize("way", ["eager", "reentrant", "selective", "compile", "compile around checkpoint"])
def test_an_attached_loss_counts_once_whoever_adds_it(way):
    plain, other, xs = layer(), layer(), inputs(2)
    call = (WAYS | {"eager": lambda moe: moe, "reentrant": lambda moe: partial(checkpoint, moe, use_reentrant=True)})[
        way
    ](other)
    attach_losses(other, lambda one: 3 * one)
    want = step(plain, plain, xs)[3]
    for also in (lambda aux: 0, lambda aux: aux.item(), lambda aux: 3 * aux):
        other.zero_grad()
        loss = sum(call(x).square().sum() for x in xs)
        (loss + also(mhc.aux_loss(other))).backward()
        assert_near(other.router.weight.grad, want, 1e-5)


def test_an_attached_loss_keeps_a_factor_of_0_that_the_user_gave_it():
    moe = layer()
    attach_losses(moe, lambda one: one)
    (0 * moe(*inputs(1)).sum() + 0 * mhc.aux_loss(moe)).backward()
    assert not moe.router.weight.grad.any()


def test_a_step_that_backward_has_passed_is_not_added_to_the_next():
    moe, (x, y) = layer(), inputs(2)
    earlier = moe(x).sum()
    earlier.backward()
    moe(y)
    assert mhc.aux_loss(moe) == moe.router.route(y).loss


def test_micro_batches_in_flight_give_the_gradients_of_one_after_another():
    plain, piped, xs = layer("global"), layer("global"), inputs(3)
    for x in xs:
        (plain(x).sum() + mhc.aux_loss(plain)).backward()
    for loss in reversed([recomputed(piped, x).sum() + mhc.aux_loss(piped) for x in xs]):
        loss.backward()
    assert_near(piped.router.weight.grad, plain.router.weight.grad, 1e-5)


def test_reentrant_checkpointing_around_a_compiled_layer_is_refused_like_eager():
    moe = layer()
    out = checkpoint(compiled(moe), *inputs(1), use_reentrant=True)
    with pytest.raises(UsageError, match="use_reentrant=False"):
        mhc.aux_loss(moe)
    out.sum().backward()
    assert moe.router.load.sum() == 24


def test_route_returns_loss_and_counts_and_records_nothing():
    router, (x,) = layer("micro-batch").router, inputs(1)
    routing = router.route(x)
    assert routing.counts.tolist() == routing.expert_idx.flatten().bincount(minlength=4).tolist()
    assert_near(routing.loss, reference.balance_loss(routing.scores, routing.expert_idx), 1e-6)
    assert router.load is None
    assert mhc.aux_loss(router) == 0


def test_a_copy_has_a_state_of_its_own():
    moe, (x,) = layer(), inputs(1)
    twin = copy.deepcopy(moe)
    compiled(twin)(x)
    assert (moe.router.load, twin.router.load.sum()) == (None, 24)


@pytest.mark.parametrize("quiet_first", [False, True])
def test_a_pass_without_gradients_within_the_compiled_function(quiet_first):
    plain, other, (x, y) = layer(), layer(), inputs(2)

    def with_a_reference_pass(x):
        out = None if quiet_first else other(x)
        with torch.no_grad():
            quiet = other(y)
        return (other(x) if quiet_first else out) + 0 * quiet

    assert_near(step(other, compiled(with_a_reference_pass), [x]), step(plain, plain, [x]), 1e-5)


@pytest.mark.parametrize("earlier", [torch.enable_grad, torch.no_grad])
def test_a_compiled_aux_loss_after_another_compiled_call(earlier):
    def loss(moe, x):
        return moe(x).sum() + mhc.aux_loss(moe)

    plain, other, (x, y) = layer(), layer(), inputs(2)
    with earlier():
        outs = compiled(other)(y), plain(y)
    assert_near(compiled(loss)(other, x), loss(plain, x), 1e-5)
    assert_near(*outs, 1e-5)
    assert mhc.aux_loss(other) == 0


def test_compiling_around_reentrant_checkpointing_keeps_the_loss():
    plain, other, xs = layer(), layer(), inputs(1)
    call = compiled(lambda x: checkpoint(other, x, use_reentrant=True))
    assert_near(step(other, call, xs), step(plain, plain, xs), 1e-5)


class Penalised(mhc.nn.Router):
    def forward(self, x, mask=None, *, token_ids=None):
        routing = super().forward(x, mask, token_ids=token_ids)
        penalty = routing.logits.square().mean()
        self.loss = penalty if self.loss is None else self.loss + penalty
        return routing


@pytest.mark.parametrize("losses", ["balance", None])
def test_a_subclass_can_assign_its_loss(losses):
    router, (x, y) = Penalised(16, 4, 2, losses=losses), inputs(2)
    routing = router(x)
    with torch.no_grad():
        router(y)
    assert_near(mhc.aux_loss(router), routing.loss + routing.logits.square().mean(), 1e-6)
    router(x)
    router.loss = None
    assert mhc.aux_loss(router) == 0


def test_a_loss_weight_may_be_a_tensor():
    def mean_logit(routing):
        return routing.logits.mean()

    mean_logit.weight = torch.tensor(0.25)
    routing = mhc.nn.Router(16, 4, 2, losses=mean_logit)(*inputs(1))
    assert routing.loss == routing.logits.mean() / 4

"""On an accelerator fp32 experts are cast once, and their bf16 gradients are added to `grad` without a wide copy.

Here the portable back end is made to do the same. Every result must be that of a plain `.to()`, bit for bit.
"""

import copy
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import mhc
from mhc import private
from mhc.ops import weight_cache
from mhc.ops.moe import deferred, steps
from tests.experts import expert_inputs

pytestmark = pytest.mark.parametrize("expert_quant", ["none", "int8"])


@pytest.fixture(autouse=True)
def as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(steps, "casts_in_place", lambda request, rows: False)
    with mhc.use_backend("portable"):
        yield


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@contextmanager
def by_autograd():
    with patch.object(steps, "cast", torch.Tensor.to), patch.object(private, "only_accumulates", lambda leaf: False):
        yield


def compare(expert_quant, use, in_place):
    """`use(experts, loss)` trains on three micro-batches; `loss(module)` takes the next. It may return more results."""
    experts = mhc.nn.Experts(16, 8, 5, expert_quant=expert_quant)
    batches = [expert_inputs(9, 16, 8, torch.float32)[:3] for _ in range(3)]

    def results():
        own, remaining = copy.deepcopy(experts), iter(batches)

        def loss(module=own):
            x, *routing = next(remaining)
            with torch.autocast("cpu"):
                return module(x.clone().requires_grad_(), *routing).float().square().sum()

        more = use(own, loss) or []
        grads = [weight.grad for weight in own.parameters() if weight.grad is not None]
        return [*more, *(grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in grads)]

    with by_autograd():
        want = results()
    answers, ask = [], private.only_accumulates
    with patch.object(private, "only_accumulates", lambda leaf: answers.append(ask(leaf)) or answers[-1]):
        got = results()
    assert want
    assert all(a.dtype == torch.float32 and torch.equal(a, b) for a, b in zip(got, want, strict=True))
    assert sum(answers) == in_place


def accumulate(loss):
    for _ in range(3):
        loss().backward()


@pytest.mark.parametrize("cached", [False, True])
def test_later_micro_batches_add_in_place(expert_quant, cached):
    def use(experts, loss):
        with mhc.cached_weights(experts) if cached else nullcontext():
            accumulate(loss)

    compare(expert_quant, use, 4)


def test_a_pass_that_asks_for_other_gradients_leaves_grad_alone(expert_quant):
    def use(experts, loss):
        loss().backward()
        asked = torch.autograd.grad(loss(), [experts.down])
        loss().backward(inputs=[experts.gate_up])
        return asked

    compare(expert_quant, use, 1)


@pytest.mark.parametrize("kind", ["tensor", "accumulated", "before node", "after node"])
def test_a_hook_sees_every_gradient(expert_quant, kind):
    def use(experts, loss):
        seen, weight = [], experts.down
        node = torch.autograd.graph.get_gradient_edge(weight).node
        register, hook = {
            "tensor": (weight.register_hook, lambda grad: 2 * grad),
            "accumulated": (weight.register_post_accumulate_grad_hook, lambda _: seen.append(weight.grad.clone())),
            "before node": (node.register_prehook, lambda grads: (2 * grads[0],)),
            "after node": (node.register_hook, lambda _, grads: seen.append(grads[0].clone())),
        }[kind]
        register(hook)
        accumulate(loss)
        return seen

    compare(expert_quant, use, 2)


@pytest.mark.parametrize("kind", ["plain", "reentrant", "selective"])
def test_checkpointing(expert_quant, kind):
    def keep_ours(ctx, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op.namespace == "mhc" else CheckpointPolicy.PREFER_RECOMPUTE

    options = {"context_fn": partial(create_selective_checkpoint_contexts, keep_ours)} if kind == "selective" else {}

    def use(experts, loss):
        with mhc.cached_weights(experts):
            accumulate(partial(loss, partial(checkpoint, experts, use_reentrant=kind == "reentrant", **options)))

    compare(expert_quant, use, 4)


def test_gradients_that_are_put_off(expert_quant):
    def use(experts, loss):
        with deferred.weight_gradients():
            accumulate(loss)

    compare(expert_quant, use, 4 if expert_quant == "none" else 0)


def test_compiled(expert_quant):
    def use(experts, loss):
        torch.compiler.reset()
        with mhc.cached_weights(experts):
            accumulate(partial(loss, torch.compile(experts, backend="aot_eager", fullgraph=True)))

    compare(expert_quant, use, 0)


def test_compiled_code_shares_one_copy_within_the_block_only(expert_quant):
    torch.compiler.reset()
    experts, inputs = mhc.nn.Experts(16, 8, 5, expert_quant=expert_quant), expert_inputs(9, 16, 8, torch.float32)[:3]
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu"), torch.no_grad():
        before = compiled(*inputs)
        with mhc.cached_weights(experts):
            assert torch.equal(compiled(*inputs), before)
            experts.down.mul_(2)  # A broken promise shows which copy is read.
            assert torch.equal(compiled(*inputs), before)
        assert torch.equal(compiled(*inputs), 2 * before)


@pytest.mark.parametrize("options", [{"gradient_as_bucket_view": True}, {"find_unused_parameters": True}], ids=str)
def test_ddp_reduces_the_whole_sum(expert_quant, one_rank, options):
    def tripled(_, bucket):
        future = torch.futures.Future()
        future.set_result(3 * bucket.buffer())
        return future

    def use(experts, loss):
        replica = torch.nn.parallel.DistributedDataParallel(experts, **options)
        replica.register_comm_hook(None, tripled)
        with replica.no_sync():
            loss(replica).backward()
        loss(replica).backward()
        loss(replica).backward()

    compare(expert_quant, use, 4)


def test_fsdp_reduces_the_whole_sum(expert_quant, one_rank):
    def use(experts, loss):
        fully_shard(experts, mesh=dist.init_device_mesh("cpu", (1,)))
        for index in range(3):
            experts.set_requires_gradient_sync(index == 2)
            loss().backward()

    compare(expert_quant, use, 4)


def test_a_graph_captured_inside_the_block_makes_its_own_copies(expert_quant, monkeypatch):
    experts, inputs = mhc.nn.Experts(16, 8, 5, expert_quant=expert_quant), expert_inputs(9, 16, 8, torch.float32)[:3]
    with torch.autocast("cpu"), torch.no_grad(), mhc.cached_weights(experts):
        before = experts(*inputs)
        experts.down.mul_(2)  # A broken promise shows which copy is read.
        assert torch.equal(experts(*inputs), before)
        monkeypatch.setattr(weight_cache, "_capturing", lambda: True)
        assert torch.equal(experts(*inputs), 2 * before)

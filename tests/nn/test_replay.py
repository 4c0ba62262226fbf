"""Recording and replaying a whole model's routing, against layers that are each handed their ids."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mhc
from mhc import reference
from mhc.errors import UsageError
from mhc.models import Transformer, generate
from mhc.nn import tape
from tests.compare import assert_near

compiled = partial(torch.compile, backend="aot_eager", fullgraph=True)


def random_ids(*shape, experts=6, k=2):
    return torch.rand(*shape, experts).argsort()[..., :k]


class Net(nn.Module):
    def __init__(self, wrap=lambda layer: layer, **options):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(mhc.MoE(8, 4, 6, 2, losses=None, **options) for _ in range(2))
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.5)
        self.calls = [wrap(layer) for layer in self.layers]

    def forward(self, x):
        for call in self.calls:
            x = x + call(x)
        return x

    def formula(self, x, expert_idx=None):
        """The output, and the ids that were used."""
        used = []
        for index, layer in enumerate(self.layers):
            given = None if expert_idx is None else expert_idx[:, :, index].flatten(0, 1)
            ids, weights, _ = reference.route(x.flatten(0, 1), layer.router.weight, 0, 2, expert_idx=given)
            used.append(ids.view(*x.shape[:2], 2))
            x = x + reference.experts(x.flatten(0, 1), ids, weights, layer.experts.gate_up, layer.experts.down).view_as(
                x
            )
        return x, torch.stack(used, 2)


def gradients(net, loss):
    net.zero_grad()
    loss.backward()
    return [weight.grad.clone() for weight in net.parameters()]


def recomputed(function, reentrant=False):
    return partial(checkpoint, function, use_reentrant=reentrant)


WRAPS = {
    "plain": lambda layer: layer,
    "checkpoint": recomputed,
    "reentrant": partial(recomputed, reentrant=True),
    "checkpoint within reentrant": lambda layer: recomputed(recomputed(layer), reentrant=True),
    "compile around checkpoint": lambda layer: compiled(lambda x: recomputed(layer)(x)),
    "checkpoint around compile": lambda layer: recomputed(compiled(layer)),
}


@pytest.mark.parametrize("wrap", WRAPS)
def test_each_forward_keeps_its_own_routing_wherever_backward_runs(wrap):
    torch.compiler.reset()
    net, x = Net(WRAPS[wrap]), torch.randn(2, 5, 8, requires_grad=True)
    first, second = random_ids(2, 2, 5, 2)
    net(x).sum().backward()  # A graph that was compiled before the block must not serve within it.

    def want(*routings):
        return gradients(net, sum(net.formula(x, ids)[0].square().sum() for ids in routings))

    with mhc.record_routing(net) as recorded:
        usual = net(x).square().sum()
    with mhc.replay_routing(net, first), mhc.record_routing(net) as replayed:
        assert_near(gradients(net, net(x).square().sum()), want(first))
    assert torch.equal(recorded.expert_idx, net.formula(x)[1])
    assert torch.equal(replayed.expert_idx, first)

    with mhc.replay_routing(net, first):
        earlier = net(x).square().sum()
    between = net(x).square().sum()
    with mhc.replay_routing(net, second):
        got = gradients(net, usual + earlier + between + net(x).square().sum())
    assert_near(got, want(None, first, None, second))

    with mhc.replay_routing(net, second):
        loss = net(x).square().sum()
    assert_near(gradients(net, loss), want(second))


def test_a_block_within_a_checkpointed_function():
    net, x, ids = Net(), torch.randn(2, 5, 8), random_ids(2, 5, 2)

    def replayed(x):
        with mhc.replay_routing(net, ids):
            return net(x)

    assert_near(gradients(net, recomputed(replayed)(x).sum()), gradients(net, net.formula(x, ids)[0].sum()))


def test_a_recomputation_that_cannot_know_its_ids_fails():
    net, x, ids, losses = Net(recomputed), torch.randn(2, 6, 8), random_ids(2, 6, 2), []
    with mhc.replay_routing(net, ids), pytest.raises(UsageError, match="its own replay_routing"):
        (net(x[:, :3]) + net(x[:, 3:])).sum().backward()
    for _ in range(tape.MOST_KEPT + 1):
        with mhc.replay_routing(net, ids):
            losses.append(net(x).sum())
    with pytest.raises(UsageError, match="call backward sooner"):
        losses[0].backward()
    assert_near(gradients(net, losses[1]), gradients(net, net.formula(x, ids)[0].sum()))


def test_a_block_without_gradients_leaves_nothing_behind_and_a_copy_is_in_no_block():
    net, x = Net(), torch.randn(2, 5, 8)
    with mhc.replay_routing(net, random_ids(2, 5, 2)), torch.no_grad():
        twin = copy.deepcopy(net.layers[0])
        net(x)
    assert net.layers[0].router.routing_tape is None
    assert torch.equal(twin(x), net.layers[0](x))


@pytest.mark.parametrize("select", ["top-k", lambda scores, k: scores.topk(k).indices], ids=["built-in", "own"])
def test_rows_with_repeated_or_negative_ids_and_a_missing_last_token_route_as_usual(select):
    net, x, ids = Net(select=select), torch.randn(1, 5, 8), random_ids(4, 2)
    ids[1], ids[2, :, 0] = 0, -1
    want = net.formula(x)[1]
    want[0, [0, 3]] = ids[[0, 3]]
    with mhc.replay_routing(net, ids.short().numpy()), mhc.record_routing(net) as routing:
        out = net(x)
    assert torch.equal(routing.expert_idx, want)
    assert_near(out, net.formula(x, want)[0])


def model():
    torch.manual_seed(0)
    return Transformer(50, 16, 4, 2, num_experts=6, top_k=2, hidden_dim=8, dense_layers=1, hash_layers=1, init_std=0.3)


def test_a_generation_is_recorded_and_replayed_in_one_pass_and_by_decoder_layer():
    net = model()
    with mhc.record_routing(net) as sampled:
        text = generate(net, torch.randint(50, (2, 3)), 4, temperature=0)
    with mhc.record_routing(net) as whole:
        net(text)
    assert sampled.expert_idx.shape == (2, 6, 3, 2)
    assert torch.equal(sampled.expert_idx, whole.expert_idx[:, :6])

    ids, layers = random_ids(2, 7, 4), [module for module in net.modules() if isinstance(module, mhc.MoE)]
    with mhc.replay_routing(net, ids):
        got = net(text)
    cache = mhc.models.KVCache()
    with mhc.replay_routing(net, ids[:, :, 1:]), torch.no_grad():
        assert_near(torch.cat([net(part, cache) for part in text.split([4, 1, 1, 1], 1)], 1), got)
    for layer, own in zip(layers, ids.unbind(2)[1:], strict=True):
        layer.forward = partial(layer.forward, expert_idx=own)
    assert torch.equal(got, net(text))


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (torch.rand(2, 5, 3, 2), "must be integers"),
        ([[1], [1, 2]], "an array of integers"),
        (random_ids(2, 5, 5), "5 layers, but the model has 3 MoE layers, in 4 decoder"),
        (random_ids(3, 5, 3), "for 3 sequences"),
        (random_ids(2, 5, 3, k=3), "top_k=3"),
        (random_ids(2, 5, 3) + 6, "6 experts"),
        (random_ids(2, 3, 3), "has 3 tokens"),
    ],
)
def test_ids_that_do_not_fit(ids, message):
    net = model()
    with pytest.raises(UsageError, match=message), mhc.replay_routing(net, ids):
        net(torch.zeros(2, 5, dtype=torch.long))


@pytest.mark.parametrize(("batches", "message"), [((), "has not run"), ((1, 2), "differ in batch size")])
def test_a_recording_that_makes_no_tensor(batches, message):
    net = Net()
    with mhc.record_routing(net) as routing:
        for batch in batches:
            net(torch.randn(batch, 3, 8))
    with pytest.raises(UsageError, match=message):
        routing.expert_idx  # noqa: B018
    with pytest.raises(UsageError, match=r"no mhc\.MoE"), mhc.record_routing(nn.Linear(2, 2)):
        pass

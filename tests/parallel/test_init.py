"""One seed gives one model on any layout, and a rank draws only its share. Each rank is played in this process."""

import copy
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import mhc
from mhc import parallel
from mhc.errors import UsageError
from mhc.parallel import init
from mhc.parallel.gradients import local_part
from tests.parallel.jobs import TanhExperts
from tests.parallel.launcher import as_rank


class Draws(TorchDispatchMode):
    """Counts the random numbers that are really drawn: a mode that is entered first sees ops last."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded in op.tags and result.is_floating_point() and result.is_cpu:
            self.count += result.numel()
        return result


def transformer(**options):
    return mhc.models.Transformer(**{"vocab_size": 256, "dim": 64, "layers": 2, "hidden_dim": 32} | options)


def on_rank(build, rank, ranks, stages=1, **layout):
    """That rank's part of the model, and how many numbers it drew."""
    with torch.device("meta"):
        model = build()
    with as_rank(rank, ranks):
        lay_out = partial(parallel.pipeline_model, stages=stages) if stages > 1 else parallel.shard_model
        model = lay_out(model, device_type="cpu", **layout).to_empty(device="cpu")
        with Draws() as draws:
            parallel.initialize(model, build, seed=3)
        held = model.state_dict()
        return {name: (init.local_slices(tensor), local_part(tensor)) for name, tensor in held.items()}, draws.count


@pytest.mark.parametrize(
    ("build", "layout"),
    [
        (transformer, {"shard": 8}),
        (partial(transformer, hash_layers=1, shared_experts=1), {"experts": 8}),
        (partial(transformer, num_experts=6), {"experts": 2, "shard": 8}),  # FSDP then splits a second axis.
        (partial(transformer, tie_embeddings=True), {"stages": 2, "experts": 4}),
        (partial(transformer, experts=TanhExperts), {"experts": 8}),
        (lambda: transformer().bfloat16(), {"shard": 8}),
    ],
)
@pytest.mark.parametrize("rank", [0, 5])
def test_a_rank_draws_its_share_of_one_process_s_weights(build, layout, rank):
    with patch.object(init, "CHUNK", 128):
        with Draws() as alone:
            expected = parallel.build_seeded(build, seed=3).state_dict()
        parts, drawn = on_rank(build, rank, 8, **layout)
    for name, (where, part) in parts.items():
        assert torch.equal(part, expected[name][where]), name
    assert alone.count <= sum(tensor.numel() for tensor in expected.values())
    assert alone.count / 10 < drawn < 1.15 * alone.count / 8


class Awkward(nn.Module):
    """Initialisations that read, copy and write parts of their weights."""

    def __init__(self):
        super().__init__()
        self.unit, self.orthogonal, self.truncated = (nn.Linear(6, 6, bias=False) for _ in range(3))
        self.unit.weight.detach().div_(self.unit.weight.detach().norm())
        nn.init.orthogonal_(self.orthogonal.weight)
        nn.init.trunc_normal_(self.truncated.weight, a=1, b=2)
        self.embedding = nn.Embedding(6, 6, padding_idx=4)
        self.twin = copy.deepcopy(self.embedding)
        self.first = nn.Parameter(torch.randn(6, 4))
        self.double_ = nn.Parameter(self.first.detach() * 2)
        self.second = nn.Parameter(torch.rand(6, 4))
        self.transposed = nn.Parameter((self.second.detach() + 1).T.contiguous())
        self.listed = nn.Parameter(torch.tensor(torch.empty(6, device="cpu").fill_(7).tolist()))
        self.through_numpy = nn.Parameter(torch.tensor(torch.empty(6, device="cpu").fill_(8).numpy()))
        self.register_buffer("steps", torch.arange(6.0).exp())
        self.unregistered = torch.zeros(3) + 5


def test_any_initialisation_keeps_its_meaning():
    model = parallel.build_seeded(Awkward, seed=3)
    torch.testing.assert_close(model.unit.weight.norm(), torch.tensor(1.0))
    torch.testing.assert_close(model.orthogonal.weight @ model.orthogonal.weight.T, torch.eye(6))
    assert model.truncated.weight.min() >= 1
    assert model.embedding.weight.any(1).tolist() == [True] * 4 + [False, True]
    assert torch.equal(model.twin.weight, model.embedding.weight)
    assert torch.equal(model.double_, 2 * model.first)
    assert torch.equal(model.transposed, model.second.T + 1)
    assert (model.listed.tolist(), model.through_numpy.tolist()) == ([7] * 6, [8] * 6)
    assert torch.equal(model.steps, torch.arange(6.0).exp())
    assert model.unregistered.tolist() == [5] * 3
    for name, (where, part) in on_rank(Awkward, 1, 2, shard=2)[0].items():
        assert torch.equal(part, model.state_dict()[name][where]), name


def test_weights_have_their_constructor_s_distribution_and_repeat_nothing():
    build = partial(transformer, vocab_size=4096)
    torch.manual_seed(0)
    plain, seeded, other = build(), parallel.build_seeded(build, 0), parallel.build_seeded(build, 1)
    for (name, weight), expected in zip(seeded.named_parameters(), plain.parameters(), strict=True):
        moments = [torch.stack(torch.std_mean(tensor.detach(), correction=0)) for tensor in (weight, expected)]
        torch.testing.assert_close(*moments, rtol=0.15, atol=5 * float(moments[1][0]) / weight.numel() ** 0.5, msg=name)
    rows = torch.cat([weight for model in (seeded, other) for weight in (model.embedding.weight, model.head.weight)])
    assert len(rows.unique(dim=0)) == len(rows) > 4 * init.CHUNK / 64


def test_a_weight_does_not_depend_on_what_else_the_model_has():
    small, large = (parallel.build_seeded(partial(transformer, num_experts=count), 0) for count in (2, 4))
    assert torch.equal(small.head.weight, large.head.weight)


def test_another_model_is_refused():
    with pytest.raises(UsageError, match=r"without the weight \[2, 2\]"):
        parallel.initialize(nn.Linear(2, 2), partial(nn.Linear, 2, 3), seed=0)

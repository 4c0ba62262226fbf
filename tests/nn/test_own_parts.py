"""A user's parts, as docs/extending.md writes them: they compute, are watched, and are saved or refused."""

import re
import shlex
from functools import partial

import pytest
import torch

import mhc
from mhc import cli, reference
from mhc.data import load_tokenizer
from mhc.diagnostics import HealthMonitor
from mhc.errors import UsageError
from mhc.formats.export import export_model
from mhc.models import Transformer
from mhc.nn import parts
from tests.compare import assert_near, forward_backward
from tests.models import guide


@pytest.fixture(scope="module")
def ideas(tmp_path_factory):
    with guide.as_module(tmp_path_factory.mktemp("ideas")) as module:
        yield module


@pytest.mark.parametrize("quant", ["none", "int8"])
@pytest.mark.parametrize("options", [{}, {"masked": True}, {"capacity_factor": 0.75}], ids=str)
def test_own_experts(ideas, quant, options):
    mask = torch.arange(9) % 3 > 0 if options.get("masked") else None
    moe = mhc.MoE(16, 8, 4, 2, quant=quant, experts=ideas.ReluSquared, capacity_factor=options.get("capacity_factor"))
    moe.experts.register_forward_pre_hook(lambda _, args: torch.testing.assert_close(len(args[0]), int(args[1].sum())))

    def formula(x):
        routing = moe.router.route(x, mask)
        hidden = torch.einsum("td,ehd->teh", reference.rounded(x, quant), moe.experts.up).relu().square()
        shares = (routing.weights[..., None] * (routing.expert_idx[..., None] == torch.arange(4))).sum(1)
        return torch.einsum("te,teh,edh->td", shares, hidden, moe.experts.down)

    x = torch.randn(9, 16)
    assert_near(*(forward_backward(f, x, parameters=moe.parameters()) for f in (partial(moe, mask=mask), formula)))
    assert set(moe.state_dict()) == {"router.weight", "router.bias", "experts.up", "experts.down"}


def test_own_score_selector_and_losses():
    def worst(scores, top_k):
        return scores.topk(top_k, largest=False).indices

    losses = [lambda routing: routing.logits.mean(), lambda routing, counts: (counts * routing.scores).sum()]
    router, x = mhc.nn.Router(16, 4, 2, score=torch.exp, select=worst, losses=losses), torch.randn(9, 16)
    routing, logits = router(x), x @ router.weight.T
    assert torch.equal(routing.expert_idx, logits.argsort()[:, :2])
    assert_near(routing.weights, logits.sort().values[:, :2].softmax(-1))
    assert_near(mhc.aux_loss(router), logits.mean() + (routing.expert_idx.flatten().bincount() * logits.exp()).sum())


def test_a_part_that_is_a_module_is_trained_and_has_weights_of_its_own_in_each_layer():
    model = Transformer(dim=16, heads=2, score=torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Sigmoid()))
    model(torch.zeros(1, 3).long()).sum().backward()
    assert [weight.grad.any() for name, weight in model.named_parameters() if "score.0.weight" in name] == [True, True]


def own_model(ideas):
    select = {"_target_": "ideas.NoisyTopK", "noise": 0.0}
    return Transformer(dim=16, heads=2, hidden_dim=8, init_std=0.3, select=select, **ideas.parts)


def test_the_health_metrics_cover_own_parts(ideas):
    monitor = HealthMonitor(model := own_model(ideas))
    with monitor.watch():
        model(torch.randint(257, (2, 9)))
    health = monitor.read()
    assert 0 < health.summary["quant_error"] < 0.02
    mean = torch.tensor(health.connections["sublayers.1"]["h_res"])
    assert_near(mean, mean.T, 1e-6)


def test_the_down_matmuls_quantisation_error_is_measured():
    moe, x = mhc.MoE(16, 8, 4, 2, expert_quant="int8"), torch.randn(9, 16)
    with (monitor := HealthMonitor(moe)).watch():
        moe(x)
    hidden = reference.swiglu(torch.einsum("td,tkhd->tkh", x, moe.experts.gate_up[moe.router(x).chosen]))
    error = (reference.rounded(hidden, "int8") - hidden).norm() / hidden.norm()
    assert monitor.read().summary["down_quant_error"] == pytest.approx(error.item(), rel=0.02)


def test_own_parts_load_only_when_trusted(ideas, tmp_path):
    model, ids = own_model(ideas).eval(), torch.randint(257, (2, 9))
    export_model(model, load_tokenizer("bytes"), tmp_path / "out", seq_len=9)
    with pytest.raises(UsageError, match=r"ideas\..*trust"):
        mhc.load_model(tmp_path / "out")
    assert torch.equal(mhc.load_model(tmp_path / "out", trust_code=True)(ids), model(ids))


class Worst(mhc.nn.TopK):
    def __call__(self, scores, top_k):
        return super().__call__(-scores, top_k)


def test_a_subclass_of_a_built_in_part_is_not_saved_as_its_parent():
    assert Transformer(select=Worst()).config["select"] == {"_target_": f"{__name__}.Worst"}


def unrecordable():
    class Local(mhc.nn.TopK):
        pass

    return [{"score": lambda logits: logits.exp()}, {"select": Local()}, {"score": torch.nn.Softplus(beta=2)}]


@pytest.mark.parametrize("part", unrecordable(), ids=["lambda", "local class", "instance"])
def test_a_part_that_cannot_be_recorded_is_refused_at_saving(part, tmp_path):
    with pytest.raises(UsageError, match=r"(lambda>|Local|Softplus) cannot be saved"):
        export_model(Transformer(dim=16, heads=2, **part), load_tokenizer("bytes"), tmp_path / "out", seq_len=9)
    assert list(tmp_path.iterdir()) == []


def test_the_guides_command_trains_and_its_run_generates(ideas, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("To be, or not to be, that is the question. " * 200)
    small = (
        "model.dim=16 model.heads=2 model.layers=1 data.seq_len=8 data.batch_size=2 trainer.max_steps=2 sample.tokens=0"
    )
    *_, command = re.findall(r"^mhc (train .*)", guide.TEXT, re.MULTILINE)
    assert (
        cli.main([*shlex.split(command), *small.split(), f"data.path={tmp_path}/text.txt", f"run_dir={tmp_path}/run"])
        == 0
    )
    assert cli.main(["generate", f"{tmp_path}/run", "--tokens=2"]) == 1
    assert "--trust-code" in capsys.readouterr().err
    assert isinstance(
        mhc.load_model(tmp_path / "run", trust_code=True).sublayers[1].branch.moe.experts, ideas.ReluSquared
    )


@pytest.mark.parametrize(
    ("part", "names"),
    [
        ({"score": torch.tanh}, "0 or more"),
        ({"score": torch.sum}, "score returns.*shape"),
        ({"select": lambda scores, k: scores.topk(k)}, "select returns must be a tensor"),
        ({"select": lambda scores, k: scores.topk(k).indices + 3}, "from 0 to 3"),
        ({"select": mhc.nn.TopK}, "pass an instance"),
        ({"losses": [lambda routing: routing.scores]}, "no axes"),
        ({"experts": torch.nn.CosineSimilarity(), "expert_quant": "int8"}, "grouped_linear"),
        ({"experts": {"_target_": "no.such.Thing"}}, "cannot import.*no.such.Thing"),
        ({"experts": {"_target_": "torch.nn.Linear"}}, "Linear cannot be built"),
    ],
)
def test_mistakes_are_named(part, names):
    with pytest.raises(UsageError, match=names):
        mhc.MoE(16, 8, 4, 2, **part)(torch.randn(9, 16))


def test_instantiate_calls_binds_and_nests():
    linear = {"_target_": "torch.nn.Linear", "_args_": [2], "out_features": 3}
    stack = parts.instantiate({"_target_": "torch.nn.Sequential", "_args_": [linear]})
    assert stack[0].weight.shape == (3, 2)
    assert parts.instantiate(linear | {"_partial_": True})(bias=False).bias is None
    ones = {"_target_": "torch.ones", "size": [2]}
    assert parts.instantiate({"all": [ones]})["all"][0].tolist() == [1, 1]
    assert parts.instantiate(ones, bind_functions=True)().tolist() == [1, 1]


def test_a_target_that_cannot_be_built_does_not_show_its_values():
    with pytest.raises(UsageError, match="Linear cannot be built from password") as refusal:
        parts.instantiate({"_target_": "torch.nn.Linear", "password": "hunter2"})
    assert "hunter2" not in str(refusal.value)

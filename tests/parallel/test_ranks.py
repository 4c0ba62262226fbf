"""Several ranks against one process. There is one launch on 2 ranks and one on 4, and every job has a time-out."""

import functools
import re
import signal
from functools import partial

import pytest
import torch

import mhc
from mhc.errors import UsageError
from mhc.parallel import shard_model
from tests.parallel import dynamic, jobs
from tests.parallel.jobs import LayerCase
from tests.parallel.launcher import assert_same, launch
from tests.parallel.oracle import QuantizedEverywhere

LAYOUTS = [(2, 1), (2, 2), (4, 2), (4, 4)]
OPTIMIZERS = ["adamw", "muon"]
# Each with its micro-batches. The global loss knows only the step so far, so accumulation does change it.
BALANCING = {
    "default": ({}, 2),
    "global loss": ({"losses": [{"name": "balance", "scope": "global"}]}, 1),
    "quantile": ({"balancer": "quantile"}, 2),
}
LAYERS = {
    "uneven": LayerCase(),
    "int8": LayerCase({"quant": "int8"}),
    "fp8": LayerCase({"quant": "fp8"}),
    "top 1": LayerCase({"top_k": 1, "renormalize": False}),
    "every expert": LayerCase({"top_k": 8}),
    "ids wider than a byte": LayerCase({"num_experts": 600}),
    "clamped and shared": LayerCase({"swiglu_limit": 0.3, "shared_experts": 1}),
    "capacity": LayerCase({"capacity_factor": 0.5}),
    "masked": LayerCase({"quant": "int8"}, masked=True),
    "frozen experts": LayerCase(frozen=True),
    "all to rank 0, and none from rank 1": LayerCase({"top_k": 2}, all_to_rank_0=True, tokens=(6, 0, 3, 0)),
    "chunks": LayerCase({"quant": "int8", "shared_experts": 1}, chunks=3, tokens=(10, 0, 2, 7)),
    "chunks, checkpointed": LayerCase({"shared_experts": 1}, chunks=3, checkpointed=True),
    "own experts": LayerCase({"quant": "int8", "experts": jobs.TanhExperts}, chunks=2),
    "int8 matmuls": LayerCase({"quant": "int8", "expert_quant": "int8"}),
    "fp8 matmuls": LayerCase({"expert_quant": "fp8"}, chunks=2),
    "no tokens anywhere": LayerCase({"quant": "int8"}, quantize_all=True, tokens=(0, 0, 0, 0)),
}
HALF = {"bf16": LayerCase(dtype=torch.bfloat16), "autocast": LayerCase({"quant": "int8"}, autocast=True)}
# In fp64, where no value lies close enough to a tie for the formula to round it the other way.
EVERYWHERE = {
    quant: LayerCase({"quant": quant}, torch.float64, quantize_all=True, chunks=chunks)
    for quant, chunks in (("int8", 3), ("fp8", 1))
}
DYNAMIC = {
    "chosen experts, replicas": dynamic.Case(),
    "chosen experts, shards": dynamic.Case(shard=2),
    "chosen experts, reduced in each backward": dynamic.Case(shard=2, no_sync=False),
    "chosen experts, by a loss method": dynamic.Case(shard=2, by_method=True),
    "chosen experts, recomputed": dynamic.Case(shard=2, recomputed=True),
    "chosen experts, replicas of shards": dynamic.Case(shard=2, ranks=4),
    "chosen blocks, replicas": dynamic.Case(skips="forward"),
    "own experts without tokens": dynamic.Case(shard=2, experts=2, ranks=4),
    "own experts without tokens, under shards": dynamic.Case(shard=4, experts=2, ranks=4),
}
DISAGREEING = {way: dynamic.Case(shard=2, skips=way) for way in ("forward", "backward")}


def jobs_for(ranks):
    work = {name: case.on_ranks for name, case in (LAYERS | HALF).items()}
    work |= {f"{quant} everywhere": case.on_ranks for quant, case in EVERYWHERE.items()}
    for experts in (experts for size, experts in LAYOUTS if size == ranks):
        for optimizer in OPTIMIZERS:
            work[f"{optimizer} {experts}"] = partial(jobs.train, optimizer, experts, micro_batches=2, recompute=True)
    work |= {"own model": partial(jobs.own_model, 2), "layout": partial(jobs.layout, 2)}
    work |= {name: partial(jobs.balance, *settings) for name, settings in BALANCING.items()}
    work |= {name: case.train for name, case in DYNAMIC.items() if case.ranks == ranks}
    work["bytes"] = jobs.bytes_sent
    if ranks == 2:
        work |= {
            "own model, data parallel": partial(jobs.own_model, 1),
            "ddp": jobs.one_expert_each_under_ddp,
            "clip": jobs.clip_known_norms,
            "bias": partial(jobs.move_bias, [(6, 2), (0, 8)]),
            "health": jobs.health,
            "nan": jobs.one_nan,
            "own bf16 model": partial(jobs.own_model, dtype=torch.bfloat16),
            "aux alone": partial(jobs.own_model, aux_alone=True),
            "meta": jobs.built_on_meta,
            "refusals": jobs.refusals,
            "peer": jobs.per_slot_peer,
            "experts on their own": jobs.experts_on_their_own,
            "dense": dynamic.dense_transformer,
            **{name: partial(dynamic.refusal, case) for name, case in DISAGREEING.items()},
        }
    return work | {"death": partial(jobs.last_rank_dies, 2)}


@pytest.fixture(scope="module")
def on(tmp_path_factory):
    """`on(ranks)[job]` is the job's result on each rank."""
    return functools.cache(lambda ranks: launch(ranks, jobs_for(ranks), tmp_path_factory.mktemp("ranks")))


trained_alone = functools.cache(jobs.train)  # On the joined batch in one piece, with nothing recomputed.


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("ranks", "experts"), LAYOUTS)
class TestTrainingEqualsOneProcess:
    """With accumulation, recomputation and skewed routing."""

    def test_raw_gradients(self, on, ranks, experts, optimizer):
        for result in on(ranks)[f"{optimizer} {experts}"]:
            assert_same(result["gradients"], trained_alone(optimizer)["gradients"])

    def test_clipping_norms(self, on, ranks, experts, optimizer):
        expected = trained_alone(optimizer)["norms"]
        assert min(expected) > 0.5  # So every step was clipped.
        for result in on(ranks)[f"{optimizer} {experts}"]:
            torch.testing.assert_close(result["norms"], expected, rtol=1e-5, atol=0)

    def test_weights_after_three_steps(self, on, ranks, experts, optimizer):
        first, *others = on(ranks)[f"{optimizer} {experts}"]
        assert_same(first["state"], trained_alone(optimizer)["state"], tolerance=0, floor=1e-5)
        for other in others:  # Replicas never drift apart.
            assert_same(other["state"], first["state"], tolerance=0, floor=0)


@pytest.mark.parametrize("name", BALANCING)
@pytest.mark.parametrize("ranks", [2, 4])
def test_balancing_does_not_depend_on_how_the_batch_is_split(on, ranks, name):
    expected = jobs.balance(BALANCING[name][0])
    assert all(tensor.any() for tensor in expected.values())
    for result in on(ranks)[name]:
        assert_same(result, expected, floor=0)


@pytest.mark.parametrize("ranks", [2, 4])
class TestLayer:
    @pytest.mark.parametrize("name", LAYERS)
    def test_equals_the_plain_layer(self, on, ranks, name):
        for result, expected in zip(on(ranks)[name], LAYERS[name].in_one_process(ranks), strict=True):
            assert_same(result, expected)

    @pytest.mark.parametrize("name", HALF)
    def test_is_close_to_the_plain_layer_in_half_precision(self, on, ranks, name):
        for result, expected in zip(on(ranks)[name], HALF[name].in_one_process(ranks), strict=True):
            assert_same(result, expected, tolerance=2e-2)

    @pytest.mark.parametrize("quant", EVERYWHERE)
    def test_quantize_all_rounds_each_of_the_four_exchanges(self, on, ranks, quant):
        case = EVERYWHERE[quant]
        layer = case.layer()
        layer.experts = QuantizedEverywhere(layer.experts, ranks)
        for result, expected in zip(on(ranks)[f"{quant} everywhere"], case.in_one_process(ranks, layer), strict=True):
            assert_same(result, expected, tolerance=1e-10, floor=0)


def test_health_metrics_are_those_of_one_process(on):
    expected = jobs.health()
    assert expected["down_quant_error"] > 0
    for result in on(2)["health"]:
        assert_same(result, expected, tolerance=1e-3)


def test_a_nan_reaches_no_other_token(on):
    assert [result.nonzero().tolist() for result in on(2)["nan"]] == [[[2]], []]


@pytest.mark.parametrize(("ranks", "times_fewer"), [(2, 6), (4, 3.5)])
def test_bytes_handed_to_the_collectives(on, ranks, times_fewer):
    counted = on(ranks)["bytes"][0]
    per_slot = 4 * 8 * 1024 * 2
    assert counted["per slot, bf16"][1] == per_slot + 4 * 64 / 64  # And a count for each expert.
    assert per_slot / counted["int8 everywhere"][1] >= times_fewer
    assert counted["fp8 everywhere"] == counted["int8 everywhere"]
    for name, quantized in (("per rank, bf16", 0), ("int8 dispatch", 1), ("int8 everywhere", 4)):
        rows, size = counted[name]
        assert rows <= ranks
        # Codes and a scale, or bf16; 8 ids, weights and weight gradients; and the counts.
        assert size == pytest.approx(rows * (quantized * 1028 + (4 - quantized) * 2048 + 8 * 9) + 8 * ranks / 64)


def test_the_benchmarks_peer_computes_the_same(on):
    for peer, ours in on(2)["peer"]:
        assert_same(peer, ours, tolerance=2e-2)


def test_ranks_that_each_use_one_expert_finish_under_ddp(on):
    layer, x = jobs.two_experts([0, 0, 0, 1, 1, 1])
    (layer(x).sum() / 2).backward()
    for result in on(2)["ddp"]:
        assert_same(result, jobs.gradients(layer))


def test_both_ranks_clip_by_the_joint_norm(on):
    for (norm, clipped), own in zip(on(2)["clip"], (3, 4), strict=True):
        assert (float(norm), float(clipped)) == pytest.approx((13, own / 13))


def test_both_ranks_move_the_bias_from_the_summed_counts(on):
    assert [load.tolist() for load, _ in on(2)["bias"]] == [[6, 2], [0, 8]]
    for _, bias in on(2)["bias"]:  # Alone, rank 0 would move it the other way.
        assert bias.tolist() == pytest.approx([1e-3, -1e-3])


@pytest.mark.parametrize(("ranks", "job"), [(2, "own model, data parallel"), (2, "own model"), (4, "own model")])
def test_a_users_model_with_tied_weights_scalars_and_checkpointing(on, ranks, job):
    expected = jobs.own_model()
    for result in on(ranks)[job]:
        assert result["tied"]
        assert_same(result["gradients"], expected["gradients"])
        torch.testing.assert_close(result["norm"], expected["norm"], rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", DYNAMIC)
def test_weights_that_some_ranks_or_micro_batches_leave_unused_get_one_process_s_gradient(on, name):
    case = DYNAMIC[name]
    expected = case.train()
    assert "blocks.0.experts.4.weight" not in expected[0]  # No token chooses it,
    assert "blocks.0.experts.3.weight" in expected[0].keys() - expected[1].keys()  # and this one only in step 0.
    for result in on(case.ranks)[name]:
        for step, alone in zip(result, expected, strict=True):
            assert_same(step, alone)


@pytest.mark.parametrize(
    ("way", "message"),
    [
        ("forward", "one rank ran blocks.1 while another ended its forward"),
        ("backward", "one rank ran the backward of blocks.0 while another ran the backward of blocks.1"),
    ],
)
def test_ranks_that_run_different_blocks_are_all_refused(on, way, message):
    assert [text[: len(message)] for text in on(2)[way]] == [message] * 2


def test_a_dense_model_is_gathered_a_block_at_a_time(on):
    assert on(2)["dense"] == [[["sublayers.0.branch"], ["sublayers.1.branch"]]] * 2


def test_a_bf16_model_keeps_its_connections_in_fp32(on):
    expected = jobs.own_model(dtype=torch.bfloat16)
    for result in on(2)["own bf16 model"]:
        assert result["gradients"]["blocks.0.connection.bias"].dtype == torch.float32
        assert_same(result["gradients"], expected["gradients"], tolerance=5e-2, floor=1e-3)


def test_backward_from_the_router_losses_alone(on):
    expected = jobs.own_model(aux_alone=True)["gradients"]
    for result in on(2)["aux alone"]:
        assert_same(result["gradients"], expected, floor=1e-10)


@pytest.mark.parametrize("ranks", [2, 4])
def test_each_rank_stores_only_its_share_even_after_inference(on, ranks):
    for result in on(ranks)["layout"]:
        assert result["units"] == ["", *(f"sublayers.{index}.branch" for index in range(4))]
        assert {share for name, share in result["stored"].items() if not name.endswith("scale")} == {0.5}
        assert result["replays"] > 0  # Sharding has not turned recomputation off.
        torch.testing.assert_close(result["logits"], jobs.transformer()(jobs.batch()))


def test_a_model_built_on_meta_is_sharded_and_then_loaded(on):
    for logits in on(2)["meta"]:
        torch.testing.assert_close(logits, jobs.transformer()(jobs.batch()))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("ranks", "experts=3 does not divide the number of ranks, 2: choose from 1, 2"),
        ("experts", "experts=2 ranks do not divide the 3 experts of layer '1': choose from 1"),
        ("zero", "experts must be a whole number of 1 or more, not 0"),
        ("no MoE", "no mhc.MoE layer"),
        ("no quant", "set quant to int8 or fp8"),
        ("no forward", "not a ModuleList"),
        ("twice", "already sharded"),
    ],
)
def test_mistakes_are_refused_on_every_rank_and_change_nothing(on, mistake, message):
    for result in on(2)["refusals"]:
        text, untouched = result[mistake]
        assert message in text
        assert untouched


def test_sharded_experts_refuse_tokens_that_were_not_sent_to_them(on):
    assert ["call the MoE" in text for text in on(2)["experts on their own"]] == [True, True]


def test_without_a_process_group_the_error_says_how_to_make_one():
    with pytest.raises(UsageError, match=r"torchrun.*init_process_group"):
        shard_model(mhc.MoE(4, 4, 2, 1))


@pytest.mark.parametrize("ranks", [2, 4])
def test_when_a_rank_dies_the_others_exit(on, ranks):
    assert on(ranks).exit_codes == [1] * (ranks - 1) + [-signal.SIGKILL]
    assert on(ranks).errors().count("in death") == ranks - 1


@pytest.mark.slow
def test_a_sharded_model_compiles(tmp_path):
    for result in launch(2, {"compiled": jobs.compiled}, tmp_path)["compiled"]:
        assert_same(result, jobs.compiled())


@pytest.mark.slow
def test_the_example_learns(tmp_path):
    output = launch(2, {"example": jobs.example}, tmp_path)["example"][0]
    assert int(re.search(r"gets (\d+) of 256", output)[1]) > 200  # Chance is 16.

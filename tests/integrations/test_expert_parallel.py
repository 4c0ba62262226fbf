"""Stock families with their experts over several ranks, against one process."""

from functools import partial

import pytest
import torch

from mhc.errors import UsageError
from mhc.parallel import shard_model
from tests.integrations import survey, tiny
from tests.integrations.sharded_jobs import build, gradients, rows, sharded
from tests.parallel.launcher import as_rank, assert_same, launch

RANKS = 4
EXACT = {
    "qwen3": ("qwen3_moe", {}, {"experts": 4}),
    "qwen3 in replicas": ("qwen3_moe", {}, {"experts": 2, "shard": 1, "exchange_chunks": 2}),
    "qwen3 in int8": ("qwen3_moe", {"quant": "int8"}, {"experts": 2}),
    "v4 under FSDP": ("deepseek_v4", {}, {"experts": 2, "shard": 4}),
    "gpt-oss with idle ranks": ("gpt_oss", {"skewed": True}, {"experts": 4}),
    "gpt-oss in fp8 under FSDP": ("gpt_oss", {"quant": "fp8"}, {"experts": 2, "shard": 4, "exchange_chunks": 2}),
    "no gate": ("nemotron_h", {}, {"experts": 2}),
    "under PEFT": ("qwen3_moe", {"peft": True}, {"experts": 2}),
}
CASES = EXACT | {"all quantised": ("gpt_oss", {"quant": "int8"}, {"experts": 2, "quantize_all": True})}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launch(RANKS, {name: partial(sharded, *case) for name, case in CASES.items()}, tmp_path_factory.mktemp("ep"))


@pytest.mark.slow
@pytest.mark.parametrize("name", EXACT)
def test_gradients_and_biases_are_those_of_one_process(ranks, name):
    family, options, _ = CASES[name]
    assert_same(ranks[name][-1], gradients(build(family, **options), rows(RANKS)), floor=1e-6)


@pytest.mark.slow
def test_quantising_every_exchange_changes_the_gradients_a_little(ranks):
    exact = gradients(build("gpt_oss", "int8"), rows(RANKS))
    got, expected = (torch.cat([t.flatten() for t in found.values()]) for found in (ranks["all quantised"][0], exact))
    assert 1e-4 < (got - expected).norm() / expected.norm() < 0.1


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (partial(tiny.model, "qwen3_moe"), {}, r"patch_model\(model\) first"),
        (partial(survey.model, "dbrx"), {}, "experts_implementation: use experts=1"),
        (partial(build, "qwen3_moe"), {"quantize_all": True}, "has quant='none'"),
        (partial(build, "qwen3_moe"), {"experts": 8}, "do not divide the 4 experts"),
    ],
)
def test_what_cannot_be_sharded_is_refused(model, options, message):
    with as_rank(0, 8), pytest.raises(UsageError, match=message):
        shard_model(model(), **{"experts": 2} | options)

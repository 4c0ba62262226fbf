"""Pipelines of every residual form, and of the guide's parts, on a batch whose targets are spread unevenly."""

from functools import partial

import pytest
import torch

from mhc.errors import UsageError
from mhc.models import Transformer
from mhc.parallel.stages import Stage, check_stageable
from tests.compare import assert_near
from tests.models import forms, guide
from tests.parallel import pipelines
from tests.parallel.launcher import launch

CASES = [(name, "1f1b") for name in pipelines.MODELS] + [("growing", "interleaved"), ("single pass", "zero-bubble")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ideas")
    with guide.as_module(folder):
        yield str(folder)


@pytest.fixture(scope="module")
def two_ranks(folder, tmp_path_factory):
    jobs = {case: partial(pipelines.step, case[0], folder, case[1]) for case in CASES}
    jobs["dtypes"] = partial(pipelines.dtypes_as_gathered, folder)
    return launch(2, jobs, tmp_path_factory.mktemp("two"))


def assert_as_one_process(ranks, want):
    assert_near(torch.stack([rank["losses"] for rank in ranks]).mean(0), want["losses"])
    assert {name for rank in ranks for name in rank["gradients"]} == want["gradients"].keys()
    for rank in ranks:
        assert torch.equal(rank["sample"], want["sample"])
        for name, gradient in rank["gradients"].items():
            torch.testing.assert_close(gradient, want["gradients"][name], atol=1e-5, rtol=1e-4, msg=name)


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_two_stages_give_one_process_s_gradients_and_samples(two_ranks, folder, case):
    assert_as_one_process(two_ranks[case], pipelines.step(case[0], folder))


def test_two_stages_give_one_process_s_health_for_a_users_form(two_ranks, folder):
    want = pipelines.step("gated", folder)["health"]
    assert len(want) == 8
    for rank in two_ranks["gated", "1f1b"]:
        assert rank["health"] == {name: pytest.approx(metrics, rel=1e-4) for name, metrics in want.items()}


def test_fsdp_gathers_a_users_connection_unrounded(two_ranks):
    narrow = {name for name, dtype in two_ranks["dtypes"][0].items() if dtype == "torch.bfloat16"}
    assert narrow == {f"branch.attention.{name}.weight" for name in ("q", "down", "up", "out")}
    assert two_ranks["dtypes"][0]["write"] == "torch.float32"


def test_two_pipelines_divide_by_the_targets_of_both(folder, tmp_path):
    ranks = launch(4, {"step": partial(pipelines.step, "mhc", folder)}, tmp_path)["step"]
    assert_as_one_process(ranks, pipelines.step("mhc", folder))


def test_a_state_that_is_not_as_its_form_says_is_refused():
    stage = Stage(Transformer(31, 16, connection=forms.Undeclared), 0, 2)
    with pytest.raises(UsageError, match=r"\[8, 8, 3, 16\].*Undeclared.carried gives .*\[8, 8, 1, 16\]"):
        stage(ids=pipelines.IDS)


def test_a_subclass_whose_changes_stages_would_drop_is_refused():
    class Scaled(Transformer):
        def embed(self, ids, mask=None):
            return 2 * super().embed(ids, mask)

    with pytest.raises(UsageError, match=r"leave out Scaled\.embed"):
        check_stageable(Scaled(31, 16))

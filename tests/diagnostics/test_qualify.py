"""`mhc doctor --full`, at tiny sizes."""

import json
import os
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from mhc import backends, cli
from mhc.backends import choice, cpu
from mhc.backends.interface import MODEL_OPS, Call, UnsupportedError
from mhc.doctor import accuracy, speed
from mhc.doctor import full as qualify
from mhc.doctor.full import Size, Step, Worker, perform
from tests.backends.npu import device as ascend
from tests.backends.npu.host import real_npu

CPU = torch.device("cpu")
TINY = Size(CPU, torch.float32, 70, 32)


@pytest.fixture
def doctor(monkeypatch, tmp_path, capsys):
    """Run the steps whose names start so. Returns the exit status, what was printed, and the report's steps."""
    plan, out = qualify.plan, tmp_path / "report.json"
    monkeypatch.setattr(qualify.doctor, "devices", lambda: [(CPU, "a CPU")])
    monkeypatch.setattr(qualify, "sizes", lambda device: ([TINY], TINY))
    monkeypatch.setattr(accuracy, "CHUNK", 32)
    monkeypatch.setattr(speed, "bandwidth", lambda device: 1e9)
    monkeypatch.setattr(speed, "_compiled", lambda function: function)
    monkeypatch.setattr(choice, "_faults", {})
    monkeypatch.setattr(choice, "_warned", set())

    def run(*starts):
        monkeypatch.setattr(qualify, "plan", lambda d: [step for step in plan(d) if step.name.startswith(starts)])
        status = cli.main(["doctor", "--full", "--out", str(out)])
        return status, capsys.readouterr().out, json.loads(out.read_text())["steps"]

    return run


def spoil(monkeypatch, function, change, tokens=TINY.tokens):
    """Make a CPU kernel wrong at this many tokens or rows only, where its first use does not look."""
    right = getattr(cpu, function)

    def wrong(first, *args, **keywords):
        results = right(first, *args, **keywords)
        return change(results) if len(first) == tokens else results

    monkeypatch.setattr(cpu, function, wrong)


def test_a_healthy_device_passes(doctor, monkeypatch):
    ran, clear = {}, backends.clear_used
    monkeypatch.setattr(backends, "clear_used", lambda: ran.update(backends.used()) or clear())
    status, printed, steps = doctor(*qualify.CASES, *MODEL_OPS)
    assert [step for step in steps if (step["status"], step["back_ends"]) != ("ok", "cpu")] == []
    assert ran | backends.used() == dict.fromkeys(cpu.OPS, "cpu")
    assert status == 0
    assert f"[ 2/{len(steps)} " in printed
    assert f"torch {torch.__version__.partition('+')[0]}" in printed


def test_training_and_timings(doctor):
    status, _, steps = doctor("train", "time")
    assert (status, [step["status"] for step in steps]) == (0, ["ok"] * 9)
    assert all("; portable " in step["text"] and step["back_ends"] == "cpu" for step in steps[:2])
    assert all("of the bandwidth" in step["text"] and "x ours)" in step["text"] for step in steps[3:])


def test_one_wrong_token_fails_and_the_rest_still_runs(doctor, monkeypatch):
    def last_token(grads):
        grads[0][-1] *= 1.001
        return grads

    spoil(monkeypatch, "swiglu_backward", last_token)
    spoil(monkeypatch, "combine", lambda out: 1 / 0, tokens=4 * TINY.tokens)
    status, printed, steps = doctor("combine", "swiglu, float32", "grouped")
    assert (status, [step["status"] for step in steps]) == (1, ["FAILED", "FAILED", "ok"])
    assert "ZeroDivisionError" in steps[0]["traceback"]
    assert "the gradient of input 0, at token 69" in printed
    assert "1 of 3 steps passed, 2 failed" in printed


@pytest.mark.parametrize(("place", "named"), [(1, "weight 0"), (3, "biases and scales")])
def test_a_wrong_gradient_of_a_weight_fails(doctor, monkeypatch, place, named):
    spoil(monkeypatch, "read_backward", lambda grads: [g * (1.01 if i == place else 1) for i, g in enumerate(grads)])
    status, printed, _ = doctor("read_streams")
    assert status == 1
    assert named in printed


def test_a_wrong_kernel_of_the_models_fails(doctor, monkeypatch):
    spoil(monkeypatch, "rms_norm_backward", lambda grads: [1.01 * grad for grad in grads])
    status, printed, _ = doctor("rms_norm")
    assert status == 1
    assert "off the portable path by 1.0e-02" in printed


def test_a_kernel_that_auto_drops_fails_though_the_results_are_right(doctor, monkeypatch):
    spoil(monkeypatch, "swiglu", torch.neg, tokens=21)
    status, printed, _ = doctor("swiglu, float32")
    assert status == 1
    assert "FAILED on portable: mhc: the cpu back end's swiglu failed its self-check" in printed


def test_training_that_diverges_from_the_portable_path_fails(doctor, monkeypatch):
    spoil(monkeypatch, "combine", lambda out: 300 * out, tokens=2 * 64)
    status, printed, _ = doctor("train 20 steps, single")
    assert status == 1
    assert "the runs diverge" in printed


@pytest.mark.parametrize(
    ("file", "variable", "cause"),
    [("nvidia0", "CUDA_VISIBLE_DEVICES", "cannot use"), ("davinci3", "ASCEND_RT_VISIBLE_DEVICES", "(?i)npu")],
)
def test_an_accelerator_that_torch_cannot_use_is_no_pass(doctor, monkeypatch, tmp_path, file, variable, cause):
    monkeypatch.setattr(qualify, "DEVICE_FILES", tmp_path)
    monkeypatch.delenv(variable, raising=False)
    assert doctor("find", "sinkhorn")[0] == 0
    (tmp_path / file).touch()
    status, _, steps = doctor("find", "sinkhorn")
    assert (status, [step["status"] for step in steps]) == (1, ["FAILED", "ok"])
    assert re.search(cause, steps[0]["text"])
    monkeypatch.setenv(variable, "")
    assert doctor("find", "sinkhorn")[0] == 0


def test_the_short_check_reports_a_kernel_that_crashes_only_at_a_larger_size(monkeypatch):
    spoil(monkeypatch, "swiglu", lambda out: 1 / 0)
    finding = qualify.doctor.diagnose(Call("swiglu", *TINY))
    assert (finding.chosen, finding.mismatch) == ("portable", True)
    assert "ZeroDivisionError" in finding.passed_over["cpu"]


def test_what_the_chip_lacks_is_left_out():
    def work():
        raise UnsupportedError("this chip has no fp8")

    assert perform(Step("fp8", work), CPU)[:2] == ("left out", "this chip has no fp8")


def test_a_broken_baseline_is_reported_and_is_no_failure(doctor, monkeypatch):
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.mhc", SimpleNamespace(LigerMHC=lambda *a, **k: 1 / 0))
    text = speed.connections(TINY, "HyperConnection", liger=True)
    assert "x ours); Liger did not run (ZeroDivisionError" in text


def test_the_report_is_whole_after_every_step(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        qualify.run([Step("first", lambda: "fine"), Step("second", interrupt)], CPU, ["a CPU"], str(tmp_path / "r.txt"))
    lines = (tmp_path / "r.txt").read_text().splitlines()
    assert lines == [
        "a CPU",
        "",
        "first: ok: fine",
        "",
        "1 of 2 steps passed, 0 failed, 0 left out, and 1 had not ended.",
    ]


def test_a_bad_out_stops_it_before_any_step(doctor, tmp_path, capsys):
    assert cli.main(["doctor", "--full", "--out", str(tmp_path)]) == 1
    assert cli.main(["doctor", "--out", str(tmp_path / "report")]) == 1
    printed = capsys.readouterr()
    assert not printed.out
    assert "add --full" in printed.err


def test_on_a_gpu_only_timings_give_way_to_the_clock():
    def slow(step, seconds):
        asked.append(seconds)
        raise TimeoutError

    worker, asked = SimpleNamespace(device=torch.device("cuda"), perform=slow), []
    timing, check = Step("timing", str, timing=True), Step("check", str)
    outcomes = [qualify._apart(worker, *each) for each in [(timing, 400), (timing, 470), (check, 470)]]
    assert [outcome.status for outcome in outcomes] == ["left out", "left out", "FAILED"]
    assert asked == [65, 600]


@pytest.mark.slow
def test_a_worker_that_fails_dies_or_hangs_is_replaced():
    worker, pid = Worker(CPU), Step("pid", partial(os.readlink, "/proc/self"))
    try:
        first = worker.perform(pid, 300).text
        assert worker.perform(pid, 300).text == first != str(os.getpid())
        assert "exit status 7" in worker.perform(Step("dies", partial(os._exit, 7)), 300).text
        assert worker.perform(Step("check", partial(accuracy.check, "swiglu", TINY)), 300).status == "ok"
        hung = worker.process
        with pytest.raises(TimeoutError):
            worker.perform(Step("hangs", partial(time.sleep, 1000)), 0.1)
        hung.join(60)
        assert not hung.is_alive()
        assert worker.perform(Step("raises", partial(int, "x")), 300).status == "FAILED"
        assert worker.process is None
    finally:
        worker.close()


BARE = """
import runpy, sys
absent = "einops hydra lightning numpy omegaconf pytest safetensors tqdm transformers yaml"
sys.modules.update(dict.fromkeys(absent.split()))
import torch
from mhc.doctor import full as qualify
tiny, plan = qualify.Size(torch.device("cpu"), torch.float32, 64, 32), qualify.plan
qualify.sizes = lambda device: ([tiny], tiny)
qualify.doctor.devices = lambda: [(tiny.device, "a CPU")]
qualify.plan = lambda device: [step for step in plan(device) if step.name.startswith(starts)]
starts, sys.argv = tuple(sys.argv[1:]), ["mhc", "doctor", "--full"]
runpy.run_module("mhc.cli", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("starts", "expected"),
    [
        (["HyperConnection", "MoE, int8 experts"], "2 of 2 steps passed"),
        pytest.param(["train", "time HyperC", "time MoE, int8"], "4 of 4 steps passed", marks=pytest.mark.slow),
    ],
    ids=["checks", "training and torch.compile"],
)
def test_it_needs_only_torch(starts, expected):
    done = subprocess.run(
        [sys.executable, "-c", BARE, *starts], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert expected in done.stdout, done.stdout + done.stderr
    assert "did not run" not in done.stdout
    assert done.returncode == 0


ON_ASCEND = """
import sys, torch
from mhc import cli
from mhc.doctor import full as qualify
plan = qualify.plan
qualify.sizes = lambda d: ([size := qualify.Size(d, torch.bfloat16, 19, 512)], size)
qualify.plan = lambda device: plan(device)[: len(qualify.CASES)]
cli.main(["doctor", "--full", "--out", sys.argv[1]])
"""


@pytest.mark.slow
@pytest.mark.skipif(real_npu(), reason="a process has room for one such device")
def test_on_the_mock_ascend_device(tmp_path):
    """It has no float64, and an A2 has no fp8. The steps run in a worker, as on a GPU."""
    ascend.run(tmp_path, "a2", "-c", ON_ASCEND, tmp_path / "report.json", TASK_QUEUE_ENABLE="2")
    steps = json.loads((tmp_path / "report.json").read_text())["steps"]
    assert [step for step in steps if step["status"] != ("left out" if "fp8" in step["name"] else "ok")] == []
    assert len(steps) == len(qualify.CASES)
    assert [step["name"] for step in steps if "npu" not in step["back_ends"]] == [
        f"{name}, bfloat16 19 x 512" for name in ("dispatch fp8", "swiglu, clamped", "MoE, fp8 experts")
    ]

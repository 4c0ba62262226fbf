"""The report, the clock, and the processes that perform steps and build kernels."""

import json
import os
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from mhc.backends.interface import Call, UnsupportedError
from mhc.doctor import build, full, kernels, plan
from mhc.doctor.steps import Outcome, Step, Worker, perform
from tests.doctor.tiny import CPU, SIZES, TINY

SWIGLU = Call("swiglu", *TINY[:4])


def test_what_the_chip_or_the_machine_lacks_is_left_out():
    def work():
        raise UnsupportedError("this chip has no fp8")

    assert perform(Step("fp8", work), CPU)[:2] == ("left out", "this chip has no fp8")
    step = Step("optional", str, needs=("torch", "no_such_package"))
    assert full.attempt(Worker(CPU), step, 0)[:2] == ("left out", "no_such_package is not installed")


def test_the_report_is_whole_after_every_step(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        full.run({"first": lambda: Outcome("ok", "fine"), "second": interrupt}, ["a CPU"], str(tmp_path / "r.txt"))
    verdict = "1 of 2 steps passed, 0 failed, 0 left out, and 1 had not ended."
    assert (tmp_path / "r.txt").read_text().splitlines() == ["a CPU", "", "first: ok: fine", "", verdict]


def test_on_a_gpu_timings_give_way_to_the_clock_and_checks_only_after_a_hang(monkeypatch):
    def slow(step, seconds):
        asked.append(seconds)
        raise TimeoutError

    monkeypatch.setattr(full, "time", SimpleNamespace(monotonic=lambda: 400))
    worker, asked = SimpleNamespace(device=torch.device("cuda"), perform=slow, has_hung=False), []
    timing, check = Step("timing", str, timing=True), Step("check", str)
    outcomes = [full.attempt(worker, *each) for each in [(timing, 465), (timing, 999), (timing, 399), (check, 399)]]
    assert [outcome.status for outcome in outcomes] == ["left out"] * 3 + ["FAILED"]
    assert asked == [65, 90, 90]
    outcomes = [full.attempt(worker, check, deadline) for deadline in (999, 465, 399)]
    assert [outcome.status for outcome in outcomes] == ["FAILED", "left out", "left out"]
    assert asked[3:] == [90, 65]


def test_kernels_are_built_at_once_and_their_tiles_are_not_kept(monkeypatch):
    together, folders = threading.Barrier(3, timeout=60), set()

    def meet(worker, step, seconds):
        folders.add(worker.variables["MHC_CACHE_DIR"])
        together.wait()
        return Outcome("FAILED" if step.work.args[0] is int else "ok", "")

    monkeypatch.setattr(Worker, "perform", meet)
    outcome = build.build([int, *[str] * 5], CPU, 3)
    assert outcome[:2] == ("ok", "for 5 of 6 ops and layers, in 3 processes")
    assert [Path(folder).exists() for folder in folders] == [False]


@pytest.mark.slow
def test_real_processes_build():
    uses = plan.first_uses(SIZES)
    swiglu = next(use for use in uses if getattr(use.args[1], "op", None) == "swiglu")
    assert build.build([swiglu, uses[-1]], CPU, 2).text == "for 2 of 2 ops and layers, in 2 processes"


@pytest.mark.slow
def test_a_step_that_raises_dies_or_hangs_loses_no_other(tmp_path, monkeypatch):
    def brief(step):
        with monkeypatch.context() as patch:
            patch.setattr(full, "HUNG", 1)
            return full.attempt(worker, step, 0)

    worker, pid = Worker(CPU), partial(os.readlink, "/proc/self")
    hang = partial(subprocess.run, ["sh", "-c", f"echo $$ > {tmp_path}/child; exec sleep 1000"])
    works = {"pid": pid, "same pid": pid, "dies": os.abort, "new pid": pid, "hangs": hang, "raises": partial(int, "x")}
    works["check"] = partial(kernels.check, SWIGLU)
    jobs = {name: partial(full.attempt, worker, Step(name, work), 0) for name, work in works.items()}
    jobs["hangs"] = partial(brief, Step("hangs", hang))
    try:
        assert not full.run(jobs, [], str(tmp_path / "r.json"))
    finally:
        worker.close()
    steps = {step["name"]: step for step in json.loads((tmp_path / "r.json").read_text())["steps"]}
    assert [name for name in works if steps[name]["status"] != "ok"] == ["dies", "hangs", "raises"]
    assert steps["pid"]["text"] == steps["same pid"]["text"] != steps["new pid"]["text"]
    assert "exit status -6" in steps["dies"]["text"]
    assert_ends(int((tmp_path / "child").read_text()))


ORPHAN = """
import functools, os, time, torch
from mhc.doctor.steps import Step, Worker
worker = Worker(torch.device("cpu"))
print(worker.perform(Step("pid", functools.partial(os.readlink, "/proc/self")), 300).text, flush=True)
worker.pipe.send(Step("hangs", functools.partial(time.sleep, 1000)))
os._exit(0)
"""


@pytest.mark.slow
def test_a_hung_worker_ends_with_a_doctor_that_is_killed():
    with subprocess.Popen([sys.executable, "-c", ORPHAN], stdout=subprocess.PIPE, text=True) as doctor:
        assert_ends(int(doctor.stdout.readline()))


def assert_ends(pid):
    for _ in range(600):
        try:
            if "(zombie)" in Path(f"/proc/{pid}/status").read_text():
                return
        except OSError:
            return
        time.sleep(0.1)
    pytest.fail(f"process {pid} lives on")

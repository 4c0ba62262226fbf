"""What train.py logs, and that the report and the study's script read it."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from mhc.diagnostics.log import read_readings
from tests.training import jobs

QUICK = {"model__layers": 1, "model__connection": "hc", "trainer__val_check_interval": 3, "data__val_fraction": 0.005}


def readings(run):
    return read_readings(run / "health.jsonl")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("health") / "run"
    jobs.job(run, health__every=3, trainer__log_every_n_steps=2, **QUICK)
    return run


def test_it_logs_the_first_step_and_every_nth_but_no_validation(unbroken):
    logged = readings(unbroken)
    assert [reading["step"] for reading in logged] == [1, 3, 6]
    for reading in logged:
        assert [layer["tokens"] for layer in (reading["connections"] | reading["experts"]).values()] == [64] * 3
    gains = [reading["summary"]["composite_gain_forward"] for reading in logged]
    assert gains[0] == 1 != gains[-1]
    assert jobs.column(unbroken, "composite_gain_forward") == pytest.approx(gains, rel=1e-5)


def test_off_writes_nothing_and_trains_the_same(unbroken, tmp_path):
    jobs.job(tmp_path / "run", health__every=0, trainer__log_every_n_steps=2, **QUICK)
    assert not (tmp_path / "run/health.jsonl").exists()
    assert jobs.column(tmp_path / "run", "overload") == []
    assert jobs.summary(tmp_path / "run")["val_loss"] == jobs.summary(unbroken)["val_loss"]


def test_a_resumed_run_with_accumulation_and_recomputation_logs_the_same(unbroken, tmp_path):
    run = tmp_path / "run"
    settings = QUICK | {"health__every": 3, "data__micro_batch_size": 4, "model__recompute": True}
    with pytest.raises(RuntimeError, match="power cut"):
        jobs.job(run, jobs.During([4], jobs.crash), **settings)  # Step 3 is read, but only step 2 is saved.
    with (run / "health.jsonl").open("a") as file:
        file.write('{"step":4,"tok')
    jobs.job(run, resume="auto", **settings)
    lines = [json.loads(line) for line in (run / "health.jsonl").read_text().splitlines()]
    for line, expected in zip(lines, readings(unbroken), strict=True):
        assert line["summary"] == pytest.approx(expected["summary"], rel=0.01, abs=1e-3)


def test_the_studys_script_gives_a_figure_and_a_table(unbroken, tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(sys, "argv", ["study.py", str(unbroken), "--figure", str(tmp_path / "gain.png")])
    runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/study.py"), run_name="__main__")
    assert f"| hc | 1 | {jobs.summary(unbroken)['val_loss']:.4f} |" in capsys.readouterr().out
    assert (tmp_path / "gain.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_sharded_experts_log_what_one_process_does(unbroken, tmp_path):
    jobs.job(tmp_path / "run", health__every=3, trainer__devices=2, parallel__experts=2, **QUICK)
    for reading, expected in zip(readings(tmp_path / "run"), readings(unbroken), strict=True):
        assert reading["summary"] == pytest.approx(expected["summary"], rel=0.01, abs=1e-3)

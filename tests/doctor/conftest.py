import json

import pytest

from mhc import cli
from mhc.backends import choice
from mhc.doctor import accuracy, full, plan, quick, speed
from tests.doctor.tiny import CPU, SIZES, InProcess


@pytest.fixture
def unchecked(monkeypatch):
    """No kernel has had its first use, and what a test does to one is forgotten after it."""
    monkeypatch.setattr(choice, "_faults", {})
    monkeypatch.setattr(choice, "_warned", set())


@pytest.fixture
def doctor(unchecked, monkeypatch, tmp_path, capsys):
    """Run the steps whose names start so. Returns the exit status, what was printed, and the report's steps."""
    every, out = plan.plan, tmp_path / "report.json"
    monkeypatch.setattr(quick, "devices", lambda: [(CPU, "a CPU")])
    monkeypatch.setattr(full, "full_sizes", lambda device: SIZES)
    monkeypatch.setattr(full, "Worker", InProcess)
    monkeypatch.setattr(accuracy, "CHUNK", 32)
    monkeypatch.setattr(speed, "bandwidth", lambda device: 1e9)
    monkeypatch.setattr(speed, "_compiled", lambda function: function)

    def run(*starts):
        monkeypatch.setattr(plan, "plan", lambda sizes: [step for step in every(sizes) if step.name.startswith(starts)])
        status = cli.main(["doctor", "--full", "--out", str(out)])
        return status, capsys.readouterr().out, json.loads(out.read_text())["steps"]

    return run

"""The counts of benchmarks/traffic.py do not grow. When one falls, lower its limit here and its figure in the docs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

LIMITS = {  # launches and GB, with a little room for other versions of torch
    "ends": (102, 73.0),
    "layer": (96, 32.4),
    "first": (85, 29.9),
    "later": (92, 28.7),
    "documents": (98, 28.8),
    "graph": (174, 33.3),
    "int8": (92, 25.8),
    "fp8": (94, 26.0),
}


@pytest.fixture(scope="module")
def counts():
    pytest.importorskip("triton")
    command = [sys.executable, "benchmarks/traffic.py", "--json"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("row", LIMITS)
def test_a_count_stays_within_its_limit(counts, row):
    """A count far below its limit has more likely missed some work."""
    assert counts.keys() == LIMITS.keys()
    launches, gigabytes = LIMITS[row]
    assert 0.7 * launches < counts[row]["launches"] <= launches
    assert 0.7 * gigabytes < counts[row]["bytes"] / 1e9 <= gigabytes
    assert counts[row]["syncs"] == 0


@pytest.mark.parametrize("quant", ["int8", "fp8"])
def test_quantised_experts_move_fewer_bytes(counts, quant):
    assert counts[quant]["bytes"] < counts["later"]["bytes"]

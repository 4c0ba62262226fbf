"""`mhc doctor`."""

import functools

import pytest

from mhc import cli
from mhc.backends import cpu, interface, portable, samples
from mhc.backends.cpu import loader
from mhc.backends.interface import Call
from mhc.doctor import quick
from tests.doctor.tiny import TINY, spoil


@pytest.fixture(autouse=True)
def _small(unchecked, monkeypatch):
    size = quick.Size
    monkeypatch.setattr(quick, "Size", lambda device, dtype, *_: size(device, dtype, 32, 32))


def test_every_op_has_a_sample():
    assert set(samples.forms()) == {*interface.OPS, *interface.MODEL_OPS}


def test_it_shows_each_op(capsys):
    assert cli.main(["doctor"]) == 0
    printed = capsys.readouterr().out
    rows = [line.split() for line in printed.split("\n\n")[1].splitlines() if line.split()[0] in cpu.OPS]
    assert {row[0] for row in rows} == set(cpu.OPS)
    assert all(name == "cpu" and float(error) < 0.03 and speed.endswith("x") for _, _, name, error, speed in rows)
    assert "npu was skipped for every op" in printed


def test_it_fails_on_a_mismatch(monkeypatch, capsys):
    write = cpu.write
    monkeypatch.setattr(cpu, "write", lambda x, y, post, res: write(x, y, post, res.mT.contiguous()))
    assert cli.main(["doctor"]) == 1
    assert "cpu was skipped for write_streams" in capsys.readouterr().out


def test_it_names_a_missing_compiler(monkeypatch, capsys):
    for name in ("compiler", "_library_or_fault"):
        monkeypatch.setattr(loader, name, functools.cache(getattr(loader, name).__wrapped__))
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert cli.main(["doctor"]) == 0
    assert "the compiler 'no-such-compiler'" in capsys.readouterr().out


def test_a_kernel_that_crashes_only_at_a_larger_size_is_reported(monkeypatch):
    spoil(monkeypatch, "swiglu", lambda out: 1 / 0)
    finding = quick.diagnose(Call("swiglu", *TINY[:4]))
    assert (finding.chosen, finding.mismatch) == ("portable", True)
    assert "ZeroDivisionError" in finding.passed_over["cpu"]


def test_rounding_that_a_kernel_shares_with_the_portable_path_is_seen(monkeypatch):
    def rough(pre, limit):
        return right(pre if pre.element_size() == 8 else pre.bfloat16().float(), limit)

    right = portable.swiglu
    for backend in (cpu, portable):
        monkeypatch.setattr(backend, "swiglu", rough)
    assert "result 0, in row" in quick.diagnose(Call("swiglu", *TINY[:4])).passed_over["cpu"]

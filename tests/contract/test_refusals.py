"""The suite's own checks: a back end cannot get through by refusing, nor a test by skipping."""

import pytest
import torch

from mhc import ops
from mhc.backends import UnavailableError, triton
from tests import conftest, skips
from tests.contract.backend import hosted


@pytest.fixture(scope="module")
def backend():
    with hosted("triton") as backend:
        yield backend


def outcome(backend, n):
    """What ends a test of Sinkhorn on n x n matrices. A skip is returned too, so that it cannot skip this test."""
    try:
        with backend.running("sinkhorn"):
            ops.sinkhorn(torch.eye(n, device=backend.device), 1)
    except (Exception, pytest.skip.Exception) as error:
        return type(error)
    return None


def test_only_a_stated_refusal_skips(backend):
    assert [outcome(backend, n) for n in (2, 17)] == [None, pytest.skip.Exception]


def test_refusing_everything_fails(backend, monkeypatch):
    monkeypatch.setattr(triton, "limit", lambda call: "it takes nothing")
    assert outcome(backend, 2) is UnavailableError


def test_dropping_an_op_fails(backend, monkeypatch):
    monkeypatch.setattr(triton, "OPS", tuple(op for op in triton.OPS if op != "sinkhorn"))
    assert outcome(backend, 2) is AssertionError


def test_taking_a_call_that_is_stated_as_refused_fails(backend, monkeypatch):
    monkeypatch.setattr(backend, "refuses", lambda call: True)
    assert outcome(backend, 2) is AssertionError


SAMPLE = f"""
import pytest
def test_stated(): pytest.skip({skips.STATED_REFUSAL!r})
def test_skip(): pytest.skip("not today")
def test_import(): pytest.importorskip("no_such_library")
@pytest.mark.skipif(True, reason="not here")
def test_mark(): pass
@pytest.mark.xfail(reason="later")
def test_xfail(): assert False
"""


def test_an_unexpected_skip_fails(tmp_path):
    (tmp_path / "test_sample.py").write_text(SAMPLE)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such_library')")
    reports = []
    hooks = {name: getattr(conftest, name) for name in ("pytest_runtest_makereport", "pytest_make_collect_report")}
    hooks |= dict.fromkeys(["pytest_runtest_logreport", "pytest_collectreport"], lambda report: reports.append(report))
    options = "--continue-on-collection-errors", "--import-mode=importlib", "--disable-plugin-autoload"
    plugin = type("Plugin", (), {name: staticmethod(hook) for name, hook in hooks.items()})
    pytest.main([str(tmp_path), f"--rootdir={tmp_path}", *options], plugins=[plugin])
    outcomes = {report.nodeid.split("::")[-1]: report.outcome for report in reports if not report.passed}
    failed = "test_module.py", "test_skip", "test_import", "test_mark", "test_xfail"
    assert outcomes == {"test_stated": "skipped", **dict.fromkeys(failed, "failed")}

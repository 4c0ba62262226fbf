"""The skips that the suite expects. Any other one fails, since a skipped test checks nothing and looks like a pass."""

import importlib.util
import os
import re
import sys

import torch

STATED_REFUSAL = "a refusal that the back end's host.py states"


def _missing(module):
    return importlib.util.find_spec(module) is None


# The start of a reason, as a regular expression, and whether this machine is one where it is expected.
EXPECTED = {
    re.escape(STATED_REFUSAL): True,
    "the vendor's kernel rounds ties away from zero": True,
    "there is no accelerator here": not torch.cuda.is_available() and _missing("torch_npu"),
    "needs a GPU": not torch.cuda.is_available(),
    "needs two GPUs": torch.cuda.device_count() < 2,
    "needs 16 GiB free": torch.cuda.is_available(),
    "this machine's chip is an": not _missing("torch_npu"),
    "the real torch_npu has registered": not _missing("torch_npu"),
    "a process has room for one such device": not _missing("torch_npu"),
    "auto has somewhere to go": torch.cuda.is_available() or sys.platform == "darwin" or not _missing("torch_npu"),
    "could not import 'tvm": _missing("tvm"),
    "liger-kernel is not installed": _missing("liger_kernel"),
    "could not import 'triton": sys.platform != "linux",
    "could not import 'resource'": os.name != "posix",
    "forks, which saves each rank its imports": sys.platform != "linux",
    "only root can give a folder away": os.name != "posix" or os.getuid() != 0,
    "this is not a git checkout": not os.path.exists(os.path.join(os.path.dirname(__file__), "..", ".git")),
}


def fail_unless_expected(report):
    """Turn the report of an unexpected skip, or of an xfail, into a failure."""
    if not report.skipped:
        return report
    reason = f"xfail {vars(report).pop('wasxfail')}" if hasattr(report, "wasxfail") else report.longrepr[2]
    reason = reason.removeprefix("Skipped: ")
    if not any(here and re.match(start, reason) for start, here in EXPECTED.items()):
        report.outcome, report.longrepr = "failed", f"an unexpected skip (see tests/skips.py): {reason}"
    return report

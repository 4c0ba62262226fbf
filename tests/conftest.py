import gc
import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from mhc import backends
from tests import skips

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# No test may reach a logging service, or let its client send reports.
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


@pytest.fixture(scope="session", autouse=True)
def _own_caches(tmp_path_factory):
    """Tests never touch the user's caches, and never get a compiled graph from an earlier run."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base  # Workers share their kernels.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MHC_CACHE_DIR", str(base / "mhc-cache"))
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(base / "inductor"))
        patch.delenv("MHC_BACKEND", raising=False)
        for name, value in OFFLINE.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(autouse=True)
def _same_start():
    torch.manual_seed(0)
    backends.clear_used()


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks all that the tests have imported.


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return skips.fail_unless_expected((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return skips.fail_unless_expected((yield))


def pytest_runtest_setup(item):
    if item.get_closest_marker("device") and not (torch.cuda.is_available() or importlib.util.find_spec("torch_npu")):
        pytest.skip("there is no accelerator here")


@pytest.fixture(params=["portable", "cpu"])
def on_cpu(request):
    """Run the test on each of the CPU's back ends, and prove that no other one ran."""
    with backends.use_backend(request.param):
        yield request.param
    assert set(backends.used().values()) == {request.param}

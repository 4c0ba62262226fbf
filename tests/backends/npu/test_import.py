"""A torch_npu that fails to import must cost the NPU back end, and nothing else."""

import os
import subprocess
import sys

import pytest

from mhc.backends import UnavailableError
from mhc.backends.npu import vendor
from tests.backends.npu import host


def install(folder, name, source):
    """A package that torch loads as it is imported, as it does torch_npu."""
    (folder / f"{name}.py").write_text(source)
    (info := folder / f"{name}-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[torch.backends]\n{name} = {name}:_autoload\n")


def test_import_mhc_survives_a_torch_npu_that_stops_import_torch(tmp_path):
    install(tmp_path, "torch_npu", "raise ImportError('libhccl.so: cannot open shared object file')")
    install(tmp_path, "sound_plugin", "def _autoload(): print('loaded')")
    switch = "TORCH_DEVICE_BACKEND_AUTOLOAD"
    script = (
        "import mhc, os, torch\n"
        f"print(os.environ.get('{switch}'), mhc.expand_streams(torch.ones(3), 2).shape)\n"
        "torch._import_device_backends()\n"  # What `import torch` ends with.
    )
    environment = {name: value for name, value in os.environ.items() if name != switch}
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *sys.path])
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines()[:2] == ["loaded", "None torch.Size([2, 3])"], done.stderr
    assert "going on without torch_npu, which failed to load: ImportError: libhccl.so" in done.stderr
    assert "Failed to load the backend extension: torch_npu" in done.stderr


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("raise ImportError('libhccl.so')", "ImportError: libhccl.so"),
        ("raise RuntimeError('Two accelerators')", "RuntimeError: Two accelerators"),
        ("import a_missing_dependency", "No module named 'a_missing_dependency'"),
    ],
)
def test_the_back_end_says_why_torch_npu_failed(tmp_path, monkeypatch, source, why):
    (tmp_path / "torch_npu.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)
    with host.fresh_process(), pytest.raises(UnavailableError, match=f"torch_npu failed to import.*{why}"):
        vendor.platform()

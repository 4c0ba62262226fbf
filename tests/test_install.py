"""The package as users get it: installed into a new environment, and run in an empty folder."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SMALL = ["model.dim=32", "model.layers=1", "trainer.max_steps=2", "data.val_fraction=0.001", "sample.tokens=4"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    """Built by way of the sdist, as for a release."""
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_installed_command_trains_on_the_fused_path(tmp_path, source):
    home, empty = tmp_path / "venv", tmp_path / "empty"
    venv.create(home, symlinks=True)
    empty.mkdir()
    # Borrow the dependencies. Their folder's own .pth files, and so an editable mhc, are not followed.
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    options = {"cwd": empty, "env": environment | {"MHC_CACHE_DIR": str(tmp_path / "cache")}}
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(home / "bin/python", "-m", "pip", "install", *flags, source(tmp_path / "dist"), **options)
    found = run(home / "bin/python", "-c", "import importlib.util as u; print(u.find_spec('mhc').origin)", **options)
    assert Path(found.strip()).is_relative_to(packages)

    printed = run(home / "bin/mhc", "train", "trainer.accelerator=cpu", *SMALL, **options)
    assert all(text in printed for text in ("Validation loss", "read_streams=cpu", "Sample"))
    [summary] = empty.glob("runs/*/summary.json")
    used = json.loads(summary.read_text())["backends"]
    assert (used["read_streams"], used["write_streams"]) == ("cpu", "cpu")

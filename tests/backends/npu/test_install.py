"""pip resolves the guide's command, without installing anything, to a torch beside which torch_npu starts.

torch_npu's metadata is its real wheel's. Both indexes are local folders of empty wheels, named as PyPI and PyTorch's
CPU index name theirs: there, a torch for Linux is a CUDA build unless its version ends in "+cpu".
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.backends.npu import wheel

ROOT = Path(__file__).parents[3]
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
RELEASES = ["2.12.0", "2.13.0", "2.13.1", "2.14.0", "2.14.1"]
MACHINES = ["x86_64", pytest.param("aarch64", marks=pytest.mark.slow)]  # That one is another download.


def publish(index, name, version, machine, requirements=(), metadata=None):
    stem, tag = f"{name.replace('-', '_')}-{version}", f"cp311-cp311-manylinux_2_28_{machine}"
    folder = index / name
    folder.mkdir(parents=True, exist_ok=True)
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *requirements]
    with zipfile.ZipFile(folder / f"{stem}-{tag}.whl", "w") as archive:
        archive.writestr(f"{stem}.dist-info/METADATA", metadata or "\n".join(lines) + "\n")
        archive.writestr(f"{stem}.dist-info/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n")
    (folder / "index.html").write_text("".join(f'<a href="{file.name}">.</a>' for file in folder.glob("*.whl")))


def resolve(folder, machine, arguments):
    """pip's outcome, and what it would install."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = [f"Requires-Dist: {line}" for line in project["dependencies"] if re.match(r"torch\b", line)]
    needs += [f"Requires-Dist: {line}; extra == 'npu'" for line in project["optional-dependencies"]["npu"]]
    default, cpu = folder / "default", folder / "cpu"
    publish(default, "mhc-moe", "1.0", machine, ["Provides-Extra: npu", *needs])
    publish(default, "torch-npu", wheel.VERSION, machine, metadata=wheel.read(wheel.METADATA, machine))
    publish(default, "torch-npu", "2.14.0", machine, ["Requires-Dist: torch==2.14.0.*"])
    for name in ("ninja", "numpy", "pyyaml"):
        publish(default, name, "99", machine)
    for release in RELEASES:
        publish(default, "torch", release, machine)
        publish(cpu, "torch", f"{release}+cpu", machine)
    local = {".[npu]": "mhc-moe[npu]", CPU_INDEX: cpu.as_uri()}
    assert {word for word in arguments if not word.startswith("--")} <= local.keys(), "pip would leave these folders"
    command = [sys.executable, "-m", "pip", "install", *(local.get(word, word) for word in arguments)]
    command += ["--dry-run", "--quiet", "--ignore-installed", "--report=-", f"--target={folder / 'unused'}"]
    command += [f"--index-url={default.as_uri()}", "--disable-pip-version-check", "--only-binary=:all:"]
    command += [f"--platform=manylinux_2_28_{machine}", "--python-version=3.11"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    done = subprocess.run(command, env=environment | {"PIP_CONFIG_FILE": os.devnull}, capture_output=True, text=True)
    chosen = [] if done.returncode else [item["metadata"] for item in json.loads(done.stdout)["install"]]
    return done, {package["name"].replace("_", "-"): package["version"] for package in chosen}


@pytest.mark.parametrize("machine", MACHINES)
def test_the_guides_command_takes_the_cpu_build_that_torch_npu_asks_for(tmp_path, machine):
    (arguments,) = re.findall(r"^pip install (.*)$", (ROOT / "docs/ascend.md").read_text(), re.MULTILINE)
    done, chosen = resolve(tmp_path, machine, shlex.split(arguments))
    assert (chosen.get("torch"), chosen.get("torch-npu")) == (f"{wheel.VERSION}+cpu", wheel.VERSION), done.stderr
    assert "ninja" in chosen  # CANN's mHC operators build their wrappers with it.


@pytest.mark.parametrize("machine", MACHINES)
def test_without_the_cpu_index_the_extra_fails_rather_than_take_a_cuda_build(tmp_path, machine):
    done, chosen = resolve(tmp_path, machine, [".[npu]"])
    assert not chosen
    assert re.search("ResolutionImpossible|No matching distribution found for torch==", done.stderr), done.stderr

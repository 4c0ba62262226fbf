"""The vendor's schemas, shape functions and metadata, from its wheel. pip downloads it once; it is never installed."""

import functools
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
from filelock import FileLock

from mhc.files import atomic_write

VERSION = "2.13.0"
SCHEMAS = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
SHAPE_FUNCTIONS = "torch_npu/op_plugin/meta/_meta_registrations.py"
METADATA = f"torch_npu-{VERSION}.dist-info/METADATA"
# Not under MHC_CACHE_DIR, which tests point at empty folders.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "mhc-tests" / "torch_npu" / VERSION


def read(member, machine="x86_64"):
    """The text of one of the three files. Without it the test fails: a skip would pass unnoticed."""
    if failure := _fetch(machine):
        pytest.fail(
            f"the Ascend tests did not run: pip could not download torch-npu {VERSION} for its schemas.\n{failure}\n"
            'Run them once with a package index in reach, or leave them out with -k "not npu".',
            pytrace=False,
        )
    return (CACHE / machine / Path(member).name).read_text(encoding="utf-8")


@functools.cache
def schemas():
    """Each custom operator's name, and its schema as `torch.library` takes it."""
    section = re.search(r"^custom:\n(.*?)^\w+:", read(SCHEMAS), re.DOTALL | re.MULTILINE)[1]
    return {schema.partition("(")[0]: schema for schema in re.findall(r"^[- ] func: (.*)$", section, re.MULTILINE)}


@functools.cache
def aten_kernels():
    """The ops of PyTorch's own that have a kernel, as "name" or "name.overload"."""
    sections = re.findall(r"^(?:supported|autograd):\n(.*?)(?=^\w+:|\Z)", read(SCHEMAS), re.DOTALL | re.MULTILINE)
    return set(re.findall(r"^(?:- |[- ] func: )(?!\w+:)([\w.]+)", "".join(sections), re.MULTILINE))


@functools.cache
def _fetch(machine):
    """Fill the cache, or return pip's complaint."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{CACHE}.lock"), tempfile.TemporaryDirectory() as downloads:
        if (CACHE / machine).exists():
            return None
        command = [sys.executable, "-m", "pip", "download", f"torch-npu=={VERSION}", "--dest", downloads]
        command += ["--quiet", "--no-deps", "--retries=2", "--disable-pip-version-check"]
        command += ["--only-binary=:all:", f"--platform=manylinux_2_28_{machine}", "--python-version=3.11"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            return done.stderr.strip() or f"pip exited with status {done.returncode}"
        with zipfile.ZipFile(next(Path(downloads).glob("*.whl"))) as wheel, atomic_write(CACHE / machine) as folder:
            folder.mkdir()
            for member in (SCHEMAS, SHAPE_FUNCTIONS, METADATA):
                (folder / Path(member).name).write_bytes(wheel.read(member))
    return None

"""The kernel cache and its key, on a kernel small enough to build many times."""

import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from mhc.backends.cpu import cache
from mhc.backends.cpu.compiler import find_compiler


@pytest.fixture
def source(tmp_path, monkeypatch):
    for name in ("CXXFLAGS", "MHC_CACHE_TAG"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MHC_CACHE_DIR", str(tmp_path / "cache"))
    path = tmp_path / "answer.cpp"
    path.write_text('extern "C" int answer() { return 42; }\n')
    return path


def key(source, *defines):
    return find_compiler().key([source], defines)


def wrap_compiler(folder, monkeypatch, script=""):
    """Point CXX at a script that runs the real compiler."""
    path = folder / "wrapper"
    path.write_text(f'#!/bin/sh\n{script}\nexec {" ".join(find_compiler().command)} "$@"\n')
    path.chmod(0o700)
    monkeypatch.setenv("CXX", str(path))


CHANGES = {
    "source": lambda source, patch: source.write_text("int other;"),
    "options": lambda source, patch: patch.setenv("CXXFLAGS", "-fno-unroll-loops"),
    "options in CXX": lambda source, patch: patch.setenv("CXX", " ".join(find_compiler().command) + " -Wl,-O1"),
    "compiler version": lambda source, patch: wrap_compiler(source.parent, patch, '[ "$1" = --version ] && echo cc 99'),
    "cpu features": lambda source, patch: wrap_compiler(source.parent, patch, 'set -- "$@" -D__ANOTHER_EXTENSION__'),
    "platform": lambda source, patch: patch.setattr("platform.machine", lambda: "riscv64"),
    "tag": lambda source, patch: patch.setenv("MHC_CACHE_TAG", "again"),
}
NO_CHANGES = {
    "compiler path": lambda source, patch: wrap_compiler(source.parent, patch),
    "cache path": lambda source, patch: patch.setenv("MHC_CACHE_DIR", str(source.parent / "elsewhere")),
    "dump flags": lambda source, patch: patch.setenv("CXXFLAGS", "-fdump-tree-all -save-temps -fopt-info-vec"),
    "debug output": lambda source, patch: patch.setenv("CXXFLAGS", "-v -g3 -Wall -ftime-report"),
    "threads": lambda source, patch: (
        patch.setenv("OMP_NUM_THREADS", "7"),
        patch.setattr(torch, "get_num_threads", lambda: 7),
    ),
    "device ordinal": lambda source, patch: (
        patch.setenv("LOCAL_RANK", "3"),
        patch.setenv("CUDA_VISIBLE_DEVICES", "3"),
    ),
}


@pytest.mark.parametrize("what", [*CHANGES, *NO_CHANGES])
def test_what_changes_the_key(source, monkeypatch, what):
    before = key(source)
    (CHANGES | NO_CHANGES)[what](source, monkeypatch)
    assert (key(source) != before) == (what in CHANGES)


def test_the_key_has_the_defines_but_not_the_install_path(source, tmp_path_factory):
    moved = Path(shutil.copy(source, tmp_path_factory.mktemp("moved")))
    assert key(source) == key(moved) != key(source, "-DSTREAMS=3")
    assert len(bytes.fromhex(key(source))) == 32


class Loader:
    def __init__(self, source):
        self.source, self.compiler, self.builds = source, find_compiler(), 0

    def build(self, library):
        self.builds += 1
        self.compiler.build(self.source, [], library)

    def __call__(self, *_):
        """The file of a library that works."""
        library = cache.cached_library("key", self.build)
        assert library.answer() == 42
        return Path(library._name)


def test_builds_once_and_privately_whatever_the_umask(source):
    load, umask = Loader(source), os.umask(0)
    try:
        first = load()
    finally:
        os.umask(umask)
    assert (load(), load.builds) == (first, 1)
    assert list(cache.kernel_folder().iterdir()) == [first]
    assert {stat.S_IMODE(path.stat().st_mode) for path in (first, *first.parents[:2])} == {0o700}


def test_builds_at_once_all_work(source):
    load = Loader(source)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(load, range(4))) == set(cache.kernel_folder().iterdir())
    assert load.builds > 1


@pytest.mark.parametrize("kept", [0, 3000])
def test_a_truncated_entry_is_built_again(source, kept):
    load = Loader(source)
    entry = load()
    content = entry.read_bytes()
    entry.unlink()  # This process has the file mapped.
    entry.write_bytes(content[:kept])
    entry.chmod(0o700)
    assert (load().read_bytes(), load.builds) == (content, 2)


def test_a_read_only_cache_serves_what_it_has_and_builds_the_rest_elsewhere(source, monkeypatch):
    load, mkdir = Loader(source), os.mkdir
    entry = load()

    def refuse(path, *args, **kwargs):  # Permission bits would not stop root.
        if Path(path).is_relative_to(entry.parents[1]):
            raise OSError(30, "Read-only file system")
        mkdir(path, *args, **kwargs)

    monkeypatch.setattr(os, "mkdir", refuse)
    assert (load(), load.builds) == (entry, 1)
    entry.unlink()
    assert not load().is_relative_to(entry.parents[1])


@pytest.mark.parametrize(
    ("level", "mode", "trusted"),
    [(0, 0o777, False), (0, 0o770, False), (0, 0o1777, False), (1, 0o777, False), (1, 0o1777, True), (1, 0o755, True)],
)
def test_nothing_is_loaded_from_where_others_can_write(source, level, mode, trusted):
    load = Loader(source)
    entry = load()
    entry.parents[level].chmod(mode)
    assert (load().parent == entry.parent) == trusted


def test_an_entry_that_others_can_write_is_replaced(source):
    load = Loader(source)
    load().chmod(0o666)
    assert (stat.S_IMODE(load().stat().st_mode), load.builds) == (0o700, 2)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a folder away")
def test_another_users_folder_is_not_trusted(source):
    load = Loader(source)
    entry = load()
    os.chown(entry.parent, 12345, -1)
    assert load().parent != entry.parent

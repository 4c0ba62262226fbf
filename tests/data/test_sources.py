import argparse
import os
import warnings
from pathlib import Path

import pytest

from mhc import cli
from mhc.errors import UsageError, plain_warnings


def test_a_folder_is_read_in_order_without_hidden_files_or_litter(write, read, tmp_path):
    for name in ["b.txt", "a/z.txt", "c.md", "a.txt"]:
        write(name, name)
    for name in [".DS_Store", ".git/x.txt", "a/._z.txt", "Thumbs.db", "__MACOSX/b.txt", "~$b.txt"]:
        write(name, b"\0\1\2")
    write("b.txt:Zone.Identifier", "[ZoneTransfer]")
    assert read(tmp_path) == read(tmp_path / "**") == ["a/z.txt", "a.txt", "b.txt", "c.md"]
    assert read(tmp_path / "*.txt") == ["a.txt", "b.txt"]
    assert read(tmp_path / "**/z.*") == ["a/z.txt"]


def test_names_with_spaces_and_brackets_are_taken_literally(write, read, tmp_path):
    path = write("my data [v2]/part [1] (copy).txt", "meant")
    write("my data v/part 1 (copy).txt", "what the glob would match")
    assert read(path) == read(path.parent) == read(path.parent / "*.txt") == ["meant"]


def test_relative_home_and_hidden_paths_may_be_named(write, read, tmp_path, monkeypatch):
    write("2024/a.txt", "a")
    write(".hidden/b.txt", "b")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert read(2024) == read("*/a.txt") == read("~/2024/*") == ["a"]
    assert read(".hidden") == ["b"]


def test_links_are_followed_but_not_around_a_loop(write, read, tmp_path):
    folder = write("corpus/a.txt", "a").parent
    (folder / "b.txt").symlink_to(write("blob", "b"))
    (folder / "loop").symlink_to(folder)
    assert read(folder) == ["a", "b"]
    (folder / "broken").symlink_to(tmp_path / "gone")
    with pytest.raises(UsageError, match="broken link"):
        read(folder)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing.txt", "missing.txt does not exist"),
        ("*.jsonl", "does not exist"),
        ("", "path is empty"),
        ([], "path is empty"),
        ("folder", "has no files"),
        ("empty.txt", "gives no tokens"),
        ("pipe", "save it to a file first"),
    ],
)
def test_a_missing_or_empty_corpus_is_refused(write, read, tmp_path, monkeypatch, path, message):
    write("folder/.hidden", "text")
    write("empty.txt", "\ufeff")
    os.mkfifo(tmp_path / "pipe")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        read(path)


@pytest.mark.filterwarnings("error")
def test_the_default_corpus_is_the_standard_library(read):
    documents = read(None)
    assert len(documents) > 100
    assert Path(argparse.__file__).read_text(encoding="utf-8") in documents


def test_a_command_prints_a_warning_as_one_line(write, capsys):
    path = str(write("a.txt", "text"))
    with warnings.catch_warnings(action="always"):  # pytest would record it; this prints it as Python does.
        warnings.showwarning = lambda *args: print(warnings.formatwarning(*args[:4]), end="")
        assert cli.main(["prepare", path, path]) == 0
    warning, result = capsys.readouterr().out.splitlines()
    assert warning.startswith(f"warning: {path} is also in the corpus, so the repeat is left out")
    assert result.startswith('{"documents": 1')


def test_a_library_s_warning_is_one_line_with_its_place():
    with plain_warnings():
        assert warnings.formatwarning("one\ntwo", UserWarning, "theirs.py", 3) == "warning: one two (theirs.py:3)\n"

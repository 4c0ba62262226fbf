import gzip
import os

import numpy as np
import pytest

from mhc.errors import UsageError

TEXT = "Café, line one\nline two\n"


@pytest.fixture
def routes(write, tmp_path, monkeypatch):
    """Names that all lead to the text of corpus/v.txt."""
    monkeypatch.chdir(tmp_path)
    write("corpus/a.txt", "other")
    os.link(write("corpus/v.txt", TEXT), "hard.txt")
    os.symlink("corpus/v.txt", "link.txt")
    write("copy.txt", TEXT)
    write("packed.txt.gz", gzip.compress(TEXT.encode()))
    write("windows.txt", TEXT.replace("\n", "\r\n").encode("utf-16"))
    write("record.jsonl", '{"id": 1, "text": "Caf\\u00e9, line one\\nline two\\n"}')


every_route = pytest.mark.parametrize(
    "name",
    [
        *("corpus/v.txt", "corpus/../corpus/v*", "hard.txt", "link.txt"),
        *("copy.txt", "packed.txt.gz", "windows.txt", "record.jsonl"),
    ],
)


@every_route
def test_a_text_is_read_once_where_it_first_comes(routes, read, name):
    with pytest.warns(UserWarning, match="the repeat is left out"):
        assert read(["corpus/v.txt", "corpus/a.txt", name]) == [TEXT, "other"]


@every_route
def test_a_validation_text_is_left_out_and_refused_if_nothing_remains(routes, read, name):
    with pytest.warns(UserWarning, match=r"v\.txt is .* in data\.val_path, so the repeat is left out"):
        assert read("corpus", exclude=name) == ["other"]
    with pytest.raises(UsageError, match=r"v\.txt is .* in data\.val_path, which leaves the corpus nothing"):
        read("corpus/v.txt", exclude=name)


@pytest.mark.filterwarnings("error")
def test_files_that_differ_only_at_their_ends_or_are_empty_are_no_repeats(write, read, tmp_path):
    texts = ["x" * 200_000 + "a", "", "x" * 200_000 + "b", "", "x" * 200_000]
    for number, text in enumerate(texts):
        write(f"{number}.txt", text)
    assert read(tmp_path) == [text for text in texts if text]


def test_a_file_that_is_edited_into_a_copy_is_seen(write, read, tmp_path):
    write("a.txt", "one")
    write("b.txt", "two")
    assert read(tmp_path) == ["one", "two"]
    write("b.txt", "one")
    with pytest.warns(UserWarning, match=r"b\.txt is the same text as .*a\.txt"):
        assert read(tmp_path) == ["one"]


def test_token_files_are_compared_by_their_ids(write, prepare, tmp_path):
    ids = np.array([1, 2, 3], "<u2")
    write("a.bin", ids.tobytes())
    write("a.bin.gz", gzip.compress(ids.tobytes()))
    write("b.bin", np.array([20240801, 7, 3] + [0] * 253 + [1, 2, 3], "<u4").tobytes())
    with pytest.warns(UserWarning, match="as are 1 more files"):
        assert prepare(tmp_path).tokens.tolist() == [1, 2, 3]

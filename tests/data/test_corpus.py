import errno
import gzip
import hashlib
import json
import multiprocessing
import os
import signal
import struct
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from mhc import data
from mhc.data.cache import cached
from mhc.errors import UsageError

# Forking spares each process the import of torch.
FORK = multiprocessing.get_context("fork")
forks = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")


def entries(cache):
    return sorted(path for path in cache.iterdir() if path.suffix != ".lock")


def test_documents_are_joined_by_the_end_token(write, prepare, tmp_path):
    write("a.jsonl", '{"text": ""}\n{"text": "hé"}\n{"text": ""}\n{"text": "x"}\n')
    write("b.txt", "")
    write("c.txt", "y")
    with pytest.warns(UserWarning, match=r"plain text, such as .*c\.txt, beside its records"):
        corpus = prepare(tmp_path)
    ids = [104, 0xC3, 0xA9, 256, 120, 256, 121]
    assert (corpus.tokens.tolist(), corpus.documents) == (ids, 3)
    assert corpus.sha256 == hashlib.sha256(struct.pack("<7I", *ids)).hexdigest()
    assert isinstance(corpus.tokens, np.memmap)
    assert corpus.tokens.dtype == np.uint16
    assert not corpus.tokens.flags.writeable


def test_the_same_content_is_tokenised_once_wherever_it_lies(write, prepare, monkeypatch):
    first = prepare(write("a.txt", "some text"))
    monkeypatch.delattr("mhc.data.corpus.tokenize")
    again = prepare(write("elsewhere/b.txt", "some text"))
    assert (again.sha256, again.documents, again.tokens.tolist()) == (first.sha256, 1, list(b"some text"))


def bytes_read():
    """By this process so far. A map does not count."""
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.parametrize("names", [["a.txt"], ["a.bin"], ["a.bin", "b.bin"]])
def test_a_cached_start_reads_neither_the_corpus_nor_its_tokens(write, prepare, names):
    content = b"a\0b\0" * 10**5 if names[0].endswith("bin") else b"ab" * 2 * 10**5
    paths = [write(name, content * copies) for copies, name in enumerate(names, 1)]
    start = bytes_read()
    first = prepare(paths)
    middle = bytes_read()
    again = prepare(paths)
    assert bytes_read() - middle < 40_000 < 400_000 <= middle - start
    assert (again.sha256, again.tokens[-2:].tolist()) == (first.sha256, [97, 98])


def test_a_warning_is_given_at_every_start(write, prepare):
    path = [write("README.md", "About"), write("a.jsonl", '{"text": "a record"}')]
    for _ in range(2):
        with pytest.warns(UserWarning, match="beside its records"):
            prepare(path)


def test_a_cache_that_can_keep_no_memos_still_serves(write, read, cache):
    (cache.parent / "memos").touch()
    assert read(write("a.txt", "one")) == read(write("b.txt", "one")) == ["one"]


def test_an_entry_is_not_used_for_a_file_that_is_now_refused(write, read, cache):
    """mhc 0.1 took an error page for a document, and stored it under this same key."""
    read(write("page.txt", "<html>404</html>"))
    with pytest.raises(UsageError, match="not what its name says"):
        read(write("1.txt.gz", "<html>404</html>"))


def test_the_key_is_content_not_size_and_date(write, read):
    path = write("a.txt", "one")
    before = path.stat()
    assert read(path) == ["one"]
    os.utime(write("a.txt", "two"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read(path) == ["two"]


def test_the_key_holds_the_options_and_the_tokenizer(write, prepare, tokenizer_files):
    path = write("a.jsonl", b'{"text": "the caf\xe9", "other": "wait"}')
    tokenizer = write("tokenizer.json", tokenizer_files["gpt2"].read_bytes())
    hashes = {
        prepare(path, encoding="cp1252").sha256,
        prepare(path, encoding="cp1251").sha256,
        prepare(path, encoding="cp1252", text_field="other").sha256,
        prepare(path, tokenizer, encoding="cp1252").sha256,
    }
    tokenizer.write_bytes(tokenizer_files["llama"].read_bytes())
    assert len(hashes | {prepare(path, tokenizer, encoding="cp1252").sha256}) == 5


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-2], lambda b: b[:-1] + b"\1", lambda b: b[:16] + b"\7" + b[17:]],
    ids=["emptied", "cut", "id", "header"],
)
def test_a_damaged_entry_is_built_again(write, prepare, cache, damage):
    path = write("a.txt", "some text")
    prepare(path)
    (entry,) = entries(cache)
    entry.write_bytes(damage(entry.read_bytes()))
    corpus = prepare(path)
    assert (corpus.tokens.tolist(), corpus.documents) == (list(b"some text"), 1)


def test_a_failure_part_way_leaves_no_entry(cache):
    def blocks():
        yield np.arange(9), 1
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(UsageError, match=r"No space left.*MHC_CACHE_DIR"):
        cached("key", 10, blocks)
    assert entries(cache) == []


def test_a_file_that_changes_while_it_is_read_is_not_cached(write, prepare, cache, monkeypatch):
    path, tokenize = write("a.txt", "old"), data.corpus.tokenize

    def change_then_tokenize(*arguments):
        path.write_text("newer")
        return tokenize(*arguments)

    monkeypatch.setattr("mhc.data.corpus.tokenize", change_then_tokenize)
    with pytest.raises(UsageError, match="changed while it was being read"):
        prepare(path)
    assert entries(cache) == []


def exit_codes(*targets):
    processes = [FORK.Process(target=target, daemon=True) for target in targets]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


@forks
def test_a_killed_build_leaves_nothing_that_is_used_or_kept(cache):
    def killed():
        yield np.zeros(100_000, np.uint16), 1
        os.kill(os.getpid(), signal.SIGKILL)

    assert exit_codes(lambda: cached("key", 10, killed)) == [-signal.SIGKILL]
    assert [entry.suffix for entry in entries(cache)] == [".partial"]
    assert cached("key", 10, lambda: [(np.arange(3), 1)]).tokens.tolist() == [0, 1, 2]
    assert [entry.suffix for entry in entries(cache)] == [".tokens"]


@forks
def test_ranks_that_start_together_build_once(tmp_path):
    together = FORK.Barrier(3)

    def blocks():
        (tmp_path / f"built by {os.getpid()}").touch()
        time.sleep(0.2)
        yield np.arange(3), 1

    def rank():
        together.wait(60)
        assert cached("key", 10, blocks).tokens.tolist() == [0, 1, 2]

    assert exit_codes(rank, rank, rank) == [0, 0, 0]
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("name", ["one line.txt", "records.jsonl.gz", "rows.csv"])
def test_memory_does_not_grow_with_the_corpus(write, prepare, name):
    def peak(megabytes):
        if name.endswith(".txt"):
            path = write(name, "word " * 200_000 * megabytes)
        elif name.endswith(".csv"):
            path = write(name, "id,text\n" + f"1,{'word ' * 2000}\n" * 100 * megabytes)
        else:
            record = json.dumps({"text": "word " * 2000}).encode()
            path = write(name, gzip.compress(record * 100 * megabytes, 1))
        tracemalloc.start()
        try:
            assert len(prepare(path).tokens) >= megabytes * 10**6
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(20) < peak(5) + 3 * 2**20


def test_progress_goes_to_standard_error(write, capsys):
    tokenizer = data.load_tokenizer("bytes")
    data.prepare(write("a.txt", "quiet"), tokenizer, progress=False)
    assert capsys.readouterr() == ("", "")
    data.prepare(write("a.txt", "shown"), tokenizer)
    out, err = capsys.readouterr()
    assert out == ""
    assert "Tokenising" in err


@pytest.mark.filterwarnings("ignore:.*unknown token")
def test_each_document_opens_with_the_start_token_that_the_tokenizer_adds(write, prepare, tokenizer_files):
    tokenizer = data.load_tokenizer(tokenizer_files["llama"])
    one, two = tokenizer.encode("mix"), tokenizer.encode("wait")
    expected = [1, *one, 2, 1, *two]
    assert (
        prepare([write("a.txt", "mix"), write("b.txt", "wait")], tokenizer_files["llama"]).tokens.tolist() == expected
    )
    spelt = write("c.txt", "<s>mix</s><s>wait")
    assert data.prepare(spelt, tokenizer.reading("parse")).tokens.tolist() == expected
    assert 2 not in data.prepare(spelt, tokenizer.reading("text")).tokens.tolist()
    with pytest.raises(UsageError, match=r"c\.txt: .*data\.special_tokens"):
        data.prepare(spelt, tokenizer)

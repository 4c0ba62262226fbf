import gzip
import os

import numpy as np
import pytest
from torch.testing import assert_close

from mhc import data
from mhc.data.batches import Documents, make_batch
from mhc.errors import UsageError
from tests.data.megatron import write_megatron

IDS = [35615, 0, 50256, 11, 13]  # The first spells gzip's signature.


def bare(ids, dtype="<u2"):
    return np.array(ids, dtype).tobytes()


def llmc(ids, magic=20240520, version=1, dtype="<u2"):
    return bare([magic, version, len(ids)] + [0] * 253, "<i4") + bare(ids, dtype)


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.bin", bare(IDS)), ("a.BIN", llmc(IDS)), ("a.bin.gz", gzip.compress(llmc(IDS)))],
    ids=["nanoGPT", "llm.c", "gzip"],
)
def test_ids_come_through_unchanged(write, prepare, name, content):
    assert prepare(write(name, content), vocab_size=50257).tokens.tolist() == IDS


def test_wide_ids_over_several_blocks(write, prepare):
    ids = np.arange(300_000) % 128_256
    corpus = prepare(write("a.bin", llmc(ids, 20240801, 7, "<u4")), vocab_size=128_256)
    np.testing.assert_array_equal(corpus.tokens, ids)


def test_shards_are_joined_with_nothing_between(write, prepare, tmp_path):
    write("0.bin", llmc([1, 2]))
    write("1.bin", llmc([3]))
    assert prepare(tmp_path).tokens.tolist() == [1, 2, 3]
    write("input.txt", "text")
    with pytest.raises(UsageError, match=r"mixes token files .*\*\.bin"):
        prepare(tmp_path)


def test_token_files_are_read_where_they_lie_and_hash_as_a_copy_does(write, prepare, cache):
    path = write("a.bin", llmc(IDS))
    corpus = prepare(path, vocab_size=50257)
    assert not cache.exists()
    assert corpus.sha256 == prepare(write("a.bin.gz", gzip.compress(bare(IDS))), vocab_size=50257).sha256
    assert prepare(write("a.bin", llmc([7])), vocab_size=50257).tokens.tolist() == [7]


def test_many_shards_act_as_one_array_with_no_file_open(write, prepare, cache, tmp_path):
    ids = np.random.default_rng(0).integers(0, 257, 1000)
    for index, part in enumerate(np.split(ids, [0, 1, 1, *range(5, 1000, 7)])):
        write(f"{index:03}.bin", [bare(part), llmc(part), llmc(part, 20240801, 7, "<u4")][index % 3])
    before = len(os.listdir("/dev/fd"))
    tokens = prepare(tmp_path).tokens
    for index in [slice(None), slice(3, 40), slice(-9, None), slice(5, 5), slice(1, 50, 3), 0, 12, -1, [4, 999]]:
        np.testing.assert_array_equal(tokens[index], ids[index])
    assert (tokens[10:][:-20].shape, tokens.max(), (tokens == 7).sum()) == ((970,), ids.max(), (ids == 7).sum())
    assert len(os.listdir("/dev/fd")) == before
    assert not cache.exists()

    def batches(source):
        train, val = data.split(source, 0.1, 16)
        drawn = data.training_batch(train, seed=1, step=7, batch_size=9, seq_len=16)
        return *drawn, *data.validation_batch(val, range(8), 16)

    assert_close(batches(tokens), batches(ids))


def test_an_id_beyond_the_vocabulary_is_refused_even_once_cached(write, prepare):
    path = write("a.bin", bare([5, 256, 257]))
    prepare(path, vocab_size=258)
    with pytest.raises(UsageError, match="token id 257 at position 2 is beyond the vocabulary of 257"):
        prepare(path)


BAD = {
    "ends inside a uint16": bare(IDS)[:-1],
    "promises 5 tokens, and it holds 4": llmc(IDS)[:-2],
    "promises 5 tokens, and it holds 6": llmc(IDS) + bare([1]),
    "cut off inside its llm.c header": llmc(IDS)[:500],
    "header of version 3": llmc(IDS, version=3),
    "32- or 64-bit ids": bare(IDS * 20, "<i4"),
    "is empty": b"",
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_token_file_names_the_cause(write, prepare, message):
    with pytest.raises(UsageError, match=rf"a\.bin.*{message}"):
        prepare(write("a.bin", BAD[message]), vocab_size=2**16)


@pytest.mark.parametrize("dtype", ["u1", "<u2", "<i4", "<i8"])
@pytest.mark.parametrize("name", ["web_text_document.bin", "web_text_document.idx", "web_text_document", ".", "web*"])
def test_megatron_s_files_are_read_by_their_index(prepare, tmp_path, dtype, name):
    write_megatron(tmp_path / "web_text_document", [[[1, 2], [3]], [[4, 5, 6]], [[7]]], dtype)
    corpus = prepare(tmp_path / name)
    assert (corpus.tokens.tolist(), corpus.documents) == ([1, 2, 3, 4, 5, 6, 7], 3)
    assert corpus.tokens.indexed_documents() == [0, 3, 6]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("a.bin", lambda content: content[:-4], "index promises 3 tokens, and it holds 2"),
        ("a.bin", lambda content: content[:-4] + bare([-1], "<i4"), "token id -1 at position 2"),
        ("a.idx", lambda content: content[:-8], r"a\.idx is cut off"),
        ("a.idx", lambda content: b"TNTIDX\0\0" + content[8:], r"a\.idx is not Megatron's index"),
    ],
)
def test_a_token_file_must_agree_with_its_index(write, prepare, tmp_path, name, damage, message):
    write_megatron(tmp_path / "a", [[[1, 2]], [[3]]])
    prepare(tmp_path)
    write(name, damage((tmp_path / name).read_bytes()))
    with pytest.raises(UsageError, match=message):
        prepare(tmp_path)


START, END = 200, 256


@pytest.mark.parametrize(
    ("documents", "indexed", "expected"),
    [
        ([[1, 2, END], [3, END], [4, 5]], False, [0, 1, 1, 2, 2]),
        ([[1, 2, END], [3, END], [4, 5]], True, [0, 1, 1, 2, 2]),
        ([[START, 1, 2], [START, 3], [START, 4]], False, [0, 0, 1, 1, 2]),
        ([[START, 1, END], [START, 3, END], [START]], False, [0, 1, 1, 1, 2]),
        ([[1, 2, 3], [4], [5, 6, 7]], True, [0, 0, 1, 2, 2]),
    ],
    ids=["end", "end and index", "start", "both", "index alone"],
)
def test_documents_are_found_across_files(write, prepare, tmp_path, documents, indexed, expected):
    for name, part in {"a": documents[:1], "b": documents[1:]}.items():
        write_megatron(tmp_path / name, [[ids] for ids in part], "<u2")
        if not indexed:
            (tmp_path / f"{name}.idx").unlink()
    batch = make_batch([prepare(tmp_path).tokens[1:]], 5, Documents(END, START))
    assert batch.document_ids.tolist() == [expected]


@pytest.mark.parametrize("content", [bare([9] * 5000), bare([1] * 10), None], ids=["rewritten", "cut", "deleted"])
def test_a_token_file_that_changes_in_use_is_named(write, prepare, content):
    path = write("a.bin", bare([1] * 5000))
    tokens, before = prepare(path).tokens, path.stat()
    path.touch()
    path.chmod(0o600)
    assert tokens[4000:4002].tolist() == [1, 1]
    os.utime(write("a.bin", content or b""), ns=(before.st_atime_ns, before.st_mtime_ns))
    if content is None:
        path.unlink()
    with pytest.raises(UsageError, match=r"token file .*a\.bin"):
        data.validation_batch(tokens, [1000], 4)

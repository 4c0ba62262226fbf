import gzip
import io
import os

import numpy as np
import pytest
from torch.testing import assert_close

from mhc import data
from mhc.errors import UsageError

IDS = [35615, 0, 50256, 11, 13]  # The first spells gzip's signature.


def bare(ids, dtype="<u2"):
    return np.array(ids, dtype).tobytes()


def llmc(ids, magic=20240520, version=1, dtype="<u2"):
    return bare([magic, version, len(ids)] + [0] * 253, "<i4") + bare(ids, dtype)


def npy(ids):
    np.save(buffer := io.BytesIO(), np.array(ids, "<u2"))
    return buffer.getvalue()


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


def test_token_files_are_mapped_where_they_lie_and_hash_as_a_copy_does(write, prepare, cache):
    path = write("a.bin", llmc(IDS))
    corpus = prepare(path, vocab_size=50257)
    assert path.samefile(corpus.tokens.filename)
    assert not cache.exists()
    assert corpus.sha256 == prepare(write("a.bin.gz", gzip.compress(bare(IDS))), vocab_size=50257).sha256
    assert prepare(write("a.bin", llmc([7])), vocab_size=50257).tokens.tolist() == [7]


def test_many_shards_act_as_one_array_with_few_files_open(write, prepare, cache, tmp_path):
    ids = np.random.default_rng(0).integers(0, 257, 1000)
    for index, part in enumerate(np.split(ids, [0, 1, 1, *range(5, 1000, 7)])):
        write(f"{index:03}.bin", [bare(part), llmc(part), llmc(part, 20240801, 7, "<u4")][index % 3])
    before = len(os.listdir("/dev/fd"))
    tokens = prepare(tmp_path).tokens
    for index in [slice(None), slice(3, 40), slice(-9, None), slice(5, 5), slice(1, 50, 3), 0, 12, -1, [4, 999]]:
        np.testing.assert_array_equal(tokens[index], ids[index])
    assert (tokens[10:][:-20].shape, tokens.max(), (tokens == 7).sum()) == ((970,), ids.max(), (ids == 7).sum())
    assert len(os.listdir("/dev/fd")) - before <= 64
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
    "magic 20240326 and version 3": llmc(IDS, 20240326, 3),
    "32- or 64-bit ids": bare(IDS * 20, "<i4"),
    "a NumPy file": npy(IDS),
    "holds text": b"These are words, not ids.\n" * 10,
    "is empty": b"",
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_token_file_names_the_cause(write, prepare, message):
    with pytest.raises(UsageError, match=rf"a\.bin.*{message}"):
        prepare(write("a.bin", BAD[message]), vocab_size=2**16)

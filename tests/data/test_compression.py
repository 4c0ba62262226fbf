import bz2
import gzip
import lzma
import random

import pytest
import zstandard

from mhc.data.compression import BLOCK_BYTES, read_blocks
from mhc.errors import UsageError

COMPRESSORS = {
    "gz": gzip.compress,
    "zst": zstandard.ZstdCompressor(write_checksum=True).compress,
    "bz2": bz2.compress,
    "xz": lambda content: lzma.compress(content, preset=0),
}
TEXT = random.Random(0).randbytes(600).hex(" ", 3)

every_format = pytest.mark.parametrize(("suffix", "compress"), COMPRESSORS.items(), ids=list(COMPRESSORS))


@every_format
def test_every_format_is_unpacked(write, read, suffix, compress):
    assert read(write(f"a.jsonl.{suffix}", compress(b'{"text": "a"}\n{"text": "b"}\n'))) == ["a", "b"]
    assert read(write("misnamed.txt", compress(TEXT.encode()))) == [TEXT]


def test_zstd_may_begin_with_a_skippable_frame_and_have_a_long_window(write, read):
    packer = zstandard.ZstdCompressor(compression_params=zstandard.ZstdCompressionParameters(window_log=31))
    stream = packer.compressobj()
    content = b"\x50\x2a\x4d\x18\4\0\0\0size" + stream.compress(b"text") + stream.flush()
    assert read(write("a.zst", content)) == ["text"]


@pytest.mark.parametrize("name", ["1.txt.gz", "1.jsonl.zst", "1.bin.xz", "1.parquet.BZ2", "1.csv.gzip"])
@pytest.mark.parametrize("content", ["<!DOCTYPE html>\n<h1>404</h1>", '{"text": "rate limit"}', "Not Found", ""])
def test_a_failed_download_is_not_an_archive(write, read, name, content):
    with pytest.raises(UsageError, match=f"{name} is .*not what its name says"):
        read(write(name, content))


@pytest.mark.parametrize("name", ["a.txt", "a.parquet", "a.jsonl.zst", "a.csv", "a.bin", "a"])
def test_a_git_lfs_pointer_is_named_whatever_it_stands_for(write, read, name):
    with pytest.raises(UsageError, match=f"{name} is a Git LFS pointer"):
        read(write(name, "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"))


@every_format
def test_joined_archives_are_read_to_the_end(write, read, suffix, compress):
    content = compress(b"one ") + compress(TEXT.encode()) + compress(b" three")
    assert read(write(f"a.txt.{suffix}", content)) == [f"one {TEXT} three"]


@every_format
def test_an_archive_cut_anywhere_is_refused(write, read, suffix, compress):
    first, second = compress(TEXT.encode()), compress(b"more")
    for length in [12, len(first) // 2, len(first) - 1, len(first) + 3, len(first + second) - 1]:
        with pytest.raises(UsageError, match=rf"a\.txt\.{suffix} is .*cut off"):
            read(write(f"a.txt.{suffix}", (first + second)[:length]))


@every_format
@pytest.mark.parametrize("place", [0, 200])
def test_damage_in_a_later_frame_is_not_taken_for_the_end(write, read, suffix, compress, place):
    damaged = bytearray(compress(TEXT.encode()))
    damaged[place] ^= 0x55
    with pytest.raises(UsageError, match="is damaged"):
        read(write(f"a.txt.{suffix}", compress(b"whole") + damaged))


def test_large_content_comes_in_full_blocks(write):
    path = write("a.zst", zstandard.compress(b"a" * (3 * BLOCK_BYTES + 5)))
    assert [len(block) for block in read_blocks(path)] == [BLOCK_BYTES] * 3 + [5]

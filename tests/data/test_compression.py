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
def test_compression_is_told_by_content(write, read, suffix, compress):
    assert read(write(f"a.jsonl.{suffix}", compress(b'{"text": "a"}\n{"text": "b"}\n'))) == ["a", "b"]
    assert read(write("misnamed.txt", compress(TEXT.encode()))) == [TEXT]
    assert read(write(f"unpacked.txt.{suffix}", TEXT)) == [TEXT]


@every_format
def test_joined_and_padded_archives_are_read_to_the_end(write, read, suffix, compress):
    content = compress(b"one ") + compress(TEXT.encode()) + bytes(600) + compress(b" three") + bytes(4)
    assert read(write(f"a.txt.{suffix}", content)) == [f"one {TEXT} three"]


@every_format
def test_an_archive_cut_anywhere_is_refused(write, read, suffix, compress):
    first, second = compress(TEXT.encode()), compress(b"more")
    for length in [0, 1, 12, len(first) // 2, len(first) - 1, len(first) + 3, len(first + second) - 1]:
        with pytest.raises(UsageError, match=rf"a\.txt\.{suffix} is cut off"):
            read(write(f"a.txt.{suffix}", (first + second)[:length]))


@every_format
@pytest.mark.parametrize("place", [0, 200])
def test_damage_in_a_later_frame_is_not_taken_for_the_end(write, read, suffix, compress, place):
    damaged = bytearray(compress(TEXT.encode()))
    damaged[place] ^= 0x55
    with pytest.raises(UsageError, match="is a damaged"):
        read(write(f"a.txt.{suffix}", compress(b"whole") + damaged))


def test_large_content_comes_in_full_blocks(write):
    path = write("a.zst", zstandard.compress(b"a" * (3 * BLOCK_BYTES + 5)))
    assert [len(block) for block in read_blocks(path)] == [BLOCK_BYTES] * 3 + [5]

import hashlib
import json
import struct

import pytest
import torch

from mhc.errors import UsageError
from mhc.formats.tensor_cache import read_tensor_cache, write_tensor_cache
from tests.formats.samples import assert_identical, assorted

# 1.0 and -2.0 as bf16, then the int64 257.
SHARD = struct.pack("<2Hq", 0x3F80, 0xC000, 257)


def by_hand(folder, index="tensor-cache.json", shard=(), record=()):
    records = [
        {"name": "w", "shape": [2], "dtype": "float32", "format": "f32-to-bf16", "nbytes": 4, "byteOffset": 0},
        {"name": "n", "shape": [], "dtype": "int64", "format": "f32-to-bf16", "nbytes": 8, "byteOffset": 4},
    ]
    records[1].update(record)
    entry = {"dataPath": "a.bin", "format": "raw-shard", "nbytes": 12, "md5sum": hashlib.md5(SHARD).hexdigest()}
    entry = {key: value for key, value in (entry | {"records": records} | dict(shard)).items() if value is not None}
    folder.mkdir(exist_ok=True)
    (folder / "a.bin").write_bytes(SHARD)
    (folder / index).write_text(json.dumps({"metadata": {}, "records": [entry]}))
    return folder


@pytest.mark.parametrize("shard_bytes", [None, 64, 1])
def test_every_dtype_comes_back_bit_for_bit(tmp_path, shard_bytes):
    tensors = assorted()
    write_tensor_cache(tmp_path, tensors, shard_bytes=shard_bytes)
    assert_identical(read_tensor_cache(tmp_path), tensors)


def test_only_a_lone_tensor_passes_the_cap(tmp_path):
    write_tensor_cache(tmp_path, assorted(), shard_bytes=64)
    shards = json.loads((tmp_path / "tensor-cache.json").read_text())["records"]
    assert max(len(shard["records"]) for shard in shards) > 1
    for shard in shards:
        data = (tmp_path / shard["dataPath"]).read_bytes()
        assert (len(data), hashlib.md5(data).hexdigest()) == (shard["nbytes"], shard["md5sum"])
        assert len(data) <= 64 or len(shard["records"]) == 1


def test_the_encoding_touches_only_float32(tmp_path):
    tensors = assorted()
    write_tensor_cache(tmp_path, tensors, encoded=tensors.keys() - {"scalar"})
    assert_identical(read_tensor_cache(tmp_path), tensors | {"fp32": tensors["fp32"].bfloat16().float()})


def test_the_encoding_rounds_to_even_and_keeps_what_is_finite_finite(tmp_path):
    words = torch.tensor([0x3F808000, 0x3F818000, 0x3F808001, 0x7F7FFFFF, 0x7F800000, 0x7F800001], dtype=torch.int32)
    write_tensor_cache(tmp_path, {"x": words.view(torch.float32)}, encoded=["x"])
    found = read_tensor_cache(tmp_path)["x"]
    assert found[:5].view(torch.int32).tolist() == [0x3F800000, 0x3F820000, 0x3F810000, 0x7F7F0000, 0x7F800000]
    assert found[5].isnan()


@pytest.mark.parametrize(("index", "shard"), [("tensor-cache.json", {}), ("ndarray-cache.json", {"md5sum": None})])
def test_reads_a_cache_written_by_hand(tmp_path, index, shard):
    found = read_tensor_cache(by_hand(tmp_path, index, shard))
    assert_identical(found, {"w": torch.tensor([1.0, -2.0]), "n": torch.tensor(257)})


@pytest.mark.parametrize(
    ("shard", "record", "message"),
    [
        ({"md5sum": "0" * 32}, {}, "a.bin is damaged.*md5"),
        ({"nbytes": 13}, {}, "has 12 bytes, not 13"),
        ({"dataPath": "b.bin"}, {}, "b.bin is missing"),
        ({"format": "zip"}, {}, "'zip'"),
        ({"records": [3]}, {}, "name is None"),
        ({}, {"byteOffset": 5}, "leaves its shard"),
        ({}, {"byteOffset": -8}, "leaves its shard"),
        ({}, {"nbytes": -1}, "leaves its shard"),
        ({}, {"byteOffset": "4"}, "byteOffset is 4"),
        ({}, {"shape": [2**40]}, "do not fit"),
        ({}, {"shape": [-1, -1]}, "do not fit"),
        ({}, {"dtype": "int4"}, "'int4'"),
        ({}, {"format": "f32-to-f16"}, "'f32-to-f16'"),
        ({}, {"name": "w"}, "w twice"),
    ],
)
def test_a_wrong_index_is_refused(tmp_path, shard, record, message):
    with pytest.raises(UsageError, match=message):
        read_tensor_cache(by_hand(tmp_path, shard=shard, record=record))


@pytest.mark.parametrize("path", ["../outside.bin", "..\\outside.bin", "{tmp}/outside.bin", "link.bin"])
def test_a_shard_outside_the_folder_is_refused(tmp_path, path):
    folder = by_hand(tmp_path / "cache", shard={"dataPath": path.format(tmp=tmp_path)})
    (tmp_path / "outside.bin").write_bytes(SHARD)
    (folder / "link.bin").symlink_to(tmp_path / "outside.bin")
    with pytest.raises(UsageError, match="leaves its folder"):
        read_tensor_cache(folder)


def test_a_folder_of_links_as_in_a_hub_cache_is_read(tmp_path):
    (tmp_path / "snapshot").mkdir()
    for blob in by_hand(tmp_path / "blobs").iterdir():
        (tmp_path / "snapshot" / blob.name).symlink_to(blob)
    assert read_tensor_cache(tmp_path / "snapshot")["n"] == 257

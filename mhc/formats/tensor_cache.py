"""Named tensors in TVM's tensor cache: shards of raw little-endian bytes, and a JSON index of where each tensor lies.

A record's `dtype` is the tensor's own. Its `format` is `raw`, or `f32-to-bf16`: a float32 tensor stored as the upper
halves of its words. TVM puts that label on tensors of other dtypes too, whose bytes are raw all the same.
"""

import hashlib
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mhc.errors import UsageError
from mhc.formats.deferred import Deferred, deferred
from mhc.formats.folders import damaged, in_shards, read_json, shard_path, write_json

INDEX_FILES = ("tensor-cache.json", "ndarray-cache.json")  # TVM's present name, and its former one
SHARD_BYTES = 32 * 2**20
ENCODINGS = RAW, F32_TO_BF16 = ("raw", "f32-to-bf16")
# TVM and PyTorch give these the same names.
DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64"),
)


def write_tensor_cache(
    folder: Path,
    tensors: Mapping[str, Tensor | Deferred],
    *,
    shard_bytes: int | None = None,
    encoded: Collection[str] = (),
) -> None:
    """Write into an existing folder. The caller makes the write atomic.

    The float32 tensors among those named in `encoded` are stored as `f32-to-bf16`.
    """
    records = {name: _record(name, tensor, name in encoded) for name, tensor in tensors.items()}
    sizes, shards = {name: record["nbytes"] for name, record in records.items()}, []
    for number, names in enumerate(in_shards(sizes, shard_bytes or SHARD_BYTES)):
        path, md5 = folder / f"params_shard_{number}.bin", hashlib.md5(usedforsecurity=False)
        with path.open("wb") as file:
            for name in names:
                data = _encode(deferred(tensors[name]).read(), records[name]["format"])
                records[name]["byteOffset"] = file.tell()
                file.write(data)
                md5.update(data)
            shard = {"dataPath": path.name, "format": "raw-shard", "nbytes": file.tell(), "md5sum": md5.hexdigest()}
        shards.append(shard | {"records": [records[name] for name in names]})
    write_json(folder / INDEX_FILES[0], {"metadata": {}, "records": shards})


def read_tensor_cache(folder: Path) -> dict[str, Tensor]:
    """Every tensor, in its recorded dtype. Each shard's size and md5 sum are checked."""
    index = next((folder / name for name in INDEX_FILES if (folder / name).exists()), None)
    if index is None:
        raise damaged(folder, f"it has no {INDEX_FILES[0]}")
    tensors = {}
    for shard in _field(index, read_json(index), "records", list):
        data = _read_shard(index, shard)
        for record in _field(index, shard, "records", list):
            name = _field(index, record, "name", str)
            if name in tensors:
                raise damaged(index, f"it lists {name} twice")
            tensors[name] = _decode(index, record, data)
    return tensors


def _record(name: str, tensor: Tensor | Deferred, encoded: bool) -> dict[str, Any]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in DTYPES:
        raise UsageError(f"{name} is {dtype}, and a tensor cache holds only {', '.join(DTYPES)}")
    encoding, nbytes = (F32_TO_BF16, tensor.nbytes // 2) if encoded and dtype == "float32" else (RAW, tensor.nbytes)
    return {"name": name, "shape": list(tensor.shape), "dtype": dtype, "format": encoding, "nbytes": nbytes}


def _encode(tensor: Tensor, encoding: str) -> memoryview:
    values = tensor.detach().cpu()
    if encoding == F32_TO_BF16:  # As in TVM, a finite value stays finite, where rounding alone would overflow.
        largest = torch.finfo(torch.bfloat16).max
        values = torch.where(values.isinf(), values, values.clamp(-largest, largest)).bfloat16()
    flat = torch.empty(values.numel(), dtype=values.dtype)
    flat.view(values.shape).copy_(values)
    return flat.view(torch.uint8).numpy().data


def _read_shard(index: Path, shard: dict[str, Any]) -> bytes:
    path = shard_path(index, _field(index, shard, "dataPath", str))
    if (layout := _field(index, shard, "format", str)) != "raw-shard":
        raise UsageError(f"{path} has the format {layout!r}, and mhc reads only 'raw-shard'")
    size, expected = path.stat().st_size, _field(index, shard, "nbytes", int)
    if size != expected:
        raise damaged(path, f"it has {size} bytes, not {expected}")
    data = path.read_bytes()
    md5 = hashlib.md5(data, usedforsecurity=False).hexdigest()
    if "md5sum" in shard and _field(index, shard, "md5sum", str).lower() != md5:  # Early caches have no sums.
        raise damaged(path, f"its md5 sum is {md5}, not {shard['md5sum']}")
    return data


def _decode(index: Path, record: dict[str, Any], data: bytes) -> Tensor:
    name, shape = record["name"], _field(index, record, "shape", list)
    dtype, encoding = (_field(index, record, key, str) for key in ("dtype", "format"))
    offset, nbytes = (_field(index, record, key, int) for key in ("byteOffset", "nbytes"))
    for value, known in ((dtype, DTYPES), (encoding, ENCODINGS)):
        if value not in known:
            raise UsageError(f"{index} stores {name} as {value!r}, and mhc reads only {', '.join(known)}")
    if not 0 <= offset <= offset + nbytes <= len(data):
        raise damaged(index, f"{name}, at offset {offset} with {nbytes} bytes, leaves its shard of {len(data)}")
    stored = torch.bfloat16 if (dtype, encoding) == ("float32", F32_TO_BF16) else getattr(torch, dtype)
    sizes_valid = all(type(size) is int and 0 <= size < 2**63 for size in shape)
    if not sizes_valid or math.prod(shape) * stored.itemsize != nbytes:
        raise damaged(index, f"{name} has {nbytes} bytes, which do not fit {dtype} of shape {shape}")
    flat = torch.empty(math.prod(shape), dtype=stored)  # A copy: offsets need not be aligned.
    flat.view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8, nbytes, offset)
    return flat.view(shape).to(getattr(torch, dtype))


def _field(index: Path, entry: object, key: str, kind: type) -> Any:
    value = entry.get(key) if isinstance(entry, dict) else None
    if type(value) is not kind:
        raise damaged(index, f"{key} is {str(value)[:60]}, where a JSON {kind.__name__} belongs")
    return value

"""Named tensors as `model.safetensors`, or as numbered shards with an index, in Hugging Face's layout."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from mhc.errors import UsageError
from mhc.formats.deferred import Deferred, deferred
from mhc.formats.folders import damaged, in_shards, read_json, shard_path, write_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SHARD_BYTES = 2 * 2**30
DTYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64", torch.bool: "BOOL"},
    **{
        getattr(torch, f"{kind}{bits}"): f"{kind[0].upper()}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
}


def write_safetensors(
    folder: Path, tensors: Mapping[str, Tensor | Deferred], *, shard_bytes: int | None = None
) -> None:
    """Write into an existing folder. The caller makes the write atomic."""
    sizes = {name: tensor.nbytes for name, tensor in tensors.items()}
    shards = in_shards(sizes, shard_bytes or SHARD_BYTES)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, start=1):
        file = SINGLE_FILE if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _save(folder / file, {name: deferred(tensors[name]) for name in names})
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map})


def read_safetensors(folder: Path) -> dict[str, Tensor]:
    index = folder / INDEX_FILE
    if not index.exists():
        return _load(shard_path(index, SINGLE_FILE))
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise damaged(index, "it has no weight_map")
    paths = {name: shard_path(index, file) for name, file in weight_map.items()}
    shards = {path: _load(path) for path in set(paths.values())}
    for name, path in paths.items():
        if name not in shards[path]:
            raise damaged(path, f"it lacks {name}")
    return {name: shards[path][name] for name, path in paths.items()}


def _save(path: Path, tensors: dict[str, Deferred]) -> None:
    """One tensor at a time, where the library would want the whole file's at once."""
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # This keeps every offset aligned.
    header: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in DTYPES:
            raise UsageError(f"{name} is {tensor.dtype}, which safetensors cannot hold")
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(_bytes(tensors[name].read()))


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def _load(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise damaged(path, error) from error

"""Named tensors as `model.safetensors`, or as numbered shards with an index, in Hugging Face's layout."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from mhc.formats.folders import damaged, in_shards, read_json, shard_path, write_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SHARD_BYTES = 2 * 2**30


def write_safetensors(folder: Path, tensors: Mapping[str, Tensor], *, shard_bytes: int | None = None) -> None:
    """Write into an existing folder. The caller makes the write atomic."""
    sizes = {name: tensor.nbytes for name, tensor in tensors.items()}
    shards = in_shards(sizes, shard_bytes or SHARD_BYTES)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, start=1):
        file = SINGLE_FILE if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _save(folder / file, {name: tensors[name].cpu().contiguous() for name in names})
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


def _save(path: Path, tensors: dict[str, Tensor]) -> None:
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:  # Such as a full disk.
        raise OSError(f"cannot write {path.name}: {error}") from error
    path.chmod(mode)  # The library ignores the umask, and leaves a file that only its owner can read.


def _load(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise damaged(path, error) from error

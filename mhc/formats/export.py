"""An export: a folder of `config.json`, the tokenizer's files, and the weights in one format."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mhc.data import Tokenizer
from mhc.errors import UsageError
from mhc.files import written_whole
from mhc.formats import safetensors, tensor_cache
from mhc.formats.folders import damaged, read_json, write_json
from mhc.models import Transformer
from mhc.nn.precision import KeepsFloat32
from mhc.ops import checks

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
FORMATS = ("safetensors", "tensor-cache", "onnx")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_READERS = {"safetensors": safetensors.read_safetensors, "tensor-cache": tensor_cache.read_tensor_cache}
_MARKS = (CONFIG_FILE, safetensors.SINGLE_FILE, safetensors.INDEX_FILE, *tensor_cache.INDEX_FILES)


@dataclass
class Export:
    """An opened export."""

    model_config: dict[str, Any]
    seq_len: int | None
    weights: dict[str, Tensor]


def export_model(
    model: Transformer,
    tokenizer: Tokenizer,
    out: str | os.PathLike[str],
    *,
    format: str = "safetensors",
    dtype: str | None = None,
    shard_bytes: int | None = None,
    encoding: str = "raw",
    seq_len: int | None = None,
) -> dict[str, Any]:
    """Write the folder `out`, whole or not at all, and return a summary. The model is left as it is.

    format: "safetensors", "tensor-cache" or "onnx".
    dtype: "bf16" or "fp32"; by default each tensor's own. Connections and the routers' biases stay in fp32.
    shard_bytes: the cap on a shard; by default 2 GiB for safetensors and 32 MiB for a tensor cache.
    encoding: "f32-to-bf16" halves a tensor cache's float32 tensors on disk, with the same exceptions.
    seq_len: the training length, which becomes generation's window.
    """
    _check_options(format, dtype, shard_bytes, encoding)
    target, kept = _vacant(out), kept_in_float32(model)
    weights = {
        name: tensor.to(DTYPES[dtype]) if dtype and tensor.is_floating_point() and name not in kept else tensor
        for name, tensor in model.state_dict().items()
    }
    config = {"format_version": FORMAT_VERSION, "format": format, "seq_len": seq_len, "model": model.config}
    summary: dict[str, Any] = {}
    with written_whole(target) as folder:
        folder.mkdir()
        write_json(folder / CONFIG_FILE, config)
        tokenizer.save(folder)
        if format == "safetensors":
            safetensors.write_safetensors(folder, weights, shard_bytes=shard_bytes)
        elif format == "tensor-cache":
            encoded: Collection[str] = () if encoding == "raw" else weights.keys() - kept
            tensor_cache.write_tensor_cache(folder, weights, shard_bytes=shard_bytes, encoded=encoded)
        else:
            from mhc.formats.onnx import write_onnx

            summary["logit_gap"] = write_onnx(folder, model, weights)
    sizes = [file.stat().st_size for file in target.iterdir()]
    return {"format": format, "files": len(sizes), "bytes": sum(sizes)} | summary


def kept_in_float32(model: nn.Module) -> set[str]:
    """The names of the tensors that `model.bfloat16()` would leave in fp32."""
    return {
        name
        for prefix, module in model.named_modules()
        if isinstance(module, KeepsFloat32)
        for named in (module.named_parameters, module.named_buffers)
        for name, tensor in named(prefix, recurse=False)
        if module.keeps_float32(tensor)
    }


def find_export(path: str | os.PathLike[str]) -> Path | None:
    """The export folder that `path` is, or is a file of; None if it is something else, such as a run."""
    path = Path(path).expanduser()
    if path.is_file():
        return path.parent if path.name in _MARKS or path.suffix in (".safetensors", ".onnx") else None
    is_run = (path / "checkpoints").is_dir()
    return path if not is_run and any((path / name).exists() for name in _MARKS) else None


def read_export(folder: Path) -> Export:
    path = folder / CONFIG_FILE
    if not path.exists():
        raise UsageError(f"{folder} has no {CONFIG_FILE} to describe the model: give a folder that `mhc export` wrote")
    match read_json(path):
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise UsageError(
                f"{folder} has format version {version}, and this mhc reads up to {FORMAT_VERSION}: "
                "upgrade to a newer mhc"
            )
        case {"format_version": 1, "format": "onnx"}:
            raise UsageError(
                f"{folder} is an ONNX export, which only an ONNX engine runs: "
                "give the run it came from, or a safetensors or tensor-cache export"
            )
        case {"format_version": 1, "format": str(name), "model": dict(model), "seq_len": int() | None as seq_len} if (
            name in _READERS
        ):
            return Export(model, seq_len, _READERS[name](folder))
        case {"format_version": _}:
            raise damaged(path, "format_version, format, seq_len or model is missing or wrong")
    raise UsageError(f"{folder} is not an mhc export: its {CONFIG_FILE} has no format_version")


def _check_options(format: str, dtype: str | None, shard_bytes: int | None, encoding: str) -> None:
    checks.one_of("format", format, FORMATS)
    checks.one_of("encoding", encoding, tensor_cache.ENCODINGS)
    if dtype is not None:
        checks.one_of("dtype", dtype, DTYPES)
    if shard_bytes is not None:
        checks.whole("the shard size in bytes", shard_bytes)
        if format == "onnx":
            raise UsageError("ONNX has no shards: leave out the shard size")
    if encoding != "raw" and format != "tensor-cache":
        raise UsageError(f"the encoding {encoding} is only for tensor-cache: for {format}, use the dtype bf16")


def _vacant(out: str | os.PathLike[str]) -> Path:
    """`out` with links followed, if a folder can be renamed to it and nothing be lost."""
    target = Path(out).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{out} already exists, and an export replaces nothing: give a new folder, or remove this one")
    if target == Path.cwd() or target.is_mount():
        raise UsageError(f"an export cannot take the place of {target}, which is in use: give a new folder inside it")
    return target

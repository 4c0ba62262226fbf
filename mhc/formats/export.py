"""An export: a folder of `config.json`, the tokenizer's files, and the weights in one format."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mhc.data import Tokenizer
from mhc.errors import UsageError
from mhc.files import atomic_write
from mhc.formats import safetensors, tensor_cache
from mhc.formats.architecture import TARGET, kind_of
from mhc.formats.checkpoint import StoredTensor
from mhc.formats.deferred import deferred
from mhc.formats.folders import damaged, read_json, write_json
from mhc.formats.transformers import folder as transformers_folder
from mhc.formats.transformers import naming
from mhc.models import Transformer
from mhc.nn import parts
from mhc.nn.precision import KeepsFloat32
from mhc.ops import checks

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
FORMATS = ("safetensors", "tensor-cache", "onnx", "transformers")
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
    model: nn.Module,
    tokenizer: Tokenizer,
    out: str | os.PathLike[str],
    *,
    format: str = "safetensors",
    dtype: str | None = None,
    shard_bytes: int | None = None,
    encoding: str = "raw",
    seq_len: int | None = None,
    model_config: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write the folder `out`, whole or not at all, and return a summary. The model is left as it is.

    format: "safetensors", "tensor-cache", "onnx" or "transformers".
    dtype: "bf16" or "fp32"; by default each tensor's own. Connections and the routers' biases stay in fp32.
    shard_bytes: the cap on a shard; by default 2 GiB for safetensors and 32 MiB for a tensor cache.
    encoding: "f32-to-bf16" halves a tensor cache's float32 tensors on disk, with the same exceptions.
    seq_len: the training length, which becomes generation's window.
    model_config: how to build a model that is no `Transformer`, in a form of `mhc.formats.architecture`.
    """
    if isinstance(model, Transformer):
        model_config = model_config if model_config and TARGET in model_config else model.config
    elif model_config is None:
        raise UsageError(
            f"a {type(model).__name__} does not say how to build it again: "
            'give model_config={"_target_": "package.Name", **its keywords}'
        )
    options: dict[str, Any] = {"format": format, "dtype": dtype, "shard_bytes": shard_bytes, "encoding": encoding}
    return write_export(model, model_config, model.state_dict(), tokenizer, out, seq_len=seq_len, **options)


def write_export(
    model: Any,
    model_config: Mapping[str, Any],
    tensors: Mapping[str, Tensor] | Mapping[str, StoredTensor],
    tokenizer: Tokenizer,
    out: str | os.PathLike[str],
    *,
    format: str = "safetensors",
    dtype: str | None = None,
    shard_bytes: int | None = None,
    encoding: str = "raw",
    seq_len: int | None = None,
) -> dict[str, Any]:
    """`export_model` with the weights apart. A Transformer may then be on the meta device, except for ONNX."""
    target = check_request(out, format, dtype, shard_bytes, encoding)
    kind, kept = kind_of(model_config), kept_in_float32(model)
    _check_model(model, model_config, format)
    weights = {name: deferred(tensor) for name, tensor in tensors.items()}
    if dtype:
        weights |= {n: w.to(DTYPES[dtype]) for n, w in weights.items() if w.dtype.is_floating_point and n not in kept}
    header = {"format_version": FORMAT_VERSION, "format": format, "seq_len": seq_len}
    summary: dict[str, Any] = {}
    with atomic_write(target) as folder:
        folder.mkdir()
        if format != "transformers":
            write_json(folder / CONFIG_FILE, header | {"model": dict(model_config)})
            tokenizer.save(folder)
        if format == "safetensors":
            safetensors.write_safetensors(folder, weights, shard_bytes=shard_bytes)
        elif format == "tensor-cache":
            encoded: Collection[str] = () if encoding == "raw" else weights.keys() - kept
            tensor_cache.write_tensor_cache(folder, weights, shard_bytes=shard_bytes, encoded=encoded)
        elif format == "onnx":
            from mhc.formats.onnx import write_onnx

            summary["logit_gap"] = write_onnx(folder, model, {name: w.read() for name, w in weights.items()})
        elif kind == "reference":
            transformers_folder.write_reference(folder, header, model_config, weights, tokenizer, shard_bytes)
        else:
            transformers_folder.write_pretrained(folder, model, weights, tokenizer, shard_bytes)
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
        case {"format_version": 1, "format": "transformers", "mhc_keywords": dict()} as config:
            weights = naming.our_weights(safetensors.read_safetensors(folder))
            return Export(naming.our_keywords(config), config.get("seq_len"), weights)
        case {"format_version": _}:
            raise damaged(path, "format_version, format, seq_len or model is missing or wrong")
        case {"model_type": str(family)}:
            raise UsageError(
                f"{folder} is not an mhc export, but a transformers model ({family}): open it with transformers, "
                f"or train it with model=pretrained model.name={folder}"
            )
    raise UsageError(f"{folder} is not an mhc export: its {CONFIG_FILE} has no format_version")


def _check_model(model: nn.Module, model_config: Mapping[str, Any], format: str) -> None:
    parts.check_recordable(model_config)
    reference = kind_of(model_config) == "reference"
    if format == "onnx" and not reference:
        raise UsageError(f"only the reference model is exported to ONNX, not a {type(model).__name__}: use safetensors")
    if format == "transformers":
        transformers_folder.check_config(model_config)
        if reference:
            transformers_folder.check_model(model, model_config)


def check_request(
    out: str | os.PathLike[str],
    format: str = "safetensors",
    dtype: str | None = None,
    shard_bytes: int | None = None,
    encoding: str = "raw",
) -> Path:
    """Refuse a mistake before any weight is read, and return the folder to write."""
    checks.one_of("format", format, FORMATS)
    checks.one_of("encoding", encoding, tensor_cache.ENCODINGS)
    if dtype is not None:
        checks.one_of("dtype", dtype, DTYPES)
    if shard_bytes is not None:
        checks.integer("the shard size in bytes", shard_bytes)
        if format == "onnx":
            raise UsageError("ONNX has no shards: leave out the shard size")
    if encoding != "raw" and format != "tensor-cache":
        raise UsageError(f"the encoding {encoding} is only for tensor-cache: for {format}, use the dtype bf16")
    return _vacant(out)


def _vacant(out: str | os.PathLike[str]) -> Path:
    """`out` with links followed, if a folder can be renamed to it and nothing be lost."""
    target = Path(out).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{out} already exists, and an export replaces nothing: give a new folder, or remove this one")
    if target == Path.cwd() or target.is_mount():
        raise UsageError(f"an export cannot take the place of {target}, which is in use: give a new folder inside it")
    return target

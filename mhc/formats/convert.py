"""`mhc export`: from what is on disk to an export."""

import os
from typing import Any

import torch

from mhc.data import tokenizer_from_state
from mhc.formats import architecture
from mhc.formats.checkpoint import read_checkpoint
from mhc.formats.export import check_request, export_model, find_export, read_export, write_export
from mhc.formats.load import explained, load_saved
from mhc.formats.transformers.folder import check_config
from mhc.models import Transformer


def export_saved(
    path: str | os.PathLike[str], out: str | os.PathLike[str], *, trust_code: bool = False, **options: Any
) -> dict[str, Any]:
    """Export a run folder, a checkpoint or another export, with `export_model`'s options.

    A checkpoint of the reference model is read and written one tensor at a time, unless the format is ONNX.
    """
    check_request(out, **options)
    folder, format = find_export(path), options.get("format")
    config = read_export(folder).model_config if folder else read_checkpoint(path, verify=False).header["model_config"]
    if format == "transformers":
        check_config(config)  # Before asking for a trust that would not help.
    if folder or format == "onnx" or architecture.kind_of(config) != "reference":
        saved = load_saved(path, trust_code=trust_code)
        return export_model(saved.model, saved.tokenizer, out, seq_len=saved.seq_len, model_config=config, **options)

    architecture.check_trust(config, path, trust_code)
    if trust_code:
        architecture.search_working_directory()
    checkpoint = read_checkpoint(path)
    with explained(checkpoint.path, "use the code and the version of mhc that wrote it"), torch.device("meta"):
        outline = Transformer(**config)
        outline.load_state_dict({name: torch.empty(tuple(w.shape)) for name, w in checkpoint.state_dict.items()})
    header = checkpoint.header
    tokenizer, seq_len = tokenizer_from_state(header["tokenizer"]), header["config"]["data"]["seq_len"]
    return write_export(outline, outline.config, checkpoint.state_dict, tokenizer, out, seq_len=seq_len, **options)

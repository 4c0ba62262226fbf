"""Turn what is on disk back into a model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mhc.data import Tokenizer, tokenizer_from_folder, tokenizer_from_state
from mhc.errors import UsageError
from mhc.formats.checkpoint import Checkpoint, read_checkpoint
from mhc.formats.export import Export, find_export, read_export
from mhc.models import Transformer, generate


@dataclass
class Saved:
    """A model in eval mode, with the tokenizer and the sequence length that it was trained with."""

    model: Transformer
    tokenizer: Tokenizer
    seq_len: int | None = None

    def complete(
        self,
        prompt: str,
        tokens: int,
        *,
        temperature: float = 0.8,
        top_k: int | None = None,
        seed: int | None = None,
        stop_at_end: bool = True,
    ) -> str:
        """`prompt` and up to `tokens` more. An empty prompt starts a new document."""
        end_id = self.tokenizer.end_id
        given = self.tokenizer.encode(prompt)
        ids = torch.tensor([given or [end_id]], device=next(self.model.parameters()).device)
        stop_id = end_id if stop_at_end else None
        ids = generate(
            self.model,
            ids,
            tokens,
            temperature=temperature,
            top_k=top_k,
            seed=seed,
            stop_id=stop_id,
            window=self.seq_len,
        )
        new = ids[0, max(len(given), 1) :].tolist()
        return self.tokenizer.decode(given + (new[: new.index(stop_id)] if stop_id in new else new))


def load_model(path: str | os.PathLike[str]) -> Transformer:
    """The model of a run folder, a checkpoint or an export, in eval mode on the CPU."""
    if folder := find_export(path):
        return _export_model(folder, read_export(folder))
    return _checkpoint_model(read_checkpoint(path))


def load_saved(path: str | os.PathLike[str]) -> Saved:
    """The model and the tokenizer of a run folder, a checkpoint or an export."""
    if folder := find_export(path):
        export = read_export(folder)
        return Saved(_export_model(folder, export), tokenizer_from_folder(folder), export.seq_len)
    checkpoint = read_checkpoint(path)
    tokenizer = tokenizer_from_state(checkpoint.header["tokenizer"])
    return Saved(_checkpoint_model(checkpoint), tokenizer, checkpoint.header["config"]["data"]["seq_len"])


def build_model(config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Transformer:
    """A Transformer that takes over `weights`, dtypes included. The caller's random state is left alone."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        model = Transformer(**config)
    model.load_state_dict(weights, assign=True)
    return model.eval()


def _checkpoint_model(checkpoint: Checkpoint) -> Transformer:
    weights = {name: stored.read() for name, stored in checkpoint.state_dict.items()}
    return build_model(checkpoint.header["model_config"], weights)


def _export_model(folder: Path, export: Export) -> Transformer:
    try:
        return build_model(export.model_config, export.weights)
    except (TypeError, RuntimeError) as error:  # An unknown keyword; a missing or misshapen tensor.
        reason = " ".join(str(error).split())[:300]
        raise UsageError(
            f"the config and the weights in {folder} do not make a model ({reason}): "
            "export it again, or upgrade mhc if a newer one wrote it"
        ) from error

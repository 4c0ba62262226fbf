"""Turn what is on disk back into a model."""

import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mhc.data import Tokenizer, load_tokenizer, tokenizer_from_folder, tokenizer_from_state
from mhc.errors import UsageError
from mhc.formats.architecture import check_trust, construct, search_working_directory
from mhc.formats.checkpoint import Checkpoint, read_checkpoint
from mhc.formats.export import Export, find_export, read_export
from mhc.models import generate

RUN_MARKS = ("checkpoints/*.ckpt", "last.ckpt", "step-*.ckpt", "header.pt")


@dataclass
class Saved:
    """A model in eval mode, with the tokenizer and the sequence length that it was trained with.

    `model_config` is its architecture as plain data, and `data` is its run's `data.*` settings, if they are known.
    """

    model: Any
    tokenizer: Tokenizer
    seq_len: int | None = None
    model_config: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)

    def complete(
        self,
        prompt: str,
        tokens: int,
        *,
        temperature: float = 0.8,
        top_k: int | None = None,
        seed: int | None = None,
        stop_at_end: bool = True,
        special_tokens: str | None = None,
    ) -> str:
        """`prompt` and up to `tokens` more, ending at any declared stop token. An empty prompt starts a new document.

        special_tokens: what one means that the prompt spells out, "text" or "parse"; by default as in training.
        """
        tokenizer = self.tokenizer if special_tokens is None else self.tokenizer.reading(special_tokens)
        if bad := re.search("[\ud800-\udfff]", prompt):  # That is how Python hands over such bytes.
            raise UsageError(f"the prompt is not UTF-8 at character {bad.start() + 1}: convert it, as with iconv")
        given, stops = tokenizer.encode(prompt), tokenizer.stop_ids if stop_at_end else []
        start = tokenizer.prompt_ids(prompt) or [tokenizer.end_id]
        ids = torch.tensor([start], device=next(self.model.parameters()).device)
        sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "seed": seed}
        new = generate(self.model, ids, tokens, stop_id=stops, window=self.seq_len, **sampling)[0, len(start) :]
        return tokenizer.decode(given + [id for id in new.tolist() if id not in stops])


def load_model(path: str | os.PathLike[str], *, trust_code: bool = False) -> Any:
    """The model of a run folder, a checkpoint or an export, in eval mode on the CPU.

    trust_code: import the classes that the file names. Without it, a file that names any is refused.
    """
    if folder := find_export(path):
        return _export_model(folder, read_export(folder), trust_code)
    return _checkpoint_model(read_checkpoint(path), trust_code)


def load_saved(path: str | os.PathLike[str], *, trust_code: bool = False) -> Saved:
    """The model and the tokenizer of a run folder, a checkpoint or an export."""
    if folder := find_export(path):
        export = read_export(folder)
        model = _export_model(folder, export, trust_code)
        return Saved(model, tokenizer_from_folder(folder), export.seq_len, export.model_config)
    checkpoint = read_checkpoint(path)
    header, model = checkpoint.header, _checkpoint_model(checkpoint, trust_code)
    data = header["config"]["data"]
    return Saved(model, tokenizer_from_state(header["tokenizer"]), data["seq_len"], header["model_config"], data)


def find_tokenizer(spec: str | os.PathLike[str]) -> Tokenizer:
    """What `data.tokenizer` names: anything that `load_tokenizer` takes, or a run or a checkpoint."""
    path = Path(os.path.expanduser(spec))
    is_run = os.path.isdir(path) and not (path / "tokenizer.json").exists() and any(map(any, map(path.glob, RUN_MARKS)))
    if spec != "bytes" and (is_run or path.suffix == ".ckpt" or zipfile.is_zipfile(path)):
        return tokenizer_from_state(read_checkpoint(path, verify=False).header["tokenizer"])
    return load_tokenizer(spec)


def build_model(config: Mapping[str, Any], weights: Mapping[str, Tensor], *, trust_code: bool = False) -> Any:
    """A model that takes over `weights`, dtypes included. The caller's random state is left alone."""
    check_trust(config, "this model", trust_code)
    if trust_code:
        search_working_directory()
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        model = construct(config)
    # Assigning one Parameter under each of a tied weight's names keeps it tied.
    weights, shared = dict(weights), {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if name in weights and weight not in shared:
            shared[weight] = nn.Parameter(weights[name], weight.requires_grad)
    weights |= {name: shared[w] for name, w in model.named_parameters(remove_duplicate=False) if w in shared}
    model.load_state_dict(weights, assign=True)
    return model.eval()


def _checkpoint_model(checkpoint: Checkpoint, trust_code: bool) -> nn.Module:
    config = checkpoint.header["model_config"]
    check_trust(config, checkpoint.path, trust_code)
    weights = {name: stored.read() for name, stored in checkpoint.state_dict.items()}
    with explained(checkpoint.path, "use the code and the version of mhc that wrote it"):
        return build_model(config, weights, trust_code=trust_code)


def _export_model(folder: Path, export: Export, trust_code: bool) -> nn.Module:
    check_trust(export.model_config, folder, trust_code)
    with explained(folder, "export it again, or upgrade mhc if a newer one wrote it"):
        return build_model(export.model_config, export.weights, trust_code=trust_code)


@contextmanager
def explained(source: Path, remedy: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, RuntimeError) as error:  # An unknown keyword; a missing or misshapen tensor.
        reason = " ".join(str(error).split())[:300]
        raise UsageError(f"the config and the weights in {source} do not make a model ({reason}): {remedy}") from error

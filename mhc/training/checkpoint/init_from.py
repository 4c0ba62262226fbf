"""`init_from`: a new run's first weights, from a run, a checkpoint or an export. No code that it names is run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from mhc import adapters
from mhc.adapters.lora import adapted_weight
from mhc.data import Tokenizer, tokenizer_from_folder, tokenizer_from_state
from mhc.errors import UsageError
from mhc.formats.checkpoint import StoredTensor, read_checkpoint
from mhc.formats.export import find_export, read_export
from mhc.formats.lora import merged

SHOWN = 8  # of each kind of misfit


@dataclass
class InitialWeights:
    source: str
    weights: dict[str, StoredTensor]
    model_config: dict[str, Any]
    tokenizer: Tokenizer

    def config(self) -> dict[str, Any]:
        """The keys that give the source's model and tokenizer."""
        model = adapters.from_model_config(self.model_config).model_settings(self.source)
        tokenizer = (
            "bytes" if self.tokenizer.name == "bytes" and not self.tokenizer.declared.chat_templates else self.source
        )
        return {"model": model, "data": {"tokenizer": tokenizer}}

    def check(self, model: nn.Module, model_config: Mapping[str, Any], tokenizer: Tokenizer) -> list[str]:
        """Raise a `UsageError` that names the weights that do not fit; else return the differences worth a note."""
        ours = {name: list(tensor.shape) for name, tensor in model.state_dict().items() if not adapted_weight(name)}
        theirs = {name: list(stored.shape) for name, stored in self.weights.items()}
        misfits = [
            [f"{n} is {theirs[n]} there and {ours[n]} here" for n in ours if theirs.get(n, ours[n]) != ours[n]],
            [f"{name} is not there" for name in ours if name not in theirs],
            [f"{name} is not in this model" for name in theirs if name not in ours],
        ]
        notes = adapters.from_model_config(model_config).differences(self.model_config)
        if _definition(self.tokenizer) != _definition(tokenizer):
            notes.append(f"data.tokenizer was {self.tokenizer.name} and is now {tokenizer.name}, whose ids differ")
        if any(misfits):
            lines = [line for kind in misfits for line in kind[:SHOWN]]
            more = sum(map(len, misfits)) - len(lines)
            raise UsageError(
                f"init_from={self.source} does not fit this model: {'; '.join(lines)}"
                f"{f'; and {more} more' if more else ''}. Leave the model.* keys out to take its own"
                f"{': ' + '; '.join(notes) if notes else ''}"
            )
        return notes


def read_initial_weights(source: object, verify: bool = True) -> InitialWeights:
    source = str(source)
    try:
        if folder := find_export(source):
            export = read_export(folder)
            weights = {name: StoredTensor(w.shape, [([0] * w.ndim, w)]) for name, w in export.weights.items()}
            return InitialWeights(source, weights, export.model_config, tokenizer_from_folder(folder))
        checkpoint = merged(read_checkpoint(source, verify=verify))
    except UsageError as error:
        raise UsageError(f"init_from: {error}") from error
    header = checkpoint.header
    tokenizer = tokenizer_from_state(header["tokenizer"])
    return InitialWeights(source, checkpoint.state_dict, header["model_config"], tokenizer)


def _definition(tokenizer: Tokenizer) -> dict[str, Any]:
    """What gives an id its meaning. How a corpus spells special tokens is the corpus's matter."""
    return tokenizer.reading("text").identity()

"""Score a saved model on a corpus, as its run's validation does."""

import math
import os
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from mhc import data
from mhc.config.schema import TrainerConfig
from mhc.data.batches import IGNORE_INDEX
from mhc.data.corpus import text_bytes
from mhc.data.shards import Tokens
from mhc.data.sources import Source
from mhc.data.tokenizer import ByteTokenizer
from mhc.errors import UsageError
from mhc.formats.checkpoint import read_checkpoint
from mhc.formats.export import find_export
from mhc.formats.load import Saved, load_saved
from mhc.training.data import ValidationLoader
from mhc.training.hardware import choose_hardware
from mhc.training.objective import Objective

_BATCH_TOKENS = 4096
_DECODE_TOKENS = 2**18
_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_WEIGHTS = {"32-true": torch.float32, "64-true": torch.float64, "bf16-true": torch.bfloat16}


def evaluate(
    run: str | os.PathLike[str],
    path: Source,
    *,
    trust_code: bool = False,
    text_field: str | None = None,
    encoding: str | None = None,
    seq_len: int | None = None,
    mask_documents: bool | None = None,
    batch_size: int | None = None,
    accelerator: str = "auto",
    precision: str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Score a run folder, a checkpoint or an export on the corpus `path`. An option left at None is the run's.

    Every token but the first is a target once, in adjoining windows of `seq_len`.

    Returns:
        `loss` in nats per token, `perplexity`, `bits_per_byte` of UTF-8 text, and `tokens`, the number of targets.
    """
    for flag, value in {"--seq-len": seq_len, "--batch-size": batch_size}.items():
        if value is not None and value < 1:
            raise UsageError(f"{flag} must be 1 or more, not {value}")
    saved = load_saved(run, trust_code=trust_code)
    device, precision = _device_and_precision(run, accelerator, precision)
    seq_len = _checked_length(saved, seq_len or saved.seq_len)
    masked = saved.data.get("mask_documents", False) if mask_documents is None else mask_documents
    objective = Objective(saved.model, saved.tokenizer.vocab_size, masked)

    reading: dict[str, Any] = {
        "text_field": text_field or saved.data.get("text_field", "text"),
        "encoding": encoding or saved.data.get("encoding"),
    }
    tokens = data.prepare(path, saved.tokenizer, progress=progress, vocab_size=_vocab_size(saved), **reading).tokens
    size = text_bytes(path, **reading)
    size = (_decoded_bytes(tokens, saved) if size is None else size) - _decoded_bytes(tokens[:1], saved)

    # What the run trained on at once is known to fit.
    fitting = saved.data.get("micro_batch_size") or saved.data.get("batch_size") or _BATCH_TOKENS
    batch_size = batch_size or min(fitting, max(_BATCH_TOKENS // seq_len, 1))
    batch_size = min(batch_size, data.validation_windows(tokens, seq_len))
    end_id = saved.tokenizer.end_id if masked else None
    loader = ValidationLoader(tokens, seq_len, batch_size, slice(None), end_id=end_id)

    saved.model.to(device, _WEIGHTS.get(precision))
    nats, count = 0.0, 0
    with torch.no_grad(), torch.autocast(device.type, _AUTOCAST.get(precision), precision in _AUTOCAST):
        for batch in tqdm(loader, "Scoring", unit="batch", leave=False, disable=not progress):
            targets = int((batch[1] != IGNORE_INDEX).sum())
            nats += objective.cross_entropy(*batch.to(device)).item() * targets
            count += targets
    loss = nats / count
    if not loss < 700:  # Also NaN, which JSON cannot hold.
        raise UsageError(f"the loss of {run} is {loss}: its weights have diverged, or it needs --precision 32-true")
    bits_per_byte = nats / math.log(2) / size if size > 0 else None
    return {"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": bits_per_byte, "tokens": count}


def _device_and_precision(
    run: str | os.PathLike[str], accelerator: str, precision: str | None
) -> tuple[torch.device, str]:
    if precision is None and not find_export(run):
        precision = read_checkpoint(run, verify=False).header["config"]["trainer"]["precision"]
    try:
        hardware = choose_hardware(TrainerConfig(accelerator=accelerator, precision=precision or "auto"))
    except UsageError as error:
        raise UsageError(str(error).replace("trainer.", "--")) from None
    device = hardware.local_devices[0]
    hardware.accelerator.setup_device(device)
    return device, hardware.precision


def _checked_length(saved: Saved, seq_len: int | None) -> int:
    if seq_len is None:
        raise UsageError("this export does not say how long its training sequences were: give --seq-len")
    positions = getattr(getattr(saved.model, "config", None), "max_position_embeddings", None)
    if positions and seq_len > positions:
        raise UsageError(f"--seq-len {seq_len} is more than the model's {positions:,} positions: lower it")
    return seq_len


def _vocab_size(saved: Saved) -> int | None:
    """The model's, which token files may fill beyond the tokenizer's."""
    return saved.model_config.get("vocab_size") or getattr(getattr(saved.model, "config", None), "vocab_size", None)


def _decoded_bytes(tokens: Tokens, saved: Saved) -> int:
    """The size in UTF-8 of the text that `tokens` stand for. End tokens stand for none."""
    size = 0
    for start in range(0, len(tokens), _DECODE_TOKENS):
        ids = np.asarray(tokens[start : start + _DECODE_TOKENS])
        ids = ids[ids != saved.tokenizer.end_id]
        size += len(ids if isinstance(saved.tokenizer, ByteTokenizer) else saved.tokenizer.decode(ids).encode())
    return size

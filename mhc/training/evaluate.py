"""Score a saved model on a corpus, as its run's validation does."""

import math
import os
from typing import Any

import torch
from tqdm import tqdm

from mhc import adapters
from mhc.config.schema import TrainerConfig
from mhc.data.batches import Documents, ValidationLoader, validation_windows
from mhc.data.chat.corpus import read_chat_corpus
from mhc.data.chat.packing import pack, report_too_long
from mhc.data.chat.records import is_chat
from mhc.data.chat.template import ChatTemplate, with_chat_template
from mhc.data.corpus import read_corpus
from mhc.data.duplicates import distinct_files
from mhc.data.reader import Reader
from mhc.data.rows import PackedRows
from mhc.data.scored_bytes import answer_bytes, scored_bytes
from mhc.data.shards import Tokens
from mhc.data.sources import Source, find_files
from mhc.errors import UsageError
from mhc.formats.load import load_saved_or_stock
from mhc.ops import checks
from mhc.training.hardware import choose_hardware

_BATCH_TOKENS = 4096
_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_WEIGHTS = {"32-true": torch.float32, "64-true": torch.float64, "bf16-true": torch.bfloat16}


def evaluate(
    run: str | os.PathLike[str],
    path: Source,
    *,
    trust_code: bool = False,
    format: str | None = None,
    chat_template: str | None = None,
    text_field: str | None = None,
    encoding: str | None = None,
    special_tokens: str | None = None,
    seq_len: int | None = None,
    mask_documents: bool | None = None,
    batch_size: int | None = None,
    accelerator: str = "auto",
    precision: str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Score a run folder, a checkpoint, an export or a stock model on `path`. An option left at None is the run's.

    Of a text, every token but the first is a target once, in adjoining windows of `seq_len`. Of conversations, the
    answers are. `format` is "text" or "chat", and by default what the first record shows.

    Returns:
        `loss` in nats per token, `perplexity`, `bits_per_byte` of UTF-8 text, and `tokens`, the number of targets.
        For chat, also how many `conversations` were scored, and how many were `too_long` for that.
    """
    for flag, value in {"--seq-len": seq_len, "--batch-size": batch_size}.items():
        if value is not None and value < 1:
            raise UsageError(f"{flag} must be 1 or more, not {value}")
    if format is not None:
        checks.one_of("format", format, ("text", "chat"))
    saved = load_saved_or_stock(run, trust_code=trust_code)
    adapter = adapters.from_model_config(saved.model_config)
    precision = precision or saved.config.get("trainer", {}).get("precision")
    device, precision = _device_and_precision(accelerator, precision)
    if (seq_len := seq_len or saved.seq_len) is None:
        raise UsageError("this export does not say how long its training sequences were: give --seq-len")
    adapter.check_length(seq_len, "--seq-len")
    tokenizer = saved.tokenizer.reading(special_tokens) if special_tokens else saved.tokenizer
    reader = Reader(text_field or saved.data.get("text_field", "text"), encoding or saved.data.get("encoding"))
    reader.format = format or _format(path, reader, saved.data.get("format"))
    (files,), _ = distinct_files([path], [], reader)
    extra: dict[str, int] = {}
    if reader.format == "chat":
        template = ChatTemplate(with_chat_template(tokenizer, chat_template))
        rows = pack(read_chat_corpus(files, reader, template, progress), seq_len)
        report_too_long(rows, path, seq_len, "--seq-len")
        rows.packed = adapter.objective(saved.model).masks_documents()
        loader = _loader(rows, seq_len, batch_size, saved.data)
        size = sum(answer_bytes(batch, tokenizer) for batch in loader)
        extra = {"conversations": rows.conversations, "too_long": rows.too_long}
    elif chat_template is not None:
        raise UsageError(f"--chat-template is for conversations, and {path} is read as text: add --format chat")
    else:
        documents = None
        if saved.data.get("mask_documents") if mask_documents is None else mask_documents:
            adapter.check_documents(saved.model)
            documents = Documents(tokenizer.end_id, tokenizer.start_id)
        tokens = read_corpus(files, reader, tokenizer, adapter.vocab_size, progress).tokens
        if mask_documents and documents and reader.holds_ids(files):  # The run's own choice suits one document too.
            documents.check(tokens, path, "--mask-documents")
        loader = _loader(tokens, seq_len, batch_size, saved.data, documents)
        size = scored_bytes(tokens, tokenizer, files, reader)

    if precision in _WEIGHTS:
        adapter.cast(saved.model, _WEIGHTS[precision])
    saved.model.to(device)
    nats, count = 0.0, 0
    with torch.no_grad(), torch.autocast(device.type, _AUTOCAST.get(precision), precision in _AUTOCAST):
        for batch in tqdm(loader, "Scoring", unit="batch", leave=False, disable=not progress):
            nats += adapter.cross_entropy(saved.model, batch.trimmed().to(device)).item()
            count += int(batch.target_count())
    loss = nats / count
    if not loss < 700:  # Also NaN, which JSON cannot hold.
        raise UsageError(f"the loss of {run} is {loss}: its weights have diverged, or it needs --precision 32-true")
    bits_per_byte = nats / math.log(2) / size if size > 0 else None
    return {"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": bits_per_byte, "tokens": count} | extra


def _format(path: Source, reader: Reader, trained: object) -> str:
    """Records that have both a conversation and a text are read as the run read its own."""
    keys = reader.first_keys(find_files(path)[0])
    return "chat" if is_chat(keys) and (trained == "chat" or reader.text_field not in keys) else "text"


def _loader(
    tokens: Tokens | PackedRows,
    seq_len: int,
    batch_size: int | None,
    trained: dict[str, Any],
    documents: Documents | None = None,
) -> ValidationLoader:
    """No longer and no wider than `tokens` fill. What the run `trained` on at once is known to fit."""
    windows = validation_windows(tokens, seq_len)
    seq_len = min(seq_len, len(tokens) - 1)
    fitting = trained.get("micro_batch_size") or trained.get("batch_size") or _BATCH_TOKENS
    batch_size = batch_size or min(fitting, max(_BATCH_TOKENS // seq_len, 1))
    return ValidationLoader(tokens, seq_len, min(batch_size, windows), slice(None), documents=documents)


def _device_and_precision(accelerator: str, precision: str | None) -> tuple[torch.device, str]:
    try:
        hardware = choose_hardware(TrainerConfig(accelerator=accelerator, precision=precision or "auto"))
    except UsageError as error:
        raise UsageError(str(error).replace("trainer.", "--")) from None
    device = hardware.local_devices[0]
    hardware.accelerator.setup_device(device)
    return device, hardware.precision

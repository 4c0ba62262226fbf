"""Whether a checkpoint belongs to the run that wants to go on from it."""

import inspect
from collections.abc import Mapping
from typing import Any

from mhc.errors import UsageError
from mhc.formats.checkpoint import Checkpoint
from mhc.models import Transformer
from mhc.training.settings import flatten

# They change how the model computes, but not what its weights mean.
FREE_MODEL_KEYS = ("recompute", "quant", "stream_dtype", "capacity_factor", "drop_by", "losses", "balancer")
# The run goes on, but no longer as it would have.
NOTED = ("seed", "model.", "optim.", "data.seq_len", "data.batch_size", "trainer.max_steps", "trainer.precision")


def check_resume(checkpoint: Checkpoint, present: Mapping[str, Any]) -> list[str]:
    """Raise a `UsageError` that names all that rules a resume out; else return the changes worth a note.

    `present` is the header that this run would write.
    """
    saved = checkpoint.header
    if "progress" not in saved:
        raise UsageError(f"{checkpoint.path} has weights but no training state, so no run can go on from it")
    # A keyword that is newer than the checkpoint had its default.
    defaults = {key: parameter.default for key, parameter in inspect.signature(Transformer).parameters.items()}
    saved = saved | {"model_config": defaults | saved["model_config"]}
    shapes = [
        {"model": {key: value for key, value in header["model_config"].items() if key not in FREE_MODEL_KEYS}}
        | {"optim": header["config"]["optim"]["name"]}
        for header in (saved, present)
    ]
    conflicts = _differences(*shapes) + _corpus_differences(saved, present)
    if conflicts:
        raise UsageError(
            f"cannot resume from {checkpoint.path}: {'; '.join(conflicts)}. "
            "Give the settings of that run (they are in its config.yaml), or start afresh in another run_dir"
        )
    step, max_steps = saved["global_step"], present["config"]["trainer"]["max_steps"]
    if step > max_steps:
        raise UsageError(f"{checkpoint.path} is at step {step}, past trainer.max_steps={max_steps}: raise that")
    return [change for change in _differences(saved["config"], present["config"]) if change.startswith(NOTED)]


def _differences(saved: Mapping[str, Any], present: Mapping[str, Any]) -> list[str]:
    old, new = dict(flatten(saved)), dict(flatten(present))
    keys = [key for key in old | new if old.get(key) != new.get(key)]
    return [f"{key} was {old.get(key)} and is now {new.get(key)}" for key in keys]


def _corpus_differences(saved: Mapping[str, Any], present: Mapping[str, Any]) -> list[str]:
    """By content, so that a corpus may move."""
    old, new = saved["corpus"], present["corpus"]
    if old["sha256"] != new["sha256"]:
        return [f"the corpus was {_describe_corpus(saved)} and is now {_describe_corpus(present)}"]
    if old["trained"] != new["trained"]:
        return [
            f"the corpus had {old['trained']:,} tokens for training and now has {new['trained']:,} "
            "(data.val_fraction or data.val_path differs)"
        ]
    return []


def _describe_corpus(header: Mapping[str, Any]) -> str:
    data, corpus = header["config"]["data"], header["corpus"]
    return (
        f"data.path={data['path'] or 'null'} with data.tokenizer={data['tokenizer']} "
        f"({corpus['tokens']:,} tokens, sha256 {corpus['sha256'][:12]})"
    )

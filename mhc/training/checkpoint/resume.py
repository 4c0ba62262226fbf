"""Whether a checkpoint belongs to the run that wants to go on from it."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from mhc.config import find_key, keys_for, redact, with_defaults
from mhc.config.schema import OptimConfig
from mhc.errors import UsageError
from mhc.fields import Tag, defaults_of, flatten
from mhc.formats.architecture import PRETRAINED, kind_of
from mhc.formats.checkpoint import Checkpoint
from mhc.models import Transformer
from mhc.models.config import TransformerConfig
from mhc.nn.parts import targets
from mhc.training.optim import build_schedule

# They change how the reference model computes, but not what its weights mean.
FREE_MODEL_KEYS = (
    *("recompute", "quant", "expert_quant", "stream_dtype"),
    *("capacity_factor", "drop_by", "drop_in_eval", "losses", "balancer"),
)


def check_resume(checkpoint: Checkpoint, present: Mapping[str, Any]) -> list[str]:
    """Raise a `UsageError` that names all that rules a resume out; else return a note on every other change.

    `present` is the header that this run would write.
    """
    saved = checkpoint.header
    if "progress" not in saved:
        raise UsageError(
            f"{checkpoint.path} has weights but no training state, so no run can go on from it: use init_from"
        )
    old, new = with_defaults(saved["config"]), present["config"]
    free = FREE_MODEL_KEYS if kind_of(present["model_config"]) == "reference" else ()
    conflicts = model_differences(saved["model_config"], present["model_config"], free)
    conflicts += differences({"optim": old["optim"]["name"]}, {"optim": new["optim"]["name"]})
    conflicts += _corpus_differences(saved, present)
    changes = differences(comparable(old), comparable(new))
    if conflicts:
        others = [change for change in changes if change not in conflicts]
        raise UsageError(
            f"cannot resume from {checkpoint.path}: {'; '.join(conflicts)}. Give the settings of that run "
            "(they are in its config.yaml), or start afresh in another run_dir, where init_from can take its weights"
            + (f". These differ too: {'; '.join(others)}" if others else "")
        )
    step, max_steps = saved["global_step"], new["trainer"]["max_steps"]
    if step > max_steps:
        raise UsageError(f"{checkpoint.path} is at step {step}, past trainer.max_steps={max_steps}: raise that")
    return changes + _jump_in_rate(old, new, step)


def comparable(config: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config under dotted keys, without its secrets and the keys that belong to one start."""
    values = with_defaults(config)
    keys = keys_for(values)
    return {name: value for name, value in flatten(redact(values)) if Tag.START not in find_key(keys, name).tags}


def differences(saved: Mapping[str, Any], present: Mapping[str, Any]) -> list[str]:
    old, new = dict(flatten(saved)), dict(flatten(present))
    keys = [key for key in old | new if old.get(key) != new.get(key)]
    return [f"{key} was {old.get(key)} and is now {new.get(key)}" for key in keys]


def model_differences(saved: Mapping[str, Any], present: Mapping[str, Any], free: tuple[str, ...] = ()) -> list[str]:
    """Between two architectures, apart from the keys `free`. A keyword that `saved` is too old for has its default."""
    kind = kind_of(saved)
    if kind != kind_of(present):
        return [f"the model was a {kind} one and is now a {kind_of(present)} one"]
    old, new = dict(saved), dict(present)
    if kind == "reference":
        old = defaults_of(TransformerConfig) | old
        if not targets(old):  # Built again, the router's parts get their new settings too.
            with suppress(TypeError, ValueError), torch.device("meta"):
                old = Transformer(**old).config
    elif kind == PRETRAINED:  # Each version of transformers has its own set of keys.
        shared = [key for key in old[kind] if key in new[kind] and key != "transformers_version"]
        old[kind], new[kind] = ({key: config[kind][key] for key in shared} for config in (old, new))
    return differences(*({"model": {key: config[key] for key in config if key not in free}} for config in (old, new)))


def _jump_in_rate(old: Mapping[str, Any], new: Mapping[str, Any], step: int) -> list[str]:
    def rate(config: Mapping[str, Any], at: int) -> float:
        return config["optim"]["lr"] * build_schedule(
            OptimConfig(**config["optim"]), config["trainer"]["max_steps"]
        ).factor(at)

    if step == new["trainer"]["max_steps"] or math.isclose(rate(old, step), rate(new, step)):
        return []
    length = old["optim"]["total_steps"] or old["trainer"]["max_steps"]
    stretched = length != (new["optim"]["total_steps"] or new["trainer"]["max_steps"])
    remedy = f"; optim.total_steps={length} would keep the schedule's length" if stretched else ""
    return [f"the learning rate jumps from {rate(old, step - 1):.3g} to {rate(new, step):.3g}{remedy}"]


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

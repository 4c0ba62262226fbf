"""What each setting may be. These checks need neither the corpus nor a device, and come before all else."""

import difflib
import inspect
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from mhc.errors import UsageError
from mhc.models import Transformer
from mhc.training.presets import Config, model_kind, with_defaults

if TYPE_CHECKING:
    from mhc.parallel.layout import Layout


class Rule(NamedTuple):
    wanted: str
    accepts: Callable[[Any], bool]

    def or_null(self) -> "Rule":
        return Rule(f"{self.wanted}, or null", lambda value: value is None or self.accepts(value))


def whole(least: int) -> Rule:
    return Rule(f"a whole number, {least} or more", lambda value: type(value) is int and value >= least)


def number(wanted: str, within: Callable[[float], bool]) -> Rule:
    return Rule(wanted, lambda value: type(value) in (int, float) and math.isfinite(value) and within(value))


def one_of(*names: str) -> Rule:
    return Rule(f"one of {', '.join(names)}", lambda value: value in names)


FLAG = Rule("true or false", lambda value: isinstance(value, bool))
TEXT = Rule("text (quote it if it has commas or brackets)", lambda value: type(value) in (str, int, float))
NAME = Rule("a name or a path", lambda value: type(value) in (str, int) and value != "")
PATHS = Rule("a path or a list of paths", lambda value: _are_paths(value))
POSITIVE = number("a number above 0", lambda value: value > 0)
NOT_NEGATIVE = number("a number, 0 or more", lambda value: value >= 0)
FRACTION = number("a number from 0 to 1", lambda value: 0 <= value <= 1)
DECAY = number("a number from 0 to just below 1", lambda value: 0 <= value < 1)

RULES = {
    "seed": Rule("a whole number from 0 to 2**63", lambda value: type(value) is int and 0 <= value <= 2**63),
    "run_dir": NAME,
    "resume": Rule("auto or a checkpoint's path", NAME.accepts).or_null(),
    "init_from": Rule("the path of a run, a checkpoint or an export", NAME.accepts).or_null(),
    "trust_code": FLAG,
    "compile": FLAG,
    "checkpoint_blocks": FLAG,
    "max_skipped_steps": whole(1),
    "tensorboard": FLAG,
    "checkpoint.every": whole(0),
    "checkpoint.keep": whole(1),
    "checkpoint.sharded": FLAG,
    "checkpoint.background": FLAG,
    "health.every": whole(0),
    "parallel.experts": whole(1),
    "parallel.shard": whole(1).or_null(),
    "parallel.stages": whole(1),
    "parallel.schedule": NAME,
    "parallel.stages_per_rank": whole(1).or_null(),
    "parallel.exchange_chunks": whole(1),
    "parallel.quantize_all": FLAG,
    "sample.prompt": TEXT,
    "sample.tokens": whole(0),
    "sample.temperature": NOT_NEGATIVE,
    "data.path": PATHS.or_null(),
    "data.val_path": Rule(PATHS.wanted, lambda value: _are_paths(value, or_null=True)),
    "data.weights": Rule(
        "a list of numbers, 0 or more, such as [3,1]",
        lambda value: isinstance(value, list) and len(value) > 0 and all(map(NOT_NEGATIVE.accepts, value)),
    ).or_null(),
    "data.mask_documents": FLAG,
    "data.val_fraction": number("a number between 0 and 1", lambda value: 0 < value < 1),
    "data.tokenizer": NAME,
    "data.text_field": NAME,
    "data.encoding": NAME.or_null(),
    "data.seq_len": whole(1),
    "data.batch_size": whole(1),
    "data.micro_batch_size": whole(1).or_null(),
    "optim.name": one_of("adamw", "muon"),
    "optim.lr": NOT_NEGATIVE,
    "optim.betas": Rule(
        "two numbers from 0 to just below 1, such as [0.9,0.95]",
        lambda value: isinstance(value, list) and len(value) == 2 and all(map(DECAY.accepts, value)),
    ),
    "optim.eps": POSITIVE,
    "optim.weight_decay": NOT_NEGATIVE,
    "optim.warmup_steps": whole(0),
    "optim.schedule": one_of("cosine", "linear", "constant-linear", "wsd"),
    "optim.decay_fraction": FRACTION,
    "optim.final_fraction": FRACTION,
    "optim.total_steps": whole(1).or_null(),
    "trainer.max_steps": whole(1),
    "trainer.accelerator": NAME,
    "trainer.devices": Rule(
        "a count, a list of indices, or auto", lambda value: type(value) in (int, list) or value == "auto"
    ),
    "trainer.num_nodes": whole(1),
    "trainer.precision": NAME,
    "trainer.gradient_clip_val": NOT_NEGATIVE.or_null(),
    "trainer.val_check_interval": whole(1).or_null(),
    "trainer.limit_val_batches": whole(0).or_null(),
    "trainer.log_every_n_steps": whole(1),
    "trainer.enable_progress_bar": FLAG,
    "trainer.peak_flops": POSITIVE.or_null(),
}
MUON_RULES = {"optim.adamw_lr": NOT_NEGATIVE, "optim.momentum": DECAY, "optim.newton_schulz_steps": whole(1)}
# The Transformer checks how its keywords fit together, and those that are not listed here.
MODEL_RULES = {
    "vocab_size": whole(1).or_null(),
    **dict.fromkeys(["dim", "layers", "heads", "streams", "num_experts", "top_k", "hidden_dim"], whole(1)),
    "shared_experts": whole(0),
    "recompute": FLAG,
    "capacity_factor": POSITIVE.or_null(),
}
MODEL_DEFAULTS = {name: keyword.default for name, keyword in inspect.signature(Transformer).parameters.items()}
PRETRAINED_RULES = {
    "model.name": NAME,
    "model.connections.kind": NAME.or_null(),
    "model.connections.streams": whole(1),
    "model.connections.sinkhorn_iters": whole(1),
    "model.upcycle.num_experts": whole(1).or_null(),
    "model.upcycle.top_k": whole(1),
}
# Arguments of Lightning's Trainer that go to it as they are.
TRAINER_EXTRAS = {
    "benchmark": FLAG.or_null(),
    "detect_anomaly": FLAG,
    "deterministic": Rule("true, false or warn", lambda value: value in (True, False, "warn")).or_null(),
    "enable_model_summary": FLAG.or_null(),
    "max_time": Rule(
        "days:hours:minutes:seconds, such as 00:01:00:00 for an hour",
        lambda value: isinstance(value, str) and bool(re.fullmatch(r"\d+(:\d\d){3}", value.strip())),
    ).or_null(),
    "profiler": NAME.or_null(),
}
# Their keys are those of the classes that they name, and are checked against these.
OPEN_GROUPS = ("model", "logger", "callbacks")
REMEDIES = {
    "trainer.accumulate_grad_batches": "data.micro_batch_size sets accumulation",
    "trainer.max_epochs": "runs are counted in steps: use trainer.max_steps",
    "trainer.strategy": "trainer.devices and parallel.experts choose the strategy",
    "trainer.default_root_dir": "use run_dir",
    "trainer.logger": "use logger=csv, tensorboard, wandb or mlflow",
    "trainer.callbacks": "use +callbacks.NAME._target_=package.Class",
    "trainer.enable_checkpointing": "checkpoint.every=0 saves only at the end",
    **dict.fromkeys(MUON_RULES, "it needs optim=muon"),
}


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every setting, under its dotted key."""
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def check_settings(config: Config) -> None:
    """Raise a `UsageError` for the first key that is unknown or missing, or has an impossible value."""
    config = with_defaults(config)
    for section in sorted({key.partition(".")[0] for key in RULES if "." in key} | {"model"}):
        if not isinstance(config.get(section), dict):
            raise UsageError(f"{section} is a group of settings: set them one by one, as {section}.NAME=VALUE")
    rules = RULES | (MUON_RULES if config["optim"].get("name") == "muon" else {})
    given = dict(flatten({name: value for name, value in config.items() if name not in OPEN_GROUPS}))
    _check_keys(given, [*rules, *(f"trainer.{name}" for name in TRAINER_EXTRAS)])
    for key, rule in rules.items():
        if key not in given:
            raise UsageError(f"{key} is missing: {REMEDIES.get(key) or f'it must be {rule.wanted}'}")
        _check_value(key, given[key], rule)
    for name, rule in TRAINER_EXTRAS.items():
        if name in config["trainer"]:
            _check_value(f"trainer.{name}", config["trainer"][name], rule)
    _check_model(config)
    if config["checkpoint"]["background"] and not config["checkpoint"]["sharded"]:
        raise UsageError("checkpoint.background=true writes each rank's own part: add checkpoint.sharded=true")
    if config["parallel"]["quantize_all"] and config["model"].get("quant") == "none":
        raise UsageError("parallel.quantize_all=true extends model.quant to every exchange: set that to int8 or fp8")


def _check_model(config: Config) -> None:
    model, kind = config["model"], model_kind(config)
    if kind == "pretrained":
        given = dict(flatten({"model": model}))
        # The other keywords of upcycle_model go to it as they are.
        _check_keys([key for key in given if not key.startswith("model.upcycle.")], list(PRETRAINED_RULES))
        for key, rule in PRETRAINED_RULES.items():
            _check_value(key, given.get(key), rule)
        return
    if kind == "reference":
        _check_keys([f"model.{name}" for name in model], [f"model.{name}" for name in MODEL_DEFAULTS])
    for name in model.keys() & (MODEL_RULES.keys() if kind == "reference" else {"vocab_size"}):
        _check_value(f"model.{name}", model[name], MODEL_RULES[name])


def check_layout(config: Config, num_experts: int, ranks: int) -> "Layout":
    """Raise a `UsageError` unless the ranks divide the layers, the experts and the batch evenly."""
    from mhc.parallel.layout import Layout  # It loads FSDP, for which a typo should not wait.

    degrees = {name: config["parallel"][name] for name in ("stages", "shard", "experts", "schedule", "stages_per_rank")}
    layout = Layout(ranks, **degrees, prefix="parallel.")
    reference = model_kind(config) == "reference"
    if layout.stages > 1 and not reference:
        raise UsageError("parallel.stages cuts only the reference Transformer into stages: set it to 1")
    layout.check(config["model"].get("layers", MODEL_DEFAULTS["layers"]) if reference else 0, num_experts)
    layout.micro_batch_size(config["data"]["batch_size"], config["data"]["micro_batch_size"])
    return layout


def _are_paths(value: Any, or_null: bool = False) -> bool:
    if isinstance(value, list):
        return len(value) > 0 and all(_are_paths(entry, or_null) for entry in value)
    return NAME.accepts(value) or (or_null and value is None)


def _check_keys(given: Iterable[str], known: list[str]) -> None:
    for key in given:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1, cutoff=0.8)
            guess = f"did you mean {close[0]}?" if close else "--help lists the settings"
            raise UsageError(f"there is no setting {key}: {REMEDIES.get(key, guess)}")


def _check_value(key: str, value: Any, rule: Rule) -> None:
    if not rule.accepts(value):
        raise UsageError(f"{key} must be {rule.wanted}, not {'null' if value is None else repr(value)}")

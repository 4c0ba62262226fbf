"""What each setting may be. These checks need neither the corpus nor a device, and come before all else."""

import difflib
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from mhc.errors import UsageError
from mhc.models import Transformer

Config = dict[str, Any]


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
PATHS = Rule(
    "a path or a list of paths",
    lambda value: all(map(NAME.accepts, value if isinstance(value, list) and value else [value])),
)
POSITIVE = number("a number above 0", lambda value: value > 0)
NOT_NEGATIVE = number("a number, 0 or more", lambda value: value >= 0)
FRACTION = number("a number from 0 to 1", lambda value: 0 <= value <= 1)
DECAY = number("a number from 0 to just below 1", lambda value: 0 <= value < 1)

RULES = {
    "seed": Rule("a whole number from 0 to 2**63", lambda value: type(value) is int and 0 <= value <= 2**63),
    "run_dir": NAME,
    "resume": Rule("auto or a checkpoint's path", NAME.accepts).or_null(),
    "max_skipped_steps": whole(1),
    "tensorboard": FLAG,
    "checkpoint.every": whole(0),
    "checkpoint.keep": whole(1),
    "checkpoint.sharded": FLAG,
    "checkpoint.background": FLAG,
    "health.every": whole(0),
    "parallel.experts": whole(1),
    "parallel.quantize_all": FLAG,
    "sample.prompt": TEXT,
    "sample.tokens": whole(0),
    "sample.temperature": NOT_NEGATIVE,
    "data.path": PATHS.or_null(),
    "data.val_path": PATHS.or_null(),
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
    "optim.schedule": one_of("cosine", "linear", "constant-linear"),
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
# Arguments of Lightning's Trainer that go to it as they are.
TRAINER_EXTRAS = (
    "benchmark",
    "detect_anomaly",
    "deterministic",
    "enable_model_summary",
    "max_time",
    "profiler",
)
REMEDIES = {
    "trainer.accumulate_grad_batches": "data.micro_batch_size sets accumulation",
    "trainer.max_epochs": "runs are counted in steps: use trainer.max_steps",
    "trainer.strategy": "trainer.devices and parallel.experts choose the strategy",
    "trainer.default_root_dir": "use run_dir",
    "trainer.logger": "metrics.csv is always written, and tensorboard=true adds TensorBoard",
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
    for section in sorted({key.partition(".")[0] for key in RULES if "." in key} | {"model"}):
        if not isinstance(config.get(section), dict):
            raise UsageError(f"{section} is a group of settings: set them one by one, as {section}.NAME=VALUE")
    rules = RULES | (MUON_RULES if config["optim"].get("name") == "muon" else {})
    given = dict(flatten({name: value for name, value in config.items() if name != "model"}))
    _check_keys(given, [*rules, *(f"trainer.{name}" for name in TRAINER_EXTRAS)])
    for key, rule in rules.items():
        if key not in given:
            raise UsageError(f"{key} is missing: {REMEDIES.get(key) or f'it must be {rule.wanted}'}")
        _check_value(key, given[key], rule)

    keywords = inspect.signature(Transformer).parameters
    _check_keys([f"model.{name}" for name in config["model"]], [f"model.{name}" for name in keywords])
    for name, value in config["model"].items():
        if name in MODEL_RULES:
            _check_value(f"model.{name}", value, MODEL_RULES[name])
    if config["checkpoint"]["background"] and not config["checkpoint"]["sharded"]:
        raise UsageError("checkpoint.background=true writes each rank's own part: add checkpoint.sharded=true")
    if config["parallel"]["quantize_all"] and config["model"].get("quant") == "none":
        raise UsageError("parallel.quantize_all=true extends model.quant to every exchange: set that to int8 or fp8")


def check_layout(config: Config, num_experts: int, ranks: int) -> None:
    """Raise a `UsageError` unless the ranks can share out the experts and the batch evenly."""
    expert_ranks, batch, micro = (
        config["parallel"]["experts"],
        config["data"]["batch_size"],
        config["data"]["micro_batch_size"],
    )
    if ranks % expert_ranks:
        raise UsageError(
            f"parallel.experts={expert_ranks} does not divide the number of ranks, {ranks}: "
            f"set trainer.devices to a multiple of it, or choose from {_divisors(ranks)}"
        )
    if num_experts % expert_ranks:
        raise UsageError(
            f"parallel.experts={expert_ranks} does not divide model.num_experts={num_experts}: "
            f"change the experts, or choose from {_divisors(math.gcd(ranks, num_experts))}"
        )
    if batch % ranks:
        raise UsageError(
            f"{ranks} ranks do not divide data.batch_size={batch}, which counts the sequences of all ranks: "
            f"make it a multiple of {ranks}"
        )
    share = batch // ranks
    if micro is not None and micro < share and share % micro:
        raise UsageError(
            f"data.micro_batch_size={micro} does not divide one rank's share of data.batch_size={batch}, "
            f"which is {share}: choose from {_divisors(share)}"
        )


def _divisors(count: int) -> str:
    return ", ".join(str(divisor) for divisor in range(1, count + 1) if count % divisor == 0)


def _check_keys(given: Iterable[str], known: list[str]) -> None:
    for key in given:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1, cutoff=0.8)
            guess = f"did you mean {close[0]}?" if close else "--help lists the settings"
            raise UsageError(f"there is no setting {key}: {REMEDIES.get(key, guess)}")


def _check_value(key: str, value: Any, rule: Rule) -> None:
    if not rule.accepts(value):
        raise UsageError(f"{key} must be {rule.wanted}, not {'null' if value is None else repr(value)}")

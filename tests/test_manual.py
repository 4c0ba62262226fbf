"""Every name, config key, preset and flag that the manual shows exists."""

import pkgutil
import re
from pathlib import Path

import pytest
from lightning import Trainer

from mhc import cli, fields
from mhc.config import keys_for
from mhc.models import Transformer
from mhc.training.presets import config_dir, plug_ins

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "docs/api.rst"]
KEYS = {name for model in ({}, {"name": "a"}, {"_target_": "a"}) for name in keys_for({"model": model})}
KEYS |= {name for name, _ in fields.flatten(plug_ins())}
SECTIONS = {name.rpartition(".")[0] for name in KEYS} - {""}
GROUPS = [path.name for path in config_dir().iterdir() if path.is_dir()]
HYDRA_FLAGS = {"--help", "--cfg", "--config-dir", "--config-path", "--config-name", "--multirun"}
FILE = re.compile(r".*\.(py|yaml|json|md|safetensors|onnx|onnx\.data|gguf|txt|jsonl|pt)$")
(COMMANDS,) = (action.choices for action in cli.build_parser()._actions if action.choices)
FLAGS = {
    name: {flag for action in command._actions for flag in action.option_strings} for name, command in COMMANDS.items()
}
FLAGS["train"] |= HYDRA_FLAGS


def code(text):
    """The fenced blocks by language, and the inline spans."""
    fence = r"(?ms)^ *```(\w*)\n(.*?)^ *```"
    return re.findall(fence, text), re.findall(r"`([^`\n]+)`", re.sub(fence, "", text))


def missing_names(text):
    names = set(re.findall(r"(?<![\w./-])mhc(?:\.[A-Za-z_]\w*)+", text))
    for module, imported in re.findall(r"(?m)^ *from (mhc[\w.]*) import \(?([\w, ]+)", text):
        names |= {f"{module}.{name.split()[0]}" for name in imported.split(",") if name.strip()}
    for name in sorted(names):
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            yield name


def lines(text, python=True):
    blocks, spans = code(text)
    fenced = "".join(block for language, block in blocks if python or language != "python")
    return [*spans, *fenced.replace("\\\n", " ").splitlines()]


def missing_keys(text):
    """A `+` adds a key of the user's own, as do the keywords beside a `_target_`."""
    for line in lines(text, python=False):
        own = tuple(re.findall(r"([\w.]+)\._target_", line))
        for key, equals in re.findall(r"(?:^|(?<=[\s'\"]))([a-z]+(?:\.[a-z_]\w*)+)(=|$)", line):
            unknown = key.partition(".")[0] in SECTIONS and key not in KEYS | SECTIONS and not key.startswith(own)
            if unknown and (equals or not is_something_else(key)):
                yield key
        for group, name in re.findall(rf"(?<![\w.-])({'|'.join(GROUPS)})=([a-z][\w-]+)(?![\w(.])", line):
            if not (config_dir() / group / f"{name}.yaml").exists() and name not in ("null", "default"):
                yield f"{group}={name}"


def is_something_else(name):
    """A file, or an attribute of a module, a model or Lightning's trainer."""
    section, _, attribute = name.partition(".")
    owner = {"model": Transformer(dim=8, layers=1, heads=1), "trainer": Trainer}.get(section)
    return bool(FILE.match(name)) or hasattr(owner, attribute) or not list(missing_names(f"mhc.{name}"))


def missing_flags(text):
    scripts = " ".join(file.read_text() for file in ROOT.glob("benchmarks/*.py"))
    for line in lines(text):
        command = re.search(r"(?:^|(?<!the)\s)mhc (\w+)(.*)", line.partition(" #")[0])
        if command and not re.match(r"\s*(from|import)", line):
            yield from () if command[1] in FLAGS else [f"mhc {command[1]}"]
            yield from set(re.findall(r" (--[\w-]+)", command[2])) - FLAGS.get(command[1], set())
        elif line.startswith("--") and re.match(r"--[a-z]", line):
            flag = re.match(r"[\w-]+", line)[0]
            if not any(flag in flags for flags in FLAGS.values()) and f'"{flag}"' not in scripts:
                yield from () if flag in OTHER_PROGRAMS else [flag]


# SLURM's, torchrun's and vLLM's.
OTHER_PROGRAMS = {"--pty", "--gpus-per-node", "--gpus-per-task", "--kill-on-bad-exit", "--nnodes", "--model-impl"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_a_page_shows_exists(page):
    text = page.read_text()
    assert [*missing_names(text), *missing_keys(text), *missing_flags(text)] == []


def test_what_does_not_exist_is_found():
    text = """`mhc.nn.Nothing`, `mhc.MoE`, `optim.speed`, `data.seq_length`, `model.dim=3`, `--colour` and `--seq-len`.
```sh
mhc train trainer.max_step=3 experiment=nothing +model.width=3
mhc eval run text --opset 18
mhc fly
```
```python
from mhc.models import Transformer, Nothing
```"""
    assert sorted([*missing_names(text), *missing_keys(text), *missing_flags(text)]) == [
        *("--colour", "--opset", "data.seq_length", "experiment=nothing", "mhc fly"),
        *("mhc.models.Nothing", "mhc.nn.Nothing", "optim.speed", "trainer.max_step"),
    ]

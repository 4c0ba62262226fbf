"""The typed config: one field is all that a key needs, and secrets are masked."""

import dataclasses
import re

import pytest

from mhc import fields
from mhc.config import Config, affecting_result, keys_for, redact, schema
from mhc.errors import UsageError
from mhc.fields import Tag
from mhc.training.cli.app import main
from mhc.training.cli.compose import compose_config


@pytest.mark.parametrize("model", [{}, {"name": "a"}, {"_target_": "a.B"}])
def test_help_explains_every_key(capsys, model):
    assert main(["--help"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    for name, key in keys_for({"model": model}).items():
        assert name == "model" or (f" {name}=" in printed and key.help.split()[0] in printed.partition(f" {name}=")[2])
    assert "data.seq_len=128 Tokens in a sequence." in printed


def test_hydra_and_python_give_the_same_defaults():
    assert compose_config(["run_dir=a"]) == Config.from_dict({"run_dir": "a"})


@pytest.mark.parametrize(
    ("words", "rates"),
    [
        ([], (3e-3, None)),
        (["optim=muon"], (0.02, 3e-3)),
        (["model=pretrained", "model.name=a"], (1e-4, None)),
        (["model=pretrained", "model.name=a", "optim=muon"], (1e-3, 1e-4)),
        (["model=pretrained", "model.name=a", "optim.lr=0.5"], (0.5, None)),
    ],
)
def test_a_pretrained_model_gets_a_learning_rate_for_fine_tuning(words, rates):
    optim = compose_config(words).optim
    assert (optim.lr, optim.adamw_lr) == rates


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("trainer.max_step=3", "no setting trainer.max_step: did you mean trainer.max_steps"),
        ("+trainer.max_step=3", "did you mean trainer.max_steps"),
        ("traner.max_steps=3", "did you mean trainer.max_steps"),
        ("sead=3", "did you mean seed"),
        ("max_steps=3", "did you mean trainer.max_steps"),
        ("model.hedas=2", "did you mean model.heads"),
        (f"seed={10**30}", "seed must be a whole number"),
        (f"optim.lr={10**400}", "optim.lr must be"),
        ("sample.prompt=caf\udce9", "sample.prompt must be text in UTF-8"),
        ("model=5", "chosen by name"),
    ],
)
def test_a_typo_gets_a_suggestion(word, message):
    with pytest.raises(UsageError, match=message):
        compose_config([word])


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"model:\n\tdim: 8\n", "line 3 of .*mine.yaml is not YAML"), (b"sample:\n  prompt: caf\xe9\n", "not UTF-8")],
)
def test_a_bad_preset_gets_one_line(tmp_path, capsys, content, message):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_bytes(b"# @package _global_\n" + content)
    assert main(["--config-dir", str(tmp_path), "experiment=mine"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line)


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("https://me:hunter2@host:5000/a", "https://***@host:5000/a"),
        ("postgresql+psycopg://me:p@ss/word@host/db", "postgresql+psycopg://***@host/db"),
        ("https://a-token@host", "https://***@host"),
        ("https://host/?project=a&api_key=hunter2&sig=abc", "https://host/?project=a&api_key=***&sig=***"),
        ("++logger.mine.password='a b',seed=1", "++logger.mine.password=***,seed=1"),
        ("https://hooks.slack.com/services/T0/B0/abc", "https://hooks.slack.com/***"),
        ("https://discord.com/api/webhooks/1/abc", "https://discord.com/api/webhooks/***"),
        ("https://host/?key=9f86d081884c7d659a2f&sort_key=loss", "https://host/?key=***&sort_key=loss"),
        ("refused: from-the-environment", "refused: ***"),
        *((text, text) for text in ["sqlite:///mlflow.db", "data.tokenizer=bytes", "sample.tokens=3", "me@host"]),
    ],
)
def test_a_secret_in_a_text_is_masked(monkeypatch, text, want):
    monkeypatch.setenv("SERVICE_API_KEY", "from-the-environment")
    assert redact(text) == want


def test_a_secret_is_told_by_its_key():
    secrets = {"api_key": "a", "apiToken": "a", "password": 1234, "Authorization": "Bearer a", "credentials": {"a": 1}}
    others = {"eos_token": "</s>", "experts_per_token": 2, "use_auth": True, "token": None, "tokenizer": "a"}
    secrets |= {"clientSecret": "a", "smtp_pass": "a", "wandb_key": "9f86d081884c7d659a2f", "slack_token": "xoxb-1"}
    others |= {"memory_token": "learned", "think_token": "<think>", "metric_key": "val_loss", "forward_pass": "a"}
    assert redact({"headers": [secrets | others]}) == {"headers": [dict.fromkeys(secrets, "***") | others]}


def test_a_new_field_is_checked_stored_and_exported_as_its_tags_say(monkeypatch):
    @dataclasses.dataclass
    class Longer(Config):
        warmth: int = fields.setting(1, fields.integer(0), "A new key.")
        licence: str = fields.setting("", fields.ANY, "A secret one.", Tag.SECRET)
        colour: str = fields.setting("red", fields.ANY, "One for the logs.", Tag.BOOKKEEPING)

    old = Config.from_dict({"run_dir": "a"}).stored()
    monkeypatch.setattr(schema, "Config", Longer)
    with pytest.raises(UsageError, match="warmth must be a whole number"):
        Longer.from_dict(old | {"warmth": -1})
    config = Longer.from_dict(old | {"licence": "abc"})
    assert (config.warmth, config.licence, config.stored()["licence"]) == (1, "abc", "***")
    assert affecting_result(config.to_dict()).keys() & {"warmth", "licence", "colour"} == {"warmth"}
    assert not keys_for(old)["warmth"].resumable

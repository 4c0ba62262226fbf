"""A resume, and `init_from`, take over every key that was not typed. No file ever gets a secret."""

import shutil
import zipfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from omegaconf import OmegaConf

import mhc
from mhc import cli, data
from mhc.errors import UsageError
from mhc.formats.load import load_saved
from mhc.training.checkpoint.init_from import read_initial_weights
from mhc.training.cli.app import main
from mhc.training.cli.compose import compose_config
from mhc.training.run import train
from tests.training import jobs

TYPED_ONCE = ["checkpoint.keep=100", "checkpoint.every=1", "model.rope_base=50.0", "optim.betas=[0.5,0.6]", "seed=3"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    run = tmp_path_factory.mktemp("source") / "run"
    words = ["optim=muon", "model.init_std=0.5", "model.quant=none", "data.micro_batch_size=4", *TYPED_ONCE]
    assert main(jobs.arguments(run, "trainer.max_steps=4", *words)) == 0
    assert cli.main(["export", str(run), str(run.parent / "export")]) == 0
    return run


def test_a_resume_that_names_only_its_corpus_deletes_nothing(source, tmp_path, capsys):
    run = shutil.copytree(source, tmp_path / "run")
    assert (
        main([f"data.path={jobs.corpus(source.parent)}", f"run_dir={run}", "resume=auto", "trainer.max_steps=6"]) == 0
    )
    assert len(list(run.glob("checkpoints/step-*.ckpt"))) == 6
    notes = [line.split()[1] for line in capsys.readouterr().out.splitlines() if line.startswith("  note:")]
    assert set(notes) == {"trainer.max_steps", "trainer.accelerator", "data.micro_batch_size", "the"}


def test_a_preset_counts_as_typed_only_in_what_it_says(source):
    config = compose_config(["experiment=shakespeare", "optim=muon", f"run_dir={source}", "resume=auto"])
    assert (config.optim.lr, config.model["heads"], config.data.seq_len) == (0.01, 8, 64)  # the preset's
    assert (config.optim.betas, config.model["rope_base"], config.checkpoint.keep) == ([0.5, 0.6], 50, 100)
    assert (config.data.path, config.data.micro_batch_size) == (str(jobs.corpus(source.parent)), 4)


def test_a_typed_default_wins(source):
    config = compose_config([f"run_dir={source}", "resume=auto", "seed=0", "optim=adamw"])
    assert (config.seed, config.optim.name, config.optim.lr) == (0, "adamw", 3e-3)


def test_going_back_keeps_as_many_checkpoints_as_the_latest_start_said(source, tmp_path):
    run = shutil.copytree(source, tmp_path / "run")
    OmegaConf.save(
        OmegaConf.merge(OmegaConf.load(run / "config.yaml"), {"checkpoint": {"keep": 7}}), run / "config.yaml"
    )
    config = compose_config([f"run_dir={run}", f"resume={run}/checkpoints/step-00000002.ckpt"])
    assert (config.checkpoint.keep, config.seed) == (7, 3)


@pytest.mark.parametrize("how", ["command", "function"])
@pytest.mark.parametrize("name", ["run", "export"])
def test_init_from_gives_the_model(source, tmp_path, name, how):
    run, corpus, start = tmp_path / "run", jobs.corpus(source.parent), source.parent / name
    words = [word for word in jobs.arguments(run, "trainer.max_steps=1") if not word.startswith("model.")]
    if how == "command":
        assert main([*words, f"init_from={start}"]) == 0
    else:  # As a program would that passes all the defaults along.
        train(jobs.composed(*words, "model.quant=none") | {"init_from": str(start)})
    tokens = data.split(data.prepare(corpus, data.load_tokenizer("bytes")).tokens, 0.006, 8)[0]
    inputs, targets = data.training_batch(tokens, seed=0, step=0, batch_size=8, seq_len=8)
    loss = F.cross_entropy(mhc.load_model(source)(inputs).flatten(0, 1), targets.flatten())
    assert jobs.column(run, "loss") == pytest.approx([loss.item()], rel=1e-6)
    assert mhc.load_model(run).config == mhc.load_model(source).config
    assert jobs.column(run, "lr") == [1.5e-3]  # The optimiser is new.


def test_init_from_gives_the_tokenizer_which_a_resume_then_has_itself(tmp_path):
    start = shutil.copytree(Path(__file__).parents[1] / "fixtures/v2/runs/pretrained", tmp_path / "start")
    run = tmp_path / "run"
    words = [word for word in jobs.arguments(run, "trainer.max_steps=1") if not word.startswith("model.")]
    assert main([*words, f"init_from={start}"]) == 0
    want = load_saved(start)
    shutil.rmtree(start)
    assert main([f"run_dir={run}", "resume=auto", "trainer.max_steps=2"]) == 0
    got = load_saved(run)
    assert (
        got.tokenizer.encode(jobs.TEXT[:99]) == want.tokenizer.encode(jobs.TEXT[:99]) != list(jobs.TEXT[:99].encode())
    )
    torch.testing.assert_close(got.model.state_dict(), want.model.state_dict(), atol=0.01, rtol=0)


def test_init_from_notes_no_other_ids_for_an_older_run_s_own_tokenizer():
    initial = read_initial_weights(Path(__file__).parents[1] / "fixtures/v2/runs/spelled")
    model = mhc.load_model(initial.source)
    assert initial.check(model, initial.model_config, initial.tokenizer.reading("auto")) == []
    assert "whose ids differ" in initial.check(model, initial.model_config, data.load_tokenizer("bytes"))[0]


def test_a_preset_that_asks_for_init_from_does_not_train_from_scratch(tmp_path, capsys):
    assert main(["experiment=anneal", f"data.path={jobs.corpus(tmp_path)}", f"run_dir={tmp_path}/run"]) == 1
    assert "needs init_from" in capsys.readouterr().err


class Notify(Callback):
    seen = None

    def __init__(self, url, api_key):
        Notify.seen = url, api_key


def contents(folder):
    for file in filter(Path.is_file, folder.rglob("*")):
        yield file.read_bytes()
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                yield from map(archive.read, archive.namelist())


def test_a_typed_secret_reaches_its_callback_and_no_file(tmp_path, capsys):
    named = [f"callbacks.notify._target_={__name__}.Notify", "callbacks.notify.api_key=hunter2"]
    url = "callbacks.notify.url='https://me:hunter3@localhost'"
    assert main(["-m", *jobs.arguments(tmp_path / "sweep", "trainer.max_steps=1", *named, url)]) == 0
    assert Notify.seen == ("https://me:hunter3@localhost", "hunter2")
    resume = [f"run_dir={tmp_path}/sweep/0", "resume=auto", "trainer.max_steps=2", *named]
    assert main(resume) == 1
    assert main([*resume, url]) == 0
    assert cli.main(["export", f"{tmp_path}/sweep/0", f"{tmp_path}/export"]) == 0
    printed = "".join(capsys.readouterr())
    assert "give callbacks.notify.url=... again" in printed
    assert (tmp_path / "sweep/multirun.yaml").exists()
    assert not any(b"hunter" in content for content in [printed.encode(), *contents(tmp_path)])


def test_a_preset_reads_its_secret_from_the_environment_again(source, tmp_path, monkeypatch):
    run, uri = shutil.copytree(source, tmp_path / "run"), "https://me:hunter2@localhost"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    OmegaConf.save(compose_config([f"run_dir={run}", "resume=auto", "logger=mlflow"]).stored(), run / "config.yaml")
    assert "hunter2" not in (run / "config.yaml").read_text()
    assert compose_config([f"run_dir={run}", "resume=auto"]).logger["mlflow"]["tracking_uri"] == uri
    assert compose_config([f"run_dir={run}", "resume=auto", "~logger.mlflow"]).logger == {"mlflow": None}
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    with pytest.raises(UsageError, match=r"logger\.mlflow\.tracking_uri has a secret"):
        compose_config([f"run_dir={run}", "resume=auto"])

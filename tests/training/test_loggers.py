"""Loggers, and the secrets that they and callbacks are given. Nothing here leaves the machine."""

import os
import socket
import traceback

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger

from mhc.errors import UsageError
from mhc.training.cli.app import main
from mhc.training.ranks import Interrupted, RunStopped
from tests.training import jobs
from tests.training.jobs import During, column, job, terminate

SECRET = "plum-4711-tree"


@pytest.fixture
def offline(monkeypatch, tmp_path):
    """Fails the test if this process reaches for the network. tests/conftest.py turns the services' reports off."""
    switches = {f"WANDB_{name}_DIR": str(tmp_path / "wandb-home") for name in ("CONFIG", "CACHE", "DATA")}
    for name, value in switches.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    attempts, connect = [], socket.socket.connect

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("this test has no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(
        socket.socket, "connect", lambda s, to: (connect if s.family == socket.AF_UNIX else refuse)(s, to)
    )
    yield
    assert attempts == []


def stop_and_resume(run, *callbacks, words):
    with pytest.raises(Interrupted):
        job(run, During([1], terminate), words=words, trainer__max_steps=3)
    job(run, *callbacks, words=words, resume="auto", trainer__max_steps=4)


def files_with_the_secret(folder):
    """`torch.save` does not compress, so a secret in a checkpoint is there to be read."""
    return [path for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


class Notifier(Callback):
    def __init__(self, url, api_key):
        self.url, self.api_key, self.steps = url, api_key, 0

    def on_train_batch_end(self, *_):
        assert SECRET in self.url
        assert self.api_key == SECRET
        self.steps += 1

    def on_train_end(self, trainer, module):
        assert self.steps == trainer.global_step

    def state_dict(self):
        return {"urls": [self.url], "api_key": self.api_key, "steps": self.steps}

    def load_state_dict(self, state):
        (self.url,), self.api_key, self.steps = state["urls"], state["api_key"], state["steps"]


NOTIFIER = [f"+callbacks.notify._target_={__name__}.Notifier", f"+callbacks.notify.api_key={SECRET}"]
NOTIFIER += [f"+callbacks.notify.url=https://me:{SECRET}@localhost/hook"]


@pytest.mark.parametrize("sharded", [False, True])
def test_a_callback_s_secret_is_in_no_file_or_message(tmp_path, capsys, sharded):
    words = [*NOTIFIER, "logger=[csv,tensorboard]", "callbacks=best", "callbacks.best.save_weights_only=false"]
    for steps in (2, 4):
        changes = [f"trainer.max_steps={steps}", f"checkpoint.sharded={sharded}", "resume=auto"]
        assert main(jobs.arguments(tmp_path / "run", *words, *changes)) == 0
    assert "callbacks.notify.url" in (tmp_path / "run/csv/version_1/hparams.yaml").read_text()
    assert files_with_the_secret(tmp_path) == []
    assert SECRET not in "".join(capsys.readouterr())


class Refused(CSVLogger):
    def __init__(self, save_dir, uri, when):
        super().__init__(save_dir)
        self.uri, self.when = uri, when
        self.fail("start")

    def fail(self, when):
        if when == self.when:
            raise ConnectionError(f"{self.uri} does not take {self.uri.split(':')[2].partition('@')[0]!r}")

    def log_metrics(self, metrics, step=None):
        self.fail("log")

    def finalize(self, status):
        self.fail("end")


@pytest.mark.parametrize("when", ["start", "log", "end"])
def test_a_logger_s_error_is_shown_without_its_password(tmp_path, when):
    logger = {"_target_": f"{__name__}.Refused", "uri": f"https://me:{SECRET}@localhost", "when": when}
    with pytest.raises((UsageError, RunStopped), match=r"logger\.mine.*@localhost does not take") as failure:
        job(tmp_path / "run", logger={"mine": logger}, trainer__max_steps=1)
    assert SECRET not in "".join(traceback.format_exception(failure.value))


@pytest.mark.slow
def test_mlflow_gets_one_run_over_all_starts(tmp_path, offline):
    import mlflow

    def look(module):
        states.append(client.get_run(module.trainer.logger.run_id).info.status)

    states, client = [], mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    stop_and_resume(tmp_path / "run", During([2], look), words=("logger=mlflow",))
    assert states == ["RUNNING"]
    (run,) = client.search_runs([client.get_experiment_by_name("mhc").experiment_id])
    assert (run.info.status, run.data.params["model.dim"]) == ("FINISHED", "16")
    assert (run.data.params["trainer.max_steps"], run.data.tags["trainer.max_steps"]) == ("3", "4")
    assert "model.dim" not in run.data.tags
    for name in ("loss", "val_loss"):
        history = sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, name))
        assert [value for _, value in history] == pytest.approx(column(tmp_path / "run", name))


@pytest.mark.slow
def test_wandb_gets_one_id_over_all_starts_and_another_for_the_next_job(tmp_path, offline):
    import wandb

    class Read(Callback):
        def on_validation_end(self, trainer, module):
            assert trainer.logger.experiment.config["model.dim"] == 16

    words = ("logger=wandb", "logger.wandb.offline=true")
    try:
        stop_and_resume(tmp_path / "run", words=words)
        job(tmp_path / "next", Read(), words=words, trainer__max_steps=1)
    finally:
        wandb.teardown()
    assert os.environ["WANDB_MODE"] == "offline"  # as tests/conftest.py set it
    ids = [{path.name for path in tmp_path.glob(f"{name}/wandb/offline-run-*/*.wandb")} for name in ("run", "next")]
    assert len(ids[0]) == len(ids[1]) == 1
    assert ids[0] != ids[1]
    (log,) = tmp_path.glob("next/wandb/offline-run-*/*.wandb")
    assert repr(jobs.summary(tmp_path / "next")["val_loss"]).encode() in log.read_bytes()


@pytest.mark.slow
def test_the_password_of_an_mlflow_store_is_in_no_file_or_message(tmp_path, offline, monkeypatch, capfd):
    """SQLite takes no password, so it ignores this one."""
    import wandb

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/store.db?password={SECRET}")
    words = ["logger=[mlflow,wandb,csv]", "logger.wandb.offline=true", *NOTIFIER, "resume=auto"]
    try:
        for steps in (2, 3):
            assert main(jobs.arguments(tmp_path / "run", *words, f"trainer.max_steps={steps}")) == 0
    finally:
        wandb.teardown()
    assert b"callbacks.notify.url" in (tmp_path / "store.db").read_bytes()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"no-such-store://me:{SECRET}@localhost")
    assert main(jobs.arguments(tmp_path / "run", "logger=mlflow", *NOTIFIER, "resume=auto")) == 1
    printed = "".join(capfd.readouterr())
    assert "logger.mlflow cannot start" in printed
    assert SECRET not in printed
    assert files_with_the_secret(tmp_path) == []

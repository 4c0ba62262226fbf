"""Callbacks, loggers, and our callback in someone else's LightningModule."""

import csv
import signal
import socket
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.plugins import MixedPrecision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mhc
from mhc.errors import UsageError
from mhc.training import Balancing
from mhc.training.cli.app import main
from mhc.training.ranks import Interrupted
from tests.training import jobs, nets
from tests.training.jobs import During, column, job, terminate


def test_callbacks_get_validation_hooks_and_metrics(tmp_path):
    run, recorder = tmp_path / "run", nets.Recorder()
    summary = job(run, recorder, trainer__max_steps=5, trainer__peak_flops=1e12)
    steps = [(step, metrics) for hook, step, metrics in recorder.seen if hook == "step"]
    validations = [(step, metrics["val_loss"]) for hook, step, metrics in recorder.seen if hook == "validation"]
    assert [step for step, _ in validations] == [2, 4, 5]
    assert [loss for _, loss in validations] == pytest.approx(column(run, "val_loss"))
    assert [metrics["loss"] for _, metrics in steps] == pytest.approx(column(run, "loss"))
    assert steps[0][1]["active_parameters"] == summary["active_parameters"] < summary["parameters"]
    flops = [rate * summary["flops_per_token"] for rate in column(run, "tokens_per_s")]
    assert column(run, "flops_per_s") == pytest.approx(flops)
    assert column(run, "mfu") == pytest.approx([rate / 1e12 for rate in flops])


@pytest.mark.parametrize("changes", [{"trainer__val_check_interval": None}, {"trainer__limit_val_batches": 0}])
def test_the_last_validation_is_never_left_out(tmp_path, changes):
    recorder = nets.Recorder()
    job(tmp_path / "run", recorder, trainer__max_steps=3, **changes)
    assert [step for hook, step, _ in recorder.seen if hook == "validation"] == [3]


def test_a_callback_can_validate_on_batches_of_its_own(tmp_path):
    class Again(Callback):
        def on_train_end(self, trainer, module):
            losses.append(module.validation_loss(trainer.datamodule.validation_batches()))
            assert module.model.training

    losses = []
    assert [job(tmp_path / "run", Again(), trainer__max_steps=1)["val_loss"]] == losses


class Logs(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.log("mine", float(trainer.global_step))


def test_a_resume_keeps_the_interval_the_logged_step_and_callbacks_states(tmp_path):
    run, recorder, changes = tmp_path / "run", nets.Recorder(), {"words": ("logger=csv",)}
    with pytest.raises(Interrupted):
        job(run, nets.Recorder(), During([3], terminate), **changes)
    job(run, recorder, Logs(), LearningRateMonitor("step"), resume="auto", **changes)
    assert [step for hook, step, _ in recorder.seen if hook == "validation"] == [4, 6]
    assert recorder.validations == 3
    first, second = (list(csv.DictReader(path.read_text().splitlines())) for path in sorted(run.glob("csv/*/*.csv")))
    losses = {int(row["step"]): float(row["loss"]) for row in first + second if row["loss"]}
    assert losses == pytest.approx(dict(enumerate(column(run, "loss"), 1)))
    assert [(row["step"], row["mine"]) for row in second if row["mine"]] == [("3", "4.0"), ("4", "5.0"), ("5", "6.0")]
    rates = [float(row["lr-Combined/pg1"]) for row in second if row["lr-Combined/pg1"]]
    assert rates == pytest.approx(column(run, "lr")[3:])


def test_a_state_that_is_not_plain_does_not_spoil_the_checkpoint(tmp_path, capsys):
    class Odd(Callback):
        def state_dict(self):
            return {"where": Path("here")}

    job(tmp_path / "run", Odd(), trainer__max_steps=1)
    job(tmp_path / "run", Odd(), trainer__max_steps=2, resume="auto")
    assert "Odd starts afresh" in capsys.readouterr().out


def test_early_stopping_saves_and_validates_on_the_whole_split(tmp_path):
    run = tmp_path / "run"
    stop = ["callbacks=[early-stopping,best]", "callbacks.early_stopping.patience=1", "logger=tensorboard"]
    shape = ["callbacks.early_stopping.min_delta=10", "data.val_fraction=0.03", "trainer.limit_val_batches=1"]
    assert main(jobs.arguments(run, *stop, *shape)) == 0
    assert jobs.summary(run)["step"] == jobs.saved_step(run) == 4
    job(tmp_path / "whole", trainer__max_steps=4, optim__total_steps=6, data__val_fraction=0.03)
    assert column(run, "val_loss")[-1] == column(tmp_path / "whole", "val_loss")[-1]
    best = mhc.load_model(run / "lightning/best.ckpt").state_dict()
    torch.testing.assert_close(best, mhc.load_model(run).state_dict(), rtol=0, atol=0)
    assert EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")[-1].step == 4


@pytest.mark.parametrize("monitor", ["val_los", "val_loss/web"])
def test_a_misnamed_monitor_is_refused_before_the_folder_is_made(tmp_path, capsys, monitor):
    assert main(jobs.arguments(tmp_path / "run", "callbacks=best", f"callbacks.best.monitor={monitor}")) == 1
    assert f"monitor={monitor}, which this run does not log: give val_loss" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_resume_does_not_warn_of_its_own_best_weights(tmp_path, recwarn):
    for steps in (2, 3):
        job(tmp_path / "run", words=("callbacks=best",), trainer__max_steps=steps, resume="auto")
    assert (tmp_path / "run/lightning/best.ckpt").exists()
    assert not [warning for warning in recwarn if "not empty" in str(warning.message)]


def test_lightning_installs_no_signal_handler_and_broadcasts_nothing(tmp_path):
    class Look(Callback):
        def on_validation_start(self, trainer, module):
            seen.append(signal.getsignal(signal.SIGTERM))
            assert callable(type(trainer.fit_loop.epoch_loop)._broadcast_sigterm_tensor)

    seen = []
    job(tmp_path / "run", Look(), trainer__max_steps=1)
    assert seen == [signal.getsignal(signal.SIGTERM)]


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


def stop_and_resume(run, *words):
    with pytest.raises(Interrupted):
        job(run, During([1], terminate), words=words, trainer__max_steps=3)
    job(run, words=words, resume="auto", trainer__max_steps=4)


@pytest.mark.slow
def test_mlflow_gets_one_run_over_all_starts(tmp_path, offline):
    import mlflow

    stop_and_resume(tmp_path / "run", "logger=mlflow")
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("mhc").experiment_id])
    assert (run.info.status, run.data.params["model.dim"]) == ("FINISHED", "16")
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
        stop_and_resume(tmp_path / "run", *words)
        job(tmp_path / "next", Read(), words=words, trainer__max_steps=1)
    finally:
        wandb.teardown()
    ids = [{path.name for path in tmp_path.glob(f"{name}/wandb/offline-run-*/*.wandb")} for name in ("run", "next")]
    assert len(ids[0]) == len(ids[1]) == 1
    assert ids[0] != ids[1]
    (log,) = tmp_path.glob("next/wandb/offline-run-*/*.wandb")
    assert repr(jobs.summary(tmp_path / "next")["val_loss"]).encode() in log.read_bytes()


class Mine(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.moe = mhc.MoE(8, 8, 4, 2, quant="none", balancer="loss-free", losses=[{"name": "balance", "weight": 1.0}])

    def training_step(self, x):
        return F.mse_loss(self.moe(x).float(), x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(module, batches, callback, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback], **quiet, **options).fit(module, iter(batches))


@pytest.mark.parametrize("scale", [None, 64.0])
def test_balancing_equals_a_plain_loop_with_accumulation(scale):
    batches, ours, plain = list(torch.randn(6, 2, 16, 8)), Mine(), Mine()
    plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", scale))] if scale else []
    fit(ours, batches, Balancing(), accumulate_grad_batches=2, plugins=plugins)
    optimizer = plain.configure_optimizers()
    for index, batch in enumerate(batches):
        with torch.autocast("cpu", torch.float16, enabled=bool(scale)):
            loss = plain.training_step(batch) + mhc.aux_loss(plain)
        (loss / 2).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
            mhc.update_balance(plain)
    assert plain.moe.router.bias.any()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=1e-4 if scale else 1e-6)


def test_balancing_moves_no_bias_in_a_step_that_overflows():
    module, scaler = Mine(), torch.amp.GradScaler("cpu", 2.0**100)
    fit(module, torch.randn(1, 2, 16, 8), Balancing(), plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
    assert scaler.get_scale() == 2.0**99
    assert not module.moe.router.bias.any()


def test_balancing_refuses_to_guess_under_manual_optimisation():
    module = Mine()
    module.automatic_optimization = False
    with pytest.raises(UsageError, match="aux_loss=False"):
        fit(module, torch.randn(1, 2, 16, 8), Balancing())

"""A user's callbacks: their hooks, their states, the best weights and early stops."""

import csv
import errno
import io
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mhc
from mhc.training.cli.app import main
from mhc.training.ranks import Interrupted, RunStopped
from tests.training import jobs, nets
from tests.training.jobs import During, column, crash, job, terminate

BEST = {"words": ("callbacks=best",)}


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
    assert "Odd starts from scratch" in capsys.readouterr().out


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


class Scores(Callback):
    """Gives the validations of some steps a `val_loss` of the test's choosing."""

    def __init__(self, **by_step):
        self.by_step = by_step

    def on_validation_end(self, trainer, module):
        trainer.callback_metrics["val_loss"] = torch.tensor(self.by_step.get(f"at_{trainer.global_step}", 9.0))


def best_step(run):
    return jobs.saved_step(run / "lightning/best.ckpt")


@pytest.mark.parametrize("best", [2, 4])  # The checkpoint of step 4 is saved before that step's validation.
def test_the_best_weights_outlive_a_move_of_the_run(tmp_path, best):
    job(tmp_path / "run", Scores(**{f"at_{best}": 1.0}), trainer__max_steps=4, **BEST)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    job(moved, Scores(at_6=2.0), resume="auto", **BEST)
    assert best_step(moved) == best
    job(moved, Scores(at_8=0.5), resume="auto", trainer__max_steps=8, **BEST)
    assert best_step(moved) == 8


def test_the_best_weights_outlive_a_crash_and_a_branch_has_its_own(tmp_path):
    run, changes = tmp_path / "run", BEST | {"checkpoint__every": 3}
    with pytest.raises(RuntimeError, match="power cut"):
        job(run, Scores(at_4=1.0), During([5], crash), **changes)
    assert jobs.saved_step(run) == 3
    job(tmp_path / "branch", Scores(at_6=8.0), resume=run, **changes)
    job(run, Scores(at_4=2.0, at_6=3.0), resume="auto", optim__lr=0.1, **changes)
    assert jobs.read_checkpoint(run / "lightning/best.ckpt").header["config"]["optim"]["lr"] != 0.1
    assert best_step(tmp_path / "branch") == 6


def test_the_best_weights_of_a_run_that_never_saved_are_set_aside(tmp_path):
    run, changes = tmp_path / "run", BEST | {"checkpoint__every": 0, "trainer__max_steps": 4}
    with pytest.raises(RuntimeError, match="power cut"):
        job(run, During([3], crash), **changes)
    weights = (best := run / "lightning/best.ckpt").read_bytes()
    with pytest.raises(RunStopped, match="would overwrite init_from"):
        job(run, init_from=best, **changes)
    job(run, resume="auto", optim__lr=0.0, **changes)
    assert [path.read_bytes() for path in best.parent.glob("best.ckpt.superseded-*")] == [weights]


def rewrite(path, change):
    torch.save(change(torch.load(path, weights_only=True)), path)


def test_the_best_weights_of_version_0_2_outlive_a_move(tmp_path):
    """That version kept Lightning's state with absolute paths, and only in the run's checkpoint: before the last
    validation.
    """

    def keep_state(module):
        torch.save(callback.state_dict(), state)

    run, state = tmp_path / "run", io.BytesIO()
    callback = ModelCheckpoint(run / "lightning", "best", "val_loss", enable_version_counter=False)
    job(run, During([4], keep_state), callback, trainer__max_steps=4)
    worse, better = column(run, "val_loss")
    assert worse > better
    rewrite(run / "checkpoints/last.ckpt", lambda c: c | {"callback_states": {callback.state_key: state.getvalue()}})
    rewrite(run / "lightning/best.ckpt", lambda content: content | {"callback_states": {}})
    moved = run.rename(tmp_path / "moved")
    job(moved, Scores(at_6=(worse + better) / 2), resume="auto", **BEST)
    assert best_step(moved) == 4
    job(moved, Scores(at_8=better - 0.1), resume="auto", trainer__max_steps=8, **BEST)
    assert best_step(moved) == 8


def test_the_best_file_is_whole_at_every_moment_of_a_save(tmp_path, monkeypatch):
    run, save, seen = tmp_path / "run", torch.save, []

    def fail_halfway(content, file):
        if "pytorch-lightning_version" in content and content["global_step"] == 4:
            file.write(b"PK")
            file.flush()
            seen.append((Path(file.name).parent, best_step(run)))  # What a kill would leave.
            raise OSError(errno.ENOSPC, "No space left on device")
        save(content, file)

    monkeypatch.setattr(torch, "save", fail_halfway)
    with pytest.raises(OSError, match=r"No space.*best\.ckpt"):
        job(run, Scores(at_4=1.0), **BEST)
    assert seen == [(run / "lightning", 2)]
    assert [path.name for path in (run / "lightning").iterdir()] == ["best.ckpt"]
    assert best_step(run) == 2


class StopAfterThree(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop |= trainer.global_step >= 3


def impatient(patience=1):
    return EarlyStopping("val_loss", min_delta=10, patience=patience)


@pytest.mark.parametrize(("stopper", "step"), [(impatient, 4), (StopAfterThree, 3)])
def test_a_run_that_a_callback_stopped_has_ended(tmp_path, capsys, stopper, step):
    run, changes = tmp_path / "run", {"resume": "auto", "trainer__max_steps": 10}
    first = job(run, stopper(), **changes)
    rows = jobs.rows(run)
    assert job(run, stopper(), **changes) == first == jobs.summary(run)
    assert "a callback has ended this run" in capsys.readouterr().out
    assert (first["step"], jobs.saved_step(run), jobs.rows(run)) == (step, step, rows)
    assert not list(run.rglob("*superseded*"))
    longer = shutil.copytree(run, tmp_path / "longer")
    assert job(longer, stopper(), resume="auto", trainer__max_steps=12)["step"] > step
    assert job(run, **changes)["step"] == 10


def test_more_patience_lets_a_stopped_run_train_on(tmp_path):
    run, changes = tmp_path / "run", {"resume": "auto", "trainer__max_steps": 12}
    assert [job(run, impatient(patience), **changes)["step"] for patience in (1, 3, 3)] == [4, 8, 8]


def test_a_run_that_version_0_2_stopped_early_has_ended(tmp_path):
    job(tmp_path / "run", impatient())
    rewrite(tmp_path / "run/checkpoints/last.ckpt", lambda c: {key: c[key] for key in c if key != "stop_rules"})
    assert job(tmp_path / "run", impatient(), resume="auto")["step"] == 4


def test_a_run_that_was_out_of_time_resumes(tmp_path):
    changes = {"resume": "auto", "trainer__max_time": "00:00:00:00"}
    assert [job(tmp_path / "run", **changes)["step"] for _ in range(2)] == [1, 2]


@pytest.mark.slow
def test_the_summary_has_the_back_ends_of_every_stage(tmp_path, monkeypatch):
    monkeypatch.setenv("MHC_BACKEND", "portable")
    stages = ["trainer.devices=2", "parallel.stages=2", "data.micro_batch_size=4"]
    assert main(jobs.arguments(tmp_path / "run", *stages, "model.dense_layers=1", "trainer.max_steps=1")) == 0
    used = jobs.summary(tmp_path / "run")["backends"]
    assert (used["dispatch"], used["cross_entropy"]) == ("portable", "portable")  # Only the second stage runs them.


@pytest.mark.slow
def test_two_ranks_stop_early_once_and_keep_their_best_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("MHC_BACKEND", "portable")
    words = ["callbacks=[early-stopping,best]", "callbacks.early_stopping.patience=1", "trainer.devices=2"]
    words += ["callbacks.early_stopping.min_delta=10", "parallel.experts=2", "checkpoint.sharded=true", "resume=auto"]
    assert main(jobs.arguments(tmp_path / "run", *words)) == 0
    first, best = jobs.summary(tmp_path / "run"), (tmp_path / "run/lightning/best.ckpt").read_bytes()
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert main(jobs.arguments(moved, *words)) == 0
    assert (jobs.summary(moved), jobs.saved_step(moved)) == (first, 4)
    assert (moved / "lightning/best.ckpt").read_bytes() == best

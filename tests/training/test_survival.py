"""One process: resuming, signals, kills, full disks, damage and non-finite steps."""

import errno
import json
import math
import os
import resource
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
import torch

import mhc
from benchmarks import kills
from mhc.errors import UsageError
from mhc.report.runs import find_runs
from mhc.training.hardware import peak_memory_mb
from mhc.training.ranks import Interrupted, RunStopped
from tests.training import jobs
from tests.training.jobs import During, assert_identical, column, crash, job, saved_step, tensors, terminate

MUON = {"optim": "muon", "data__micro_batch_size": 4}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken") / "run"
    job(run, **MUON)
    return run


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def finished(unbroken, run):
    return Path(shutil.copytree(unbroken, run))


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_the_step_and_the_run_resumes_exactly(run, unbroken, number):
    handler = signal.getsignal(number)
    with pytest.raises(Interrupted, match=number.name) as stop:
        job(run, During([3], lambda _: os.kill(os.getpid(), number)), **MUON)
    assert (stop.value.signal_number, saved_step(run), signal.getsignal(number)) == (number, 3, handler)
    assert not (run / "summary.json").exists()

    seen = []
    job(run, During(range(9), lambda module: seen.append(module.trainer.global_step + 1)), resume="auto", **MUON)
    assert seen == [4, 4, 5, 5, 6, 6]
    assert_identical(run, unbroken)
    assert column(run, "seconds") == sorted(column(run, "seconds"))


def test_after_a_crash_the_lost_steps_are_logged_once(run, unbroken):
    with pytest.raises(RuntimeError, match="power cut"):
        job(run, During([4], crash), **MUON)
    assert (saved_step(run), column(run, "step")) == (2, [1, 2, 3])
    with (run / "metrics.csv").open("a") as file:
        file.write("1")  # The start of a row.
    job(run, resume="auto", **MUON)
    assert_identical(run, unbroken)


@pytest.mark.parametrize("changes", [{"trainer__precision": "16-mixed"}, {"checkpoint__sharded": True}])
def test_the_loss_scale_and_sharded_folders_resume_exactly(tmp_path, run, changes):
    def overflow(module):
        module.model.head.weight.grad[0, 0] = math.inf

    job(tmp_path / "unbroken", During([1], overflow), **changes)
    with pytest.raises(Interrupted):
        job(run, During([1], overflow), During([3], terminate), **changes)
    job(run, resume="auto", **changes)
    assert_identical(run, tmp_path / "unbroken")
    scales = [jobs.read_checkpoint(path).header["precision_state"] for path in (run, tmp_path / "unbroken")]
    assert scales[0] == scales[1]


def test_a_signal_in_the_last_step_leaves_only_validation_to_do(run, unbroken):
    with pytest.raises(Interrupted):
        job(run, During([6], terminate), **MUON)
    assert job(run, resume="auto", **MUON)["val_loss"] == jobs.summary(unbroken)["val_loss"]
    assert_identical(run, unbroken)


def test_a_run_can_be_lengthened_or_branched(finished, unbroken, tmp_path, capsys):
    assert job(finished, resume="auto", trainer__max_steps=7, model__recompute=True, **MUON)["tokens"] == 7 * 64
    notes, rates = capsys.readouterr().out, column(finished, "lr")
    assert "trainer.max_steps was 6 and is now 7" in notes
    assert f"the learning rate jumps from {rates[5]:.3g} to {rates[6]:.3g}; optim.total_steps=6" in notes
    job(tmp_path / "branch", resume=unbroken / "checkpoints/step-00000004.ckpt", **MUON)
    assert column(tmp_path / "branch", "step") == [5, 6]
    torch.testing.assert_close(tensors(tmp_path / "branch"), tensors(unbroken), rtol=0, atol=0)


def test_a_run_folder_is_never_overwritten(finished, unbroken, tmp_path):
    other = tmp_path / "other.txt"
    other.write_text(jobs.TEXT.upper())
    before = contents(finished)
    for changes, message in [
        ({"resume": None}, "already has checkpoints: add resume=auto"),
        ({"resume": unbroken}, "already has checkpoints"),
        ({"model__dim": 32, "model__top_k": 1}, "model.dim was 16 and is now 32; model.top_k was 2"),
        ({"data__path": other}, "the corpus was data.path=.*corpus.txt.* is now data.path=.*other.txt"),
        ({"data__val_fraction": 0.5}, "data.val_fraction"),
        ({"optim": "adamw"}, "optim.name was muon and is now adamw"),
        ({"trainer__max_steps": 5}, "past trainer.max_steps=5"),
    ]:
        with pytest.raises(RunStopped, match=message):
            job(finished, **MUON | {"resume": "auto"} | changes)
        assert contents(finished) == before


def test_a_resume_names_every_setting_that_differs(finished, capsys):
    job(finished, resume="auto", health__every=7, data__text_field="body", optim__schedule="cosine", **MUON)
    assert [line.strip() for line in capsys.readouterr().out.splitlines() if "note" in line][1:] == [  # after data.path
        "note: data.text_field was text and is now body",
        "note: health.every was 50 and is now 7",
    ]
    with pytest.raises(RunStopped, match=r"model\.dim was 16.*differ too:.*seed was 0 and is now 1"):
        job(finished, resume="auto", model__dim=32, seed=1, **MUON)


@pytest.mark.parametrize("resume", [None, "auto"])
@pytest.mark.parametrize(
    "names",
    [
        ["config.yaml"],
        ["checkpoints/epoch=3.ckpt", "config.yaml", "metrics.csv"],
        ["checkpoints/last.ckpt"],
        ["checkpoints/notes.txt", "health.jsonl"],
    ],
)
def test_a_folder_that_is_no_run_keeps_its_files(run, names, resume):
    for name in names:
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text("model: mine")
    with pytest.raises((RunStopped, UsageError), match=r"would overwrite|last\.ckpt.*not a checkpoint"):
        job(run, resume=resume)
    assert {path: path.read_text() for path in run.rglob("*") if path.is_file()} == {
        run / name: "model: mine" for name in names
    }


def test_results_outlive_their_checkpoints(finished):
    for path in (finished / "checkpoints").iterdir():
        path.unlink()
    before = contents(finished)
    with pytest.raises(RunStopped, match="results but no checkpoint"):
        job(finished, resume="auto", **MUON)
    assert contents(finished) == before


def test_rows_that_a_spreadsheet_saved_outlive_a_resume(finished, unbroken):
    lines = (finished / "metrics.csv").read_text().replace(",", ";").replace(".", ",").splitlines()
    (finished / "metrics.csv").write_text("\r\n".join(f"note;{line}" for line in lines), "utf-8-sig")
    job(finished, resume="auto", trainer__max_steps=7, **MUON)
    assert column(finished, "loss")[:-1] == column(unbroken, "loss")
    assert [row["note"] for row in jobs.rows(finished)] == ["note"] * 6 + [""]
    assert find_runs([finished])[0].series("loss")[1].tolist() == column(finished, "loss")


def set_aside(run, name):
    (path,) = run.glob(f"{name}.superseded-*")
    return path.read_text()


def test_a_resume_from_an_earlier_checkpoint_sets_the_later_results_aside(finished):
    before = {name: (finished / name).read_text() for name in ("metrics.csv", "health.jsonl", "summary.json")}
    (finished / "checkpoints/step-00000006.ckpt").unlink()  # Only last.ckpt has that step now.
    job(finished, resume=finished / "checkpoints/step-00000004.ckpt", optim__lr=0.1, trainer__max_steps=5, **MUON)
    header, *rows = before["metrics.csv"].splitlines()
    assert set_aside(finished, "metrics.csv").splitlines() == [header, *rows[4:]]
    assert set_aside(finished, "health.jsonl").splitlines() == before["health.jsonl"].splitlines()[1:]
    assert set_aside(finished, "summary.json") == before["summary.json"]
    assert [saved_step(path) for path in finished.glob("checkpoints/*.superseded-*")] == [6]
    assert (column(finished, "step"), jobs.summary(finished)["step"]) == ([1, 2, 3, 4, 5], 5)


def test_a_finished_run_keeps_its_summary_until_it_has_another_result(finished):
    first = jobs.summary(finished)
    assert job(finished, resume="auto", **MUON) == first == jobs.summary(finished)
    assert job(finished, resume="auto", data__seq_len=4, **MUON)["val_loss"] != first["val_loss"]
    assert json.loads(set_aside(finished, "summary.json")) == first


@pytest.mark.parametrize("room", [0, 2_000, 50_000])  # bytes that a file may have
@pytest.mark.usefixtures("capsys")  # It keeps the output off the disk.
def test_a_resume_on_a_full_disk_loses_nothing_and_names_the_path(finished, unbroken, room):
    before, limits = contents(finished), resource.getrlimit(resource.RLIMIT_FSIZE)
    job(finished, resume="auto", **MUON)  # So that the corpus is in the cache.
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(RunStopped, match=f"too large: .*{finished}"):
            job(finished, resume="auto", trainer__max_steps=7, **MUON)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    after = contents(finished).values()
    for path, content in before.items():
        assert path.name == "config.yaml" or any(other.startswith(content) for other in after), path
    assert job(finished, resume="auto", **MUON)["val_loss"] == jobs.summary(unbroken)["val_loss"]
    assert_identical(finished, unbroken)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_lower_keep_removes_nothing_that_a_higher_one_kept(run, sharded):
    changes = {"checkpoint__every": 1, "checkpoint__sharded": sharded, "resume": "auto"}
    job(run, checkpoint__keep=100, trainer__max_steps=4, **changes)
    (run / "checkpoints/step-00000000.ckpt").write_text("not ours")
    for steps in (6, 8):
        job(run, checkpoint__keep=2, trainer__max_steps=steps, **changes)
    assert [int(path.stem[5:]) for path in sorted(run.glob("checkpoints/step-*"))] == [0, 1, 2, 3, 4, 7, 8]


def test_the_memory_that_resuming_takes_is_not_logged_as_the_model_s(finished):
    class Hungry(jobs.Callback):
        def load_state_dict(self, state):
            torch.ones(2**26)  # 256 MiB
            self.peak = peak_memory_mb(torch.device("cpu"))

        def state_dict(self):
            return {"any": 1}

    job(finished, Hungry(), resume="auto", trainer__max_steps=7, **MUON)
    summary = job(finished, hungry := Hungry(), resume="auto", trainer__max_steps=8, **MUON)
    assert column(finished, "peak_memory_mb")[-1] <= summary["peak_memory_mb"] + 1 < hungry.peak - 128


def test_a_folder_in_use_is_refused(run, unbroken):
    def intrude(_):
        with pytest.raises(RunStopped, match="another run is using"):
            job(run, resume="auto", **MUON)
        tries.append(True)

    tries = []
    job(run, During([1, 3], intrude), **MUON)
    assert tries
    assert_identical(run, unbroken)


def test_a_damaged_checkpoint_points_to_the_one_before(run, unbroken):
    job(run, **MUON)
    os.truncate(run / "checkpoints/last.ckpt", 1000)
    with pytest.raises(UsageError, match=r"damaged.*step-00000004\.ckpt"):
        job(run, resume="auto", **MUON)
    job(run, resume=run / "checkpoints/step-00000004.ckpt", **MUON)
    assert_identical(run, unbroken)
    assert len(list(run.glob("checkpoints/step-00000006.ckpt.superseded-*"))) == 1


@pytest.mark.parametrize("sharded", [False, True])
def test_a_full_disk_leaves_the_last_checkpoint_whole(run, unbroken, sharded):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = During([4], lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1])))
    try:
        with pytest.raises(RunStopped, match=r"cannot save.*too large.*step 2 is whole"):
            job(run, fill, checkpoint__sharded=sharded, **MUON)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["last.ckpt", "step-00000002.ckpt"]
    job(run, resume="auto", checkpoint__sharded=not sharded, **MUON)
    assert_identical(run, unbroken)


@pytest.mark.parametrize("sharded", [False, True])
def test_saving_needs_neither_links_nor_the_temp_folder(run, unbroken, monkeypatch, sharded):
    def unsupported(*_):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(Path, "hardlink_to", unsupported)
    monkeypatch.setattr(Path, "symlink_to", unsupported)
    monkeypatch.setattr(tempfile, "tempdir", str(run / "missing"))
    job(run, checkpoint__sharded=sharded, **MUON)
    assert_identical(run, unbroken)


@pytest.mark.slow
def test_kills_at_random_moments_lose_nothing(tmp_path):
    outcome = kills.survive(tmp_path, 2, seed=0, extra=[f"data.path={jobs.corpus(tmp_path)}"])
    assert outcome.kills >= 1  # On a busy machine the run may end before a kill arrives.
    assert outcome.losses == []


def poison_a_gradient(module):
    module.model.sublayers[1].weight.grad[0, 0] = math.nan


def test_a_non_finite_step_changes_nothing_and_is_logged(run, capsys):
    changes = {"optim": "muon", "trainer__max_steps": 5, "max_skipped_steps": 2, "checkpoint__every": 0}
    with pytest.raises(Interrupted):
        job(run, During([2], terminate), **changes)
    before = tensors(run)
    with pytest.raises(Interrupted):
        job(run, During([3], poison_a_gradient), During([3], terminate), resume="auto", **changes)
    assert saved_step(run) == 3
    torch.testing.assert_close(tensors(run), before, rtol=0, atol=0)
    assert "step 3 skipped" in capsys.readouterr().out
    assert job(run, During([5], poison_a_gradient), resume="auto", **changes)["skipped_steps"] == 2
    assert [math.isnan(norm) for norm in column(run, "grad_norm")] == [False, False, True, False, True]


@pytest.mark.parametrize("recompute", [False, True])
def test_steps_that_keep_failing_name_the_layer(run, recompute):
    def break_a_layer(module):
        moe = next(layer for layer in module.model.sublayers[1].modules() if isinstance(layer, mhc.MoE))
        moe.register_forward_hook(lambda _, inputs, output: output * math.inf)

    with pytest.raises(RunStopped, match=r"step 5, after 3 steps.*output of sublayers\.1\.branch"):
        job(run, During([2], break_a_layer), max_skipped_steps=3, model__recompute=recompute)
    assert saved_step(run) == 2
    assert all(tensor.isfinite().all() for tensor in tensors(run).values())


def test_a_gradient_that_keeps_failing_is_named(run):
    with pytest.raises(RunStopped, match=r"gradient of sublayers\.1\.weight"):
        job(run, During(range(9), poison_a_gradient), max_skipped_steps=2)


def test_weights_that_overflow_are_not_saved(run):
    def overflow(module):
        module.model.head.weight.data[0, 0] = math.inf

    with pytest.raises(RunStopped, match=r"head\.weight is not finite after step 4"):
        job(run, During([4], overflow))
    assert saved_step(run) == 2

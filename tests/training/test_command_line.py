"""What a command means: text as typed, a run's own settings, and a sweep's folders."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from mhc.training.cli.app import main
from mhc.training.cli.overrides import as_typed
from mhc.training.ranks import Interrupted
from tests.training import jobs
from tests.training.jobs import During, column, terminate

ROOT = Path(__file__).parents[2]


def parsed(word, sweep=False):
    override = OverridesParser.create().parse_overrides([as_typed(word, sweep)])[0]
    if override.is_sweep_override():
        return tuple(parsed(f"key={value}") for value in override.sweep_string_iterator())
    return override.value()


@pytest.mark.parametrize("key", ["run_dir", "data.path", "init_from", "sample.prompt", "++data.text_field"])
@pytest.mark.parametrize(
    "text",
    [
        *("2024_01_15", "1e3", "1.10", "true", "nan", "Hamlet, Prince of Denmark.txt", "a,b", "def ", " x", "it's"),
        *('\'Tis "so"', "[draft] notes.txt", "{a:1}", "range(3)", "a=b", "été (1)", "C:\\data, old\\"),
    ],
)
def test_text_stays_as_typed(key, text):
    assert parsed(f"{key}={text}") == text


@pytest.mark.parametrize(
    ("word", "sweep", "expected"),
    [
        ("data.path=null", False, None),
        ("sample.prompt=null", False, "null"),
        ("sample.prompt=[1,2]", False, "[1,2]"),
        ("sample.prompt=", False, ""),
        ("sample.prompt='Hello, world'", False, "Hello, world"),
        ("sample.prompt=Hello\\, world", False, "Hello, world"),
        ("run_dir=runs/${seed}", False, "runs/${seed}"),
        ("data.path=[2024_01, 'a,b',c (1).txt]", False, ["2024_01", "a,b", "c (1).txt"]),
        ("data.val_path=[[1.10,b], null]", False, [["1.10", "b"], None]),
        ("data.path=2024_01,2024_02", True, ("2024_01", "2024_02")),
        ("data.path=[1.10,b],c", True, (["1.10", "b"], "c")),
        ("data.path=choice(a,b)", True, ("a", "b")),
        ("sample.prompt=Hello, world", True, "Hello, world"),
        ("sample.prompt=a,b", True, ("a", "b")),
        ("optim.lr=1e-3", False, 0.001),
    ],
)
def test_lists_sweeps_and_quotes_keep_their_meaning(word, sweep, expected):
    assert parsed(word, sweep) == expected


def test_names_that_look_like_numbers_and_sweeps_reach_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("Hamlet, Prince.txt").write_text(jobs.TEXT)
    words = ["data.path=Hamlet, Prince.txt", "run_dir=2024_01_15", "sample.prompt=Hello, world", "trainer.max_steps=1"]
    assert main(["-m", *jobs.arguments(tmp_path / "run", *words)]) == 0
    assert OmegaConf.load("2024_01_15/0/config.yaml").sample.prompt == "Hello, world"


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A run stopped after step 3, beside the same run unbroken."""
    folder, changes = tmp_path_factory.mktemp("stopped"), {"optim": "muon", "sample__prompt": "${cost}"}
    jobs.job(folder / "unbroken", **changes)
    with pytest.raises(Interrupted):
        jobs.job(folder / "run", During([3], terminate), trainer__deterministic=None, **changes)
    return folder


@pytest.mark.parametrize(
    "words",
    [
        ["run_dir=moved", "resume=auto"],
        ["run_dir=moved", "resume=auto", "+trainer.deterministic=null", "logger=csv", "optim.momentum=0.95"],
        ["run_dir=moved", "resume=moved/checkpoints/step-00000002.ckpt"],
        ["--config-path", "moved", "--config-name", "config", "resume=auto", "sample.prompt=a"],
        ["-cp=moved", "-cn=config.yaml", "resume=auto", "sample.prompt=a", "compile=false"],
    ],
)
def test_a_run_goes_on_with_its_own_settings(stopped, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(stopped / "run", "moved")
    assert main(words) == 0
    jobs.assert_identical(tmp_path / "moved", stopped / "unbroken")
    assert [path.name for path in tmp_path.iterdir()] == ["moved"]
    assert jobs.saved_step(stopped / "run") == 3


def test_saved_settings_import_nothing_unless_trusted(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_callbacks.py").write_text("from lightning.pytorch import Callback as Mine\n")
    named = "+callbacks.mine._target_=my_callbacks.Mine"
    extra = ["trainer.max_steps=1", "logger=csv", "trust_code=true", named]
    assert main(jobs.arguments(tmp_path / "run", *extra)) == 0
    del sys.modules["my_callbacks"]
    assert main(["run_dir=run", "resume=auto"]) == 1
    assert "names my_callbacks.Mine, and" in capsys.readouterr().err
    assert "my_callbacks" not in sys.modules
    assert main(["run_dir=run", "resume=auto", named]) == 0
    assert main(["run_dir=run", "resume=auto", "trust_code=true"]) == 0
    del sys.modules["my_callbacks"]


def arms(sweep):
    configs = {path.parent.name: OmegaConf.load(path) for path in sweep.glob("*/config.yaml")}
    assert {path.name for path in sweep.iterdir()} == {*configs, "multirun.yaml"}
    return {name: (config.optim.lr, config.seed, config.trainer.max_steps) for name, config in configs.items()}


@pytest.mark.slow
def test_a_job_finds_its_folder_by_its_settings(tmp_path, capsys):
    def run(*words):
        return main(["-m", *jobs.arguments(sweep, "resume=auto", "model.layers=1", *words)])

    sweep = tmp_path / "sweep"
    assert run("optim.lr=0.0001,0.1", "seed=0", "trainer.max_steps=1") == 0
    first = [jobs.summary(sweep / name)["val_loss"] for name in "01"]
    assert run("optim.lr=0.0001,0.1", "seed=0,1", "trainer.max_steps=1") == 0
    assert arms(sweep) == {"0": (0.0001, 0, 1), "1": (0.1, 0, 1), "2": (0.0001, 1, 1), "3": (0.1, 1, 1)}
    assert [jobs.summary(sweep / name)["val_loss"] for name in "01"] == first

    assert (
        run("optim.lr=0.1", "seed=1", "trainer.max_steps=2") == 0
    )  # A longer job goes on; a swept length is a new one.
    assert run("optim.lr=0.1", "seed=1", "trainer.max_steps=3,2") == 0
    assert (arms(sweep)["3"], arms(sweep)["4"], len(arms(sweep))) == ((0.1, 1, 2), (0.1, 1, 3), 5)
    assert column(sweep / "3", "step") == [1, 2]
    assert main([f"run_dir={sweep}", "resume=auto"]) == 1
    assert "a sweep's folder" in capsys.readouterr().err


def test_a_sweep_of_bad_jobs_leaves_no_folder(tmp_path):
    assert main(["-m", *jobs.arguments(tmp_path / "sweep", "seed=-1,-2")]) == 1
    assert not (tmp_path / "sweep").exists()


# Ctrl-C reaches the whole pipeline: the reader goes, and then the step ends.
CTRL_C = """
import os, signal, sys
from lightning.pytorch import Callback
from mhc.training.cli.app import main

class Slow(Callback):
    def on_after_backward(self, trainer, module):
        if trainer.global_step == 2:
            print("in the step", flush=True)
            sys.stdin.readline()
            print("nobody reads this")
            print("or this", file=sys.stderr)

sys.exit(main([*sys.argv[1:], "+callbacks.slow._target_=__main__.Slow"]))
"""


@pytest.mark.slow
def test_ctrl_c_saves_though_the_reader_of_the_output_has_gone(tmp_path):
    words = jobs.arguments(tmp_path / "run", "trainer.enable_progress_bar=true")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, "-c", CTRL_C, *words], cwd=ROOT, **pipes) as process:
        assert any(b"in the step" in line for line in process.stdout)
        process.stdout.close()
        process.send_signal(signal.SIGINT)
        process.stdin.close()
        assert process.wait(120) == 130
    assert jobs.saved_step(tmp_path / "run") == 3


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        jobs.job(tmp_path / "run", During([1], interrupt))
    assert signal.getsignal(signal.SIGINT) is handler
    assert not os.listdir(tmp_path / "run/checkpoints")

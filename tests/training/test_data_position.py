"""Whole runs, on a token file in which each id is its own position."""

import numpy as np
import pytest
from lightning.pytorch import Callback

from mhc.errors import UsageError
from mhc.formats.checkpoint import step_file
from mhc.training.run import train
from tests.training import jobs


class Windows(Callback):
    def __init__(self, after_step=lambda: None):
        self.inputs, self.after_step = [], after_step

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.inputs += batch.inputs.tolist()
        self.after_step()


@pytest.fixture
def run(tmp_path):
    np.arange(1000, dtype="<u2").tofile(tmp_path / "a.bin")
    np.arange(1000, 2000, dtype="<u2").tofile(tmp_path / "b.bin")

    def run(name, windows=None, **changes):
        sources = {"data__path": [str(tmp_path / "a.bin"), str(tmp_path / "b.bin")], "data__weights": [3, 1]}
        windows = windows or Windows()
        train(jobs.settings(tmp_path / name, model__vocab_size=2000, **sources | changes), [windows])
        return windows.inputs

    return run


def test_a_run_that_changes_at_each_resume_repeats_no_token(run, tmp_path):
    whole = run("whole", trainer__max_steps=4)
    drawn = run("parts", trainer__max_steps=4)[:16]
    # This one was saved while the next batch was already fetched.
    earlier = tmp_path / "parts/checkpoints" / step_file(2)
    drawn += run("parts", resume=earlier, trainer__max_steps=4, data__batch_size=4)
    drawn += run("parts", resume="auto", trainer__max_steps=5)
    assert drawn == whole

    drawn += run("parts", resume="auto", trainer__max_steps=7, data__weights=[1, 3], seed=5)
    drawn += run("parts", resume="auto", trainer__max_steps=9, data__seq_len=16)
    tokens = [token for window in drawn for token in window]
    assert len(set(tokens)) == len(tokens) == 7 * 8 * 8 - 2 * 4 * 8 + 2 * 8 * 16


@pytest.mark.parametrize("content", [bytes(2000), b""], ids=["rewritten", "cut"])
def test_a_token_file_that_changes_stops_the_run(run, tmp_path, content):
    with pytest.raises(UsageError, match=r"token file .*b\.bin was rewritten or cut"):
        run("run", Windows(lambda: (tmp_path / "b.bin").write_bytes(content)))

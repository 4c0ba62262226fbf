"""How the trainer uses Lightning's loop."""

import signal

import pytest
from lightning.pytorch import Callback

from tests.training import nets
from tests.training.jobs import job


@pytest.mark.parametrize("changes", [{"trainer__val_check_interval": None}, {"trainer__limit_val_batches": 0}])
def test_the_last_validation_is_never_left_out(tmp_path, changes):
    recorder = nets.Recorder()
    job(tmp_path / "run", recorder, trainer__max_steps=3, **changes)
    assert [step for hook, step, _ in recorder.seen if hook == "validation"] == [3]


def test_lightning_installs_no_signal_handler_and_broadcasts_nothing(tmp_path):
    class Look(Callback):
        def on_validation_start(self, trainer, module):
            seen.append(signal.getsignal(signal.SIGTERM))
            assert callable(type(trainer.fit_loop.epoch_loop)._broadcast_sigterm_tensor)

    seen = []
    job(tmp_path / "run", Look(), trainer__max_steps=1)
    assert seen == [signal.getsignal(signal.SIGTERM)]

"""Lightning's WeightAveraging callbacks in the trainer."""

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EMAWeightAveraging

import mhc
from mhc.errors import UsageError
from mhc.training.evaluate import evaluate
from mhc.training.ranks import Interrupted
from tests.training import jobs
from tests.training.jobs import During, column, job, tensors, terminate

EMA = ("+callbacks.ema._target_=lightning.pytorch.callbacks.EMAWeightAveraging", "+callbacks.ema.decay=0.7")
MODEL = {"model__hash_layers": 1, "model__tie_embeddings": True, "model__quant": "none", "trainer__max_steps": 4}


class Average(Callback):
    """The same average, in float64."""

    def __init__(self):
        self.values = {}

    def on_train_batch_end(self, trainer, module, *_):
        for name, value in module.model.state_dict().items():
            self.values[name] = 0.7 * self.values.get(name, value.double()) + 0.3 * value.double()


def test_the_saved_and_validated_model_is_the_average_and_training_is_unchanged(tmp_path):
    run, plain, expected = tmp_path / "run", tmp_path / "plain", Average()
    (tmp_path / "val.txt").write_text("7 times 7 is 49.\n" * 3)
    summary = job(run, words=(*EMA, "callbacks=best"), data__val_path=tmp_path / "val.txt", **MODEL)
    job(plain, expected, data__val_path=tmp_path / "val.txt", **MODEL)
    assert column(run, "loss") == column(plain, "loss")
    for path in (run, run / "lightning/best.ckpt"):
        saved = mhc.load_model(path).state_dict()
        torch.testing.assert_close(saved, expected.values, rtol=0, atol=1e-6, check_dtype=False)
    assert summary["val_loss"] == pytest.approx(evaluate(run, tmp_path / "val.txt", progress=False)["loss"])
    assert summary["val_loss"] != pytest.approx(jobs.summary(plain)["val_loss"])


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_an_average_resumes_exactly(tmp_path, precision):
    changes = MODEL | {"words": EMA, "trainer__precision": precision}
    job(tmp_path / "unbroken", **changes)
    with pytest.raises(Interrupted):
        job(tmp_path / "run", During([3], terminate), **changes)
    job(tmp_path / "run", resume="auto", **changes)
    jobs.assert_identical(tmp_path / "run", tmp_path / "unbroken")


def test_until_its_first_update_the_trained_weights_are_validated(tmp_path):
    job(tmp_path / "late", EMAWeightAveraging(update_starting_at_step=100), trainer__max_steps=2)
    job(tmp_path / "plain", trainer__max_steps=2)
    jobs.assert_identical(tmp_path / "late", tmp_path / "plain")


def test_a_subclass_s_hook_is_not_dropped_in_silence(tmp_path):
    class Chatty(EMAWeightAveraging):
        def on_train_start(self, *_):
            print("started")

    with pytest.raises(UsageError, match="Chatty overrides on_train_start"):
        job(tmp_path / "run", Chatty())


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"parallel__experts": 2}, {"parallel__stages": 2}])
def test_two_ranks_average_as_one_does(tmp_path, layout):
    changes = MODEL | {"words": EMA, "optim__eps": 1e-3, "optim__total_steps": 4}
    job(tmp_path / "one", **changes)
    job(tmp_path / "two", trainer__devices=2, **changes | layout | {"trainer__max_steps": 2})
    job(tmp_path / "two", trainer__devices=2, resume="auto", **changes, **layout)
    torch.testing.assert_close(tensors(tmp_path / "two"), tensors(tmp_path / "one"), rtol=0, atol=2e-5)
    assert column(tmp_path / "two", "val_loss") == pytest.approx(column(tmp_path / "one", "val_loss"), rel=1e-5)

"""init_from, mixtures of sources, and runs that the first release began."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import mhc
from mhc import cli, data
from mhc.training.ranks import Interrupted, RunStopped
from mhc.training.run import train
from tests.training import jobs
from tests.training.jobs import During, column, job, terminate

RELEASED = Path(__file__).parents[1] / "fixtures/v1"
OTHER = "".join(f"{a} plus {b} makes {a + b}; " for a in range(25) for b in range(25))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    (folder / "other.txt").write_text(OTHER)
    job(folder / "run", optim="muon", trainer__max_steps=2, model__quant="none")
    assert cli.main(["export", str(folder / "run"), str(folder / "export")]) == 0
    return folder


@pytest.mark.parametrize("name", ["run", "run/checkpoints/last.ckpt", "export"])
def test_init_from_takes_the_weights_and_nothing_else(source, tmp_path, name):
    run = tmp_path / "run"
    job(run, init_from=source / name, data__path=source / "other.txt", trainer__max_steps=1, model__quant="none")
    ids = torch.tensor(list(OTHER.encode()))
    batch = data.training_batch(ids[: -round(len(ids) * 0.006)].numpy(), seed=0, step=0, batch_size=8, seq_len=8)
    loss = F.cross_entropy(mhc.load_model(source / "run")(batch[0]).flatten(0, 1), batch[1].flatten())
    assert column(run, "loss") == pytest.approx([loss.item()], rel=1e-6)
    assert (column(run, "step"), column(run, "lr")) == ([1], [1.5e-3])
    assert {float(value) for name, value in jobs.tensors(run).items() if name.endswith("/step")} == {1}


def test_a_resume_needs_its_init_from_no_more(source, tmp_path, capsys):
    changes = {"init_from": shutil.copytree(source / "export", tmp_path / "export"), "trainer__max_steps": 2}
    job(tmp_path / "unbroken", model__rope_base=100.0, **changes)
    assert "note: model.rope_base was 10000.0 and is now 100.0" in capsys.readouterr().out
    with pytest.raises(Interrupted):
        job(tmp_path / "run", During([1], terminate), resume="auto", model__rope_base=100.0, **changes)
    shutil.rmtree(tmp_path / "export")
    job(tmp_path / "run", resume="auto", model__rope_base=100.0, **changes)
    jobs.assert_identical(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model__vocab_size": 300}, r"embedding\.weight is \[257, 16\] there and \[300, 16\] here; head\.weight is"),
        ({"model__layers": 3}, r"sublayers\.4\.weight is not there.*more\. .*model\.layers was 2 and is now 3"),
        ({"model__tie_embeddings": True}, r"head\.weight is not in this model"),
    ],
)
def test_init_from_names_the_weights_that_do_not_fit(source, tmp_path, changes, message):
    with pytest.raises(RunStopped, match=message):
        job(tmp_path / "run", init_from=source / "run", **changes)
    assert not (tmp_path / "run").exists()


def test_each_source_has_its_own_validation_loss(source, tmp_path):
    run, paths = tmp_path / "run", [str(source / "corpus.txt"), str(source / "other.txt")]
    summary = job(run, data__path=paths, data__weights=[3, 1], data__mask_documents=True, trainer__max_steps=3)
    model, losses = mhc.load_model(run), []
    for text in (jobs.TEXT, OTHER):
        held_out = torch.tensor(list(text.encode()))[-round(len(text) * 0.006) :]
        logits = torch.cat([model(window[None])[0] for window in held_out[:-1].split(8)])
        losses.append(F.cross_entropy(logits, held_out[1:]).item())
    names = [name for name in summary if name.startswith("val_loss/")]
    assert [summary[name] for name in names] == pytest.approx(losses, rel=1e-5)
    assert summary["val_loss"] == pytest.approx(0.75 * losses[0] + 0.25 * losses[1], rel=1e-5)
    assert [len(column(run, name)) for name in names] == [2, 2]


def test_documents_are_masked_in_training(tmp_path):
    (tmp_path / "lines.jsonl").write_text("".join(f'{{"text": "{number}"}}\n' for number in range(900)))
    changes = {"data__path": tmp_path / "lines.jsonl", "model__quant": "none", "model__init_std": 0.5}
    job(tmp_path / "run", data__mask_documents=True, trainer__max_steps=1, optim__lr=0, model__balancer=None, **changes)
    tokens = data.split(data.prepare(tmp_path / "lines.jsonl", data.load_tokenizer("bytes")).tokens, 0.006, 8)[0]
    inputs, targets = data.training_batch(tokens, seed=0, step=0, batch_size=8, seq_len=8)
    model = mhc.load_model(tmp_path / "run")
    parts = [part for row in inputs for part in row.tensor_split((row == 256).nonzero().flatten()) if len(part)]
    alone = F.cross_entropy(torch.cat([model(part[None])[0] for part in parts]), targets.flatten())
    assert len(parts) > 16
    assert column(tmp_path / "run", "loss") == pytest.approx([alone.item()], rel=1e-5)


@pytest.mark.parametrize("how", ["command", "function"])
def test_a_run_of_the_first_release_goes_on_with_new_settings_at_their_defaults(tmp_path, monkeypatch, capsys, how):
    monkeypatch.chdir(tmp_path)
    shutil.copy(RELEASED / "corpus.txt", tmp_path)
    checkpoint = RELEASED / "last.ckpt"
    if how == "command":
        assert cli.main(["train", f"resume={checkpoint}", "run_dir=run", "trainer.max_steps=21"]) == 0
    else:  # As a program would that keeps the settings of that time.
        config = jobs.read_checkpoint(checkpoint).header["config"]
        assert "init_from" not in config
        train(config | {"resume": str(checkpoint), "run_dir": "run", "trainer": config["trainer"] | {"max_steps": 21}})
    notes = [line.split()[1] for line in capsys.readouterr().out.splitlines() if line.startswith("  note:")]
    assert notes == ["trainer.max_steps", "the"]
    assert column(tmp_path / "run", "step") == [21]

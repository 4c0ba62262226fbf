"""One process: what a run computes, and what it leaves."""

import math
import resource

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from omegaconf import OmegaConf

import mhc
from mhc import data
from mhc.data.batches import Batch
from mhc.errors import UsageError
from mhc.models import Transformer
from mhc.parallel import build_seeded
from mhc.training import oom
from mhc.training.cli.app import main
from tests.training import jobs, nets
from tests.training.jobs import column, job, rows, tensors

IDS = torch.tensor(list(jobs.TEXT.encode()))
HELD_OUT = round(len(IDS) * 0.006)
KEPT = [0, 0, 1, 2, 8, 8, 8, 5]


class Keeping(Callback):
    """Leaves each row of a training batch only so many targets."""

    def __init__(self, counts):
        self.counts = torch.tensor(counts)[:, None]

    def on_train_batch_start(self, trainer, module, batch, _):
        batch.targets.masked_fill_(torch.arange(8) >= self.counts, -100)


class Gradients(Callback):
    """Keeps the latest step's gradients, from before they are clipped."""

    def on_after_backward(self, trainer, module):
        self.last = {name: weight.grad.clone() for name, weight in module.model.named_parameters()}


def tiny_transformer(seed):
    sizes = {"dim": 16, "layers": 2, "heads": 2, "num_experts": 4, "hidden_dim": 16, "sinkhorn_iters": 4}
    return build_seeded(lambda: Transformer(**sizes, quant="none"), seed)


def test_a_run_learns_and_leaves_its_folder(tmp_path, capsys):
    run = tmp_path / "run"
    extra = ["trainer.max_steps=25", "trainer.val_check_interval=10", "checkpoint.every=10", "optim.lr=0.02"]
    assert main(jobs.arguments(run, *extra, "sample.tokens=5", "trainer.enable_progress_bar=true")) == 0

    header = (run / "metrics.csv").read_text().splitlines()[0]
    assert header.startswith("step,tokens,seconds,loss,val_loss,grad_norm,lr,tokens_per_s,peak_memory_mb,")
    assert column(run, "step") == list(range(1, 26))
    assert column(run, "tokens") == [64 * step for step in range(1, 26)]
    assert [row["step"] for row in rows(run) if row["val_loss"]] == ["10", "20", "25"]
    summary = jobs.summary(run)
    assert (summary["step"], summary["tokens"]) == (25, 25 * 64)
    assert summary["seconds"] == pytest.approx(column(run, "seconds")[-1])
    assert summary["val_loss"] < 0.6 * math.log(257)
    assert {"read_streams", "write_streams"} <= summary["backends"].keys()
    assert OmegaConf.load(run / "config.yaml").optim.lr == 0.02
    names = sorted(path.name for path in (run / "checkpoints").iterdir())
    assert names == ["last.ckpt", "step-00000020.ckpt", "step-00000025.ckpt"]
    assert torch.load(run / "checkpoints/last.ckpt", weights_only=True)["format_version"] == 1
    out, err = capsys.readouterr()
    assert all(text in out for text in (f"{summary['val_loss']:.4f}", "read_streams=", "Sample:"))
    assert all(text in err for text in ("loss=", "tokens/s="))


def test_val_loss_is_the_cross_entropy_of_every_held_out_token(tmp_path):
    summary = job(tmp_path / "run", trainer__max_steps=2, trainer__limit_val_batches=1)
    model, held_out = mhc.load_model(tmp_path / "run"), IDS[-HELD_OUT:]
    assert (HELD_OUT - 1) % 8, "the last window should be a short one"
    with torch.no_grad():
        logits = torch.cat([model(window[None])[0] for window in held_out[:-1].split(8)])
    assert summary["val_loss"] == pytest.approx(F.cross_entropy(logits, held_out[1:]).item(), rel=1e-5)


@pytest.mark.parametrize("changes", [{}, {"data__micro_batch_size": 2, "model__recompute": True}])
def test_training_equals_a_plain_pytorch_loop(tmp_path, changes):
    run = tmp_path / "run"
    fixed = {"model__quant": "none", "optim__eps": 1e-4, "trainer__gradient_clip_val": 0.3, "seed": 3}
    job(run, trainer__max_steps=4, optim__schedule="linear", **fixed, **changes)

    model = tiny_transformer(seed=3)
    optimizer = torch.optim.AdamW(mhc.param_groups(model, 0.1), betas=(0.9, 0.95), eps=1e-4)
    losses, norms, rates = [], [], [1.5e-3, 3e-3, 3e-3, 1.65e-3]
    for step, rate in enumerate(rates):
        inputs, targets = data.training_batch(IDS[:-HELD_OUT].numpy(), seed=3, step=step, batch_size=8, seq_len=8)
        loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        (loss + mhc.aux_loss(model)).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3).item())
        losses.append(loss.item())
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        mhc.update_balance(model)

    assert min(norms) > 0.3, "clipping should be at work"
    assert column(run, "lr") == pytest.approx(rates)
    assert column(run, "loss") == pytest.approx(losses, rel=1e-5)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-4)
    torch.testing.assert_close(mhc.load_model(run).state_dict(), model.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("micro_batch_size", [None, 2])
@pytest.mark.parametrize("net", [None, "Net", "MeanOfTargets"])
def test_the_loss_is_the_mean_over_the_step_s_targets(tmp_path, net, micro_batch_size):
    run, shape = tmp_path / "run", {"model__quant": "none"} if net is None else {}
    words = () if net is None else ("model=custom", f"model._target_=tests.training.nets.{net}")
    gradients = Gradients()
    job(
        run,
        Keeping(KEPT),
        gradients,
        words=words,
        trainer__max_steps=1,
        data__micro_batch_size=micro_batch_size,
        **shape,
    )

    torch.manual_seed(0)
    model = nets.Net(257) if net else tiny_transformer(seed=0)
    batch = Batch(*data.training_batch(IDS[:-HELD_OUT].numpy(), seed=0, step=0, batch_size=8, seq_len=8))
    Keeping(KEPT).on_train_batch_start(None, None, batch, 0)
    assert [int(part.target_count()) for part in batch.split(2)] == [0, 3, 16, 13]
    loss = F.cross_entropy(model(batch.inputs).flatten(0, 1), batch.targets.flatten())
    (loss + mhc.aux_loss(model)).backward()
    assert column(run, "loss") == pytest.approx([loss.item()], rel=1e-5)
    assert column(run, "tokens") == [32]
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(gradients.last, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("words", [(), ("model=custom", "model._target_=tests.training.nets.MeanOfTargets")])
def test_a_step_with_no_target_is_finite(tmp_path, words):
    summary = job(tmp_path / "run", Keeping([0] * 8), words=words, trainer__max_steps=1)
    assert (column(tmp_path / "run", "loss"), summary["tokens"]) == ([0], 0)
    assert math.isfinite(column(tmp_path / "run", "grad_norm")[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"parallel__experts": 2},
        {"parallel__stages": 2},
        {"parallel__shard": 2, "parallel__reduce_every_micro_batch": True},
    ],
)
def test_ranks_with_unequal_targets_train_as_one_process(tmp_path, layout):
    changes = {"words": ("+callbacks.mask._target_=tests.training.nets.Masking",), "model__quant": "none"}
    changes |= {"trainer__max_steps": 3, "optim__eps": 1e-3}
    job(tmp_path / "one", **changes)
    job(tmp_path / "two", trainer__devices=2, data__micro_batch_size=2, **layout, **changes)
    assert column(tmp_path / "two", "tokens") == column(tmp_path / "one", "tokens") != [64, 128, 192]
    for name in ("loss", "grad_norm"):
        assert column(tmp_path / "two", name) == pytest.approx(column(tmp_path / "one", name), rel=1e-4)
    torch.testing.assert_close(tensors(tmp_path / "two"), tensors(tmp_path / "one"), rtol=0, atol=2e-5)


@pytest.mark.parametrize("cap", ["ulimit", "cgroup v1", "cgroup v2"])
def test_the_memory_of_a_job_is_its_cap(tmp_path, monkeypatch, cap):
    files = {
        "ulimit": {"own": ""},
        "cgroup v1": {"own": "5:cpu:/\n4:memory:/job\n", "memory/job/memory.limit_in_bytes": "1000\n"},
        "cgroup v2": {"own": "0::/job/step\n", "job/step/memory.max": "max\n", "job/memory.max": "1000\n"},
    }[cap]
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(oom, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(oom, "CGROUPS", tmp_path)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (500 if cap == "ulimit" else resource.RLIM_INFINITY,) * 2)
    assert oom.host_memory(ranks=2) == 1000


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data__seq_len": 500_000}, "8 x 500,000 tokens is too large for memory"),
        ({"data__batch_size": 500_000}, "500,000 x 8 tokens is too large for memory"),
        ({"model__layers": 1_000_000}, "model.layers=1000000 is too many"),
        ({"model__dim": 2**16}, "too large for memory: its [0-9,]+ parameters"),
        ({"model__dim": 2**40}, "too large for any memory"),
        ({"model__dim": 2**63}, "too large for any memory"),
        ({"model__num_experts": 10**9}, "too large for memory"),
        ({"model__vocab_size": 10**9}, "too large for memory"),
    ],
)
def test_what_cannot_fit_is_refused_in_one_line_before_the_corpus_is_read(tmp_path, monkeypatch, changes, message):
    monkeypatch.setattr(oom, "host_memory", lambda ranks: 6 * 2**30)
    with pytest.raises(UsageError, match=message) as refusal:
        job(tmp_path / "run", data__path="no-such-corpus.txt", **changes)
    assert "\n" not in str(refusal.value)
    assert not (tmp_path / "run").exists()


def test_a_sweep_honours_seed_0_and_outlives_a_bad_job(tmp_path, capsys):
    sweep = tmp_path / "sweep"
    assert main(["-m", *jobs.arguments(sweep, "seed=0,-1,1,0", "trainer.max_steps=1")]) == 1
    assert "seed must be" in capsys.readouterr().err
    first, other, again = (column(sweep / number, "loss") for number in "023")
    assert first == again != other


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-mixed", "64-true"])
def test_other_precisions_follow_fp32(tmp_path, precision):
    changes = {"optim": "muon", "trainer__max_steps": 3, "trainer__val_check_interval": None}
    job(tmp_path / "fp32", **changes)
    job(tmp_path / "other", trainer__precision=precision, **changes)
    for name in ("loss", "grad_norm", "val_loss"):
        assert column(tmp_path / "other", name) == pytest.approx(column(tmp_path / "fp32", name), rel=0.1)
    assert column(tmp_path / "other", "grad_norm") != column(tmp_path / "fp32", "grad_norm")
    assert mhc.load_model(tmp_path / "other")(IDS[None, :4]).isfinite().all()


def test_rows_can_be_thinned_and_sent_to_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = tmp_path / "run"
    steps = {"trainer__max_steps": 7, "trainer__log_every_n_steps": 3, "trainer__val_check_interval": 4}
    job(run, tensorboard=True, health__every=0, **steps)
    assert column(run, "step") == [3, 4, 6, 7]
    log = events.EventAccumulator(str(run / "tensorboard")).Reload()
    for name in ("loss", "val_loss"):
        assert [event.value for event in log.Scalars(name)] == pytest.approx(column(run, name))


def test_max_time_ends_with_a_checkpoint_and_a_summary(tmp_path):
    summary = job(tmp_path / "run", trainer__max_time="00:00:00:00", checkpoint__every=0)
    assert 0 < summary["step"] == jobs.saved_step(tmp_path / "run") < 6
    assert tensors(tmp_path / "run")

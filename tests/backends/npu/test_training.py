"""Training under Lightning, on the pretend device of `device`."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer

import mhc
from mhc.errors import UsageError
from mhc.training import npu
from mhc.training.hardware import choose_hardware
from tests.backends.npu import device, host
from tests.training import jobs

FUSED = dict.fromkeys(["read_streams", "write_streams", "dispatch", "grouped_mm", "swiglu", "combine"], "npu")
SMALL = {"model__dim": 512, "model__layers": 1, "model__stream_dtype": "bfloat16", "data__batch_size": 4}
SMALL |= {"data__val_fraction": 0.002, "trainer__max_steps": 2, "checkpoint__every": 0}

# `auto` must find the device. The hooks note where the work is done, and in which dtype.
ONE_DEVICE = """
import json, sys
from mhc.training.run import train
from lightning.pytorch import Callback

class Watch(Callback):
    def on_train_start(self, trainer, module):
        module.model.register_forward_hook(lambda _, inputs, logits: seen.add(f"{logits.device.type} {logits.dtype}"))

seen = set()
train(json.loads(sys.argv[1]), [Watch()])
print(json.dumps([sorted(seen), list(map(str, sys.modules["torch_npu"].npu.chosen))]))
"""


def run(tmp_path, chip, *arguments):
    command, environment = [sys.executable, *arguments], device.package(tmp_path, chip)
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def on_the_cpu(tmp_path):
    with mhc.use_backend("portable"):
        jobs.job(tmp_path / "cpu", **SMALL, trainer__precision="bf16-mixed")
    return tmp_path / "cpu"


@pytest.mark.skipif(host.real_npu(), reason="a process has room for one such device")
def test_auto_trains_on_one_npu_in_bf16_with_every_op_fused(tmp_path):
    config = jobs.settings(tmp_path / "run", **SMALL, trainer__accelerator="auto")
    seen, chosen = json.loads(run(tmp_path, "950", "-c", ONE_DEVICE, json.dumps(config)).splitlines()[-1])
    assert (seen, set(chosen)) == (["npu torch.bfloat16"], {"npu:0"})
    assert jobs.summary(tmp_path / "run")["backends"] == FUSED
    assert jobs.saved_step(tmp_path / "run") == 2
    assert_same_training(tmp_path / "run", on_the_cpu(tmp_path))


@pytest.mark.slow
@pytest.mark.skipif(host.real_npu(), reason="a process has room for one such device")
def test_two_npus_share_the_experts(tmp_path):
    changes = {"trainer__accelerator": "npu", "trainer__devices": 2, "parallel__experts": 2}
    script = "import json, sys; from mhc.training.run import train; train(json.loads(sys.argv[1]))"
    run(tmp_path, "a2", "-c", script, json.dumps(jobs.settings(tmp_path / "run", **SMALL, **changes)))
    summary = jobs.summary(tmp_path / "run")
    assert (summary["ranks"], summary["backends"]) == (2, FUSED)
    assert_same_training(tmp_path / "run", on_the_cpu(tmp_path))


def assert_same_training(run, other):
    for name in ("loss", "grad_norm", "val_loss"):
        assert jobs.column(run, name) == pytest.approx(jobs.column(other, name), rel=0.03), name


def hardware(**changes):
    return choose_hardware({"accelerator": "npu", "devices": 1, "num_nodes": 1, "precision": "auto"} | changes)


@pytest.fixture
def four_npus(monkeypatch):
    module = SimpleNamespace(is_available=lambda: True, device_count=lambda: 4, is_bf16_supported=lambda: True)
    monkeypatch.setattr(npu, "_npu", lambda: module)


@pytest.mark.usefixtures("four_npus")
def test_devices_are_read_as_lightning_reads_gpus():
    forms = [2, "2", -1, "-1", [3, 1], "1,", "0, 2"]
    every = [0, 1, 2, 3]
    assert list(map(npu.NPUAccelerator.parse_devices, forms)) == [[0, 1], [0, 1], every, every, [3, 1], [1], [0, 2]]


@pytest.mark.usefixtures("four_npus")
@pytest.mark.parametrize("devices", [0, 5, [4], [1, 1], [], "many"])
def test_devices_that_are_not_there_are_refused(devices):
    with pytest.raises(UsageError, match="does not suit the npu accelerator"):
        hardware(devices=devices)


@pytest.mark.usefixtures("four_npus")
def test_lightnings_own_choice_of_the_cpu_is_refused(monkeypatch):
    # torch has no device type "npu" in this process.
    monkeypatch.setattr(npu.NPUAccelerator, "get_parallel_devices", staticmethod(lambda _: [torch.device("meta")]))
    trainer = Trainer(accelerator=npu.NPUAccelerator(), devices=1, logger=False, enable_checkpointing=False)
    with pytest.raises(MisconfigurationException, match="the NPU accelerator was given the device cpu"):
        trainer.strategy.setup_environment()


def test_fp64_is_refused():
    with pytest.raises(UsageError, match="no fp64"):
        npu.precision_plugin("64-true")


@pytest.mark.skipif(host.real_npu() or torch.accelerator.is_available(), reason="auto has somewhere to go")
def test_an_unusable_npu_never_becomes_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(npu, "DEVICE_FILES", tmp_path)
    with pytest.raises(UsageError, match="accelerator=npu is not available here: torch_npu"):
        hardware()
    assert hardware(accelerator="auto").name == "cpu"
    (tmp_path / "davinci3").touch()
    with pytest.raises(UsageError, match=r"has Ascend NPUs, but torch_npu.*trainer\.accelerator=cpu"):
        hardware(accelerator="auto")
    assert hardware(accelerator="cpu").name == "cpu"

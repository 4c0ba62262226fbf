"""Ranks from SLURM, and one rank's failure as the end of all."""

import os
import re
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from mhc.errors import UsageError
from mhc.training.hardware import choose_hardware
from mhc.training.launch.cluster import torchrun_variables
from tests.parallel.launcher import launch
from tests.training import failures, jobs
from tests.training.slurm import batch_variables, srun_variables

ROOT = Path(__file__).parents[2]


def test_the_tasks_of_srun_are_ranks_with_neighbours_on_one_node(monkeypatch):
    places = [torchrun_variables(srun_variables(task, 8, nodes=2)) for task in range(8)]
    seen = sorted((int(place["RANK"]), int(place["GROUP_RANK"]), int(place["LOCAL_RANK"])) for place in places)
    assert seen == [(rank, rank // 4, rank % 4) for rank in range(8)]
    assert {place["MASTER_ADDR"] for place in places} == {"node07"}
    assert len({place["MASTER_PORT"] for place in places}) == 1

    for name, value in places[3].items():
        monkeypatch.setenv(name, value)
    trainer = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "precision": "auto"}
    hardware = choose_hardware(trainer)
    assert (hardware.world_size, hardware.num_nodes) == (8, 2)
    with pytest.raises(UsageError, match="srun started 4 ranks on each of 2 nodes"):
        choose_hardware(trainer | {"devices": 8})


@pytest.mark.parametrize(
    ("variables", "device", "neighbours"),
    [
        pytest.param({"SLURM_GPUS_PER_TASK": "1"}, "0", "1", id="--gpus-per-task=1"),
        pytest.param({"SLURM_GPUS_PER_TASK": "2", "CUDA_VISIBLE_DEVICES": "0,1"}, "0", "1", id="--gpus-per-task=2"),
        pytest.param({"CUDA_VISIBLE_DEVICES": "0"}, "0", "1", id="--gpu-bind=single:1"),
        pytest.param({"ROCR_VISIBLE_DEVICES": "3"}, "0", "1", id="--ntasks-per-gpu=1"),
        pytest.param({"SLURM_GPUS_PER_TASK": "1", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}, "3", "4", id="--gpu-bind=none"),
        pytest.param({"CUDA_VISIBLE_DEVICES": "0,1"}, "3", "4", id="too few, which is refused later"),
    ],
)
def test_a_task_uses_device_0_only_if_the_other_tasks_devices_are_hidden(variables, device, neighbours):
    place = torchrun_variables(srun_variables(3, 4) | variables)
    found = [place[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
    assert found == ["3", "4", device, neighbours]


@pytest.mark.parametrize(
    "variables",
    [
        {},
        batch_variables(8),
        srun_variables(0, 1) | {"SLURM_NTASKS": "8"},
        srun_variables(0, 8) | {"SLURM_STEP_ID": "4294967290", "SLURM_JOB_NAME": "interactive"},
        srun_variables(0, 8) | {"SLURM_JOB_NAME": "bash", "SLURM_PTY_PORT": "4000"},
    ],
    ids=["no slurm", "batch script", "srun -n1", "salloc", "srun --pty bash"],
)
def test_a_command_that_runs_once_waits_for_no_other_rank(variables):
    assert torchrun_variables(variables) == {}


def test_uneven_nodes_are_refused():
    with pytest.raises(UsageError, match="--ntasks-per-node"):
        torchrun_variables(srun_variables(0, 8, nodes=2) | {"SLURM_STEP_TASKS_PER_NODE": "6,2"})


@pytest.mark.parametrize(
    ("rank", "how", "printed"),
    [
        (1, "memory", r"(?s)Traceback.*error on rank 1, so all ranks stop: OutOfMemoryError: tried to allocate"),
        (1, "kill", "rank 1 has died"),
        (0, "kill", "rank 0 has died"),
    ],
)
def test_one_failure_ends_ranks_that_would_never_notice(tmp_path, rank, how, printed):
    ranks = launch(2, {"shared": failures.all_alike, "lone": partial(failures.one, tmp_path, rank, how)}, tmp_path)
    assert ranks["shared"] == ["no such corpus"] * 2
    assert ranks.exit_codes == [-signal.SIGKILL if (index, how) == (rank, "kill") else 1 for index in range(2)]
    assert len(re.findall(printed, (tmp_path / "stderr.log").read_text())) == 1


def test_ranks_meet_before_they_tokenise(tmp_path, monkeypatch):
    class Met(Exception):
        pass

    def meet(*args, **kwargs):
        raise Met

    for name, value in torchrun_variables(srun_variables(0, 2)).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(dist, "init_process_group", meet)
    with pytest.raises(Met):
        jobs.job(tmp_path / "run", data__path=tmp_path / "missing.txt")


@pytest.mark.slow
def test_the_documented_batch_script_saves_requeues_and_resumes(tmp_path):
    (script,) = re.findall(r"```sh\n(#!/bin/bash.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)
    for name, body in {
        "srun": f'exec {sys.executable} -m tests.training.slurm "$@"',
        "scontrol": f'echo "$@" >> {tmp_path}/scontrol.log',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    run = tmp_path / "run"
    script = re.sub(r"experiment=\S+", "", script)

    def attempt(steps):
        settings = jobs.arguments(run, f"trainer.max_steps={steps}", "parallel.experts=2")
        mock = {"MOCK_SETTINGS": " ".join(settings), "MOCK_PID_FILE": str(tmp_path / "pid")}
        mock |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "MASTER_PORT": str(find_free_network_port())}
        return subprocess.Popen(["bash", "-c", script], cwd=ROOT, env=os.environ | batch_variables(2) | mock)

    with attempt(99999) as first:
        while first.poll() is None and not (run / "checkpoints/last.ckpt").exists():
            time.sleep(0.05)
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGTERM)
    steps = jobs.saved_step(run) + 1
    assert attempt(steps).wait() == 0
    assert (tmp_path / "scontrol.log").read_text() == "requeue 4242\n"
    assert jobs.column(run, "step") == list(range(1, steps + 1))
    assert jobs.summary(run)["ranks"] == 2

"""Ranks from SLURM, and one rank's failure as the end of all."""

import os
import re
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from mhc.config import Config
from mhc.config.schema import TrainerConfig
from mhc.errors import UsageError
from mhc.training.hardware import choose_hardware
from mhc.training.launch import environment, launcher
from mhc.training.launch.environment import torchrun_variables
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
    hardware = choose_hardware(TrainerConfig(accelerator="cpu"))
    assert (hardware.world_size, hardware.num_nodes) == (8, 2)
    with pytest.raises(UsageError, match="srun started 4 ranks on each of 2 nodes"):
        choose_hardware(TrainerConfig(accelerator="cpu", devices=8))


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
        srun_variables(0, 8) | {"SLURM_JOB_NAME": "dev", "SLURM_PTY_PORT": "4000"},
        srun_variables(0, 8) | {"SLURM_JOB_NAME": "interactive", "SLURM_PTY_PORT": "4000"},
    ],
    ids=["no slurm", "batch script", "srun -n1", "salloc", "srun --pty bash", "srun -J dev --pty", "--pty in salloc"],
)
def test_a_command_that_runs_once_waits_for_no_other_rank(variables):
    assert torchrun_variables(variables) == {}


def test_the_tasks_of_an_srun_with_a_terminal_are_ranks_unless_a_shell_has_it():
    def ranks(task, pid):
        variables = {"SLURM_JOB_NAME": "bash", "SLURM_PTY_PORT": "4000", "SLURM_TASK_PID": str(pid)}
        return torchrun_variables(srun_variables(task, 8) | variables).get("WORLD_SIZE")

    assert ranks(0, os.getpid()) == ranks(3, os.getpid()) == "8"  # srun --pty -n8 mhc train
    ours, terminal = os.openpty()
    with subprocess.Popen(["cat"], stdin=terminal) as shell, subprocess.Popen(["cat"], stdin=subprocess.PIPE) as script:
        found = ranks(0, shell.pid), ranks(0, script.pid)  # The second is under an srun that was typed in the first.
        shell.kill()
    os.close(ours), os.close(terminal)
    assert found == (None, "8" if sys.platform == "linux" else None)


def pod(index, pods, devices):
    """What MindCluster gives the one process of a pod."""
    place = {"RANK": index, "WORLD_SIZE": pods * devices, "LOCAL_WORLD_SIZE": devices}
    place |= {"LOCAL_RANK": ",".join(map(str, range(devices))), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 2222}
    return {name: str(value) for name, value in place.items()}


@pytest.mark.parametrize(
    ("variables", "is_rank", "counts", "node"),
    [
        (pod(0, 1, 2), False, (2, 1), {"NODE_RANK": "0"}),
        (pod(2, 3, 2), False, (2, 3), {"NODE_RANK": "2"}),
        ({"LOCAL_RANK": "0"}, False, (2, 1), {}),
        (pod(2, 3, 1), True, (1, 3), {"GROUP_RANK": "2", "RANK": "2"}),
    ],
    ids=["one pod", "three pods", "a stray variable", "pods of one device"],
)
def test_a_pod_is_a_node_that_starts_its_own_ranks(variables, is_rank, counts, node):
    with patch.dict(os.environ, variables):
        environment.adopt_pod()
        environment.adopt_ranks()
        assert (environment.started_as_a_rank(), environment.counts(counts[0], 1)) == (is_rank, counts)
        assert node.items() <= os.environ.items()


@pytest.mark.slow
def test_a_pod_trains_though_lightning_cannot_be_imported_with_its_variables(tmp_path):
    words = [sys.executable, "-m", "mhc.cli", "train", *jobs.arguments(tmp_path / "run", "trainer.max_steps=1")]
    done = subprocess.run(words, cwd=ROOT, env=os.environ | pod(0, 1, 2), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (jobs.summary(tmp_path / "run")["ranks"], jobs.saved_step(tmp_path / "run")) == (1, 1)


def test_ranks_get_the_config_s_secrets_and_no_file_does(tmp_path):
    values = jobs.settings(tmp_path / "run")
    values["callbacks"] = {"alert": {"_target_": "alerts.Alert", "api_key": "hunter2-hunter2"}}
    seen = launcher.launch(failures.what_a_rank_sees, Config.from_dict(values), 1, 1)
    assert seen["key, reversed"] == "hunter2-hunter2"[::-1]
    assert "alerts.Alert" in seen["files"]
    assert "hunter2" not in seen["files"] + seen["environment"]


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

"""A mock of SLURM: the variables that its manual says a batch script and a task of srun get.

As a program it is `srun`, with two tasks on this machine.
"""

import os
import signal
import subprocess
import sys


def batch_variables(tasks, nodes=1):
    return {
        "ENVIRONMENT": "BATCH",
        "SLURM_JOB_ID": "4242",
        "SLURM_JOB_NAME": "mhc",
        "SLURM_NTASKS": str(tasks),
        "SLURM_NNODES": str(nodes),
        "SLURM_NODELIST": "localhost" if nodes == 1 else f"node[07-{6 + nodes:02}]",
        **dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"], "0"),
    }


def srun_variables(task, tasks, nodes=1):
    """Tasks go to the nodes in turn, as with --distribution=cyclic."""
    job = batch_variables(tasks, nodes)
    return job | {
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": str(tasks),
        "SLURM_STEP_NUM_NODES": str(nodes),
        "SLURM_STEP_TASKS_PER_NODE": f"{tasks // nodes}(x{nodes})",
        "SLURM_STEP_NODELIST": job["SLURM_NODELIST"],
        "SLURM_PROCID": str(task),
        "SLURM_LOCALID": str(task // nodes),
        "SLURM_NODEID": str(task % nodes),
    }


if __name__ == "__main__":
    command = sys.argv[sys.argv.index("mhc") + 1 :] + os.environ["MOCK_SETTINGS"].split()
    tasks = [
        subprocess.Popen([sys.executable, "-m", "mhc.cli", *command], env=os.environ | srun_variables(task, 2))
        for task in range(2)
    ]
    signal.signal(signal.SIGTERM, lambda *_: [task.terminate() for task in tasks])  # As `--signal` does.
    with open(os.environ["MOCK_PID_FILE"], "w") as file:
        file.write(str(os.getpid()))
    sys.exit(max(task.wait() for task in tasks))

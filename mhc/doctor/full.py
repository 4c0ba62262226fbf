"""`mhc doctor --full`: qualify a device by checking, training and timing on it. It needs only torch and Triton."""

import contextlib
import importlib.util
import json
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from mhc.backends import requested
from mhc.doctor import build, plan, quick
from mhc.doctor.sizes import full_sizes
from mhc.doctor.steps import FAILED, LEFT_OUT, OK, Outcome, Step, Worker
from mhc.files import atomic_write

BUDGET = 465  # seconds, so that a run on a GPU takes under 8 minutes. `attempt` says which steps give way.
HUNG = 600  # seconds for a step on any other device


def qualify(out: str | None = None) -> bool:
    """Run every step on the accelerator, or else on the CPU, and return whether none failed."""
    deadline, found = time.monotonic() + BUDGET, list(quick.devices())
    device, description = found[1] if len(found) > 1 else found[0]
    sizes, jobs = full_sizes(device), dict[str, Callable[[], Outcome]]()
    if device.type == "cuda" and requested() != "portable":
        jobs["build the kernels"] = partial(build.build, plan.first_uses(sizes), device, build.processes(device))
    with contextlib.closing(Worker(device)) as worker:
        jobs |= {step.name: partial(attempt, worker, step, deadline) for step in plan.plan(sizes)}
        return run(jobs, [*quick.surroundings(), f"{device}: {description}"], out)


def run(jobs: Mapping[str, Callable[[], Outcome]], header: list[str], out: str | None) -> bool:
    """Print each step as it starts and ends. `out` is written again after each, so that it survives a crash."""
    start, done = time.monotonic(), dict[str, Outcome]()
    _write(out, header, done, len(jobs))
    print(*header, "", sep="\n")
    for index, (name, job) in enumerate(jobs.items(), 1):
        began = time.monotonic()
        print(f"[{index:>2}/{len(jobs)} {began - start:3.0f} s] {name}: ", end="", flush=True)
        done[name] = job()._replace(seconds=round(time.monotonic() - began, 1))
        _write(out, header, done, len(jobs))
        print(_line(done[name]), flush=True)
    print(f"\n{_verdict(done, len(jobs))}" + (f"\nWrote {out}" if out else ""))
    return all(outcome.status != FAILED for outcome in done.values())


def attempt(worker: Worker, step: Step, deadline: float) -> Outcome:
    """Perform the step within its own time. On a GPU, a timing must also end before the deadline.

    So must a check once another has hung: the run has then failed, and every other step might hang too.
    """
    if missing := [name for name in step.needs if importlib.util.find_spec(name) is None]:
        return Outcome(LEFT_OUT, f"{missing[0]} is not installed")
    on_gpu = worker.device.type == "cuda"
    seconds = step.seconds if on_gpu else HUNG
    left = min(seconds, deadline - time.monotonic()) if on_gpu and (step.timing or worker.has_hung) else seconds
    with contextlib.suppress(TimeoutError):
        if left > 0:
            return worker.perform(step, left)
    if left < seconds or (step.timing and on_gpu):
        return Outcome(
            LEFT_OUT, f"out of time after {max(left, 0):.0f} s; a second run finds the kernels built, and gets further"
        )
    worker.has_hung = True
    return Outcome(FAILED, f"it did not end within {seconds:.0f} s")


def _line(outcome: Outcome) -> str:
    return f"{outcome.status}{f' on {outcome.back_ends}' if outcome.back_ends else ''}: {outcome.text}"


def _verdict(done: dict[str, Outcome], steps: int) -> str:
    names = {status: [name for name in done if done[name].status == status] for status in (OK, FAILED, LEFT_OUT)}
    counts = f"{len(names[OK])} of {steps} steps passed, {len(names[FAILED])} failed, {len(names[LEFT_OUT])} left out"
    unfinished = f", and {steps - len(done)} had not ended" if len(done) < steps else ""
    return "\n".join([f"{counts}{unfinished}.", *(f"  failed: {name}" for name in names[FAILED])])


def _write(out: str | None, header: list[str], done: dict[str, Outcome], steps: int) -> None:
    if out is None:
        return
    if Path(out).suffix.lower() == ".json":
        listed = [{"name": name, **outcome._asdict()} for name, outcome in done.items()]
        text = json.dumps({"machine": header, "steps": listed, "verdict": _verdict(done, steps)}, indent=1)
    else:
        lines = (f"{name}: {_line(outcome)}\n{outcome.traceback}".rstrip() for name, outcome in done.items())
        text = "\n".join([*header, "", *lines, "", _verdict(done, steps)])
    with atomic_write(Path(out).expanduser()) as path:
        path.write_text(text + "\n", encoding="utf-8")

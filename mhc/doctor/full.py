"""`mhc doctor --full`: qualify a device by checking, training and timing on it. It needs only torch and Triton."""

import contextlib
import importlib.util
import json
import os
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mhc.backends import UnavailableError
from mhc.backends.npu import vendor
from mhc.doctor import accuracy, quick, speed
from mhc.doctor.cases import CASES, Size
from mhc.doctor.steps import FAILED, LEFT_OUT, OK, Outcome, Step, Worker, perform
from mhc.files import atomic_write

BUDGET = 465  # seconds. On a GPU, timings end here, so that the whole takes under 8 minutes. No check is ever cut.
HUNG = 600  # seconds for one step
DEVICE_FILES = Path("/dev")
# Each driver's files there, and the variable that hides its devices.
DRIVERS = {
    "NVIDIA GPU": ("nvidia[0-9]*", "CUDA_VISIBLE_DEVICES"),
    "NPU": ("davinci[0-9]*", "ASCEND_RT_VISIBLE_DEVICES"),
}


def qualify(out: str | None = None) -> bool:
    """Run every step on the accelerator, or else on the CPU, and return whether none failed."""
    found = list(quick.devices())
    device, description = found[1] if len(found) > 1 else found[0]
    return run(plan(device), device, [*quick.surroundings(), f"{device}: {description}"], out)


def sizes(device: torch.device) -> tuple[list[Size], Size]:
    """Those of the checks, of which the first is also timed, and that of the training runs."""
    bf16, fp32 = partial(Size, device, torch.bfloat16), partial(Size, device, torch.float32)
    if device.type in ("cpu", "mps"):
        return [fp32(2048, 512), bf16(515, 256)], fp32(256, 64)
    return [bf16(16384, 4096), bf16(4099, 1024), fp32(4099, 1024)], bf16(2048, 1024)


def plan(device: torch.device) -> list[Step]:
    checked, small = sizes(device)
    steps = [Step(f"find the {kind}", partial(_unusable, kind)) for kind in _installed() if device.type == "cpu"]
    steps += [Step(f"{name}, {size}", partial(accuracy.check, name, size)) for size in checked for name in CASES]
    for call in quick.model_calls(device, min(checked[0].tokens, 1024), checked[0].dim):
        steps.append(Step(f"{call.op}, {Size(*call[1:5])}", partial(accuracy.check_against_portable, call)))
    models: dict[str, dict[str, Any]] = {
        "": {},
        ", single pass and int8 experts": {"single_pass": True, "expert_quant": "int8", "stream_dtype": small.dtype},
    }
    for name, options in models.items():
        steps.append(Step(f"train {accuracy.STEPS} steps{name}", partial(accuracy.train, small, **options)))

    size, liger = checked[0], device.type != "cpu" and importlib.util.find_spec("liger_kernel") is not None
    timings = {
        "HyperConnection": partial(speed.connections, size, "HyperConnection", liger),
        f"HyperSequential of {speed.DEPTH}": partial(speed.connections, size, "HyperSequential", liger),
        "MoE": partial(speed.moe, size, "none"),
        "MoE, int8 experts": partial(speed.moe, size, "int8"),
        "MoE, fp8 experts": partial(speed.moe, size, "fp8"),
        f"SinglePassSequential of {speed.DEPTH}": partial(speed.connections, size, "SinglePassSequential", False),
    }
    if liger:  # Last, as it tunes itself at length.
        timings["MoE beside Liger"] = partial(speed.moe, size, "none", liger)
    steps.append(Step("time a copy", partial(speed.copy_rate, device), timing=True))
    return steps + [Step(f"time {name}, {size}", work, timing=True) for name, work in timings.items()]


def _installed() -> list[str]:
    """The accelerators that have a driver here, and that the user has not hidden."""
    return [
        kind
        for kind, (files, visible) in DRIVERS.items()
        if any(DEVICE_FILES.glob(files)) and os.environ.get(visible) not in ("", "-1")
    ]


def _unusable(kind: str) -> str:
    """A pass on the CPU must not be taken for a pass on the accelerator."""
    if kind == "NPU":
        vendor.imported("torch_npu")  # It says why, if that is the cause.
    raise UnavailableError(
        f"this machine has {kind}s that torch {torch.__version__} cannot use, so only the CPU is checked. "
        f"If that is what you mean, set {DRIVERS[kind][1]} to nothing"
    )


def run(steps: list[Step], device: torch.device, header: list[str], out: str | None) -> bool:
    """Print each step as it starts and ends. `out` is written again after each, so that it survives a crash."""
    start, done = time.monotonic(), dict[str, Outcome]()
    _write(out, header, done, len(steps))
    print(*header, "", sep="\n")
    with contextlib.closing(Worker(device)) as worker:
        for index, step in enumerate(steps, 1):
            spent = time.monotonic() - start
            print(f"[{index:>2}/{len(steps)} {spent:3.0f} s] {step.name}: ", end="", flush=True)
            done[step.name] = perform(step, device) if device.type == "cpu" else _apart(worker, step, spent)
            print(_line(done[step.name]), flush=True)
            _write(out, header, done, len(steps))
    print(f"\n{_verdict(done, len(steps))}" + (f"\nWrote {out}" if out else ""))
    return all(outcome.status != FAILED for outcome in done.values())


def _apart(worker: Worker, step: Step, spent: float) -> Outcome:
    limited = step.timing and worker.device.type == "cuda"
    with contextlib.suppress(TimeoutError):
        if not limited or spent < BUDGET:
            return worker.perform(step, BUDGET - spent if limited else HUNG)
    if limited:
        return Outcome(LEFT_OUT, "out of time; a second run finds the kernels built, and gets further")
    return Outcome(FAILED, f"it did not end within {HUNG} s")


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

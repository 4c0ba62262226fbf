"""`mhc doctor`: which back end runs each op on this machine, how right it is, and how fast."""

import functools
import importlib.metadata
import importlib.util
import os
import platform
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import ModuleType

import torch

from mhc.backends import choice, portable, selfcheck
from mhc.backends.interface import Call, UnavailableError
from mhc.doctor import kernels
from mhc.doctor.errors import judge
from mhc.doctor.sizes import Size
from mhc.doctor.timing import best_seconds
from mhc.files import cache_dir

PACKAGES = ("mhc-moe", "torch", "triton", "torch-npu", "lightning", "hydra-core", "transformers", "liger-kernel")


@dataclass
class Finding:
    """What `auto` does with one call."""

    chosen: str = "portable"
    error: float | None = None
    speed_up: float | None = None
    mismatch: bool = False
    passed_over: dict[str, str] = field(default_factory=dict)


def examine() -> bool:
    """Print the findings, and return whether every kernel that loads is right."""
    print(*surroundings(), sep="\n")
    if choice.requested() != "auto":
        print("Below is what auto would choose.")
    healthy = True
    for device, description in devices():
        print(f"\n{device}: {description}\n  {'op':<18}{'dtype':<10}{'back end':<10}{'error':>8}{'speed-up':>10}")
        reasons: dict[tuple[str, str], list[str]] = {}
        for call in typical_calls(device):
            finding, dtype = diagnose(call), str(call.dtype).removeprefix("torch.")
            error = "-" if finding.error is None else f"{finding.error:.0e}"
            speed = "-" if finding.speed_up is None else f"{finding.speed_up:.1f}x"
            flag = "  MISMATCH" if finding.mismatch else ""
            print(f"  {call.op:<18}{dtype:<10}{finding.chosen:<10}{error:>8}{speed:>10}{flag}", flush=True)
            for name_and_reason in finding.passed_over.items():
                reasons.setdefault(name_and_reason, []).append(f"{call.op} ({dtype})")
            healthy &= not finding.mismatch
        for (name, reason), calls in reasons.items():
            which = "every op" if len(calls) == len(typical_calls(device)) else ", ".join(calls)
            print(f"  {name} was skipped for {which}: {reason}")
    print("\nErrors are against float64, and speed-ups against the portable path, forward and backward.")
    print("No mismatch." if healthy else "A kernel gives wrong results: MHC_BACKEND=portable avoids it.")
    return healthy


def surroundings() -> list[str]:
    """The versions and settings that a bug report needs."""
    names = "MHC_BACKEND", "MHC_TUNE", "MHC_CACHE_TAG", "TRITON_INTERPRET", "TASK_QUEUE_ENABLE"
    return [
        f"Python {platform.python_version()}, {platform.platform()}",
        ", ".join(f"{name} {_version(name)}" for name in PACKAGES),
        f"cache: {cache_dir()}",
        *(f"{name}={os.environ[name]}" for name in names if os.environ.get(name)),
    ]


def devices() -> Iterator[tuple[torch.device, str]]:
    capability = torch.backends.cpu.get_cpu_capability()
    yield torch.device("cpu"), f"{platform.machine()}, {capability}, threads: {torch.get_num_threads()}"
    if importlib.util.find_spec("torch_npu"):
        try:
            importlib.import_module("torch_npu")
        except Exception as failure:  # It fails in many ways when its toolkit is missing.
            print(f"\ntorch_npu does not import: {type(failure).__name__}: {failure}")
    for kind in ("cuda", "npu", "mps"):
        vendor = getattr(torch, kind, None)
        if vendor is not None and vendor.is_available():
            name = vendor.get_device_name(0) if hasattr(vendor, "get_device_name") else kind
            yield torch.device(kind, 0), f"{name}, one of {vendor.device_count()}"


def typical_calls(device: torch.device) -> list[Call]:
    """The usual form of each op that `--full` checks, at the size of a small model's layer."""
    sizes = (
        Size(device, dtype, 512 if device.type == "cpu" else 4096, 512) for dtype in (torch.float32, torch.bfloat16)
    )
    by_size = [kernels.calls(size, every_form=False).values() for size in sizes]
    return list(dict.fromkeys(call for calls in zip(*by_size, strict=True) for call in calls))


def diagnose(call: Call) -> Finding:
    finding = Finding()
    for kind, name in choice.BY_DEVICE.items():
        if kind != call.device.type:
            finding.passed_over[name] = f"it is for {kind} tensors"
        elif reason := _try(choice.module(name), call, finding):
            finding.passed_over[name] = reason
        else:
            finding.chosen = name
    return finding


def _try(backend: ModuleType, call: Call, finding: Finding) -> str | None:
    """Fill in the finding's figures, or say why this back end is no good."""
    if reason := "it has no such kernel" if call.op not in backend.OPS else backend.limit(call):
        return reason
    try:
        backend.load(call)
    except UnavailableError as failure:
        return str(failure)
    if fault := _fault(backend, call, finding):
        finding.mismatch = True
        return fault
    run = selfcheck.trial(call)
    slow, fast = best_seconds([functools.partial(run, each) for each in (portable, backend)], call.device)
    finding.speed_up = slow / fast
    return None


def _fault(backend: ModuleType, call: Call, finding: Finding) -> str | None:
    try:
        if fault := selfcheck.fault(backend, call):
            return fault
        with getattr(backend, "on_trial", nullcontext)(call.device):
            finding.error, where = kernels.largest_error(backend, call)
        judge(finding.error, where, kernels.limit_of(call))
    except Exception as failure:  # The other ops are still worth a report.
        return f"{type(failure).__name__}: {failure}"
    return None


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"

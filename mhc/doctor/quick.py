"""`mhc doctor`: which back end runs each op on this machine, how right it is, and how fast."""

import functools
import importlib.metadata
import importlib.util
import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import ModuleType

import torch

from mhc.backends import choice, portable, selfcheck
from mhc.backends.interface import MODEL_OPS, OPS, Bins, Call, UnavailableError
from mhc.files import cache_dir

PACKAGES = ("mhc-moe", "torch", "triton", "torch-npu", "lightning", "hydra-core", "transformers", "liger-kernel")
TURNS = 7


@dataclass
class Finding:
    """What `auto` does with one call."""

    chosen: str = "portable"
    error: float | None = None
    speed_up: float | None = None
    mismatch: bool = False
    passed_over: dict[str, str] = field(default_factory=dict)


def examine() -> bool:
    """Print the findings, and return whether every kernel that loads agrees with the portable path."""
    print(*surroundings(), sep="\n")
    if choice.requested() != "auto":
        print("Below is what auto would choose.")
    healthy = True
    for device, description in devices():
        print(f"\n{device}: {description}\n  {'op':<15}{'dtype':<10}{'back end':<10}{'error':>8}{'speed-up':>10}")
        reasons: dict[tuple[str, str], list[str]] = {}
        for call in typical_calls(device):
            finding, dtype = diagnose(call), str(call.dtype).removeprefix("torch.")
            error = "-" if finding.error is None else f"{finding.error:.0e}"
            speed = "-" if finding.speed_up is None else f"{finding.speed_up:.1f}x"
            flag = "  MISMATCH" if finding.mismatch else ""
            print(f"  {call.op:<15}{dtype:<10}{finding.chosen:<10}{error:>8}{speed:>10}{flag}", flush=True)
            for name_and_reason in finding.passed_over.items():
                reasons.setdefault(name_and_reason, []).append(f"{call.op} ({dtype})")
            healthy &= not finding.mismatch
        for (name, reason), calls in reasons.items():
            which = "every op" if len(calls) == len(typical_calls(device)) else ", ".join(calls)
            print(f"  {name} was skipped for {which}: {reason}")
    print("\nErrors and speed-ups are against the portable path, forward and backward.")
    print("No mismatch." if healthy else "A kernel disagrees with the portable path; auto will not use it.")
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
    """Each op at the size of a small model's layer."""
    calls = []
    for op in OPS:
        for dtype in [torch.float32] if op == "sinkhorn" else [torch.float32, torch.bfloat16]:
            call = Call(
                op, device, dtype, 512 if device.type == "cpu" else 4096, 512, 4, top_k=2, experts=8, out_dim=512
            )
            call = call._replace(quant="int8") if op in ("dispatch", "quantized_mm") else call
            calls.append(call._replace(bins=Bins(8, 0, 8)) if op == "dispatch" else call)
    return calls + model_calls(device, 512, 512)


def model_calls(device: torch.device, tokens: int, dim: int) -> list[Call]:
    """The reference model's other ops, which have kernels of ours only on a CPU. Attention's width is one head's."""
    ops = MODEL_OPS if device.type == "cpu" else ()
    return [Call(op, device, torch.float32, tokens, 64 if op == "attention" else dim, top_k=4) for op in ops]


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
    if fault := selfcheck.fault(backend, call) or _fault_at_full_size(backend, call, finding):
        finding.mismatch = True
        return fault
    run = selfcheck.trial(call)
    slow, fast = best_seconds([functools.partial(run, each) for each in (portable, backend)], call.device)
    finding.speed_up = slow / fast
    return None


def _fault_at_full_size(backend: ModuleType, call: Call, finding: Finding) -> str | None:
    try:
        with getattr(backend, "on_trial", nullcontext)(call.device):
            finding.error = selfcheck.error(backend, selfcheck.trial(call))
    except Exception as failure:  # The other ops are still worth a report.
        return f"at a larger size it fails with {type(failure).__name__}: {failure}"
    if finding.error > selfcheck.tolerance(call):
        return f"at a larger size it differs from the portable path by {finding.error:.2g}, relative"
    return None


def best_seconds(works: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """Each one's best time. They take turns, so that a slow spell hits all alike."""
    synchronize, times = torch.get_device_module(device).synchronize, [float("inf")] * len(works)
    for _ in range(TURNS):
        for index, work in enumerate(works):
            synchronize()
            start = time.perf_counter()
            work()
            synchronize()
            times[index] = min(times[index], time.perf_counter() - start)
    return times


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"

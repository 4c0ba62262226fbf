"""Everything that depends on the kind of device: accelerator, strategy, precision, speed and memory."""

import ctypes
import functools
import gc
import re
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.accelerators import Accelerator, CPUAccelerator, CUDAAccelerator, MPSAccelerator
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.strategies import ModelParallelStrategy, SingleDeviceStrategy, Strategy

from mhc.backends.cpu import memory
from mhc.config.schema import TrainerConfig
from mhc.errors import UsageError
from mhc.training import npu
from mhc.training.launch import environment

# `auto` takes the first that is available.
ACCELERATORS: dict[str, type[Accelerator]] = {
    "cuda": CUDAAccelerator,
    "npu": npu.NPUAccelerator,
    "mps": MPSAccelerator,
    "cpu": CPUAccelerator,
}
# Lightning looks a GPU up by a part of its name, and would take an L40S for an L4 or an A4000 for an A40.
LISTED_GPUS = r"\b(H100|A100|A40|A10G|A6000|L4|T4|V100S?|GeForce RTX)\b"
# TFLOP/s of dense matmuls. Lightning has these cards under names that no driver gives, at twice that, for sparse ones.
H200_TFLOPS = {
    "SXM": {"16": 989.5, "tf32": 494.5, "32": 67, "64": 67},
    "NVL": {"16": 835.5, "tf32": 417.5, "32": 60, "64": 60},
}


class Bfloat16Weights(HalfPrecision):
    """`bf16-true`. Lightning's would also round rotary frequencies and the biases of stock routers."""

    def convert_module(self, module: Any) -> Any:
        module.adapter.cast(module.model, torch.bfloat16)
        return module


@dataclass(frozen=True)
class Hardware:
    """What `trainer.accelerator`, `devices`, `num_nodes` and `precision` come to on this machine."""

    name: str
    accelerator: Accelerator
    devices: Any  # as Lightning takes them: a count or a list of indices
    num_nodes: int
    precision: str

    @property
    def local_devices(self) -> list[torch.device]:
        return self.accelerator.get_parallel_devices(self.devices)

    @property
    def world_size(self) -> int:
        return len(self.local_devices) * self.num_nodes

    def check_model(self, model: dict[str, Any]) -> None:
        """Refuse `model.*` settings that this device cannot compute, before any work is done."""
        if self.name == "npu":
            npu.refuse_missing_fp8(model)

    def strategy(self) -> Strategy:
        if self.world_size == 1:
            return SingleDeviceStrategy(self.local_devices[0])
        # This strategy only connects the ranks; `mhc.parallel.shard_model` lays the model out over them.
        return ModelParallelStrategy(
            data_parallel_size=self.world_size, tensor_parallel_size=1, save_distributed_checkpoint=False
        )

    def trainer_arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {
            "accelerator": self.accelerator,
            "devices": self.devices,
            "num_nodes": self.num_nodes,
            "precision": self.precision,
            "strategy": self.strategy(),
            # One device needs nothing from a cluster, so SLURM's variables must not be held against it.
            "plugins": [LightningEnvironment()] if self.world_size == 1 else [],
        }
        if plugin := self._precision_plugin():
            arguments |= {"precision": None, "plugins": [*arguments["plugins"], plugin]}
        return arguments

    def _precision_plugin(self) -> Precision | None:
        """Given an accelerator object, Lightning would autocast CUDA whatever the device."""
        if self.precision == "bf16-true":
            return Bfloat16Weights()
        if self.name == "npu":
            return npu.precision_plugin(self.precision)
        if self.precision.endswith("-mixed"):
            return MixedPrecision(self.precision, self.name)  # type: ignore[arg-type]
        return None


def choose_hardware(trainer: TrainerConfig) -> Hardware:
    """Resolve the `trainer` section's device settings, or say why this machine cannot meet them."""
    name = _accelerator_name(trainer.accelerator)
    accelerator = ACCELERATORS[name]()
    devices, num_nodes = environment.counts(trainer.devices, trainer.num_nodes)
    if name == "mps" and isinstance(devices, int) and devices * num_nodes > 1:
        raise UsageError("MPS has one device: add trainer.accelerator=cpu to run several ranks")
    try:
        devices = accelerator.parse_devices(accelerator.auto_device_count() if devices == "auto" else devices)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise UsageError(f"trainer.devices={devices} does not suit the {name} accelerator: {error}") from error
    hardware = Hardware(name, accelerator, devices, num_nodes, _precision(trainer.precision, name))
    _check_precision(hardware.precision, hardware.world_size)
    return hardware


def planned_precision(trainer: TrainerConfig, ranks: int) -> str:
    """The precision on devices that need not be here. Unless the settings name the CPU or MPS, they have bf16."""
    wanted = trainer.precision
    if wanted == "auto":
        wanted = "32-true" if trainer.accelerator in ("cpu", "mps") else "bf16-mixed"
    _check_precision(precision := _precision(wanted, "cpu"), ranks)
    return precision


def _check_precision(precision: str, ranks: int) -> None:
    if ranks > 1 and precision not in ("32-true", "bf16-mixed"):
        raise UsageError(f"trainer.precision={precision} runs on one device only: use 32-true or bf16-mixed")


def _accelerator_name(wanted: str) -> str:
    available = [name for name, kind in ACCELERATORS.items() if kind.is_available()]
    if wanted == "npu" and wanted not in available:
        raise UsageError(f"trainer.accelerator=npu is not available here: {npu.why_unavailable()}")
    if wanted == "auto" and available == ["cpu"]:
        npu.refuse_idle_npus()
    meant = {"auto": available, "gpu": ["cuda", "mps"]}.get(wanted, [wanted])
    for name in meant:
        if name in available:
            return name
    raise UsageError(f"trainer.accelerator={wanted} is not available here: use auto or {' or '.join(available)}")


def _precision(wanted: str | int, accelerator: str) -> str:
    if wanted == "auto":
        fast_bf16 = accelerator == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return "bf16-mixed" if fast_bf16 or (accelerator == "npu" and npu.has_bf16()) else "32-true"
    aliases = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
    precision = aliases.get(str(wanted), str(wanted))
    known = [*aliases.values(), "bf16-true"]
    if precision not in known:
        raise UsageError(f"trainer.precision must be auto or one of {', '.join(known)}, not {wanted!r}")
    return precision


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the CPU and one device; `torch.manual_seed` visits every kind, too slowly for each step."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def peak_flops(device: torch.device, precision: str) -> float | None:
    """One device's FLOP/s: a GPU's by its data sheet, and the CPU's by a matmul on this process's threads."""
    dtype = {"bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}.get(precision.split("-")[0])
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    if re.search(r"\bH200\b", name):
        tf32 = dtype is None and torch.get_float32_matmul_precision() != "highest"
        kind = "tf32" if tf32 else precision.removeprefix("bf")[:2]
        return 1e12 * H200_TFLOPS["NVL" if "NVL" in name else "SXM"][kind]
    if re.search(LISTED_GPUS, name):
        from lightning.fabric.utilities.throughput import get_available_flops

        return get_available_flops(device, dtype or torch.float32)
    return _matmul_rate(torch.get_num_threads()) if device.type == "cpu" else None


@functools.cache
def _matmul_rate(threads: int) -> float:
    size, times = 512 if threads <= 4 else 2048, []
    matrix = torch.ones(size, size, dtype=torch.float32, device="cpu")
    for _ in range(5):
        start = time.perf_counter()
        torch.mm(matrix, matrix)
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def reset_peak_memory(device: torch.device, same_job: bool = False) -> None:
    """Forget the peak of an earlier job of a sweep, or of loading, where the system allows it."""
    gc.collect()  # That job's model and trainer refer to each other.
    if not same_job:  # This job has set its pool up.
        memory.release()
    if device.type not in ("cpu", "mps"):
        runtime = torch.get_device_module(device)
        if runtime.is_initialized():  # Before that there is no peak, and CUDA, ROCm and torch_npu all raise.
            runtime.reset_peak_memory_stats(device)
    elif sys.platform == "linux":
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)  # glibc keeps freed memory, which would count towards this job.
        with suppress(OSError):  # Some containers forbid it; the peak is then the process's.
            Path("/proc/self/clear_refs").write_text("5")


def peak_memory_mb(device: torch.device) -> float:
    """The most memory, in MiB, that tensors have taken on a device, or that this process has on the CPU."""
    if device.type not in ("cpu", "mps"):
        return torch.get_device_module(device).max_memory_allocated(device) / 2**20
    if sys.platform == "win32":
        return float("nan")
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)

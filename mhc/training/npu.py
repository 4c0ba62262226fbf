"""Ascend NPUs for Lightning, which ships no accelerator for them."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import ModelParallelStrategy

from mhc.backends import UnavailableError
from mhc.backends.npu import vendor
from mhc.errors import UsageError
from mhc.fields import flatten

DEVICE_FILES = Path("/dev")  # The driver makes davinci0, davinci1, ... here.
# HCCL connects each group at its first collective, and by default waits only 120 s for a rank that is still
# tokenising or compiling, whatever timeout the process group has.
CONNECT_SECONDS = 1800


class NPUAccelerator(Accelerator):
    """Give a Trainer an instance, a strategy that names NPUs, and `precision_plugin`'s result for its precision."""

    def __init__(self) -> None:
        why_unavailable()  # This imports torch_npu, without which there is no torch.device("npu").

    def setup_device(self, device: torch.device) -> None:
        if device.type != "npu":  # Lightning's strategy "auto" takes the CPU for an accelerator it does not know.
            raise MisconfigurationException(
                f"the NPU accelerator was given the device {device}: "
                'pass strategy=SingleDeviceStrategy(torch.device("npu", 0))'
            )
        os.environ.setdefault("HCCL_CONNECT_TIMEOUT", str(CONNECT_SECONDS))
        _npu().set_device(device)

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        return _npu().memory_stats(device)

    def teardown(self) -> None:
        _npu().empty_cache()

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> list[int]:
        """A count, -1 for all, or indices as a list or as "0,2" -> indices."""
        present = list(range(NPUAccelerator.auto_device_count()))
        if isinstance(devices, str):
            devices = [int(part) for part in devices.split(",") if part.strip()] if "," in devices else int(devices)
        chosen = present if devices == -1 else list(range(devices) if isinstance(devices, int) else devices)
        if not chosen or len(set(chosen)) < len(chosen) or not set(chosen) <= set(present):
            raise MisconfigurationException(f"this machine has the NPUs {present}; ask for one or more, each once")
        return chosen

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("npu", index) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        return 0 if why_unavailable() else _npu().device_count()

    @staticmethod
    def is_available() -> bool:
        return why_unavailable() is None

    @staticmethod
    def name() -> str:
        return "npu"


class NPUParallelStrategy(ModelParallelStrategy):
    """Connects the ranks over HCCL without binding their group to a device, as Lightning would.

    torch makes a bound group's subgroups by splitting it, which HCCL's process group does not offer.
    """

    def __init__(self, *args: Any, timeout: timedelta | None = dist.default_pg_timeout, **kwargs: Any) -> None:
        super().__init__(*args, timeout=timeout, **kwargs)  # type: ignore[misc]
        self.timeout = timeout

    def setup_environment(self) -> None:
        assert self.accelerator is not None
        assert self.cluster_environment is not None
        if not dist.is_initialized():  # Lightning keeps a group that exists.
            self.accelerator.setup_device(self.root_device)
            self.set_world_ranks()
            cluster = self.cluster_environment
            os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
            dist.init_process_group("hccl", rank=self.global_rank, world_size=self.world_size, timeout=self.timeout)
        super().setup_environment()


class _ScaledPrecision(MixedPrecision):
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch_npu's loss scaler reads an entry that a checkpoint from another device lacks."""
        super().load_state_dict({"dynamic": True} | state_dict)


def _npu() -> Any:
    """`torch.npu`, which importing torch_npu creates."""
    return vendor.imported("torch_npu").npu


def why_unavailable() -> str | None:
    try:
        return None if _npu().is_available() else "torch_npu finds no device"
    except UnavailableError as error:
        return str(error)


def refuse_idle_npus() -> None:
    """For `auto`, on its way to the CPU: a machine with NPUs that cannot be used is badly set up, not CPU-only."""
    if any(DEVICE_FILES.glob("davinci[0-9]*")):
        raise UsageError(
            f"this machine has Ascend NPUs, but {why_unavailable()}. "
            "Fix that, or add trainer.accelerator=cpu if you mean to train on the CPU"
        )


def refuse_missing_fp8(model: dict[str, Any]) -> None:
    wanted = [key for key, value in flatten(model) if key.endswith("quant") and value == "fp8"]
    if wanted and not (found := vendor.platform()).has_fp8:
        remedy = " ".join(f"model.{key}=int8" for key in wanted)
        raise UsageError(f"model.{wanted[0]}=fp8 needs an Ascend 950, and this {found.chip} has no fp8: use {remedy}")


def has_bf16() -> bool:
    return _npu().is_bf16_supported()


def precision_plugin(precision: str) -> Precision | None:
    """What replaces `precision=` if that is mixed: by name, Lightning would autocast CUDA and leave the NPU in fp32."""
    if precision == "64-true":
        raise UsageError("an NPU has no fp64: use trainer.precision=bf16-mixed or 32-true")
    if precision == "bf16-mixed":
        return MixedPrecision("bf16-mixed", "npu")
    if precision == "16-mixed":
        return _ScaledPrecision("16-mixed", "npu", scaler=_npu().amp.GradScaler())
    return None

"""Finding the vendor's software: torch_npu, the chip, CANN's version, and the operators by name."""

import functools
import importlib
import importlib.util
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from mhc.backends import portable
from mhc.backends.interface import UnavailableError

Function = TypeVar("Function", bound=Callable[..., Any])

DEVICE_TYPE = "npu"
CHIPS = {"A2": range(220, 226), "A3": range(250, 257), "950": range(260, 261)}  # by torch_npu's SoC version

# The mHC operators are torch_npu's own on the 950 alone. A2 and A3 have others, which come with CANN from 9.1,
CANN_PACKAGE = "cann_ops_transformer"
CANN_NAMES = ("mhc_pre_sinkhorn", "mhc_pre_sinkhorn_backward", "mhc_post", "mhc_post_backward")
# and these twins of the 950's, from a package that users build.
OMNI_PACKAGE = "omni_training_custom_ops"
OMNI_NAMES = {
    "npu_mhc_sinkhorn": "npu_sinkhorn",
    "npu_mhc_sinkhorn_backward": "npu_sinkhorn_grad",
    "npu_mhc_pre": "npu_manifold_constrained_hyper_connection_pre",
    "npu_mhc_pre_backward": "npu_manifold_constrained_hyper_connection_pre_grad",
    "npu_mhc_post": "npu_ai_infra_manifold_constrained_hyper_connection_post",
    "npu_mhc_post_backward": "npu_ai_infra_mhc_post_grad",
}


class Platform(NamedTuple):
    chip: str  # a key of CHIPS
    cann: str  # such as "8.3.RC1"; old releases report ""

    @property
    def has_fp8(self) -> bool:
        """A2 and A3 cannot even cast to it."""
        return self.chip == "950"

    def cann_from(self, major: int, minor: int) -> bool:
        return tuple(map(int, re.findall(r"\d+", self.cann)[:2])) >= (major, minor)


@functools.cache
def _attempt(name: str) -> ModuleType | str:
    """The module, or why not. A failed import may have registered half of its operators, so there is one try."""
    try:
        return importlib.import_module(name)
    except Exception as error:  # ImportError without CANN, RuntimeError beside another accelerator, and more.
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            return f"{name} is not installed (see docs/ascend.md)"
        return f"{name} failed to import ({type(error).__name__}: {error})"


@functools.cache
def installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def imported(name: str) -> ModuleType:
    """One of the vendor's modules, or an `UnavailableError` that says why not."""
    module = _attempt(name)
    if isinstance(module, str):
        raise UnavailableError(module)
    return module


@functools.cache
def platform() -> Platform:
    imported("torch_npu")
    try:
        soc = imported("torch_npu.npu._backends").get_soc_version()
        cann = imported("torch_npu.npu.utils").get_cann_version()
    except (AttributeError, RuntimeError) as error:
        raise UnavailableError(f"torch_npu could not tell the chip and CANN's version: {error}") from error
    for chip, versions in CHIPS.items():
        if soc in versions:
            return Platform(chip, cann)
    raise UnavailableError(f"this chip (SoC version {soc}) is none of {', '.join(CHIPS)}")


def operator(name: str) -> Callable[..., Any]:
    """`torch.ops.npu.<name>`, or its twin for this chip. Every chip has every schema, so that alone proves nothing."""
    found, package, namespace = platform(), "torch_npu", torch.ops.npu
    if name in CANN_NAMES:
        imported(CANN_PACKAGE)
        package, namespace = CANN_PACKAGE, getattr(torch.ops, CANN_PACKAGE)
        if not hasattr(namespace, name):  # Some releases register a gradient only when its own module is imported.
            _attempt(f"{CANN_PACKAGE}.ops.{name}")
    elif name in OMNI_NAMES and found.chip != "950":
        imported(OMNI_PACKAGE)
        package, namespace, name = OMNI_PACKAGE, torch.ops.custom, OMNI_NAMES[name]
    elif name in OMNI_NAMES and not found.cann_from(9, 0):
        raise UnavailableError(f"{name} needs CANN 9.0 or later, not {found.cann!r}")
    if not hasattr(namespace, name):
        raise UnavailableError(f"this {package} has no {name}: upgrade it")
    return getattr(namespace, name)


def on_trial(device: torch.device) -> AbstractContextManager[Any]:
    """Launch operators from this thread, so that a refusal is an exception and the device stays usable.

    With TASK_QUEUE_ENABLE=2 the task queue's thread checks their arguments, and a refusal there ends the queue.
    """
    runtime = imported("torch_npu").npu
    return runtime.stream(runtime.SyncLaunchStream(device))


def unless_empty(function: Function) -> Function:
    """The operators refuse empty tensors. With nothing to compute, the portable function shapes the results."""
    plain = getattr(portable, function.__name__)

    @functools.wraps(function)
    def run(*args: Any, **keywords: Any) -> Any:
        empty = any(isinstance(arg, Tensor) and arg.numel() == 0 for arg in args)
        return (plain if empty else function)(*args, **keywords)

    return cast(Function, run)

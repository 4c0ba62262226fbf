"""The steps of `mhc doctor --full`, the most important first."""

import importlib.util
import os
from functools import partial
from pathlib import Path

import torch

from mhc.backends import choose
from mhc.backends.interface import Call, UnavailableError
from mhc.backends.npu import vendor
from mhc.doctor import accuracy, kernels, speed, step_time, trainer, training
from mhc.doctor.layers import CASES
from mhc.doctor.sizes import Size, Sizes
from mhc.doctor.steps import Step
from mhc.doctor.timing import Work

TRAINER = ("lightning", "hydra")
DEVICE_FILES = Path("/dev")
# Each driver's files there, and the variable that hides its devices.
DRIVERS = {
    "NVIDIA GPU": ("nvidia[0-9]*", "CUDA_VISIBLE_DEVICES"),
    "NPU": ("davinci[0-9]*", "ASCEND_RT_VISIBLE_DEVICES"),
}


def plan(sizes: Sizes) -> list[Step]:
    """First whether the usual path is right, then how fast a step is, then the trainer and the rarer paths."""
    checked, other, trained = sizes.checked, sizes.other_dtype, sizes.trained
    kind, (usual, rarer) = checked.device.type, _ops(sizes)
    steps = [Step(f"find the {driver}", partial(_unusable, driver)) for driver in _installed() if kind == "cpu"]
    steps += [Step(name, partial(kernels.check, call)) for name, call in usual.items()]
    steps += _layers(checked, "HyperSequential", "MoE")
    vocabulary = sizes.vocabulary
    steps += [
        Step(
            f"documents and a vocabulary of {vocabulary.vocab}, {vocabulary}", partial(accuracy.documents, vocabulary)
        ),
        Step(f"train {training.STEPS} steps", partial(training.against_portable, trained, "adamw")),
        *_whole_steps(sizes.timed),
        Step("Muon", partial(accuracy.muon, checked)),
    ]
    for name, sharded in ("checkpoint", False), ("sharded checkpoint", True):
        steps.append(Step(f"resume from a {name}", partial(trainer.resume, trained, sharded), needs=TRAINER))
    if kind == "cuda":
        steps.append(Step("CUDA graph", partial(training.graph, trained)))
        steps.append(Step("CUDA graph in the trainer", partial(trainer.graph, trained), needs=TRAINER))
    # With fp32 streams, autocast gives bf16 branches.
    steps += _layers(checked._replace(dtype=torch.float32), "HyperSequential, bf16 branches")
    steps += [Step(name, partial(kernels.check, call)) for name, call in rarer.items()]
    steps += _layers(checked, *(name for name in list(CASES)[2:] if "bf16" not in name))
    steps += _layers(other, "HyperSequential", "MoE")
    quantized = partial(training.against_portable, trained, "muon", single_pass=True, quant="int8", expert_quant="int8")
    steps.append(Step(f"train {training.STEPS} steps, single pass, int8 experts and Muon", quantized))
    return steps + _layer_timings(checked)


def first_uses(sizes: Sizes) -> list[Work]:
    """What builds the kernels that the steps launch: each op, and each MoE, whose ops have widths of their own."""
    layers = [(name, sizes.checked) for name in CASES if name.startswith("MoE")]
    layers += [("MoE", sizes.other_dtype), ("MoE", sizes.trained)]
    ops = [partial(choose, "auto", call) for part in _ops(sizes) for call in part.values()]
    return [*ops, *(partial(_use_layer, name, size._replace(tokens=64)) for name, size in layers)]


def _use_layer(name: str, size: Size) -> None:
    case = CASES[name](size)
    case.layer(case.inputs[0].requires_grad_()).sum().backward()


def _ops(sizes: Sizes) -> tuple[dict[str, Call], dict[str, Call]]:
    """By the name of its step, each op's usual form; and its others, with the usual one in the other dtype."""

    def named(size: Size, every_form: bool) -> dict[str, Call]:
        return {f"{name}, {Size(*call[1:5])}": call for name, call in kernels.calls(size, every_form).items()}

    usual, others = named(sizes.checked, False), named(sizes.checked, True) | named(sizes.other_dtype, False)
    return usual, {name: call for name, call in others.items() if name not in usual}


def _layers(size: Size, *names: str) -> list[Step]:
    experts = f", top {size.top_k} of {size.experts}"
    return [Step(f"{name}, {size}{experts * ('MoE' in name)}", partial(accuracy.check, name, size)) for name in names]


def _whole_steps(size: Size) -> list[Step]:
    """The eager result is written before the compiler starts, which takes long and may not end."""
    name = f"time a {size.layers}-layer step, {step_time.MICRO_BATCHES} x {size}"
    eager = importlib.util.find_spec("transformers") is not None
    both = partial(step_time.compare, size, eager=True, compiled=True)
    return [
        Step(name, partial(step_time.compare, size, eager, compiled=False), timing=True),
        Step(f"{name}, beside compiled transformers", both, timing=True, seconds=180, needs=("transformers",)),
    ]


def _layer_timings(size: Size) -> list[Step]:
    liger = size.device.type != "cpu" and importlib.util.find_spec("liger_kernel") is not None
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
    steps = [Step("time a copy", partial(speed.copy_rate, size.device), timing=True)]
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

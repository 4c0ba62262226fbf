"""One call that puts a transformers model's experts and hyper-connections on our kernels."""

import copy
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from mhc.errors import UsageError
from mhc.integrations.transformers import experts, layers, peft_lora, private, stock_connections, versions
from mhc.nn import Experts, HyperConnection, MoE
from mhc.ops import checks
from mhc.ops.moe.steps import TRAINABLE_QUANTS


@dataclass
class Report:
    """How many layers of experts and how many connections run on our kernels, and what does not, with the reason."""

    model: str
    experts: int
    connections: int
    left_alone: Counter[str]
    adapters: int = 0  # PEFT's, on the experts' matrices

    def __bool__(self) -> bool:
        return bool(self.experts or self.connections)

    def __str__(self) -> str:
        counts = (self.experts, "experts module"), (self.connections, "hyper-connection"), (self.adapters, "adapter")
        parts = " and ".join(f"{count} {name}{'s' * (count > 1)}" for count, name in counts if count) or "nothing"
        left = "; ".join(f"{count} x {what}" for what, count in self.left_alone.items())
        return f"{self.model} has {parts} on mhc's kernels" + (f". Left alone: {left}" if left else "")


def patch_model(model: Any, *, quant: str = "none", expert_quant: str = "none") -> Any:
    """Put a transformers model's experts and hyper-connections on our kernels, in place, and return the model.

    It may be under PEFT, or on the meta device. The parameters stay the same objects under the same keys, so a saved
    model is what it would have been: patch it again after loading. One line on stderr says what was patched, and what
    was left alone. A model with nothing to patch is refused, and a second call only sets the quantisation again.

    Call it after `get_peft_model`: LoRA on the experts' matrices then runs as two thin matmuls on each expert's tokens.

    quant: "int8" or "fp8" rounds the tokens that go to the routed experts, with a straight-through gradient.
    expert_quant: "int8" or "fp8" runs those experts' matmuls on such operands.
        With "none", an `mhc.MoE` or a model that mhc exported keeps the setting that it has. In an export, both
        are entries of the config, and so are saved.
    """
    report = apply(model, quant, expert_quant)
    if not report:
        raise UsageError(
            f"found nothing to patch: {report}. upcycle_model gives experts to a dense model, and "
            "add_hyper_connections gives it connections"
        )
    print(f"mhc: {report}", file=sys.stderr)
    return model


def apply(model: Any, quant: str = "none", expert_quant: str = "none") -> Report:
    """`patch_model`, which prints nothing and accepts a model with nothing to patch."""
    checks.one_of("quant", quant, TRAINABLE_QUANTS)
    checks.one_of("expert_quant", expert_quant, TRAINABLE_QUANTS)
    inner = layers.unwrapped(model)
    reasons: dict[nn.Module, str] = {}
    stock = [module for module in inner.modules() if experts.is_stock(module)]
    if any(map(_has_quantised_weights, stock)):  # All of them read their implementation from one config.
        reasons, stock = dict.fromkeys(stock, "the model has quantised weights"), []
    ours = [module for module in inner.modules() if isinstance(module, MoE)]
    exported = _exported(inner, "MhcExperts")
    _check_quantisable(type(inner).__name__, [*stock, *exported], ours, quant, expert_quant)

    if theirs := list(filter(stock_connections.known, inner.modules())):
        try:
            stock_connections.fuse_hyper_connections(inner)
        except (UsageError, versions.UnsupportedVersionError) as error:
            reasons |= dict.fromkeys(theirs, str(error))
    exported_connections = _exported(inner, "MhcConnection")
    if stock or exported or exported_connections:
        _own_config(model)
    for module in stock:
        private.set_experts_implementation(module, experts.NAMES[quant, expert_quant])
        module.mhc_quant = quant  # For the health metrics.
    for moe in ours:
        _quantise(moe, quant, expert_quant)
    for module in (*exported, *exported_connections):
        _switch_on(module, quant, expert_quant)

    patched = {*stock, *ours, *exported}
    connections = len(exported_connections) + sum(isinstance(module, HyperConnection) for module in inner.modules())
    adapters, on_their_path = peft_lora.patch_adapters(inner, patched)
    left_alone = Counter([*_left_alone(inner, patched, reasons), *on_their_path])
    return Report(type(inner).__name__, len(patched), connections, left_alone, adapters)


def _exported(model: nn.Module, name: str) -> list[nn.Module]:
    """An export brings its own code, so its classes are known only by name."""
    return [module for module in model.modules() if type(module).__name__ == name and hasattr(module, "fused")]


def _switch_on(module: Any, quant: str, expert_quant: str) -> None:
    module.fused = True
    if module.config.use_mhc_kernels is False:
        module.config.use_mhc_kernels = None  # True would be saved, and make the model need mhc.
    settings = {"quant": quant, "expert_quant": expert_quant}
    module.config.update({key: value for key, value in settings.items() if value != "none"})


def _has_quantised_weights(module: Any) -> bool:
    weight = getattr(module, "down_proj", None)
    plain = weight is not None and weight.is_floating_point() and weight.element_size() > 1
    return not plain or type(module).__module__.startswith("transformers.integrations.")


def _check_quantisable(name: str, stock: list[nn.Module], ours: list[MoE], quant: str, expert_quant: str) -> None:
    for key, value in (("quant", quant), ("expert_quant", expert_quant)):
        if value != "none" and not stock and not ours:
            raise UsageError(f"{key}={value!r} is for experts, and {name} has none that we can run: leave it out")
    if expert_quant != "none" and any(moe.own_experts for moe in ours):
        raise UsageError(
            f"expert_quant={expert_quant!r} is for SwiGLU experts, and {name} was upcycled from other MLPs: "
            "leave it out"
        )


def _quantise(moe: MoE, quant: str, expert_quant: str) -> None:
    if moe.own_experts and quant != "none":
        moe._quant = quant
    for module in moe.modules():  # PEFT may have wrapped the experts.
        if isinstance(module, Experts):
            module.quant = module.quant if quant == "none" else quant
            module.expert_quant = module.expert_quant if expert_quant == "none" else expert_quant


def _own_config(model: Any) -> None:
    """Another model may have been built from the same config object, and must keep its implementation."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        if id(config := vars(module).get("config")) in copies:
            module.config = copies[id(config)]


def _left_alone(module: nn.Module, patched: set[nn.Module], reasons: dict[nn.Module, str]) -> Iterator[str]:
    """Whatever is named like experts or a connection, and does not run on our kernels."""
    for name, child in module.named_children():
        kind = type(child).__name__
        if child in patched or isinstance(child, HyperConnection):
            continue
        if child in reasons:
            yield f"{kind} ({reasons[child]})"
        elif kind.endswith("HyperHead"):
            yield f"{kind} (it runs once)"
        elif kind.endswith("HyperConnection"):
            yield f"{kind} (its formula is not known to us)"
        elif (name == "experts" or kind.endswith("Experts")) and not {*child.modules()} & {*patched, *reasons}:
            yield f"{kind} (these experts have no experts_implementation)"
        else:
            yield from _left_alone(child, patched, reasons)

"""Models whose forward may depend on their data, and so differ between the ranks.

FSDP matches collectives by their order alone, and leaves a weight that has no gradient out of them. Ranks that skip
different blocks or weights would hang, or average one weight's gradient with another's.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook
from torch.distributed.fsdp import register_fsdp_forward_method

from mhc import private
from mhc.errors import UsageError
from mhc.parallel.gradients import Reducer


def is_static(model: nn.Module) -> bool:
    """Whether it has only our modules and torch's, which use every weight in every call."""
    return all(type(module).__module__.startswith(("mhc.", "torch.nn.")) for module in model.modules())


@dataclass(eq=False)
class Slot:
    """Where a weight is registered. The parameter in it changes with `to_empty`, and when FSDP gathers it.

    replicas: the ranks that average its gradient, if FSDP does not.
    """

    module: nn.Module
    name: str
    replicas: dist.ProcessGroup | None = None
    stored: Tensor | None = None  # what the optimiser sees
    gathered: Tensor | None = None  # what autograd sees
    used: bool = False
    filled: bool = False

    @property
    def weight(self) -> Tensor:
        return dict(self.module.named_parameters(recurse=False, remove_duplicate=False))[self.name]

    def watch(self) -> None:
        if (weight := self.weight) is not self.gathered and weight.requires_grad:
            self.gathered = weight
            weight.register_post_accumulate_grad_hook(lambda _: setattr(self, "used", True))

    def fill(self) -> None:
        if self.gathered is not None and self.gathered.requires_grad and self.gathered.grad is None:
            self.gathered.grad, self.filled = torch.zeros_like(self.gathered), True


class DynamicGraph:
    """Gives each unused weight a gradient of zeros to reduce, and refuses ranks that run different blocks.

    As in one process, a weight that no rank has used ends with no gradient.

    units: each module that communicates when it runs, the model included, with the weights that FSDP gathers for it.
    outside: other weights that a rank may leave unused, with their replicas. They are reduced when backward ends.
    """

    def __init__(
        self,
        model: nn.Module,
        units: Mapping[nn.Module, set[Tensor]],
        outside: Mapping[nn.Parameter, dist.ProcessGroup | None],
        group: dist.ProcessGroup,
        reducer: Reducer,
    ) -> None:
        self.model, self.group, self.reducer = model, group, reducer
        slots: dict[Tensor, Slot] = {}  # in the model's order, which is the same on every rank
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                slots.setdefault(weight, Slot(module, name, outside.get(weight)))
        self.every = list(slots.values())
        self.slots = {unit: [slots[weight] for weight in weights] for unit, weights in units.items()}
        self.outside = [slot for weight, slot in slots.items() if weight in outside]
        self.names = {module: name for name, module in model.named_modules() if module in units}
        self.in_backward = self.accumulating = False
        self.unfilled: set[nn.Module] = set()
        steps = [f"{verb} {name}" for name in self.names.values() if name for verb in ("ran", "ran the backward of")]
        self.steps = {step: code for code, step in enumerate([*steps, "ended its forward", "ended its backward"])}

    def hook_within(self) -> None:
        """Call this before `fully_shard`, which puts its hooks around these."""
        for module in self.slots:
            module.register_forward_pre_hook(self._after_gather, with_kwargs=True)
            module.register_forward_hook(self._after_forward)

    def hook_around(self) -> None:
        """Call this after `fully_shard`."""
        for module in self.slots:
            module.register_forward_pre_hook(self._before_gather, prepend=True)

    def register_method(self, name: str) -> None:
        """`register_fsdp_forward_method`, between the hooks that the model's forward has."""
        method = getattr(self.model, name)

        def within(*args: Any, **kwargs: Any) -> Any:
            self._after_gather(self.model, args, kwargs)
            outputs = method(*args, **kwargs)
            self._after_forward(self.model, args, outputs)
            return outputs

        def around(*args: Any, **kwargs: Any) -> Any:
            self._before_gather(self.model, args)
            return gathering(*args, **kwargs)

        setattr(self.model, name, within)
        register_fsdp_forward_method(self.model, name)
        gathering = getattr(self.model, name)
        setattr(self.model, name, functools.wraps(method)(around))

    @torch.compiler.disable
    def _before_gather(self, module: nn.Module, *_: Any) -> None:
        if not private.recomputing():
            self.in_backward = False  # The last one may have raised.
            if module is not self.model:
                self._agree(f"ran {self.names[module]}")
        for slot in self.slots[module]:
            if (weight := slot.weight) is not slot.gathered:
                slot.stored = weight

    @torch.compiler.disable
    def _after_gather(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.is_grad_enabled():
            return
        for slot in self.slots[module]:
            slot.watch()
        # FSDP reduces a unit's gradients just after those of its inputs are complete, or else when backward ends.
        for tensor in _differentiable((args, kwargs)) if self.slots[module] else ():
            tensor.register_hook(lambda _: self._fill(module))

    @torch.compiler.disable
    def _after_forward(self, module: nn.Module, args: Any, outputs: Any) -> None:
        if module is self.model:
            self._agree("ended its forward")
        if tensors := _differentiable(outputs):
            register_multi_grad_hook(tensors, lambda _: self._before_backward(module), mode="any")

    def _before_backward(self, module: nn.Module) -> None:
        if not self.in_backward:
            self.in_backward = True
            private.after_backward(self._before_last_reductions)
            self.unfilled = {self.model}
            for slot in self.outside:
                slot.stored = slot.weight
                slot.watch()
            self.reducer.postponed = {slot.weight for slot in self.outside}
            for slot in () if self.accumulating else self.every:
                slot.used, slot.filled = slot.stored is not None and slot.stored.grad is not None, False
        if module is not self.model:
            self._agree(f"ran the backward of {self.names[module]}")
        self.unfilled.add(module)

    def _fill(self, module: nn.Module) -> None:
        self.unfilled.discard(module)
        for slot in self.slots[module]:
            slot.fill()

    def _before_last_reductions(self) -> None:
        self.in_backward, self.accumulating = False, not self.reducer.enabled
        self.reducer.postponed = set()
        self._agree("ended its backward")
        for module in list(self.unfilled):
            self._fill(module)
        for slot in self.outside:
            slot.fill()
            if slot.gathered is not None and slot.replicas is not None:
                self.reducer.add(slot.gathered, slot.replicas)
        if self.reducer.enabled:
            private.after_backward(self._drop_unused)  # It then follows FSDP's last reductions.

    def _drop_unused(self) -> None:
        self.reducer.finish()
        device = next(self.model.parameters()).device
        used = torch.tensor([slot.used for slot in self.every], dtype=torch.int32).to(device, non_blocking=True)
        dist.all_reduce(used, group=self.group)
        if any(slot.filled and not slot.used for slot in self.every):  # Only then is there a host sync.
            for slot, users in zip(self.every, used.tolist(), strict=True):
                if slot.filled and not users and slot.stored is not None:
                    slot.stored.grad = None

    def _agree(self, step: str) -> None:
        if len(self.slots) == 1 or self.group.size() == 1:
            return
        codes = torch.tensor([self.steps[step], -self.steps[step]], device="cpu")
        with private.unseen_by_modes():
            dist.all_reduce(codes, dist.ReduceOp.MAX, group=_host_group(self.group))
        if (last := int(codes[0])) != (first := -int(codes[1])):
            steps = list(self.steps)
            raise UsageError(
                f"one rank {steps[first]} while another {steps[last]}, but a block's weights are gathered and reduced "
                "by all ranks together: run every block on every rank, if need be on no tokens, or make the choice "
                "within a module that every rank runs"
            )


@functools.cache
def _host_group(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """The same ranks on gloo, over which they can agree without waiting for their devices."""
    alone = group is not dist.group.WORLD
    return dist.new_group(dist.get_process_group_ranks(group), backend="gloo", use_local_synchronization=alone)


def _differentiable(tree: Any) -> list[Tensor]:
    """The tensors with gradients in nested containers and dataclasses, where FSDP looks for them."""
    if isinstance(tree, Tensor):
        return [tree] if tree.requires_grad else []
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    elif is_dataclass(tree):
        tree = [getattr(tree, field.name, None) for field in fields(tree)]
    return [tensor for item in tree for tensor in _differentiable(item)] if isinstance(tree, list | tuple) else []

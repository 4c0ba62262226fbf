"""Lightning's `WeightAveraging` callbacks, on any layout and across resumes.

They copy the whole LightningModule, which a sharded model does not allow, and keep their state only in Lightning's
own checkpoints. So they give the rule and the schedule, and each rank averages the part of the weights that it holds.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from mhc.adapters.lora import adapted_weight
from mhc.adapters.objective import widened
from mhc.errors import UsageError
from mhc.formats.checkpoint import Checkpoint
from mhc.parallel.gradients import local_part
from mhc.parallel.init import local_slices
from mhc.training import private

# Entries beside a weight's optimiser state: its trained value, and the fp32 average of a 16-bit weight.
TRAINED, UNROUNDED = "/trained", "/average"


class Averaging(Callback):
    """Validation, the closing sample and a checkpoint's `state_dict` get the average, from its first update on."""

    def __init__(self, rule: WeightAveraging) -> None:
        stock = WeightAveraging.__mro__
        hooks = [name for name in vars(Callback) if name.startswith("on_") or name.endswith(("state_dict", "setup"))]
        if own := [name for kind in type(rule).__mro__ if kind not in stock for name in hooks if name in vars(kind)]:
            raise UsageError(
                f"{type(rule).__name__} overrides {own[0]}, and of a WeightAveraging this trainer calls only "
                "should_update: move that hook to a callback of its own"
            )
        self.rule = rule
        self.names: list[str] = []
        self.averaged: AveragedModel | None = None
        self._set_aside: list[Tensor] = []

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if module.result.finite and self.rule.should_update(step_idx=trainer.global_step - 1):
            averaged = self._start(module.model) if self.averaged is None else self.averaged
            averaged.update_parameters(_listed(self._live(module.model)))

    def on_validation_start(self, trainer: Trainer, module: Any) -> None:
        live = self._live(module.model)
        self._set_aside = [part.to(mean.device, copy=True) for part, mean in zip(live, self._means, strict=True)]
        _copy(live, self._means)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        _copy(self._live(module.model), self._set_aside)
        self._set_aside = []

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        _copy(self._live(module.model), self._means)

    def state_dict(self) -> dict[str, Any]:
        return {} if self.averaged is None else {"updates": int(self.averaged.n_averaged)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.averaged is not None:
            self.averaged.n_averaged.fill_(state["updates"])

    @torch.no_grad()
    def to_checkpoint(self, model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The model's state dict with the average in it, and the entries from which training resumes."""
        live, means, entries = model.state_dict(keep_vars=True), {}, {}
        for name, mean in zip(self.names, self._means, strict=True):
            means[live[name]] = torch.empty_like(live[name])
            local_part(means[live[name]]).copy_(mean)
            if mean.dtype != live[name].dtype:
                entries[name + UNROUNDED] = mean
        entries |= {name + TRAINED: tensor.detach() for name, tensor in live.items() if tensor in means}
        return {name: means.get(tensor, tensor).detach() for name, tensor in live.items()}, entries

    def restore(self, model: nn.Module, checkpoint: Checkpoint) -> None:
        if not any(entry.endswith(TRAINED) for entry in checkpoint.optimizer):
            return
        self._start(model)
        live = model.state_dict()
        for name, mean in zip(self.names, self._means, strict=True):
            stored = checkpoint.optimizer.get(name + UNROUNDED, checkpoint.state_dict[name])
            mean.copy_(stored.read([where.start for where in local_slices(live[name])], mean.shape))

    @property
    def _means(self) -> list[Tensor]:
        return [] if self.averaged is None else [mean.detach() for mean in self.averaged.parameters()]

    def _live(self, model: nn.Module) -> list[Tensor]:
        tensors = model.state_dict()  # It makes FSDP put the sharded parameters back.
        return [local_part(tensors[name]) for name in self.names]

    def _start(self, model: nn.Module) -> AveragedModel:
        device, with_buffers, keywords = private.averaging_options(self.rule)
        names = {tensor: name for name, tensor in model.state_dict(keep_vars=True).items()}  # A tied one comes once.
        with_buffers = with_buffers and not any(map(adapted_weight, names.values()))  # LoRA's base does not change.
        self.names = [name for tensor, name in names.items() if _changes(tensor, with_buffers)]
        self.averaged = AveragedModel(_listed(self._live(model)), device, **keywords)
        return self.averaged


def as_trained(checkpoint: Checkpoint) -> Checkpoint:
    """`checkpoint` with the trained weights in the place of their average, if it has one."""
    entries: Mapping[str, Any] = checkpoint.optimizer
    trained = {entry.removesuffix(TRAINED): stored for entry, stored in entries.items() if entry.endswith(TRAINED)}
    optimizer = {entry: stored for entry, stored in entries.items() if not entry.endswith((TRAINED, UNROUNDED))}
    return dataclasses.replace(checkpoint, state_dict=checkpoint.state_dict | trained, optimizer=optimizer)


def _changes(tensor: Tensor, with_buffers: bool) -> bool:
    """A table of ids or a mask of infinities would not survive the arithmetic."""
    if isinstance(tensor, nn.Parameter):
        return tensor.requires_grad
    return with_buffers and tensor.is_floating_point() and bool(tensor.isfinite().all())


def _listed(tensors: list[Tensor]) -> nn.ParameterList:
    """In fp32 at least: in bf16, a step of a thousandth is lost."""
    return nn.ParameterList(nn.Parameter(widened(tensor), requires_grad=False) for tensor in tensors)


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)

"""The routers' balancing, as a callback for a user's own LightningModule."""

from typing import Any

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

import mhc
from mhc.errors import UsageError
from mhc.nn import Router
from mhc.nn.step import attach_losses


class Balancing(Callback):
    """Adds the routers' losses to each training loss, and moves their biases once for each optimiser step.

        Trainer(callbacks=[Balancing()]).fit(module)

    With gradient accumulation, a bias moves by the load of all the step's batches. A step that fp16's loss scaler
    skips moves none.

    Args:
        aux_loss: Add `mhc.aux_loss` to what `training_step` returns. A module that adds it itself is not counted
            twice, and one that only logs it is still balanced. With manual optimisation the module must add it, and
            this must be False.
        group: The ranks whose loads are summed; by default all.
    """

    def __init__(self, aux_loss: bool = True, group: "dist.ProcessGroup | None" = None) -> None:
        self.aux_loss, self.group = aux_loss, group
        self._routers = nn.ModuleList()
        self._stepped = False
        self._scale = 0.0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._routers = nn.ModuleList(layer for layer in module.modules() if isinstance(layer, Router))
        if not self._routers:
            raise UsageError(f"this {type(module).__name__} has no mhc.MoE or Router to balance: leave Balancing out")
        if self.aux_loss and not module.automatic_optimization:
            raise UsageError(
                "with manual optimisation, add mhc.aux_loss(self) to the loss, and use Balancing(aux_loss=False)"
            )
        if self.aux_loss:  # For a loss that the module has read but not added, and for reentrant checkpointing.
            attach_losses(self._routers, lambda one: _scaled(trainer, one))

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        attach_losses(self._routers, None)

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        attach_losses(self._routers, None)

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        """`loss` is divided for accumulation and scaled for fp16 by now. Lightning goes on with this very tensor."""
        if self.aux_loss:
            loss.add_(_scaled(trainer, mhc.aux_loss(self._routers)))

    def on_before_optimizer_step(self, trainer: Trainer, *_: Any) -> None:
        if not self._stepped and (scaler := _scaler(trainer)) is not None:
            self._scale = scaler.get_scale()
        self._stepped = True

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if not self._stepped:
            return
        self._stepped, scaler = False, _scaler(trainer)
        if scaler is not None and scaler.get_scale() < self._scale:
            mhc.discard_balance(self._routers)
        else:
            mhc.update_balance(self._routers, self.group)


def _scaled(trainer: Trainer, value: Tensor) -> Tensor:
    """As Lightning scales a training loss."""
    value, scaler = value / trainer.accumulate_grad_batches, _scaler(trainer)
    return value if scaler is None else scaler.scale(value)


def _scaler(trainer: Trainer) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)

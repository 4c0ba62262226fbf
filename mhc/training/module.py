"""The Lightning module. One of Lightning's batches is one optimiser step, micro-batches and all."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

import mhc
from mhc.data.batches import IGNORE_INDEX
from mhc.models import Transformer
from mhc.training import ranks
from mhc.training.data import Batch
from mhc.training.hardware import seed_device
from mhc.training.nonfinite import find_culprit
from mhc.training.optim import build_optimizer, build_schedule
from mhc.training.settings import Config


@dataclass
class Progress:
    """How far a run has come, over all of its starts. A checkpoint carries this."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0  # in training steps, without validation and saving
    skipped: int = 0
    skipped_in_a_row: int = 0


@dataclass
class StepResult:
    """The latest step. `loss` is the cross-entropy alone, over all ranks; `grad_norm` is before clipping."""

    loss: float = math.nan
    grad_norm: float = math.nan
    lr: float = 0.0

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class LanguageModel(LightningModule):
    """Next-token prediction with `mhc.models.Transformer`, which is `self.model` once fitting starts."""

    model: Transformer

    def __init__(self, config: Config, model_config: dict[str, Any]) -> None:
        super().__init__()
        self.config, self.model_config = config, model_config
        self.automatic_optimization = False
        self.schedule = build_schedule(config["optim"], config["trainer"]["max_steps"])
        self.progress = Progress()
        self.result = StepResult()

    def setup(self, stage: str) -> None:
        """Built here, in fp32 on the CPU, a seed's weights are the same for any devices and precision."""
        torch.manual_seed(self.config["seed"])
        self.model = Transformer(**self.model_config)

    def configure_model(self) -> None:
        if self.trainer.world_size > 1:
            from mhc.parallel import shard_model

            self.model = shard_model(self.model, device_type=self.device.type, **self.config["parallel"])

    def configure_optimizers(self) -> Optimizer:
        return build_optimizer(self.model, self.config["optim"])

    def on_fit_start(self) -> None:
        self.trainer.should_stop = False  # However short `max_time` is, take a step and end in the usual way.

    def training_step(self, batch: Batch) -> None:
        optimizer: Any = self.optimizers()
        factor = self.schedule.factor(self.progress.step)
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        self._losses = self._accumulate_gradients(batch)
        optimizer.step()  # Calls on_before_optimizer_step.
        optimizer.zero_grad()
        self.progress.step += 1
        self.progress.tokens += batch[1].numel() * self.trainer.world_size
        if self.result.finite:
            mhc.update_balance(self.model)
            self.progress.skipped_in_a_row = 0
        else:
            mhc.discard_balance(self.model)
            self._count_skipped_step(batch)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Clip the gradients, or drop them if anything is not finite. fp16's scale is off them by now."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        losses = ranks.total(self._losses) / self.trainer.world_size
        loss, router_loss, grad_norm = torch.cat([losses, norm.to(losses)[None]]).tolist()  # The one wait.
        loss = loss if math.isfinite(router_loss) else router_loss
        self.result = StepResult(loss, grad_norm, optimizer.param_groups[0]["lr"])
        limit = self.config["trainer"]["gradient_clip_val"]
        if not self.result.finite:
            optimizer.zero_grad()  # An optimiser passes over weights with no gradient, decay included.
        elif limit and grad_norm > limit:
            torch.nn.utils.clip_grads_with_norm_(weights, limit, norm)

    @torch.no_grad()
    def validation_loss(self, batches: Iterable[Batch]) -> float:
        """Cross-entropy in nats per token over the `batches` of all ranks."""
        # MPS has no float64, so each batch's sums are added up on the host.
        sums = []
        self.model.eval()
        with self.trainer.precision_plugin.forward_context():
            for batch in batches:
                for inputs, targets in self._micro_batches(batch):
                    loss = self._cross_entropy(inputs, targets, "sum")
                    sums.append(torch.stack([loss, (targets != IGNORE_INDEX).sum()]))
        self.model.train()
        loss, count = ranks.total(torch.stack(sums)).cpu().double().sum(0)
        return float(loss / count)

    def _accumulate_gradients(self, batch: Batch) -> Tensor:
        """Forward and backward over this rank's batch. Returns its mean cross-entropy and router loss."""
        key = f"{self.config['seed']} {self.progress.step} {self.global_rank}".encode()
        seed_device(self.device, int.from_bytes(hashlib.blake2b(key, digest_size=7).digest(), "little"))
        losses = []
        for inputs, targets in self._micro_batches(batch):
            loss = self._cross_entropy(inputs, targets, "mean")
            both = torch.stack([loss, mhc.aux_loss(self.model).to(loss)]) * (len(inputs) / len(batch[0]))
            with torch.autocast(self.device.type, enabled=False):
                self.manual_backward(both.sum())
            losses.append(both.detach())
        return torch.stack(losses).sum(0)

    def _micro_batches(self, batch: Batch) -> Iterator[Batch]:
        size = self.config["data"]["micro_batch_size"] or len(batch[0])
        inputs, targets = (part.to(self.device).split(size) for part in batch)
        return zip(inputs, targets, strict=True)

    def _cross_entropy(self, inputs: Tensor, targets: Tensor, reduction: str) -> Tensor:
        logits = self.model(inputs)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction=reduction)

    def _count_skipped_step(self, batch: Batch) -> None:
        progress, result = self.progress, self.result
        progress.skipped += 1
        ranks.say(f"step {progress.step} skipped: loss {result.loss:.4g}, gradient norm {result.grad_norm:.4g}")
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        if scaler is not None and math.isfinite(result.loss) and scaler.get_scale() > 1:
            return  # fp16 finds its loss scale by overflowing.
        progress.skipped_in_a_row += 1
        if progress.skipped_in_a_row >= self.config["max_skipped_steps"]:
            culprit = find_culprit(self.model, lambda: self._accumulate_gradients(batch))
            raise ranks.RunStopped(
                f"stopped at step {progress.step}, after {progress.skipped_in_a_row} steps in a row with a "
                f"non-finite loss or gradient: {culprit}. Those steps changed no weight and no checkpoint. "
                "Try a lower optim.lr, from an earlier checkpoint if there is one"
            )

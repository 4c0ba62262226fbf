"""The Lightning module. One of Lightning's batches is one optimiser step, micro-batches and all."""

import hashlib
import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method
from torch.optim import Optimizer

import mhc
from mhc.config import Config
from mhc.data.batches import Batch
from mhc.formats.checkpoint import FORMAT_VERSION
from mhc.parallel import gradients
from mhc.training import private, ranks
from mhc.training.blocks import wrap_blocks
from mhc.training.data import TextData
from mhc.training.distribution import PipelinePasses, distribute
from mhc.training.hardware import seed_device
from mhc.training.layout import check_layout, model_kind
from mhc.training.models import build_model
from mhc.training.nonfinite import find_culprit
from mhc.training.objective import Objective
from mhc.training.optim import build_optimizer, build_schedule
from mhc.training.step import Passes
from mhc.training.validation import validation_losses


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
    """Next-token prediction with `self.model`, which `build` makes.

    Attributes:
        result: The latest step's loss, gradient norm and rate.
        val_losses: The latest validation's losses.
        finished: Whether that validation was the run's last, on the whole split.
    """

    model: nn.Module
    header: Callable[[], dict[str, Any]]  # what a checkpoint records besides tensors

    def __init__(self, config: Config, model_config: dict[str, Any]) -> None:
        super().__init__()
        self.config, self.model_config = config, model_config
        self.automatic_optimization = False
        self.schedule = build_schedule(config.optim, config.trainer.max_steps)
        self.progress = Progress()
        self.result = StepResult()
        self.val_losses: dict[str, float] = {}
        self.finished = False
        self.starts_afresh = True  # Otherwise its weights will be loaded, and need not be drawn.

    def build(self, data: TextData, world_size: int = 1) -> None:
        """Call this before `fit`, so that a model that cannot be built or trained leaves no run folder.

        On several ranks, the reference model stays on the meta device until it is sharded.
        """
        config, self.val_shares = self.config, data.val_shares
        self.layout = check_layout(config, 0, world_size)
        data.shard = (ranks.rank() % self.layout.data_ranks, self.layout.data_ranks)
        with torch.device("meta") if world_size > 1 and model_kind(config) == "reference" else nullcontext():
            self.model = build_model(config, self.model_config)
        self.objective = Objective(self.model, data.vocab_size, config.data.mask_documents)
        wrap_blocks(self.model, compile=config.compile, checkpoint_blocks=config.checkpoint_blocks)

    def configure_model(self) -> None:
        if self.trainer.world_size > 1:
            model = distribute(self.model, self.config, self.device, self.trainer.precision, self.starts_afresh)
            self.model = self.objective.model = model
            if self.objective.has_loss and not self.objective.reference_loss:  # That one calls the module.
                register_fsdp_forward_method(self.model, "loss")
        size = self.layout.micro_batch_size(self.config.data.batch_size, self.config.data.micro_batch_size)
        self.passes = (PipelinePasses if self.layout.stages > 1 else Passes)(self.objective, size, self.manual_backward)

    def configure_optimizers(self) -> Optimizer:
        return build_optimizer(self.model, self.config.optim)

    def on_fit_start(self) -> None:
        self.trainer.should_stop = False  # However short `max_time` is, take a step and end in the usual way.
        self._set_rates()

    def training_step(self, batch: Batch) -> Tensor:
        optimizer: Any = self.optimizers()
        self._losses = self._accumulate_gradients(batch)
        optimizer.step()  # Calls on_before_optimizer_step.
        optimizer.zero_grad()
        self.progress.step += 1
        self.progress.tokens += self.config.data.batch_size * self.config.data.seq_len
        if self.result.finite:
            mhc.update_balance(self.passes.routers)
            self.progress.skipped_in_a_row = 0
        else:
            mhc.discard_balance(self.passes.routers)
            self._count_skipped_step(batch)
        self._set_rates()
        if self.progress.step == self.trainer.max_steps:
            self.trainer.should_stop = True  # Lightning then validates, whatever the interval.
        return self._losses[0] / self.trainer.world_size

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Clip the gradients, or drop them if anything is not finite. fp16's scale is off them by now."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if sharded := self.trainer.world_size > 1:
            norm = gradients.grad_norm(self.model)
        else:
            norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        losses = ranks.all_reduce_sum(self._losses)
        loss, with_routers, grad_norm = torch.cat([losses, norm.to(losses)[None]]).tolist()  # The one host sync.
        loss = loss / self.trainer.world_size if math.isfinite(with_routers) else with_routers
        self.result = StepResult(loss, grad_norm, optimizer.param_groups[0]["lr"])
        limit = self.config.trainer.gradient_clip_val
        if not self.result.finite:
            optimizer.zero_grad()  # An optimiser skips weights with no gradient, decay included.
        elif limit and grad_norm > limit and sharded:
            gradients.scale_gradients_(self.model, limit, norm)
        elif limit and grad_norm > limit:
            torch.nn.utils.clip_grads_with_norm_(weights, limit, norm)

    def on_validation_start(self) -> None:
        self._val_sums: list[list[Tensor]] = [[] for _ in self.val_shares]
        self.finished = self.trainer.should_stop

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._val_sums[dataloader_idx].append(self.passes.validate(batch))

    def on_validation_epoch_end(self) -> None:
        self.val_losses = validation_losses(self._val_sums, self.val_shares)
        private.publish(self.trainer, self.val_losses)

    @torch.no_grad()
    def validation_loss(self, batches: Iterable[Batch]) -> float:
        """For a callback with data of its own: cross-entropy in nats per token over the `batches` of all ranks."""
        training = self.model.training
        self.model.eval()
        with self.trainer.precision_plugin.forward_context():
            sums = [self.passes.validate(batch.to(self.device)) for batch in batches]
        self.model.train(training)
        return validation_losses([sums], {"all": 1.0})["val_loss"]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Make the file of a user's ModelCheckpoint one that `load_model` and `init_from` open."""
        header = self.header()
        checkpoint |= {name: header[name] for name in ("config", "model_config", "tokenizer")}
        checkpoint["format_version"] = FORMAT_VERSION
        checkpoint["state_dict"] = {name.removeprefix("model."): w for name, w in checkpoint["state_dict"].items()}

    def _set_rates(self) -> None:
        """For the next step, as a scheduler would, so that a callback sees them at its start."""
        factor = self.schedule.factor(self.progress.step)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group["peak_lr"] * factor

    def _accumulate_gradients(self, batch: Batch) -> Tensor:
        key = f"{self.config.seed} {self.progress.step} {self.global_rank}".encode()
        seed_device(self.device, int.from_bytes(hashlib.blake2b(key, digest_size=7).digest(), "little"))
        return self.passes.train(batch)

    def _count_skipped_step(self, batch: Batch) -> None:
        progress, result = self.progress, self.result
        progress.skipped += 1
        ranks.log(f"step {progress.step} skipped: loss {result.loss:.4g}, gradient norm {result.grad_norm:.4g}")
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        if scaler is not None and math.isfinite(result.loss) and scaler.get_scale() > 1:
            return  # fp16 finds its loss scale by overflowing.
        progress.skipped_in_a_row += 1
        if progress.skipped_in_a_row >= self.config.max_skipped_steps:
            culprit = find_culprit(self.model, lambda: self._accumulate_gradients(batch))
            raise ranks.RunStopped(
                f"stopped at step {progress.step}, after {progress.skipped_in_a_row} steps in a row with a "
                f"non-finite loss or gradient: {culprit}. Those steps changed no weight and no checkpoint. "
                "Try a lower optim.lr, from an earlier checkpoint if there is one"
            )

"""The callback that opens and closes a run on the terminal, and writes summary.json."""

import math
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from mhc import backends
from mhc.formats.chat import Chat, printable
from mhc.formats.load import Saved
from mhc.training import private, ranks
from mhc.training.callbacks.metrics import Metrics
from mhc.training.checkpoint.run_dir import RunFolder
from mhc.training.data import TextData
from mhc.training.hardware import peak_memory_mb
from mhc.training.module import LanguageModel


class Summary(Callback):
    def __init__(self, module: LanguageModel, data: TextData, folder: RunFolder, metrics: Metrics) -> None:
        self.module, self.data, self.folder, self.metrics = module, data, folder, metrics
        self.values: dict[str, Any] = {}

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        sizes = self.metrics.sizes
        adapters = "" if self.module.base is None else f"LoRA's {sizes['trained_parameters']:,} of "
        ranks.log(
            f"Training {adapters}{sizes['parameters']:,} parameters ({sizes['active_parameters']:,} active) on "
            f"{self.data.train_tokens:,} tokens, with {trainer.world_size} x {self.module.device.type} in "
            f"{trainer.precision}. Run folder: {self.folder.path}"
        )
        if trainer.global_step == trainer.max_steps:  # With no step left, Lightning calls no further hook.
            self.on_train_end(trainer)

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        if not self.module.finished:  # No step was left, or a callback stopped the run after a partial validation.
            trainer.should_stop = True
            private.validate_now(trainer)
        progress, val_loss = self.module.progress, self.module.val_losses["val_loss"]
        if not math.isfinite(val_loss):
            raise ranks.RunStopped(
                f"the validation loss after step {progress.step} is {val_loss}: try a lower optim.lr"
            )
        self.values = {
            "step": progress.step,
            "tokens": progress.tokens,
            **self.module.val_losses,
            "seconds": progress.seconds,
            "backends": _backends_of_all_ranks(),
            **self.metrics.sizes,
            "skipped_steps": progress.skipped,
            "ranks": trainer.world_size,
            "peak_memory_mb": max(ranks.gather(peak_memory_mb(self.module.device))),
        }
        self.values = ranks.on_first_rank(self._write)
        self._print_sample(trainer)

    def _write(self) -> dict[str, Any]:
        self.metrics.sync()
        values = self.folder.write_summary(self.values)
        ranks.log(
            f"Validation loss: {values['val_loss']:.4f} nats per token, after {values['step']:,} steps "
            f"({values['tokens']:,} tokens in {values['seconds']:.1f} s)"
        )
        for name in self.module.val_losses:
            if name != "val_loss":
                ranks.log(f"  {name.removeprefix('val_loss/')}: {values[name]:.4f}")
        if values["backends"]:
            ranks.log("Back ends: " + ", ".join(f"{op}={name}" for op, name in sorted(values["backends"].items())))
        return values

    def _print_sample(self, trainer: Trainer) -> None:
        sample = self.module.config.sample
        if not sample.tokens:
            return
        # Every rank takes part in every forward pass of a sharded model, so none may stop early.
        with trainer.precision_plugin.forward_context(), ExitStack() as eager:
            if self.module.config.compile is True:  # Each length would be compiled again.
                eager.enter_context(torch.compiler.set_stance("force_eager"))
            saved, prompt = Saved(self.module.model.eval(), self.data.tokenizer, self.data.seq_len), str(sample.prompt)
            sampling: dict[str, Any] = {"temperature": sample.temperature, "seed": self.module.config.seed}
            if self.data.template is None:
                text = saved.complete(prompt, sample.tokens, stop_at_end=False, **sampling)
            else:
                prompt = prompt.strip() or "Hello!"
                text = f"> {prompt}\n{Chat(saved).reply(prompt, sample.tokens, in_step=True, **sampling)}"
        ranks.log(f"Sample:\n{printable(text)}")


def _backends_of_all_ranks() -> dict[str, str]:
    """Each pipeline stage runs its own ops. Ranks that ran an op on different back ends give `cpu+portable`."""
    used = ranks.gather(dict(backends.used()))
    return {op: "+".join(sorted({other[op] for other in used if op in other})) for rank in used for op in rank}

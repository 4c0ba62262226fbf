"""The callback that claims the run folder, resumes, saves, and stops on a signal."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from mhc.formats.checkpoint import read_checkpoint, step_file
from mhc.training import private, ranks
from mhc.training.callbacks.metrics import Metrics
from mhc.training.callbacks.user import pack_states, unpack_states
from mhc.training.checkpoint import state
from mhc.training.checkpoint.init_from import read_initial_weights
from mhc.training.checkpoint.resume import check_resume
from mhc.training.checkpoint.run_dir import RunFolder
from mhc.training.checkpoint.writer import Writer
from mhc.training.data import TextData
from mhc.training.launch.signals import StopSignals
from mhc.training.module import LanguageModel, Progress


class Checkpoints(Callback):
    """Takes the place of Lightning's checkpointing, which a kill or a signal can catch halfway.

    A step is saved when the next is about to start, so after its validation; the last one before its validation.
    The states of `callbacks` are saved and restored with the run.
    """

    def __init__(
        self,
        module: LanguageModel,
        data: TextData,
        folder: RunFolder,
        metrics: Metrics,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.callbacks, self.ended = callbacks, False
        self.module, self.data, self.folder, self.metrics = module, data, folder, metrics
        self.settings = module.config.checkpoint
        self.writer = Writer(self.settings.sharded, self.settings.background)
        self.writing: int | None = None  # the step whose write may not have finished
        self.signals = StopSignals()
        self.start: Path | None = None
        self.saved_step: int | None = None  # that of the folder's last checkpoint
        self.counted_from = 0  # the step of the last save, or of the start

    def setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if len({identity["sha256"] for identity in ranks.gather(self.data.identity)}) > 1:
            raise ranks.RunStopped("the ranks have read different corpora: give each node the same data.path")
        # Under torchrun, each rank has named the default run_dir by its own clock.
        self.folder.path, self.start, self.saved_step, self.module.progress = ranks.on_first_rank(self._claim)
        self.first_step = self.module.progress.step
        self.module.starts_afresh = self.start is None and self.module.config.init_from is None

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        ranks.on_every_rank(lambda: self._restore(trainer))

    def on_train_start(self, *_: Any) -> None:
        self.signals.catch()

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        progress, every = self.module.progress, self.settings.every
        if progress.step == self.first_step:
            return
        if number := ranks.all_reduce_max(self.signals.received, self.module.device):
            self.save(trainer)
            raise ranks.Interrupted(
                f"{signal.Signals(number).name} came, and step {progress.step} is saved. "
                f"Go on with run_dir={self.folder.path} resume=auto",
                number,
            )
        # While steps fail, the weights are suspect: they must not push a good checkpoint out.
        if every and progress.step // every > self.counted_from // every and not progress.skipped_in_a_row:
            self.save(trainer, wait=False)

    def on_validation_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.should_stop:
            self.on_train_end(trainer)

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        if self.ended:
            return
        self.ended = True
        self.metrics.log_step(trainer)
        self.save(trainer)
        self.signals.release()
        if number := ranks.all_reduce_max(self.signals.received, self.module.device):
            raise ranks.Interrupted(f"the last step is saved in {self.folder.path}; resume=auto validates it", number)

    def close(self) -> None:
        self.signals.release()
        self.writer.close()
        self.folder.close()

    def save(self, trainer: Trainer, wait: bool = True) -> None:
        """Write the present step's checkpoint, unless it is there. All ranks call this.

        Without `wait`, a write in the background goes on until the next call.
        """
        step = self.module.progress.step
        with self.metrics.clock_stopped():
            self._finish_write()
            if step != self.saved_step:
                self._start_write(trainer, step)
            if wait or not self.writer.background:
                self._finish_write()

    def _start_write(self, trainer: Trainer, step: int) -> None:
        sections = state.live_tensors(self.module.model, trainer.optimizers[0])
        if bad := [name for name in ranks.gather(state.first_non_finite(sections, self.module.model)) if name]:
            raise ranks.RunStopped(
                f"{bad[0]} is not finite after step {step}, so that step was not saved. Try a lower optim.lr"
            )
        header = self.header() | {"precision_state": trainer.precision_plugin.state_dict()}
        target = self.folder.checkpoints / step_file(step)
        with self._explained(step):
            ranks.on_first_rank(self.metrics.sync)  # The log must reach as far as any checkpoint.
            self.writer.write(target, header, sections, lambda: self.folder.publish(step, self.settings.keep))
        self.writing = self.counted_from = step

    def _finish_write(self) -> None:
        if self.writing is not None:
            with self._explained(self.writing):
                self.writer.wait()
            self.saved_step, self.writing = self.writing, None

    @contextmanager
    def _explained(self, step: int) -> Iterator[None]:
        try:
            yield
        except ranks.RunStopped as error:
            target = self.folder.checkpoints / step_file(step)
            intact = "" if self.saved_step is None else f" The checkpoint of step {self.saved_step} is whole."
            raise ranks.RunStopped(
                f"cannot save {target}: {error}.{intact} Fix that, then go on with resume=auto"
            ) from error

    def header(self) -> dict[str, Any]:
        return {
            "global_step": self.module.progress.step,
            "progress": asdict(self.module.progress),
            "config": self.module.config.stored(),
            "model_config": self.module.model_config,
            "tokenizer": self.data.tokenizer.state(),
            "corpus": self.data.identity,
            "callback_states": pack_states(self.callbacks),
        }

    def _claim(self) -> tuple[Path, Path | None, int | None, Progress]:
        """Nothing in the folder changes until the weights to start from have passed their checks."""
        module, resume = self.module, self.module.config.resume
        start = self.folder.choose_start(None if resume is None else str(resume))
        progress, saved_step = Progress(), None
        if start is not None:
            checkpoint = read_checkpoint(start)
            self.data.adopt(checkpoint.header.get("corpus", self.data.identity))
            changes = check_resume(checkpoint, self.header())
            progress = Progress(**checkpoint.header["progress"])
            ranks.log("\n  note: ".join([f"Resuming after step {progress.step}, from {start}", *changes]))
            saved_step = progress.step if self.folder.holds(start) else None
        elif (source := module.config.init_from) is not None:
            notes = read_initial_weights(source).check(module.model, module.model_config, self.data.tokenizer)
            ranks.log("\n  note: ".join([f"Starting from the weights of {source}", *notes]))
        elif resume is not None:
            ranks.log(f"{self.folder.path} has no checkpoint yet: starting afresh")
        self.folder.open(module.config, start, progress.step)
        self.metrics.open(progress.step)
        return self.folder.path, start, saved_step, progress

    def _restore(self, trainer: Trainer) -> None:
        step = self.counted_from = self.module.progress.step
        if self.start is None:
            if (source := self.module.config.init_from) is not None:
                state.load_weights(self.module.model, read_initial_weights(source, verify=False).weights)
            return
        checkpoint = read_checkpoint(self.start, verify=False)  # Rank 0 has verified it.
        self.data.adopt(checkpoint.header["corpus"])
        state.restore(self.module.model, trainer.optimizers[0], checkpoint)
        if precision_state := checkpoint.header["precision_state"]:
            trainer.precision_plugin.load_state_dict(precision_state)
        unpack_states(self.callbacks, checkpoint.header.get("callback_states", {}))
        private.start_at(trainer, step)

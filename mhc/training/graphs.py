"""`compile=cuda-graph`: all the forward and backward passes of a step as one CUDA graph.

A graph repeats kernels on fixed addresses, and none of the Python around them. So it spans the whole step: each replay
casts the weights anew, starts the gradients anew, and adds to the routers' load in place. The optimiser stays outside.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from mhc import private
from mhc.adapters import adapter_class
from mhc.config import Config
from mhc.data.batches import Batch
from mhc.errors import UsageError, is_out_of_memory
from mhc.nn.parts import targets
from mhc.training.hardware import Hardware
from mhc.training.step import Passes

GRAPH = "cuda-graph"
BACKWARD_HOOKS = ("on_before_backward", "on_after_backward")


def check_capturable(config: Config, hardware: Hardware, callbacks: Sequence[Callback]) -> None:
    """Refuse a run that would sync within the graph, or whose Python a replay would leave out."""
    if config.compile != GRAPH:
        return
    own_model = not adapter_class(config.model).capturable or targets(config.model)
    hooks = [
        f"{type(callback).__name__}.{hook}"
        for callback in callbacks
        for hook in BACKWARD_HOOKS
        if getattr(type(callback), hook) is not getattr(Callback, hook)
    ]
    for refused, reason in (
        (hardware.name != "cuda", f"needs a GPU, and this run is on the {hardware.name}"),
        (hardware.world_size > 1, f"runs on one GPU, not {hardware.world_size}"),
        (own_model, "takes only the reference model with built-in parts, since a replay runs no Python"),
        (config.trainer.detect_anomaly, "cannot hold the host syncs of trainer.detect_anomaly"),
        (hooks, f"would not call {' or '.join(hooks)}"),
    ):
        if refused:
            raise UsageError(f"compile={GRAPH} {reason}: set compile to true or false")


class _Assumptions(NamedTuple):
    """What a graph has built in. A callback may freeze a weight, or set an attribute, between any two steps."""

    attributes: list[Any]  # Holding them also keeps the graph's addresses valid.
    tensors: list[tuple[Any, ...]]

    @classmethod
    def of(cls, model: nn.Module, batch: Batch) -> "_Assumptions":
        return cls(
            [value for module in model.modules() for value in (module, *vars(module).values())],
            [(tensor.data_ptr(), tensor.requires_grad) for tensor in (*model.parameters(), *model.buffers())]
            + [(None if part is None else part.shape,) for part in batch],
        )

    def equal(self, other: "_Assumptions") -> bool:
        alike = self.tensors == other.tensors and len(self.attributes) == len(other.attributes)
        return alike and all(map(operator.is_, self.attributes, other.attributes))


class _Captured(NamedTuple):
    graph: Any
    batch: Batch
    losses: Tensor
    gradients: list[tuple[Tensor, Tensor | None]]


@dataclass
class GraphedPasses(Passes):
    """The first step is eager, so that kernels are checked, tuned and built. The next is captured, and then replayed.

    A step with hooks on the model, as when health is read, is eager too. Eager work cannot use the graph's memory, so
    it drops the graph, and the step after captures it again.
    """

    _stream: Any = None
    _warmed_for: _Assumptions | None = None
    _captured: _Captured | None = field(default=None, repr=False)

    def train(self, batch: Batch) -> Tensor:
        model = self.objective.model
        if not all(map(private.only_runs_forward, model.modules())) or _has_gradients(model):
            return self._eager(batch)
        if self._warmed_for is None or not self._warmed_for.equal(_Assumptions.of(model, batch)):
            losses = self._eager(batch)
            self._warmed_for = _Assumptions.of(model, batch)
            return losses
        captured = self._captured = self._captured or self._capture(batch)
        for fixed, part in zip(captured.batch, batch, strict=True):
            if fixed is not None and part is not None:
                fixed.copy_(part)
        captured.graph.replay()
        for weight, gradient in captured.gradients:
            weight.grad = gradient
        return captured.losses.clone()

    def validate(self, batch: Batch) -> Tensor:
        self._captured = None
        return super().validate(batch)

    def _eager(self, batch: Batch) -> Tensor:
        """On the stream that captures. cuBLAS's workspace and autograd's nodes belong to the one that made them."""
        self._captured, self._stream = None, self._stream or torch.cuda.Stream()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            losses = super().train(batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        return losses

    def _capture(self, batch: Batch) -> _Captured:
        model, graph = self.objective.model, torch.cuda.CUDAGraph()
        fixed = Batch._make(None if part is None else torch.zeros_like(part) for part in batch)
        try:
            # Other threads pin batches and write checkpoints meanwhile.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                losses = super().train(fixed)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise UsageError(
                f"compile={GRAPH} could not capture this step: {_first_cause(error)}. An op on the portable path may "
                "sync with the host: see `mhc doctor`, or set compile to true or false"
            ) from error
        self._warmed_for = _Assumptions.of(model, batch)
        return _Captured(graph, fixed, losses, [(weight, weight.grad) for weight in model.parameters()])


def _has_gradients(model: nn.Module) -> bool:
    """A replay would overwrite them, where an eager step adds to them."""
    return any(weight.grad is not None for weight in model.parameters())


def _first_cause(error: BaseException) -> str:
    """Ending a capture that failed raises again, and says less."""
    return str(error.__context__ or error).strip().partition("\n")[0]

"""Laying the run's model out over the ranks, as `parallel.*` says."""

from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mhc import parallel
from mhc.backends.cpu import memory
from mhc.config import Config
from mhc.data.batches import Batch
from mhc.models import Transformer
from mhc.training.step import Passes


def distribute(model: Any, config: Config, device: torch.device, precision: str, fresh: bool) -> nn.Module:
    """This rank's part of `model`. One on the meta device gets memory, and if `fresh` its seed's weights."""
    settings, born_sharded = asdict(config.parallel), next(model.parameters()).is_meta
    pipeline = {name: settings.pop(name) for name in ("stages", "schedule", "stages_per_rank")}
    if precision == "bf16-mixed" and isinstance(model, Transformer):  # Others may have ops that autocast leaves out.
        settings["gather_dtype"] = torch.bfloat16
    if pipeline["stages"] > 1:
        model = parallel.pipeline_model(model, device_type=device.type, **settings, **pipeline)
    else:
        parallel.shard_model(model, device_type=device.type, **settings)
    if device.type == "cpu" and settings["experts"] > 1:
        memory.pool().spare = 0  # Sizes follow the routing, so a spare block seldom fits again.
    if born_sharded:
        model.to_empty(device=device)
        stored = model.state_dict()
        if fresh or any(name not in stored for name, _ in model.named_buffers()):
            parallel.initialize(model, partial(Transformer, **model.config), config.seed)
    return model


class PipelinePasses(Passes):
    """The passes of a `parallel.Pipeline`, whose schedule takes all micro-batches at once."""

    def train(self, batch: Batch) -> Tensor:
        inputs, targets, documents = batch
        micro_batches = len(inputs) // (self.micro_batch_size or 1)
        losses = self.objective.model.forward_backward(inputs, targets, micro_batches, document_ids=documents).cumsum(0)
        self.backward(losses[1].clone().requires_grad_())  # It has no graph: this only runs Lightning's hooks.
        return losses

"""What one rank holds and sends in a step of the reference Transformer. This is arithmetic on shapes."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from mhc.config import Config
from mhc.models import Transformer
from mhc.models.sublayers import AttentionBranch, DenseBranch, MoEBranch
from mhc.parallel.layout import Layout
from mhc.parallel.mesh import expert_shards
from mhc.parallel.stages import Stage
from mhc.training.optim import hidden_matrices

# Bytes of a stored weight, and of a matmul's operand.
WIDTHS = {"32-true": (4, 4), "64-true": (8, 8), "bf16-true": (2, 2), "bf16-mixed": (4, 2), "16-mixed": (4, 2)}


def ranks_reached(ranks: int, experts: int, top_k: int) -> float:
    """How many of `ranks` hold one of a token's experts, on average, if all choices are equally likely."""
    return ranks * (1 - math.comb(experts - experts // ranks, top_k) / math.comb(experts, top_k))


@dataclass
class RankEstimate:
    """For the ranks at `position` in their pipelines, with even routing. `model` is whole, on the meta device."""

    model: Transformer
    config: Config
    layout: Layout
    precision: str
    position: int

    def __post_init__(self) -> None:
        layout, data, self.shape = self.layout, self.config.data, self.model.config
        self.stored, self.narrow = WIDTHS[self.precision]
        self.stages = [
            Stage(self.model, i, layout.stage_count) for i in range(self.position, layout.stage_count, layout.stages)
        ]
        self.stream = self.stages[0].stream_dtype.itemsize if self.shape["stream_dtype"] else self.stored
        size = layout.micro_batch_size(data.batch_size, data.micro_batch_size)
        self.micro_batches, self.tokens = data.batch_size // layout.data_ranks // size, size * data.seq_len
        self.branches: list[Any] = [sublayer.branch for stage in self.stages for sublayer in stage.sublayers]
        self.layers = [branch.moe for branch in self.branches if isinstance(branch, MoEBranch)]
        self.further = expert_shards(layout.shard_ranks, layout.experts) if layout.experts > 1 else 1

    def memory(self) -> dict[str, float]:
        """Bytes at the peak of a step, by kind."""
        by_muon = set(hidden_matrices(self.model)) if self.config.optim.name == "muon" else set()
        own = sum(self._held.values())
        states = sum(count * (1 if weight in by_muon else 2) for weight, count in self._held.items())
        return {
            "weights": own * self.stored,
            "gradients": own * self.stored,
            "optimiser": states * self.stored,
            "FSDP's copies": self._fsdp_copies(),
            "activations": self._in_flight() * sum(map(self.saved_bytes, self.stages)) / len(self.stages),
            "stage buffers": 2 * self._stage_bytes(),
            "workspace": self._workspace(),
        }

    def wire(self) -> dict[str, float]:
        """Bytes sent in a step, with ring collectives."""
        layout, shape = self.layout, self.shape
        codes, plain = shape["dim"] + 4, shape["dim"] * self.narrow
        quantized = 0 if shape["quant"] == "none" else 4 if self.config.parallel.quantize_all else 1
        row = quantized * codes + (4 - quantized) * plain + 9 * shape["top_k"]  # with ids, weights and their gradients
        rows = self.tokens * self.micro_batches * self._reached * (1 - 1 / layout.experts)
        gathered = reduced = 0.0
        for count, shards, is_root in self._units:
            times = 1 if layout.stages > 1 else self.micro_batches * (1 if is_root else 2)
            gathered += times * count * (1 - 1 / shards) * (self.stored if is_root else self.narrow)
            reduced += count * (1 - 1 / shards) * self.stored
        for weight, count in self._held.items():
            replicas = layout.data_ranks * count / weight.numel()
            reduced += 2 * count * (1 - 1 / replicas) * self.stored
        return {
            "token exchange": len(self.layers) * rows * row,
            "weights": gathered,
            "gradients": reduced,
            "between stages": sum(2 - s.first - s.last for s in self.stages) * self._stage_bytes() / len(self.stages),
        }

    def saved_bytes(self, stage: Stage) -> float:
        """What one micro-batch's forward through `stage` keeps for backward."""
        shape, dim, count = self.shape, self.shape["dim"], len(stage.sublayers)
        n = 0 if shape["connection"] == "residual" else shape["streams"]
        streams = count * n * dim * self.stream
        if shape["recompute"] and n:  # One in each run of sublayers is kept, and backward replays one run at a time.
            run = max(1, round(math.sqrt(n * count / (n + 2))))
            streams = (math.ceil(count / run) + run - 1) * n * dim * self.stream
        # Each sublayer's coefficients, its output, and its norm's input.
        per_token = streams + count * ((n > 0) * (12 * n * (n + 2) + dim * self.narrow) + dim * self.stored)
        inside = [self._branch_bytes(sublayer.branch) for sublayer in stage.sublayers]
        head = (n + 3) * dim * self.stored if stage.last else 0
        return self.tokens * (per_token + head) + (max(inside) if self.config.checkpoint_blocks else sum(inside))

    def _branch_bytes(self, branch: nn.Module) -> float:
        shape, dim = self.shape, self.shape["dim"]
        if isinstance(branch, AttentionBranch):
            keys = dim * (shape["kv_heads"] or shape["heads"]) // shape["heads"]
            rotated = 0 if self.config.trainer.accelerator == "cpu" else dim + 2 * keys  # Its kernel keeps none.
            per_token = (3 * dim + 2 * keys + rotated) * self.narrow
        elif isinstance(branch, DenseBranch):
            per_token = (dim + 3 * branch.mlp.hidden_dim) * self.narrow
        else:
            hidden = (2 * shape["top_k"] + 3 * shape["shared_experts"]) * shape["hidden_dim"]
            arrived = self._reached * dim * (self.narrow if shape["quant"] == "none" else 1)
            per_token = (dim + hidden) * self.narrow + 12 * shape["num_experts"] + arrived * (self.layout.experts > 1)
        casts = 0.0
        if self.narrow != self.stored:  # Autocast's copies of the weights that were not gathered narrow.
            uncopied = self.config.trainer.accelerator == "cpu" or shape["expert_quant"] != "none"
            matrices = [w for w in branch.parameters() if w.ndim == 2 or (w.ndim > 2 and not uncopied)]  # or experts
            if self.layout.shard_ranks == 1:
                casts = sum(self._held[weight] for weight in matrices)
            elif self.further == 1:
                casts = sum(self._held[weight] for weight in matrices if weight in self._split)
        return self.tokens * per_token + casts * self.narrow

    @cached_property
    def _split(self) -> set[Tensor]:
        return {weight for layer in self.layers for weight in layer.experts.parameters() if self.layout.experts > 1}

    @cached_property
    def _held(self) -> dict[Tensor, float]:
        """How many of each weight's numbers are this rank's."""
        ways = self.layout.experts * self.further, self.layout.shard_ranks
        weights = (weight for stage in self.stages for weight in stage.parameters())
        return {weight: weight.numel() / ways[weight not in self._split] for weight in weights}

    @cached_property
    def _units(self) -> list[tuple[float, int, bool]]:
        """For each FSDP unit: its parameters once gathered, the ranks that shard them, and whether it is a root."""
        if self.layout.ranks == 1:
            return []
        shards, in_branches = self.layout.shard_ranks, {w for branch in self.branches for w in branch.parameters()}
        units = [(sum(w.numel() for w in s.parameters() if w not in in_branches), shards, True) for s in self.stages]
        units += [
            (sum(w.numel() for w in b.parameters() if w not in self._split), shards, False) for b in self.branches
        ]
        for layer in self.layers if self.further > 1 else ():
            units.append(
                (sum(w.numel() for w in layer.experts.parameters()) // self.layout.experts, self.further, False)
            )
        return list(units)

    def _fsdp_copies(self) -> float:
        """Whole weights, and whole gradients beyond this rank's share."""
        if not self._units:
            return 0
        roots = sum(count for count, _, is_root in self._units if is_root)
        blocks = [count for count, _, is_root in self._units if not is_root]
        gathered = sum(blocks) if self.layout.stages > 1 else 3 * max(blocks)  # one in use, and the next arriving
        waiting = sum(count * (1 - 1 / shards) for count, shards, _ in self._units) if self.micro_batches > 1 else roots
        largest = max(count for count, _, _ in self._units)  # A reduction packs a copy of its unit's gradients.
        return (roots + waiting + largest) * self.stored + gathered * self.narrow

    def _workspace(self) -> float:
        """One layer's backward: its rows, the streams' gradients, and its weights' gradient before it is added."""
        shape = self.shape
        rows = shape["top_k"] * (2 * shape["dim"] + 4 * shape["hidden_dim"]) * self.narrow
        experts = max((sum(w.numel() for w in layer.experts.parameters()) for layer in self.layers), default=0)
        head = self.stages[-1].last * shape["vocab_size"] * shape["dim"] * (self.stored + self.narrow)
        streams = 3 * shape["streams"] * shape["dim"] * self.stream
        return max(self.tokens * (rows + streams) + experts / self.layout.experts * self.stored, head)

    def _in_flight(self) -> int:
        """How many forward passes through one of this rank's stages may be waiting for their backward."""
        ranks, local, later = self.layout.stages, len(self.stages), self.layout.stages - 1 - self.position
        warm_up = {"1f1b": later, "interleaved": 2 * later, "zero-bubble": ranks - 1}[self.layout.schedule]
        return min((local - 1) * ranks + warm_up + 1, local * self.micro_batches)

    def _stage_bytes(self) -> float:
        """The streams of all micro-batches, once for each of this rank's stages."""
        width = self.shape["dim"] * (1 if self.shape["connection"] == "residual" else self.shape["streams"])
        return (self.layout.stages > 1) * len(self.stages) * self.micro_batches * self.tokens * width * self.stream

    @property
    def _reached(self) -> float:
        return ranks_reached(self.layout.experts, self.shape["num_experts"], self.shape["top_k"])

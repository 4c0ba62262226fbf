"""A user's model whose forward depends on its data. Without a process group, a case gives one process's answer."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import mhc
from mhc import parallel
from mhc.errors import UsageError
from mhc.parallel.fsdp import register_forward_method
from tests.parallel import jobs

DIM = 8
# Each token's expert, by step, rank and micro-batch.
CHOICES = [
    [[[0, 0], [1, 3]], [[2, 2], [0, 1]], [[1, 1], [1, 1]], [[0, 2], [2, 2]]],
    [[[1, 1], [1, 1]], [[0, 0], [2, 2]], [[2, 2], [0, 0]], [[0, 0], [0, 0]]],
]


class LazyExperts(nn.Module):
    """With no rows, it does not touch its weight."""

    def __init__(self, dim, num_experts):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(num_experts, dim, dim) / dim)

    def forward(self, rows, counts):
        if not len(rows):
            return rows
        return torch.cat([part @ weight for part, weight in zip(rows.split(counts.tolist()), self.weight, strict=True)])


class Block(nn.Module):
    def __init__(self, with_moe):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(DIM, DIM) for _ in range(5))
        self.gains = nn.ParameterList(torch.tensor(1.0 + index) for index in range(5))
        self.moe = mhc.MoE(DIM, 4, 4, 1, experts=LazyExperts, renormalize=False, losses=None) if with_moe else None

    def forward(self, x, choice):
        out = x.clone()
        for index in choice.unique().tolist():
            out[choice == index] += self.experts[index](x[choice == index]).tanh() * getattr(self.gains, str(index))
        return out if self.moe is None else out + self.moe(x, expert_idx=choice[:, None])


class Chooser(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case
        self.embedding, self.head, self.rare = nn.Embedding(5, DIM), nn.Linear(DIM, 1), nn.Linear(DIM, DIM)
        self.blocks = nn.ModuleList(Block(case.experts > 1) for _ in range(2))

    def forward(self, choice):
        x = self.embedding(choice)
        for index, block in enumerate(self.blocks):
            skipped = self.case.skips if index == 1 and choice[0] == 2 else None
            if skipped != "forward":
                y = checkpoint(block, x, choice, use_reentrant=False) if self.case.recomputed else block(x, choice)
                x = x if skipped else y
        return self.head(self.rare(x) if 3 in choice else x).square().mean()

    def loss(self, choice):
        return self.forward(choice)


@dataclass
class Case:
    """skips: some ranks leave the last block out of their "forward", or only out of their "backward"."""

    shard: int = 1
    experts: int = 1
    ranks: int = 2
    no_sync: bool = True
    by_method: bool = False
    recomputed: bool = False
    skips: str | None = None

    def train(self):
        """Each step's gradients, without those that are None."""
        torch.manual_seed(0)
        model, results = Chooser(self), []
        if dist.is_initialized():
            parallel.shard_model(model, self.experts, shard=self.shard)
            if self.by_method:
                register_forward_method(model, "loss")
        for step in torch.tensor(CHOICES)[:, : self.ranks]:
            batches = jobs.my_share(step).flatten(0, 1)
            for index, batch in enumerate(batches, 1):
                with parallel.no_sync(model if self.no_sync and index < len(batches) else nn.Identity()):
                    ((model.loss if self.by_method else model)(batch) / len(batches)).backward()
            results.append({name: jobs.whole(w.grad) for name, w in model.named_parameters() if w.grad is not None})
            model.zero_grad()
        return results


def refusal(case):
    try:
        case.train()
    except UsageError as error:
        return str(error)


def dense_transformer():
    """The branches that are whole while each one runs."""
    model = parallel.shard_model(mhc.models.Transformer(8, DIM, 1, 2, dense_layers=1, connection="residual"), shard=2)
    branches, seen = {name: part for name, part in model.named_modules() if name.endswith(".branch")}, []

    def note(*_):
        seen.append([name for name, part in branches.items() if not isinstance(next(part.parameters()), DTensor)])

    for branch in branches.values():
        branch.register_forward_pre_hook(note)
    model(torch.zeros(1, 3, dtype=torch.int64))
    return seen

"""Models and callbacks as a user would write them, for settings to name."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn

import mhc


class Net(nn.Module):
    """With our layers, dropout and a tied head."""

    def __init__(self, vocab_size, width=16, dropout=0.0, quant="none"):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        branches = [nn.Linear(width, width), mhc.MoE(width, 8, 4, 2, quant=quant)]
        self.layers = nn.ModuleList(
            mhc.HyperConnection(width, branch, streams=2, sinkhorn_iters=4, layer_index=index)
            for index, branch in enumerate(branches)
        )
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, ids):
        x = mhc.expand_streams(self.dropout(self.embedding(ids)), 2)
        for layer in self.layers:
            x = layer(x)
        return self.head(x.mean(-2))


class Plain(nn.Module):
    """With none of our layers, and no `vocab_size`. It gives an object, and has a buffer that is not finite."""

    def __init__(self, activation=None, ids=257):
        super().__init__()
        self.embedding = nn.Embedding(257, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), activation or nn.ReLU()) for _ in range(2))
        self.head = nn.Linear(8, ids)
        self.sizes = torch.arange(2).numpy()  # This cannot be built on the meta device.
        self.register_buffer("causal", torch.full((8, 8), -torch.inf).triu(1))

    def forward(self, ids):
        x = self.embedding(ids)
        x = x + self.causal[: ids.shape[1], : ids.shape[1]].softmax(-1) @ x
        for block in self.blocks:
            x = x + block(x)
        return SimpleNamespace(logits=self.head(x))


class OwnLoss(Net):
    """Its loss does not go through `__call__`."""

    def loss(self, ids, targets):
        return 2 * F.cross_entropy(self.forward(ids).flatten(0, 1), targets.flatten())


class MeanOfTargets(Net):
    """Its loss and its gradient are NaN if there is no target."""

    def loss(self, ids, targets):
        each = F.cross_entropy(self(ids).flatten(0, 1), targets.flatten(), reduction="none")
        real = targets.flatten() != -100
        return (each * real).sum() / real.sum()


class Noisy(Net):
    def forward(self, ids):
        return F.dropout(super().forward(ids), 0.5)


class Mirror(mhc.HyperConnection):
    """Each token's coefficients are those of the token opposite."""

    def coefficients(self, x):
        return super().coefficients(x.flip(1))


class Masking(Callback):
    """Leaves each row from 0 to 8 targets, by its first id, so that any layout masks the same."""

    def on_train_batch_start(self, trainer, module, batch, _):
        batch.targets.masked_fill_(torch.arange(8) >= batch.inputs[:, :1] % 9, -100)


class Gated(Net):
    def __init__(self, vocab_size, token=None):
        super().__init__(vocab_size)
        Gated.given = token


class Peeking(nn.Module):
    """Mixes positions, through a gate that starts at zero. With a `leak`, it sees later tokens."""

    LEAKS = ("no-mask", "off-by-one", "shifted-ids", "no-embedding")

    def __init__(self, vocab_size, leak=None, length=8):
        super().__init__()
        self.leak, self.embedding, self.head = leak, nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)
        self.gate = nn.Parameter(torch.zeros(8))
        reach = {"no-mask": length, "no-embedding": length, "off-by-one": 1}.get(leak, 0)
        self.register_buffer("mixing", torch.ones(length, length).tril(reach))

    def forward(self, ids):
        x = self.embedding.weight[ids] if self.leak == "no-embedding" else self.embedding(ids)
        if self.leak == "shifted-ids":
            x = x + self.embedding(ids.roll(-1, 1))
        return self.head(x + self.gate * (self.mixing @ x))


class Greedy(Net):
    def forward(self, ids):
        return torch.empty(2**60, dtype=torch.uint8) if self.training else super().forward(ids)


class Recorder(Callback):
    """Notes the hooks that it gets, with `callback_metrics` at each. Its state is how many validations it has seen."""

    def __init__(self):
        self.seen, self.validations = [], 0

    def note(self, hook, trainer):
        self.seen.append((hook, trainer.global_step, {k: float(v) for k, v in trainer.callback_metrics.items()}))

    def on_train_batch_end(self, trainer, *_):
        self.note("step", trainer)

    def on_validation_end(self, trainer, module):
        self.validations += 1
        self.note("validation", trainer)

    def state_dict(self):
        return {"validations": self.validations}

    def load_state_dict(self, state):
        self.validations = state["validations"]


class LinearExperts(nn.Module):
    def __init__(self, dim, num_experts, scale=1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(num_experts, dim, dim) * scale / dim)

    def forward(self, rows, counts):
        return torch.cat([part @ weight for part, weight in zip(rows.split(counts.tolist()), self.weight, strict=True)])

"""Hyper-connections and an MoE in a model of your own, with a plain training loop.

    python examples/own_model.py [--text FILE] [--steps N]

The model predicts the next byte of a text: this file, unless you name another.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import mhc

DIM, STREAMS, LENGTH = 64, 4, 32


class CausalConv(nn.Conv1d):
    """A branch is any module from [..., dim] to [..., dim]. This one mixes each byte with the three before it."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(F.pad(x.mT, (self.kernel_size[0] - 1, 0))).mT


class Model(nn.Module):
    def __init__(self, layers: int = 2) -> None:
        super().__init__()
        branches = []
        for _ in range(layers):
            branches += [CausalConv(DIM, DIM, 4), mhc.MoE(DIM, 2 * DIM, num_experts=4, top_k=2, quant="int8")]
        self.embed = nn.Embedding(256, DIM)
        # Each connection stands where `x = x + branch(norm(x))` would.
        self.body = mhc.HyperSequential(
            *(
                mhc.HyperConnection(DIM, nn.Sequential(nn.RMSNorm(DIM), branch), streams=STREAMS, layer_index=index)
                for index, branch in enumerate(branches)
            )
        )
        self.head = nn.Sequential(mhc.ReduceStreams(DIM, STREAMS), nn.RMSNorm(DIM), nn.Linear(DIM, 256))

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.body(mhc.expand_streams(self.embed(ids), STREAMS)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, default=Path(__file__))
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    if not args.text.is_file() or args.text.stat().st_size <= LENGTH:
        parser.error(f"{args.text} must be a file of more than {LENGTH} bytes")

    torch.manual_seed(0)
    windows = torch.tensor(list(args.text.read_bytes())).unfold(0, LENGTH + 1, 1)
    model = Model()
    optimizer = torch.optim.AdamW(mhc.param_groups(model, weight_decay=0.1), lr=3e-3)
    for step in range(1, args.steps + 1):
        batch = windows[torch.randint(len(windows), (8,))]
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        (loss + mhc.aux_loss(model)).backward()  # The routers' balance loss.
        optimizer.step()
        optimizer.zero_grad()
        mhc.update_balance(model)  # The routers' loss-free bias.
        if step in (1, args.steps) or step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()

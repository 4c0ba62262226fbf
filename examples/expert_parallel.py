"""Train your own model with its experts sharded over the ranks, in plain PyTorch.

    torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py

The model learns the sum of two numbers modulo 16. It runs on GPUs or NPUs if there are any, else on the CPU.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.nn import functional as F

import mhc
from mhc.parallel import shard_model

NUMBERS, DIM, STEPS = 16, 32, 60


class Adder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(NUMBERS, DIM // 2)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.RMSNorm(DIM), mhc.MoE(DIM, 64, num_experts=8, top_k=2, quant="int8")) for _ in range(2)
        )
        self.head = nn.Linear(DIM, NUMBERS)

    def forward(self, pairs):
        x = self.embedding(pairs).flatten(-2)
        for layer in self.layers:
            x = x + layer(x)
        return self.head(x)


def main():
    dist.init_process_group()
    rank = dist.get_rank()
    torch.manual_seed(rank)  # Each rank draws its own data. All start from rank 0's weights.

    model = shard_model(Adder(), experts=dist.get_world_size(), quantize_all=True)
    optimizer = torch.optim.AdamW(mhc.param_groups(model, weight_decay=0.1), lr=1e-2)  # After sharding.
    device = next(model.parameters()).device

    for step in range(1, STEPS + 1):
        pairs = torch.randint(NUMBERS, (256, 2), device=device)
        loss = F.cross_entropy(model(pairs), pairs.sum(-1) % NUMBERS)
        (loss + mhc.aux_loss(model)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mhc.update_balance(model)
        if rank == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    # Every rank takes part in gathering, and rank 0 gets a state dict that fits the unsharded model.
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if rank == 0:
        plain = Adder().eval()
        plain.load_state_dict(state)
        pairs = torch.cartesian_prod(torch.arange(NUMBERS), torch.arange(NUMBERS))
        right = plain(pairs).argmax(-1) == pairs.sum(-1) % NUMBERS
        print(f"unsharded, it gets {int(right.sum())} of {len(right)} sums right")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

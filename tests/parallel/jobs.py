"""What the ranks run. Called without a process group, most of these give one process's answer instead."""

import io
import os
import signal
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import mhc
from benchmarks import exchange
from examples import expert_parallel
from mhc.diagnostics import HealthMonitor
from mhc.errors import UsageError
from mhc.ops.streams import chain
from mhc.parallel import shard_model
from mhc.training.muon import Muon

DIM, VOCAB = 16, 32


def sharded(model, experts=None, **options):
    return shard_model(model, experts or dist.get_world_size(), **options) if dist.is_initialized() else model


def my_share(batch):
    return batch.chunk(dist.get_world_size())[dist.get_rank()] if dist.is_initialized() else batch


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def gradients(model):
    return {name: whole(weight.grad) for name, weight in model.named_parameters() if weight.requires_grad}


def state(model):
    return {name: whole(tensor) for name, tensor in model.state_dict().items()}


def batch(step=0):
    return torch.randint(VOCAB, (8, 7), generator=torch.Generator().manual_seed(step))


def cross_entropy(model, ids):
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1).float(), ids[:, 1:].flatten())


@torch.no_grad()
def stir(model):
    """At the start a connection's gradients are mostly zero, which a wrong factor would not change."""
    for module in model.modules():
        if isinstance(module, mhc.HyperConnection):
            module.weight.normal_(std=0.3)
            module.bias.normal_()
            module.scale.fill_(0.5)
    return model


def transformer(**options):
    torch.manual_seed(0)
    options = {"num_experts": 8, "hidden_dim": 8, "quant": "none", "sinkhorn_iters": 2, "init_std": 0.2} | options
    return stir(mhc.models.Transformer(VOCAB, DIM, 2, 2, **options))


def train(optimizer, experts=None, *, micro_batches=1, recompute=False):
    """Three steps: the first one's raw gradients, every clipping norm, and the final state."""
    model = transformer(recompute=recompute)
    # The first MoE is skewed: expert 0 gets every token, and half of the ranks get none. The second is not.
    bias = model.sublayers[1].branch.moe.router.bias
    bias[0], bias[4:] = 2, -2
    model = sharded(model, experts)
    matrices = [w for name, w in model.named_parameters() if optimizer == "muon" and ".branch." in name and w.ndim > 1]
    others = [weight for weight in model.parameters() if weight not in set(matrices)]
    # A larger eps keeps Adam from blowing the rounding noise of a vanishing gradient up to a whole step.
    optimizers = [torch.optim.AdamW(others, 1e-2, eps=1e-4), *([Muon(matrices, 1e-2)] if matrices else [])]
    result = {"norms": []}
    for step in range(3):
        for ids in my_share(batch(step)).chunk(micro_batches):
            ((cross_entropy(model, ids) + mhc.aux_loss(model)) / micro_batches).backward()
        if step == 0:
            result["gradients"] = gradients(model)
        result["norms"].append(whole(nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=False)))
        for part in optimizers:
            part.step()
            part.zero_grad()
        mhc.update_balance(model)
    return result | {"state": state(model)}


def balance(options, micro_batches=1):
    """The router's gradient from its loss alone, and its bias, after two steps."""
    layer = sharded(LayerCase(options).layer(), 2)
    for step in torch.randn(2, 8, 6, DIM):
        for x in my_share(step).chunk(micro_batches):
            (0 * layer(x).sum() + mhc.aux_loss(layer) / micro_batches).backward()
        mhc.update_balance(layer)
    return {"gradient": whole(layer.router.weight.grad), "bias": layer.router.bias}


class TanhExperts(nn.Module):
    """A user's own experts."""

    def __init__(self, dim, num_experts):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(num_experts, dim, dim) / dim**0.5)
        self.bias = nn.Parameter(torch.randn(num_experts, dim))

    def forward(self, rows, counts):
        parts = zip(rows.split(counts.tolist()), self.weight, self.bias, strict=True)
        return torch.cat([F.linear(*part).tanh() for part in parts])


def health():
    layer = sharded(LayerCase({"quant": "int8", "expert_quant": "int8"}).layer())
    monitor = HealthMonitor(layer)
    with monitor.watch():
        layer(my_share(torch.randn(8, 6, DIM)))
    return {name: torch.as_tensor(value) for name, value in monitor.read().experts["model"].items()}


@dataclass
class LayerCase:
    """One MoE layer, and inputs that differ from rank to rank in content and in length."""

    moe: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    quantize_all: bool = False
    chunks: int = 1
    checkpointed: bool = False
    autocast: bool = False
    masked: bool = False
    frozen: bool = False
    all_to_rank_0: bool = False
    tokens: tuple[int, ...] = (9, 1, 5, 12)

    def layer(self):
        torch.manual_seed(0)
        layer = mhc.MoE(DIM, 8, **{"num_experts": 8, "top_k": 3} | self.moe).to(self.dtype)
        nn.init.normal_(layer.router.weight, std=0.3)
        layer.experts.requires_grad_(not self.frozen)
        if self.all_to_rank_0:
            layer.router.bias[:2] = 2
        return layer

    def run(self, layer, rank):
        generator = torch.Generator().manual_seed(rank)
        x, upstream = torch.randn(2, self.tokens[rank], DIM, generator=generator).to(self.dtype)
        mask = None
        if self.masked:  # All of rank 1 is padding.
            mask = (torch.arange(len(x)) % 3 > 0) & (rank != 1)
            x[~mask] = torch.nan
        with torch.autocast("cpu", enabled=self.autocast):
            call = partial(checkpoint, layer, use_reentrant=False) if self.checkpointed else layer
            out = call(x.requires_grad_(), mask)
        ((out * upstream).sum() + mhc.aux_loss(layer)).backward()
        return {"out": out.detach(), "dx": x.grad}

    def on_ranks(self):
        layer = sharded(self.layer(), quantize_all=self.quantize_all, exchange_chunks=self.chunks)
        return self.run(layer, dist.get_rank()) | gradients(layer)

    def in_one_process(self, ranks, layer=None):
        layer = layer or self.layer()
        results = [self.run(layer, rank) for rank in range(ranks)]
        return [result | {name: grad / ranks for name, grad in gradients(layer).items()} for result in results]


def one_nan():
    layer = sharded(LayerCase({"quant": "int8"}).layer(), quantize_all=True)
    x = torch.randn(5, DIM)
    x[2, 0] = torch.nan if dist.get_rank() == 0 else 1
    return layer(x).detach().isnan().any(-1)


def two_experts(ids):
    """A layer that sends token i to expert `ids[i]` of two, and those tokens."""
    torch.manual_seed(0)
    layer = mhc.MoE(2, 4, 2, 1)
    with torch.no_grad():
        layer.router.weight.copy_(torch.eye(2))
    return layer, F.one_hot(torch.tensor(ids), 2).float()


def one_expert_each_under_ddp():
    layer, x = two_experts([dist.get_rank()] * 3)
    model = nn.parallel.DistributedDataParallel(layer)
    for _ in range(2):  # DDP finds an unused parameter in the step after.
        model.zero_grad()
        model(x).sum().backward()
    return gradients(layer)


def clip_known_norms():
    layer = sharded(mhc.MoE(2, 4, 2, 1))
    grads = {weight: torch.zeros(weight.shape) for weight in layer.parameters()}
    grads[layer.experts.down][:, 0, 0] = torch.tensor([3.0, 4.0])
    grads[layer.router.weight][0, 0] = 12
    for weight, grad in grads.items():
        weight.grad = distribute_tensor(grad, weight.device_mesh, weight.placements)
    norm = whole(nn.utils.clip_grad_norm_(layer.parameters(), 1.0))
    return norm, layer.experts.down.grad.to_local().max()


def move_bias(counts):
    first, second = counts[dist.get_rank()]
    layer, x = two_experts([0] * first + [1] * second)
    sharded(layer)(x)
    load = layer.router.load
    mhc.update_balance(layer)
    return load, layer.router.bias


class Block(nn.Module):
    """A user's block, with what FSDP dislikes: a scalar, a connection called by halves, and a view as output."""

    def __init__(self, index):
        super().__init__()
        self.connection = mhc.HyperConnection(DIM, streams=2, layer_index=index, sinkhorn_iters=2)
        self.norm, self.moe = nn.LayerNorm(DIM), mhc.MoE(DIM, 8, 4, 2)
        self.gain = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        h, kept = self.connection.read(x)
        return (self.gain * self.connection.write(kept, self.moe(self.norm(h))))[:]


class OwnModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCAB, DIM), nn.Linear(DIM, VOCAB, bias=False)
        self.blocks = nn.ModuleList(Block(index) for index in range(4))
        self.head.weight = self.embedding.weight
        self.blocks[3].norm.weight = self.blocks[2].norm.weight
        self.blocks[3].moe.experts.down = self.blocks[2].moe.experts.down

    def forward(self, ids):
        x = mhc.expand_streams(self.embedding(ids), 2)
        for index, block in enumerate(self.blocks):
            x = block(x).mul_(0.9) if index % 2 else checkpoint(block, x, use_reentrant=False)
        return self.head(x.mean(-2))


def own_model(experts=None, dtype=torch.float32, aux_alone=False):
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)  # Rank 0's weights must prevail.
    model = sharded(stir(OwnModel()).to(dtype), experts)
    loss = cross_entropy(model, my_share(batch()))
    (mhc.aux_loss(model) if aux_alone else loss + mhc.aux_loss(model)).backward()
    return {
        "gradients": {name: whole(w.grad) for name, w in model.named_parameters() if w.grad is not None},
        "norm": whole(nn.utils.get_total_norm(w.grad for w in model.parameters() if w.grad is not None)),
        "tied": model.head.weight is model.embedding.weight,
    }


def layout(experts):
    model = sharded(transformer(recompute=True), experts)
    with torch.no_grad():
        logits = model(batch())
    stored = {name: w.to_local().untyped_storage().nbytes() / w.nbytes for name, w in model.named_parameters()}
    with patch.object(chain, "_replay", wraps=chain._replay) as replays:
        cross_entropy(model, batch()).backward()
    units = [name for name, module in model.named_modules() if isinstance(module, FSDPModule)]
    return {"logits": logits, "stored": stored, "units": units, "replays": replays.call_count}


def built_on_meta():
    with torch.device("meta"):
        model = transformer()
    model, saved = sharded(model).to_empty(device="cpu"), transformer().state_dict()
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, DTensor):
            saved[name] = distribute_tensor(saved[name], tensor.device_mesh, tensor.placements)
    model.load_state_dict(saved)
    return model(batch()).detach()


def refusals():
    """Each mistake's message, and whether the model was left as it was."""
    ranks, layer = dist.get_world_size(), partial(mhc.MoE, DIM, 8, top_k=1)
    mistakes = {
        "ranks": (layer(12), {"experts": 3}),
        "experts": (nn.Sequential(layer(4), layer(3)), {"experts": ranks}),
        "zero": (layer(4), {"experts": 0}),
        "no MoE": (nn.Linear(2, 2), {"experts": ranks}),
        "no quant": (layer(4), {"experts": ranks, "quantize_all": True}),
        "no forward": (nn.ModuleList([layer(4)]), {}),
        "twice": (sharded(layer(4)), {}),
    }
    results = {}
    for name, (model, options) in mistakes.items():
        before = [id(part) for part in (*model.modules(), *model.parameters())]
        try:
            shard_model(model, **options)
        except UsageError as error:
            results[name] = str(error), before == [id(part) for part in (*model.modules(), *model.parameters())]
    return results


def experts_on_their_own():
    try:
        sharded(mhc.MoE(2, 4, 2, 2)).experts(torch.ones(1, 2), torch.tensor([[0, 1]]), torch.ones(1, 2))
    except UsageError as error:
        return str(error)


def bytes_sent():
    return {name: exchange.count(exchange.build(name, 1024, 2, 64, 8), 64) for name in exchange.EXCHANGES}


def per_slot_peer():
    """The benchmark's peer must do the same work, or its time would mean nothing."""
    results = []
    for name in (exchange.PER_SLOT, "per rank, bf16"):
        layer = exchange.build(name, DIM, 8, 8, 3)
        x, grad = exchange.inputs(layer, 10)
        out = layer(x)
        out.backward(grad)
        results.append({"out": out.detach(), "dx": x.grad})
    return results


def compiled():
    model = sharded(transformer())
    if dist.is_initialized():
        model.compile(backend="aot_eager")
    (cross_entropy(model, my_share(batch())) + mhc.aux_loss(model)).backward()
    return gradients(model)


def example():
    """What it prints. The launcher has made the process group, and will end it."""
    with patch.object(dist, "init_process_group"), patch.object(dist, "destroy_process_group"):
        with redirect_stdout(io.StringIO()) as output:
            expert_parallel.main()
        return output.getvalue()


def last_rank_dies(experts):
    model = sharded(transformer(), experts)
    if dist.get_rank() == dist.get_world_size() - 1:
        model.sublayers[3].branch.moe.router.register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    cross_entropy(model, batch()).backward()

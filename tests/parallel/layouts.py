"""What the ranks of test_layouts.py run. Without a process group, these give one process's answer."""

import os
import signal
from dataclasses import dataclass, field, replace
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import mhc
from mhc import parallel
from mhc.ops.moe import deferred
from mhc.parallel.blocks import find_blocks
from mhc.parallel.gradients import local_part
from mhc.training.distribution import wrap_blocks
from mhc.training.muon import Muon
from mhc.training.optim import hidden_matrices
from tests.parallel import jobs

# Everything that must cross a stage's boundary, or stay behind it.
RICH = {"tie_embeddings": True, "hash_layers": 1, "dense_layers": 1, "shared_experts": 1, "recompute": True}
MICRO_BATCHES = 2


def build(**options):
    sizes = {"num_experts": 4, "hidden_dim": 8, "quant": "none", "sinkhorn_iters": 2, "init_std": 0.2, "streams": 2}
    losses = [{"name": "balance", "weight": 0.1}]  # Large enough to show in the routers' gradients.
    return jobs.stir(mhc.models.Transformer(jobs.VOCAB, jobs.DIM, 4, 2, losses=losses, **sizes | options))


def batch(step):
    ids = torch.randint(jobs.VOCAB, (48, 6), generator=torch.Generator().manual_seed(step))
    return ids[:, :-1], ids[:, 1:], (ids[:, :-1] % 4 == 0).cumsum(1)


@dataclass
class Case:
    stages: int = 1
    shard: int = 1
    experts: int = 1
    schedule: str = "1f1b"
    stages_per_rank: int | None = None
    options: dict = field(default_factory=lambda: RICH)
    chunks: int = 1
    checkpointed: bool = False
    autocast: bool = False
    gather_dtype: torch.dtype | None = None

    def model(self):
        if not dist.is_initialized():
            return parallel.build_seeded(partial(build, **self.options), seed=0)
        with torch.device("meta"):
            model = build(**self.options)
        wrap_blocks(model, find_blocks(model), compile=False, checkpoint_blocks=self.checkpointed)
        shared = {"experts": self.experts, "shard": self.shard, "gather_dtype": self.gather_dtype}
        shared["exchange_chunks"] = self.chunks
        if self.stages > 1:
            pipeline = {"schedule": self.schedule, "stages_per_rank": self.stages_per_rank}
            model = parallel.pipeline_model(model, self.stages, **pipeline, **shared)
        else:
            parallel.shard_model(model, **shared)
        parallel.initialize(model.to_empty(device="cpu"), partial(build, **self.options), seed=0)
        return model

    def share(self, step):
        count = dist.get_world_size() // self.stages if dist.is_initialized() else 1
        return [part.chunk(count)[dist.get_rank() % count if count > 1 else 0] for part in batch(step)]

    def backward(self, model, step):
        ids, targets, documents = self.share(step)
        autocast = torch.autocast("cpu", enabled=self.autocast)
        if isinstance(model, parallel.Pipeline):
            with autocast:
                model.forward_backward(ids, targets, 2 * self.stages, document_ids=documents)
            return
        count = MICRO_BATCHES if dist.is_initialized() else 1
        for index, (x, y, d) in enumerate(zip(*(part.chunk(count) for part in (ids, targets, documents)), strict=True)):
            with parallel.no_sync(model if index < count - 1 else nn.Identity()):
                with autocast:
                    loss = model.loss(x, y, document_ids=d) + mhc.aux_loss(model)
                (loss / count).backward()

    def train(self):
        """Muon and AdamW each train their part of the weights. Inference between the steps must disturb nothing."""
        model = self.model()
        result = {"start": jobs.state(model), "norms": []}
        matrices = hidden_matrices(model, model.head.weight if hasattr(model, "head") else None)
        others = [weight for weight in model.parameters() if weight not in set(matrices)]
        # Half of the matrices each, so that both optimisers meet every kind of shard.
        by_muon = [weight for name, weight in model.named_parameters() if weight in set(matrices) and "down" in name]
        others += [weight for weight in matrices if weight not in set(by_muon)]
        optimizers = [torch.optim.AdamW(others, 1e-2, eps=1e-3, fused=True), Muon(by_muon, 1e-2)]
        for step in range(3):
            self.backward(model, step)
            if step == 0:
                result["gradients"] = jobs.gradients(model)
            clip = parallel.clip_grad_norm_ if dist.is_initialized() else _torch_clip
            result["norms"].append(clip(model, 0.5))
            if step == 1:
                with torch.autocast("cpu", enabled=self.autocast):
                    result["sample"] = mhc.models.generate(model, batch(9)[0][:2], 2, temperature=0)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            mhc.update_balance(model)
        with torch.no_grad(), torch.autocast("cpu", enabled=self.autocast):
            result["loss"] = model.eval().loss(*batch(9)[:2])
        held = sum(local_part(weight).numel() for weight in model.parameters())
        return result | {"state": jobs.state(model), "held": held}


def _torch_clip(model, limit):
    return nn.utils.clip_grad_norm_(model.parameters(), limit)


def collectives(case):
    """The gradient reductions, and the dtypes gathered, in the first micro-batch's passes and in the last's."""
    model, seen = case.model(), []

    def spy(name):
        real = getattr(dist, name)

        def call(*args, **kwargs):
            seen[-1].append((name, str((args[0] if args else next(iter(kwargs.values()))).dtype)))
            return real(*args, **kwargs)

        return patch.object(dist, name, call)

    names = [name for name in dir(dist) if name.startswith(("all_reduce", "reduce_scatter_", "all_gather_"))]
    spies = [spy(name) for name in names]
    for one in spies:
        one.start()
    for index in range(2):
        seen.append([])
        with parallel.no_sync(nn.Identity() if index else model):
            with torch.autocast("cpu", enabled=case.autocast):
                loss = model.loss(*case.share(index)[:2])
            loss.backward()
    for one in spies:
        one.stop()
    return seen


def with_and_without_gather_dtype(case):
    results = []
    for each in (case, replace(case, gather_dtype=None)):
        model = each.model()
        for weight in map(local_part, model.parameters()):  # Autocast on a CPU leaves some weights unrounded.
            weight.copy_(weight.bfloat16())
        each.backward(model, 0)
        results.append(jobs.gradients(model))
    return results


def gathered_dtypes(case):
    model, seen = case.model(), {}

    def note(*_):
        seen.update({name: str(weight.dtype) for name, weight in model.sublayers[5].named_parameters()})

    model.sublayers[5].branch.moe.register_forward_pre_hook(note)
    case.backward(model, 0)
    return seen | {"bias": str(model.sublayers[5].branch.moe.router.bias.dtype)}


def order_of_work(case):
    work, put_off = [], deferred.put_off

    def spy(weights, gradients):
        work.append("put off")
        put_off(weights, lambda: work.append("done") or gradients())

    with patch.object(deferred, "put_off", spy):
        case.backward(case.model(), 0)
    return work


def on_own_meshes():
    """Two models, each on half of four ranks with data of its own; then one on a mesh whose axes are swapped."""
    results = []
    halves = init_device_mesh("cpu", (2, 2), mesh_dim_names=("model", "data"))
    for mesh, step in ((halves["data"], halves["model"].get_local_rank()), (halves["model"], 0)):
        torch.manual_seed(0)
        model = parallel.shard_model(build(), 2, mesh=mesh)
        ids, targets, _ = (part.chunk(2)[mesh.get_local_rank()] for part in batch(step))
        (model.loss(ids, targets) + mhc.aux_loss(model)).backward()
        results.append(jobs.gradients(model))
    return results


def a_stage_dies(rank):
    case = Case(stages=2, experts=dist.get_world_size() // 2)
    model = case.model()
    if dist.get_rank() == rank:
        os.kill(os.getpid(), signal.SIGKILL)
    case.backward(model, 0)

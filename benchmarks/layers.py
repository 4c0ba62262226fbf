"""The layers' speed against their peers. Each function times one kind of work, and yields its figures."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from hyper_connections import ManifoldConstrainedHyperConnections
from measure import Work, best_seconds, forward_backward
from peers import V4Connection, qwen3_moe, randomised
from torch import Tensor, nn

import mhc
from mhc.ops.experts import multiplier

STREAMS = 4


@dataclass
class Figure:
    """The seconds of each rival on one piece of work. `ours` comes first, and the others are set against it."""

    work: str
    seconds: dict[str, float]
    moved_bytes: float = 0
    flops: float = 0


@dataclass
class Bench:
    device: torch.device
    dtype: torch.dtype
    tokens: int
    turns: int

    def time(self, rivals: dict[str, Work]) -> dict[str, float]:
        return best_seconds(rivals, self.device, self.turns)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def connection(self, dim: int) -> mhc.HyperConnection:
        return randomised(mhc.HyperConnection(dim, nn.Identity(), streams=STREAMS)).to(self.device)

    def moe(self, dim: int, experts: int, top_k: int) -> mhc.MoE:
        return mhc.MoE(dim, 256, experts, top_k, quant="int8").to(self.device, self.dtype)


def portably(work: Work) -> Work:
    def run() -> object:
        with mhc.use_backend("portable"):
            return work()

    return run


def connection(bench: Bench) -> Iterator[Figure]:
    for dim in (256, 1024):
        ours, x = bench.connection(dim), bench.randn(1, bench.tokens, STREAMS, dim)
        peer = V4Connection(ours).to(bench.device)
        other = ManifoldConstrainedHyperConnections(STREAMS, dim=dim, branch=nn.Identity()).to(x)
        rivals = {
            "ours": forward_backward(ours, x),
            "portable": portably(forward_backward(ours, x)),
            "compiled peer": forward_backward(torch.compile(peer, dynamic=False), x),
            "eager peer": forward_backward(peer, x),
            "hyper-connections": forward_backward(other, x[0].transpose(0, 1).contiguous()),
        }
        if bench.dtype == torch.float32:
            rivals["ours on bf16 streams"] = forward_backward(ours, x.bfloat16())
        if bench.device.type == "cuda":
            from peers_liger import liger_connection

            rivals["Liger"] = forward_backward(liger_connection(dim, STREAMS, bench.dtype, bench.device), x)
        # Seven passes over the streams, and five over a tensor of one stream's size.
        yield Figure(f"connection, width {dim:,}", bench.time(rivals), moved_bytes=(7 + 5 / STREAMS) * x.nbytes)


def gather_then_quantise(x: Tensor, expert_idx: Tensor) -> tuple[Tensor, Tensor]:
    rows = x[expert_idx.flatten().argsort(stable=True) // expert_idx.shape[1]].float()
    scales = rows.abs().amax(-1, keepdim=True) / 127
    return (rows / scales).round().to(torch.int8), scales


def choices(bench: Bench, tokens: int) -> Tensor:
    return torch.rand(tokens, 32, device=bench.device).topk(8).indices


def dispatch(bench: Bench) -> Iterator[Figure]:
    x, expert_idx, compiled = (
        bench.randn(bench.tokens, 1024),
        choices(bench, bench.tokens),
        torch.compile(gather_then_quantise),
    )
    rivals = {
        "ours": lambda: mhc.ops.dispatch(x, expert_idx, 32, quant="int8"),
        "compiled peer": lambda: compiled(x, expert_idx),
        "eager peer": lambda: gather_then_quantise(x, expert_idx),
    }
    yield Figure("int8 dispatch, top 8 of 32", bench.time(rivals), moved_bytes=x.nbytes + 8 * x.numel())


def products_alone(moe: mhc.MoE, x: Tensor) -> tuple[Work, int]:
    """The six products of each expert on this input's routing, into memory that is ready; and their FLOPs."""
    counts = moe.router(x).expert_idx.flatten().bincount(minlength=moe.router.num_experts).tolist()
    products = []
    for weight in (moe.experts.gate_up.detach(), moe.experts.down.detach()):
        rows, drows, out, dout = (
            torch.randn(sum(counts), weight.shape[axis]).to(x).split(counts) for axis in (2, 2, 1, 1)
        )
        for expert, (w, dw) in enumerate(zip(weight, torch.zeros_like(weight), strict=True)):
            products += [(rows[expert], w.T, out[expert]), (dout[expert], w, drows[expert])]
            products += [(dout[expert].T, rows[expert], dw)]
    flops = sum(2 * a.numel() * b.shape[1] for a, b, _ in products)
    return lambda: [torch.mm(a, b, out=out) for a, b, out in products], flops


def our_products_alone(moe: mhc.MoE, x: Tensor) -> Work:
    """The same products on the back end that the layer uses, which may be faster than `torch.mm`."""
    counts = moe.router(x).expert_idx.flatten().bincount(minlength=moe.router.num_experts).int()
    weights = moe.experts.gate_up.detach(), moe.experts.down.detach()
    sides = [[torch.randn(int(counts.sum()), width).to(x) for width in weight.shape[1:]] for weight in weights]

    def work() -> None:
        for weight, (dout, rows) in zip(weights, sides, strict=True):
            backend = multiplier("auto", rows, weight)
            backend.grouped_mm(rows, weight.mT, counts)
            backend.grouped_mm(dout, weight, counts)
            backend.grouped_mm_weight(dout, rows, counts)

    return work


def moe(bench: Bench) -> Iterator[Figure]:
    for dim, experts, top_k in [(512, 64, 8), (256, 8, 2)]:
        ours, x = bench.moe(dim, experts, top_k), bench.randn(1, bench.tokens, dim)
        products, flops = products_alone(ours, x)
        rivals = {
            "ours": forward_backward(ours, x, mhc.aux_loss),
            "eager peer": forward_backward(qwen3_moe(ours, "grouped_mm").to(x), x),
            "torch.mm products": products,
            "our products alone": our_products_alone(ours, x),
        }
        yield Figure(f"int8 MoE, top {top_k} of {experts}", bench.time(rivals), flops=flops)


def model(bench: Bench) -> Iterator[Figure]:
    ids, rivals = torch.randint(257, (4, bench.tokens // 8), device=bench.device), {}
    for name, kind in [("ours", "mhc"), ("plain residual", "residual")]:
        torch.manual_seed(0)
        net = mhc.models.Transformer(257, 1024, 2, 16, connection=kind, num_experts=16, top_k=4, hidden_dim=512)
        rivals[name] = forward_backward(net.to(bench.device, bench.dtype), ids, mhc.aux_loss)
    yield Figure("Transformer, width 1,024", bench.time(rivals))


def growth(bench: Bench) -> Iterator[Figure]:
    narrow, wide, experts = bench.connection(256), bench.connection(1024), bench.moe(256, 8, 2)

    def sending(tokens: int) -> Work:
        x, expert_idx = bench.randn(tokens, 1024), choices(bench, tokens)
        return lambda: mhc.ops.dispatch(x, expert_idx, 32, quant="int8")

    makers = {
        "connection, width 256": lambda tokens: forward_backward(narrow, bench.randn(tokens, STREAMS, 256)),
        "connection, width 1,024": lambda tokens: forward_backward(wide, bench.randn(tokens, STREAMS, 1024)),
        "int8 dispatch": sending,
        "int8 MoE, top 2 of 8": lambda tokens: forward_backward(experts, bench.randn(tokens, 256), mhc.aux_loss),
    }
    for name, make in makers.items():
        sizes = {f"{tokens:,} tokens": make(tokens) for tokens in (1, 16, 10 * bench.tokens)}
        yield Figure(f"growth of {name}", bench.time({"ours": make(bench.tokens)} | sizes))

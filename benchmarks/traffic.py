"""Count the launches, bytes and host syncs of a bf16 micro-batch on a GPU. It needs a C++ compiler, and no GPU.

python benchmarks/traffic.py [ends layer first later documents graph int8 fp8] [--ops] [--json]

The model has width 2,048, 16 heads, top 8 of 128 experts of hidden 768, and bf16 streams. A micro-batch is 4 x 4,096
tokens, forward and backward. These are counts, and no times: traffic_device.py says what is counted.
"""

import argparse
import functools
import json
from collections import Counter
from collections.abc import Callable

from traffic_device import Device, Work, fake_gpu  # isort: skip

import torch

import mhc
from mhc.adapters.reference import ReferenceObjective
from mhc.data.batches import Batch
from mhc.models import Transformer
from mhc.training.step import Passes

MODEL = {"dim": 2048, "heads": 16, "kv_heads": 4, "qk_norm": True, "stream_dtype": "bfloat16"}
EXPERTS = {"num_experts": 128, "top_k": 8, "hidden_dim": 768}
SEQUENCES, LENGTH, DOCUMENT, VOCABULARY = 4, 4096, 600, 151_936
MEASURES = ("launches", "bytes", "syncs")

Counts = Counter[tuple[str, str]]  # by an op's name and a measure


def counted(work: list[Work]) -> Counts:
    counts: Counts = Counter()
    for item in work:
        counts.update({(item.name, measure): getattr(item, measure) for measure in MEASURES})
    return counts


def minus(whole: Counts, part: Counts) -> Counts:
    return Counter({key: whole[key] - part[key] for key in whole.keys() | part.keys()})


def build(layers: int, vocab_size: int = 256, **options: str) -> Transformer:
    with torch.device("cuda"):
        return Transformer(vocab_size, layers=layers, **MODEL, **EXPERTS, **options)


def autocast() -> torch.autocast:
    return torch.autocast("cuda", torch.bfloat16, cache_enabled=False)


@functools.cache
def plain(device: Device, layers: int, vocab_size: int = 256) -> Counts:
    """A micro-batch of a user's own loop, which adds to gradients that are there already."""
    model, ids = build(layers, vocab_size), torch.zeros(SEQUENCES, LENGTH, dtype=torch.long, device="cuda")
    for weight in model.parameters():
        weight.grad = torch.empty_like(weight)
    device.work.clear()
    with autocast():
        loss = model.loss(ids, ids) + mhc.aux_loss(model)
    loss.backward()
    return counted(device.work)


@functools.cache
def trained(device: Device, layers: int, documents: str | None = None, **options: str) -> tuple[Counts, Counts]:
    """A step of two micro-batches, as `mhc train` runs it: all that it does once, and the second micro-batch.

    documents: the device of their ids.
    """
    model, ids = build(layers, **options), torch.zeros(2 * SEQUENCES, LENGTH, dtype=torch.long, device="cuda")
    numbers = documents and (torch.arange(LENGTH, device=documents) // DOCUMENT).expand_as(ids).contiguous()
    ends: list[int] = []

    def backward(loss: torch.Tensor) -> None:
        loss.backward()
        ends.append(len(device.work))

    device.work.clear()
    with autocast():
        Passes(ReferenceObjective(model), SEQUENCES, 1, backward).train(Batch(ids, ids, numbers))
    later = counted(device.work[ends[0] : ends[1]])
    return minus(counted(device.work), later), later


def layer(count: Callable[[int], Counts]) -> Counts:
    """What a second layer adds."""
    return minus(count(2), count(1))


def later(device: Device, **options: str) -> Counts:
    return layer(lambda layers: trained(device, layers, **options)[1])


def documents(device: Device, where: str) -> Counts:
    """A layer, and what packing costs once for the whole model."""
    return minus(trained(device, 2, documents=where)[1], trained(device, 1)[1])


ROWS: dict[str, tuple[str, Callable[[Device], Counts]]] = {
    "ends": ("embedding, head and loss", lambda on: minus(plain(on, 1, VOCABULARY), ROWS["layer"][1](on))),
    "layer": ("a layer, under plain autocast", lambda on: layer(lambda layers: plain(on, layers))),
    "first": ("a layer, in a step's first micro-batch", lambda on: layer(lambda layers: trained(on, layers)[0])),
    "later": ("a layer, in its later micro-batches", later),
    "documents": ("the same, with documents", lambda on: documents(on, "cpu")),
    "graph": ("the same, with documents in a CUDA graph", lambda on: documents(on, "cuda")),
    "int8": ("the same, with int8 experts", lambda on: later(on, expert_quant="int8")),
    "fp8": ("the same, with fp8 experts", lambda on: later(on, expert_quant="fp8")),
}


def totals(counts: Counts, op: str | None = None) -> dict[str, int]:
    return {m: sum(n for (name, kind), n in counts.items() if kind == m and op in (None, name)) for m in MEASURES}


def line(title: str, total: dict[str, int]) -> str:
    return f"{title:<52}{total['launches']:>9,}{total['bytes'] / 1e9:>9.2f}{total['syncs']:>12}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help="the rows to count (default: all)")
    parser.add_argument("--ops", action="store_true", help="list each row's ops and kernels, the most bytes first")
    parser.add_argument("--json", action="store_true", help="print the totals as JSON")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(unknown)}")
    with fake_gpu() as device:
        rows = {name: ROWS[name][1](device) for name in args.rows or ROWS}
    if args.json:
        print(json.dumps({name: totals(counts) for name, counts in rows.items()}))
        return
    print(f"{'':<52}{'launches':>9}{'GB':>9}{'host syncs':>12}")
    for name, counts in rows.items():
        print(line(ROWS[name][0], totals(counts)))
        ops = {op: totals(counts, op) for (op, _), n in counts.items() if n and args.ops}
        for op in sorted(ops, key=lambda op: -ops[op]["bytes"]):
            print(line(f"    {op}", ops[op]))


if __name__ == "__main__":
    main()

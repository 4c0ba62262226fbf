"""A training step of transformers' own models, on their code and on ours.

    python benchmarks/transformers_models.py [--device cuda --dtype bfloat16] [--rounds 0]

A step is the whole model's forward and backward. The variants of a model take turns, and each time is a median.
"Kept" is what autograd holds at the end of forward, parameters aside. `--rounds 0` measures only that.
"""

import argparse
import copy
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from measure import kept_bytes
from torch import Tensor

import mhc
from mhc.integrations.transformers import fuse_hyper_connections

VOCAB = 512


def build(family: str, dim: int) -> Any:
    """Two layers of 16 experts, top 4, each expert half as wide as the model."""
    settings: dict[str, Any] = {"num_key_value_heads": 1, "num_experts_per_tok": 4}
    if family == "qwen3_moe":
        settings |= {"num_experts": 16, "moe_intermediate_size": dim // 2}
    elif family == "gpt_oss":
        settings |= {"num_local_experts": 16, "intermediate_size": dim // 2}
    else:
        settings |= {"n_routed_experts": 16, "moe_intermediate_size": dim // 2, "mlp_layer_types": ["moe"] * 2}
        settings |= {"layer_types": ["sliding_attention"] * 2, "partial_rotary_factor": 0.5}
        settings |= {"q_lora_rank": dim // 4, "o_lora_rank": dim // 4, "o_groups": 2}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=VOCAB,
        hidden_size=dim,
        num_hidden_layers=2,
        num_attention_heads=4,
        head_dim=dim // 4,
        **settings,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def variants(family: str, model: Any) -> Iterator[tuple[str, Any]]:
    """Copies of the model. The first is transformers' own."""
    choices = [("grouped_mm", False), ("mhc", False), ("mhc_int8", False)]
    if family == "deepseek_v4":
        choices = [("grouped_mm", False), ("mhc", False), ("grouped_mm", True), ("mhc", True)]
    for experts, fused in choices:
        twin = copy.deepcopy(model)
        twin.set_experts_implementation(experts)
        yield (f"{experts}, fused connections", fuse_hyper_connections(twin)) if fused else (experts, twin)


def step(model: Any, ids: Tensor) -> None:
    model.zero_grad()
    model(ids, labels=ids, use_cache=False).loss.backward()
    if ids.device.type != "cpu":
        torch.accelerator.synchronize()


def in_turns(steps: list[Callable[[], None]], rounds: int) -> list[float]:
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(1 + rounds):  # The first round warms up.
        for run, seconds in zip(steps, times, strict=True):
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds[1:]) for seconds in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dim", type=int, default=256)
    parser.add_argument("--batch", type=int, default=16, help="sequences of 128 tokens")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    args = parser.parse_args()

    ids = torch.randint(VOCAB, (args.batch, 128), generator=torch.Generator().manual_seed(0)).to(args.device)
    print(f"transformers {transformers.__version__}, torch {torch.__version__}, {args.device}, {args.dtype}, ", end="")
    print(f"{torch.get_num_threads()} threads, width {args.dim}, {ids.numel()} tokens\n")
    print("| Model | Experts | Loss | Kept, MiB | Step, ms | Speed-up |\n|---|---|---|---|---|---|")
    for family in ("qwen3_moe", "gpt_oss", "deepseek_v4"):
        models = dict(variants(family, build(family, args.dim).to(args.device, getattr(torch, args.dtype))))
        steps: list[Callable[[], None]] = [functools.partial(step, model, ids) for model in models.values()]
        times = in_turns(steps, args.rounds) if args.rounds else []
        for index, (name, model) in enumerate(models.items()):
            forward = functools.partial(model, ids, labels=ids, use_cache=False)
            kept, loss = kept_bytes(forward, model.parameters()), forward().loss.item()
            timing = f"{1e3 * times[index]:.0f} | {times[0] / times[index]:.2f}x" if times else "- | -"
            print(f"| {family} | {name} | {loss:.4f} | {kept / 2**20:.0f} | {timing} |", flush=True)
    print(f"\nback ends: {mhc.backends.used()}")


if __name__ == "__main__":
    main()

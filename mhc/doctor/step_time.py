"""A whole optimiser step of the reference model with mHC, in turns with transformers' Qwen3-MoE of the same size.

Both multiply in the size's dtype, clip their gradients, and keep fp32 weights in the same AdamW. Only ours pays for
connections and for balancing its experts.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mhc.doctor.errors import WrongResultError
from mhc.doctor.sizes import Size
from mhc.doctor.timing import Work, best_seconds, ready
from mhc.doctor.training import build_model, forward_backward, optimizer_for
from mhc.nn import update_balance
from mhc.ops.weight_cache import cached_weights

MICRO_BATCHES = 4
# transformers' others either copy an expert's weights for each token, or download kernels.
EXPERTS = ("grouped_mm", "eager")


def compare(size: Size, eager: bool, compiled: bool) -> str:
    """Our step's time, that of each baseline asked for, and the ratio to the fastest."""
    batches = list(
        torch.randint(size.vocab, (MICRO_BATCHES, size.tokens // size.seq_len, size.seq_len)).to(size.device)
    )
    ours, baseline = _ours(size, batches), functools.cache(lambda: Baseline(size, batches))
    builders = {"transformers eager": lambda: baseline().eager()} if eager else {}
    builders |= {"transformers compiled": lambda: baseline().compiled()} if compiled else {}
    works, broken = ready(builders)
    mine, *others = best_seconds([ours, *works.values()], size.device, turns=5)
    parts = [f"{1000 * mine:,.0f} ms, {MICRO_BATCHES * size.tokens / mine:,.0f} tokens/s"]
    parts += [f"{name} {1000 * seconds:,.0f} ms" for name, seconds in zip(works, others, strict=True)]
    if others:
        parts.append(f"ours is {min(others) / mine:.2f}x as fast as {'the faster' if others[1:] else 'that'}")
    return "; ".join(parts + broken)


def _ours(size: Size, batches: Sequence[Tensor]) -> Work:
    model = build_model(size)
    optimizer, targets = optimizer_for(model, "adamw", size), [ids.roll(-1, 1) for ids in batches]

    def step() -> Tensor:
        with cached_weights(model):
            for ids, following in zip(batches, targets, strict=True):
                forward_backward(model, size, ids, following, None)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        update_balance(model)
        return norm

    if not step().isfinite():
        raise WrongResultError("the gradient is not finite")
    return step


def qwen3_moe(size: Size) -> Any:
    """It has the weights of `build_model(size)`, less the connections'."""
    import transformers

    options = size.model_options()
    config = transformers.AutoConfig.for_model(
        "qwen3_moe",
        vocab_size=size.vocab,
        hidden_size=size.dim,
        num_hidden_layers=size.layers,
        num_attention_heads=options["heads"],
        num_key_value_heads=options["kv_heads"],
        num_experts=size.experts,
        num_experts_per_tok=size.top_k,
        moe_intermediate_size=size.hidden,
        norm_topk_prob=True,
        use_cache=False,
    )
    with size.wide_device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=size.dtype)
    return model.to(size.device).train()


class Baseline:
    """Its weights are in bf16 with fp32 copies for the optimiser, since autocast would leave its experts in fp32."""

    def __init__(self, size: Size, batches: Sequence[Tensor]) -> None:
        self.size, self.batches, self.model = size, batches, qwen3_moe(size)
        self.weights = list(self.model.parameters())
        self.experts: str | None = None
        self.copied = size.dtype != torch.float32
        self.masters = nn.ParameterList(weight.detach().float() if self.copied else weight for weight in self.weights)
        self.optimizer = optimizer_for(self.masters, "adamw", size)

    def eager(self) -> Work:
        """On whichever implementation of its experts is the fastest here."""
        works, broken = ready({name: functools.partial(self._warmed, self.model, name) for name in EXPERTS})
        if not works:
            raise RuntimeError("; ".join(broken))
        steps = list(works.values())
        times = best_seconds(steps, self.size.device, turns=1)
        return steps[times.index(min(times))]

    def compiled(self) -> Work:
        """The other implementation loops over the experts that got tokens, which breaks the graph."""
        return self._warmed(torch.compile(self.model), "grouped_mm")

    def _warmed(self, forward: Any, experts: str) -> Work:
        step = functools.partial(self._step, forward, experts)
        try:
            step()
        finally:
            self.model.zero_grad()
        return step

    def _step(self, forward: Any, experts: str) -> None:
        if experts != self.experts:
            self.model.set_experts_implementation(experts)
            self.experts = experts
        for ids in self.batches:
            forward(input_ids=ids, labels=ids).loss.backward()
        nn.utils.clip_grad_norm_(self.weights, 1.0)
        pairs = list(zip(self.masters, self.weights, strict=True)) if self.copied else []
        for master, weight in pairs:
            master.grad, weight.grad = weight.grad.float(), None
        self.optimizer.step()
        self.optimizer.zero_grad()
        for master, weight in pairs:
            weight.detach().copy_(master.detach())

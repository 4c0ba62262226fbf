"""LoRA on a Qwen3-MoE's attention and experts: PEFT's own path, against ours.

    python benchmarks/lora.py [--threads 2] [--turns 11] [--device cuda]

A step is the model's forward and backward on 4 x 256 tokens. The model has width 512 and 2 layers, each with 64 experts
of width 256 of which a token takes 8. Adapters of rank 8 are on q, v and both expert matrices; "frozen experts" has
them on q and v alone. All start from the same weights and take turns, and each time is the best.
"""

import argparse
import copy
import functools
import tempfile
from typing import Any

import torch
import transformers
from measure import best_seconds
from peft import LoraConfig as PeftConfig
from peft import get_peft_model
from torch import Tensor

from mhc import adapters
from mhc.adapters.lora import draw_lora
from mhc.config import Config
from mhc.integrations.transformers import patch_model

VOCAB, RANK = 512, 8
ATTENTION, EXPERTS = ["q_proj", "v_proj"], ["experts.gate_up_proj", "experts.down_proj"]
BASELINE = "PEFT on grouped_mm"


def build_models() -> dict[str, Any]:
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCAB,
        hidden_size=512,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=4,
        num_experts=64,
        num_experts_per_tok=8,
        moe_intermediate_size=256,
    )
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="grouped_mm")

    def under_peft(parameters: list[str] | None) -> Any:
        lora = PeftConfig(r=RANK, lora_alpha=2 * RANK, target_modules=ATTENTION, target_parameters=parameters)
        return get_peft_model(copy.deepcopy(base), lora)

    return {
        BASELINE: under_peft(EXPERTS),
        "PEFT under patch_model": patch_model(under_peft(EXPERTS)),
        "lora.rank in mhc train": as_the_trainer_builds(base),
        "frozen experts": patch_model(under_peft(None)),
    }


def as_the_trainer_builds(base: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        base.save_pretrained(folder)
        lora = {"rank": RANK, "targets": [*ATTENTION, "experts"]}
        config = Config.from_dict({"run_dir": folder, "model": {"name": folder}, "lora": lora})
        model = adapters.describe(config.model, lora=config.lora).build(config.seed)
    draw_lora(model, config.seed)
    return model


def step(model: Any, ids: Tensor) -> Tensor:
    model.zero_grad()
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    return loss.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=11)
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    models, ids = build_models(), torch.randint(VOCAB, (4, 256), device=args.device)
    steps = {name: functools.partial(step, model.to(args.device).train(), ids) for name, model in models.items()}
    for work in steps.values():  # Adapters start at zero, so all compute the same function.
        torch.testing.assert_close(work(), steps[BASELINE](), rtol=1e-4, atol=0)
    seconds = best_seconds(dict(steps), args.device, args.turns)
    print("| | Trained parameters | ms | Speed-up |\n|---|---|---|---|")
    for name, model in models.items():
        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        print(f"| {name} | {trained:,} | {1000 * seconds[name]:.0f} | {seconds[BASELINE] / seconds[name]:.2f}x |")


if __name__ == "__main__":
    main()

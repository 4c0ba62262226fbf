"""Put a transformers MoE on int8 dispatch, see how far its loss moves, and train through it.

    python examples/int8_experts.py [--model NAME] [--steps N]

It needs the transformers extra. Without --model it builds a small random Qwen3-MoE, and downloads nothing.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import mhc.integrations.transformers  # Registers "mhc" and "mhc_int8".

SMALL = Qwen3MoeConfig(
    vocab_size=256,
    hidden_size=64,
    moe_intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_experts=8,
    num_experts_per_tok=2,
    initializer_range=0.1,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="the name or folder of an MoE model")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model) if args.model else AutoModelForCausalLM.from_config(SMALL)
    ids = torch.randint(model.config.vocab_size, (4, 32))
    model.eval()
    for implementation in ("eager", "mhc", "mhc_int8"):
        model.set_experts_implementation(implementation)
        with torch.no_grad():
            print(f"{implementation}: loss {model(ids, labels=ids).loss.item():.5f}")
    if "dispatch" not in mhc.backends.used():  # transformers lets a dense model take the setting too.
        parser.error(f"{args.model} has no experts")

    # The gradient passes straight through the rounding, so training needs nothing special.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5 if args.model else 1e-3)
    model.train()
    for _ in range(args.steps):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"after {args.steps} steps on that batch: loss {model.eval()(ids, labels=ids).loss.item():.5f}")


if __name__ == "__main__":
    main()

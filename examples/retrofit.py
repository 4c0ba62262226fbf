"""Give a pretrained model hyper-connections, fine-tune them alone, save the model and load it again.

    python examples/retrofit.py OUT [--model NAME] [--text FILE] [--steps N]

It needs the transformers extra. The text is this file, unless you name another.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mhc
from mhc.integrations.transformers import add_hyper_connections

LENGTH = 32


@torch.no_grad()
def report(label: str, model: torch.nn.Module, ids: torch.Tensor) -> None:
    out = model.eval()(ids, labels=ids, output_hidden_states=True)
    line, streams = f"{label}: loss {out.loss.item():.4f}", out.hidden_states[-2]
    if streams.ndim == 4:  # [batch, length, streams, dim]
        line += f", streams differ by {(streams - streams.mean(-2, keepdim=True)).norm() / streams.norm():.4f}"
    print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a new folder for the fine-tuned model")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, default=Path(__file__))
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"{args.out} exists: name a new folder")
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file")

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8"), verbose=False).input_ids)
    if len(ids) < 5 * LENGTH:
        parser.error(f"{args.text} has {len(ids)} tokens, and this needs {5 * LENGTH}")
    held_out, windows = ids[: 4 * LENGTH].view(4, LENGTH), ids[4 * LENGTH :].unfold(0, LENGTH, 1)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    report("pretrained", model, held_out)

    model.requires_grad_(False)  # To train everything, leave this out, and lower the learning rate to about 1e-5.
    add_hyper_connections(model, streams=4)
    report("retrofitted", model, held_out)

    optimizer = torch.optim.AdamW(mhc.param_groups(model, weight_decay=0.01), lr=3e-3)
    model.train()
    for _ in range(args.steps):
        batch = windows[torch.randint(len(windows), (4,))]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    report("fine-tuned", model, held_out)

    model.save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)
    # The connections come back because mhc.integrations.transformers has been imported.
    report("reloaded", AutoModelForCausalLM.from_pretrained(args.out), held_out)


if __name__ == "__main__":
    main()

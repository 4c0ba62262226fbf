"""Time the layers against their peers, measure their memory, and draw the result.

python benchmarks/run.py [connection dispatch moe model growth memory] [--device cuda] [--chart FILE]
"""

import argparse
import platform
from pathlib import Path

import layers
import measure
import memory
import torch
from matplotlib.figure import Figure

import mhc

TIMINGS = {
    timing.__name__: timing for timing in (layers.connection, layers.dispatch, layers.moe, layers.model, layers.growth)
}
COLOURS = {"eager peer": "#bbbbbb", "compiled peer": "#777777", "ours": "#0b62a4"}


def hardware(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    return f"{name}, {torch.get_num_threads()} threads"


def show(figure: layers.Figure) -> None:
    print(f"\n{figure.work}: {1e3 * figure.seconds['ours']:.2f} ms  {figure.share_of_limit}")
    for name, ratio in figure.ratios().items():
        print(f"  {name:<22}{1e3 * figure.seconds[name]:>9.2f} ms{ratio:>8.3f}x ours", flush=True)


def draw(figures: list[layers.Figure], title: str, path: Path) -> None:
    """Speed as a multiple of the eager peer's, for each piece of work that has one."""
    chart = Figure(figsize=(7.5, 0.9 + 0.6 * len(figures)), layout="constrained")
    axes = chart.subplots()
    for place, (name, colour) in enumerate(COLOURS.items()):
        rows = [(row, figure.seconds) for row, figure in enumerate(figures) if name in figure.seconds]
        speeds = [seconds["eager peer"] / seconds[name] for _, seconds in rows]
        positions = [row + 0.28 * (place - 1) for row, _ in rows]
        bars = axes.barh(positions, speeds, 0.26, color=colour, label="mhc" if name == "ours" else name)
        axes.bar_label(bars, fmt="%.1fx", padding=3, fontsize=8)
    axes.set_yticks(range(len(figures)), [figure.work for figure in figures])
    axes.set(xlabel="speed against the eager peer (higher is better)")
    axes.set_title(title, fontsize=10)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    chart.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", help="the parts to run (default: all)")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--turns", type=int, default=11)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chart", type=Path, default="runs/speed.png")
    args = parser.parse_args()
    parts = args.only or [*TIMINGS, "memory"]
    if unknown := set(parts) - {*TIMINGS, "memory"}:
        parser.error(f"no such part: {', '.join(unknown)}")
    if not torch.get_device_module(args.device).is_available():
        parser.error(f"there is no {args.device} device here")

    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    dtype = torch.float32 if args.device.type == "cpu" else torch.bfloat16
    title = f"{hardware(args.device)}, {args.tokens:,} tokens, {str(dtype).removeprefix('torch.')}"
    limits = measure.bandwidth(args.device) / 1e9, measure.flop_rate(args.device, dtype) / 1e9
    print(f"{title}, torch {torch.__version__}: {limits[0]:.0f} GB/s, {limits[1]:.0f} GFLOP/s")

    bench, figures = layers.Bench(args.device, dtype, args.tokens, args.turns), []
    for part in parts:
        for figure in TIMINGS[part](bench) if part in TIMINGS else ():
            show(figure)
            figures += [figure] if "eager peer" in figure.seconds else []
    print(f"\nBack ends: {mhc.backends.used()}")
    for work, kept in memory.multiples(args.device, args.tokens) if "memory" in parts else ():
        print(f"{work}: " + ", ".join(f"{name} {multiple:.2f}x the input" for name, multiple in kept.items()))
    if figures:
        draw(figures, title, args.chart)
        print(f"Drew {args.chart}")


if __name__ == "__main__":
    main()

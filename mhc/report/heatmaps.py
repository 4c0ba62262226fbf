"""Heat maps of a run's last reading, as HTML tables. Pointing at a cell shows its value."""

from collections.abc import Callable, Sequence
from html import escape

import numpy as np

from mhc.report.runs import Run

MOST_MATRICES = 6
MOST_LABELLED = 6  # A matrix with more streams has no room for numbers.
RED, BLUE = np.array([214, 96, 77]), np.array([67, 147, 195])


def mixing_maps(run: Run) -> str:
    """The mean H_res of a few evenly spaced sublayers, then of the product through all of them."""
    layers = list(run.layers("connections").values())
    if not layers:
        return ""
    picks = np.unique(np.linspace(0, len(layers) - 1, MOST_MATRICES).round().astype(int))
    matrices = {f"sublayer {index + 1}": layers[index]["h_res"] for index in picks}
    matrices[f"product of all {len(layers)}"] = layers[-1]["composite_h_res"]
    maps = []
    for caption, entries in matrices.items():
        matrix = np.array(entries, dtype=float)
        largest = np.abs(matrix[np.isfinite(matrix)]).max(initial=1)
        show = _entry if len(matrix) <= MOST_LABELLED else lambda _: ""
        maps.append(_map(caption, matrix, matrix / largest, show, "large" if show is _entry else "small"))
    return "".join(maps)


def load_map(run: Run) -> str:
    """Each expert's load as a multiple of the even share, with experts down and layers across."""
    loads = [layer["load"] for layer in run.layers("experts").values()]
    if not loads:
        return ""
    multiples = np.full((max(map(len, loads)), len(loads)), np.nan)
    for column, load in enumerate(loads):
        multiples[: len(load), column] = np.array(load, dtype=float) * len(load)
    if len(multiples) > 16:
        return _map("expert load: layers down, experts across", multiples.T, 1 - multiples.T, lambda _: "", "small")
    return _map("expert load: experts down, layers across", multiples, 1 - multiples, "{:.1f}".format, "large")


def _entry(value: float) -> str:
    size = abs(value)
    return f"{value:z.2f}" if size < 10 else f"{value:.0f}" if size < 1e4 else f"{value:.0e}".replace("e+0", "e")


def _map(caption: str, values: np.ndarray, shades: np.ndarray, show: Callable[[float], str], size: str) -> str:
    rows = "".join(f"<tr>{_cells(*row, show)}</tr>" for row in zip(values, shades, strict=True))
    return f'<figure><figcaption>{escape(caption)}</figcaption><table class="map {size}">{rows}</table></figure>'


def _cells(values: Sequence[float], shades: Sequence[float], show: Callable[[float], str]) -> str:
    """A shade goes from red at -1, through white, to blue at 1."""
    cells = []
    for value, shade in zip(values, shades, strict=True):
        if not np.isfinite(value):
            cells.append('<td style="background:#ccc" title="no value"></td>')
            continue
        mixed = 255 + min(abs(shade), 1) * ((BLUE if shade > 0 else RED) - 255)
        cells.append(f'<td style="background:#{bytes(map(round, mixed)).hex()}" title="{value:.4g}">{show(value)}</td>')
    return "".join(cells)

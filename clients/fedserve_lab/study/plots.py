"""The report's colours and curves."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Curve = Sequence[float]


def palette(names: Iterable[str]) -> dict[str, str]:
    shades = [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]
    return dict(zip(dict.fromkeys(names), cycle(map(to_hex, shades))))


def heat(goodness: float) -> str:
    """From red at 0 to blue at 1, pale enough for black text."""
    return to_hex(colormaps["RdYlBu"](0.15 + 0.67 * float(np.clip(goodness, 0, 1))))


def curves_image(
    lines: Mapping[str, Sequence[Curve]],
    colours: Mapping[str, str],
    label: str,
    limits: tuple[float, float],
    ideal: Sequence[Curve] = (),
) -> str:
    """Each line's median over its seeds, in a band from the least to the greatest; a data URL."""
    figure = Figure(figsize=(3.9, 2.5), dpi=160)
    axes = figure.add_axes((0.14, 0.17, 0.83, 0.8))
    for name, seeds in lines.items():
        values = 100 * np.array(seeds)
        rounds = np.arange(1, values.shape[1] + 1)
        marker = "o" if len(rounds) == 1 else ""
        axes.fill_between(
            rounds, values.min(0), values.max(0), color=colours[name], alpha=0.18, lw=0
        )
        axes.plot(rounds, np.median(values, 0), color=colours[name], lw=1.3, marker=marker)
    if ideal:
        axes.plot(range(1, len(ideal[0]) + 1), 100 * np.median(ideal, 0), "k:", lw=1)
    margin = 3 * (limits[1] - limits[0]) or 1
    axes.set_ylim(100 * limits[0] - margin, 100 * limits[1] + margin)
    axes.set_xlabel("round", fontsize=8)
    axes.set_ylabel(label, fontsize=8)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    # A picture, not SVG, so that its size does not grow with the rounds.
    figure.savefig(png := io.BytesIO(), format="png", metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()

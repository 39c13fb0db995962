"""A report's figures."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxquant._report import tables, weights
from jaxquant._report.layers import Layer, Shapes

_MOST_LINES = 64  # More codes than this would paint the histogram over.
_MOST_FAMILIES = 10  # The colours in matplotlib's cycle.


def _axes(ax: Any, width: float = 7) -> Any:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            'Plots need matplotlib: pip install matplotlib, or jaxquant\'s extra "plots".'
        ) from error
    return pyplot.subplots(figsize=(width, 3.4), layout="constrained")[1]


def _plain(name: str) -> str:
    return name.replace("$", r"\$")


def errors(layers: Sequence[Layer], ax: Any) -> Any:
    ax, families = _axes(ax, 9), collections.defaultdict(list)
    measured = [layer for layer in layers if layer.weight_snr is not None]
    family = tables.families(layers)
    for layer in measured:  # The worst come first, and so get the colours.
        families[family[layer.name]].append(layer)
    place = {x.name: i for i, x in enumerate(sorted(measured, key=lambda x: x.position))}
    groups = list(families.items())
    if len(groups) > _MOST_FAMILIES:
        rest = [layer for _, own in groups[_MOST_FAMILIES - 1 :] for layer in own]
        groups[_MOST_FAMILIES - 1 :] = [("others", rest)]

    def percent(layer: Layer) -> float:
        return float(np.clip(100 * 10 ** (-layer.rank[0] / 20), 1e-6, 1e6))

    points = [
        ax.scatter([place[x.name] for x in own], list(map(percent, own)), s=16) for _, own in groups
    ]
    worst = measured[0]
    on_right = place[worst.name] > len(measured) / 2
    ax.annotate(
        _plain(worst.name),
        (place[worst.name], percent(worst)),
        xytext=(-6 if on_right else 6, 0),
        textcoords="offset points",
        ha="right" if on_right else "left",
        va="center",
        fontsize=8,
    )
    ax.set(xlabel="layer, in the order of names", ylabel="error of its output, %", yscale="log")
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.yaxis.set_major_formatter("{x:g}")
    ax.yaxis.get_major_locator().set_params(subs=(1, 2, 5))
    ax.yaxis.set_minor_formatter("")
    labels = [_plain(name) for name, _ in groups]
    ax.legend(points, labels, fontsize=8, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return ax


def weight(layer: Layer, shapes: Shapes, ax: Any) -> Any:
    ax, grid = _axes(ax), weights.grid(shapes.format)
    ax.stairs(shapes.counts, weights.edges(shapes.format), fill=True)
    lines = grid if len(grid) <= _MOST_LINES else grid[[0, -1]]
    ax.vlines(lines, 0, 1, transform=ax.get_xaxis_transform(), colors="C1", linewidth=0.8)
    marked = "its codes" if len(lines) == len(grid) else f"the ends of its {len(grid)} codes"
    ax.set(xlabel=f"weight / scale + offset, with lines at {marked}", ylabel="weights")
    ax.set_title(f"{_plain(layer.name)}: {layer.recipe}, {layer.clipped:.2%} clipped", fontsize=10)
    return ax


def activations(layer: Layer, peaks: np.ndarray, ax: Any) -> Any:
    ax, median, top = _axes(ax), np.median(peaks[peaks > 0]), int(peaks.argmax())
    ax.vlines(np.arange(len(peaks)), 0, peaks, linewidth=0.8)
    ax.axhline(median, color="C1", linewidth=1, label="median")
    ax.set(xlabel="input channel", ylabel="largest magnitude")
    if peaks[top] > 30 * median:  # Else only the outliers would show.
        ax.set(yscale="log", ylim=(median / 10, 2 * peaks[top]))
    else:
        ax.set_ylim(bottom=0)
    ax.set_title(
        f"{_plain(layer.name)}: channel {top} is {peaks[top] / median:.1f} times the median",
        fontsize=10,
    )
    ax.legend(frameon=False)
    return ax

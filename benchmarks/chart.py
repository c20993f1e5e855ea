"""Draws ratios to peers as bars."""

from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure


@dataclass(frozen=True)
class Comparison:
    title: str
    step: float
    memory: float


def draw(comparisons: list[Comparison], caption: str, path: Path) -> None:
    figure = Figure(figsize=(8, 1.1 + 0.62 * len(comparisons)), layout="constrained")
    axes = figure.subplots()
    rows = range(len(comparisons))
    for offset, label, color, ratios in (
        (-0.18, "step time", "#c0392b", [each.step for each in comparisons]),
        (0.18, "memory", "#8fa3b8", [each.memory for each in comparisons]),
    ):
        bars = axes.barh([row + offset for row in rows], ratios, 0.34, label=label, color=color)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set_yticks(rows, [each.title for each in comparisons], fontsize=9)
    axes.set_xlabel(f"zerod / the peer's best; less is better\n{caption}", fontsize=9)
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)

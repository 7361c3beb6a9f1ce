"""Figures that need no pyplot, no display and no global state."""

from typing import Any


def new_figure(width: float = 6.4, height: float = 3.6) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def style_axes(axes: Any, x_label: str, y_label: str) -> None:
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label, parse_math=False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def add_legend(axes: Any) -> None:
    """A legend whose labels stay text, whatever dollar signs or underscores they hold."""
    lines = [line for line in axes.get_lines() if not line.get_label().startswith("_child")]
    box = axes.legend(lines, ["x"] * len(lines), fontsize="small", framealpha=0.85)
    for text, line in zip(box.get_texts(), lines, strict=True):
        text.set(text=line.get_label(), parse_math=False)

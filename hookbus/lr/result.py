"""What `find_lr` returns."""

import base64
import html
import io
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hookbus.errors import HookbusError, expect, expect_count
from hookbus.lr.trials import Curve
from hookbus.media import plots


@dataclass(frozen=True, repr=False)
class LRResult:
    suggestion: float | None
    """For the group with the highest rate. None when the search cannot tell."""
    reason: str
    """Why this rate, or why none."""
    plausible: tuple[float, float] | None
    rates: tuple[float, ...] | None
    """The suggestion for each parameter group."""
    schedule: str
    """The schedule that the suggestion is meant for."""
    history: dict[str, list[float]]
    """`lr`, `loss` and `raw_loss` for each update. Only a sweep smooths its `loss`."""
    curves: tuple[Curve, ...]
    _apply: Callable[[tuple[float, ...]], None] = field(compare=False)

    def apply(self) -> None:
        """Make the trainer's next fit peak at the suggestion."""
        if self.rates is None:
            raise HookbusError(f"There is no suggestion to apply. {self.reason}")
        self._apply(self.rates)

    def plot(
        self,
        skip_start: int = 0,
        skip_end: int = 0,
        log_lr: bool = True,
        display_suggestion: bool = True,
        ax: Any = None,
    ) -> Any:
        """Draw loss against rate, on `ax` or a new pyplot figure, and return the axes.

        `skip_start` and `skip_end` trim the sweep, which is the first curve.
        """
        expect_count("skip_start", skip_start, least=0)
        expect_count("skip_end", skip_end, least=0)
        length = len(self.curves[0].rates) if self.curves else 0
        skipped = skip_start + skip_end
        wanted = f"under the {length} points of the curve"
        expect("skip_start + skip_end", skipped, not skipped or skipped < length, wanted)
        expect("ax", ax, ax is None or hasattr(ax, "plot"), "matplotlib axes")
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots(layout="constrained")[1]
        for index, curve in enumerate(self.curves):
            kept = slice(skip_start, length - skip_end) if index == 0 else slice(None)
            marker = "o" if len(curve.rates) < 20 else ""
            ax.plot(curve.rates[kept], curve.losses[kept], marker=marker, label=curve.label)
        if log_lr:
            ax.set_xscale("log")
        _frame_the_descent(ax)
        if display_suggestion and self.suggestion is not None:
            if self.plausible is not None:
                ax.axvspan(*self.plausible, color="crimson", alpha=0.07, linewidth=0)
            label = f"suggestion {self.suggestion:.2g}, in its plausible range"
            ax.axvline(self.suggestion, color="crimson", linestyle="--", label=label)
        plots.style_axes(ax, "learning rate", "training loss")
        ax.set_title(self.reason, fontsize="small", wrap=True, parse_math=False)
        if ax.get_lines():
            plots.add_legend(ax)
        return ax

    def figure(self) -> Any:
        """The plot as a figure that pyplot does not know about."""
        return self.plot(ax=plots.new_figure(7, 4.4).subplots()).figure

    def __repr__(self) -> str:
        if self.suggestion is None:
            return f"No suggestion. {self.reason}"
        span = " (plausibly {:.2g} to {:.2g})".format(*self.plausible) if self.plausible else ""
        return f"Suggested rate {self.suggestion:.2g}{span}, as {self.schedule}. {self.reason}"

    def _repr_html_(self) -> str:
        picture = io.BytesIO()
        self.figure().savefig(picture, format="png")
        source = "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
        return f'<p>{html.escape(repr(self))}</p><img alt="Loss against rate" src="{source}">'


def _frame_the_descent(ax: Any) -> None:
    """A loss that has blown up would flatten everything that matters."""
    curves = [np.asarray(line.get_ydata(), dtype=float) for line in ax.get_lines()]
    curves = [finite for curve in curves if (finite := curve[np.isfinite(curve)]).size]
    if curves:
        low, high = min(c.min() for c in curves), max(c.max() for c in curves)
        before_minimum = max(c[: c.argmin() + 1].max() for c in curves)
        ceiling = before_minimum + (before_minimum - low) / 2
        if low < ceiling < high:
            ax.set_ylim(low - (ceiling - low) / 20, ceiling)

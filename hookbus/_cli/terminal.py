"""Runs as text."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from hookbus._cli.summary import describe_sink, details, headline_first
from hookbus._journal.contents import Contents
from hookbus._text.messages import printable
from hookbus.sinkkit._names import shorten

_BARS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 32
_MOST_METRICS = 40


def table(rows: Sequence[Sequence[object]], indent: str = "") -> str:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join(indent + line for line in lines)


def runs_table(glances: Sequence[dict[str, Any]]) -> str:
    rows: list[list[object]] = [["ID", "NAME", "STARTED", "STATUS", "STEPS", "LAST", "SINKS"]]
    for run in glances:
        metrics = run.get("metrics", {})
        last = (
            f"{name}={_number(metrics[name])}" for name in sorted(metrics, key=headline_first)[:3]
        )
        sinks = (f"{s['sink']} {describe_sink(s, run['status'])}" for s in run.get("sinks", ()))
        started = when(run["started"]) if "started" in run else ""
        identity = run.get("id", "")[:8], run["name"], started, run["status"], run.get("step", "")
        rows.append([*identity, " ".join(last), "; ".join(sinks)])
    return table(rows)


def run_summary(run: Contents) -> str:
    facts = details(run)
    about = {
        "id": run.id,
        "project": run.project,
        "status": f"{run.status} at step {run.step:,}",
        "started": when(run.started),
        "tags": ", ".join(f"{k}={v}" if v else k for k, v in run.tags.items()),
        "path": run.path,
    }
    names = sorted(run.scalars, key=headline_first)
    metrics = [
        [name, sparkline(run.scalars[name].values)]
        + [f"{key} {_number(facts['metrics'][name][key])}" for key in ("last", "min", "max")]
        for name in names[:_MOST_METRICS]
    ]
    if len(names) > _MOST_METRICS:
        metrics.append(
            [f"and {len(names) - _MOST_METRICS} more", "see --json or --html", "", "", ""]
        )
    sections: dict[str, Sequence[Sequence[object]]] = {
        printable(run.name): [item for item in about.items() if item[1]],
        "Metrics": metrics,
        "Params": [(name, shorten(str(value), 120)) for name, value in run.params.items()],
        "Media": list(Counter(record.kind for record in run.media).items()),
        "Sinks": [
            (s["sink"], describe_sink(s, run.status), s["location"] or "") for s in facts["sinks"]
        ],
        "Logging faults": [(fault,) for fault in facts["faults"]],
    }
    return "\n\n".join(f"{title}\n{table(rows, '  ')}" for title, rows in sections.items() if rows)


def sparkline(values: Sequence[float]) -> str:
    """Each character shows the value in its stretch that lies furthest from the median."""
    stretches = np.array_split(np.asarray(values, dtype=float), min(len(values), _CURVE_WIDTH))
    finite = np.asarray(values, dtype=float)[np.isfinite(values)] / 2  # Halved against overflow.
    if not finite.size:
        return "!" * len(stretches)
    low, span, middle = finite.min(), np.ptp(finite) or 1.0, np.median(finite)
    picks = (s[np.abs(s / 2 - middle).argmax()] / 2 for s in stretches)
    return "".join(_BARS[round((x - low) / span * 7)] if math.isfinite(x) else "!" for x in picks)


def when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def _number(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)

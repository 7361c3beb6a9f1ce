"""A run as plain data, for JSON and for the terminal."""

import math
from pathlib import Path
from typing import Any

from hookbus._journal import lines as journal
from hookbus._journal.contents import Contents, assemble
from hookbus._journal.cursors import cursor_stores
from hookbus.errors import RunError
from hookbus.records import Record

_TAIL_BYTES = 2**20
"""A listing reads only this much of each journal's end, so that long runs list as fast."""


def glance(folder: Path) -> dict[str, Any]:
    try:
        tail = journal.read(folder, max(journal.size(folder) - _TAIL_BYTES, 0))
        run = assemble(folder, (record for record, _ in tail if isinstance(record, Record)))
    except RunError as error:
        return {
            "path": str(folder),
            "name": folder.name,
            "status": "unreadable",
            "error": str(error),
        }
    last = {name: _number(series.values[-1]) for name, series in run.scalars.items()}
    return {**_identity(run), "metrics": last, "sinks": sink_states(folder)}


def details(run: Contents) -> dict[str, Any]:
    metrics = {}
    for name, series in run.scalars.items():
        finite = [value for value in series.values if math.isfinite(value)]
        metrics[name] = {
            "last": _number(series.values[-1]),
            "min": min(finite, default=None),
            "max": max(finite, default=None),
            "points": len(series.values),
        }
    return {
        **_identity(run),
        "tags": run.tags,
        "params": run.params,
        "metrics": metrics,
        "media": [{"kind": x.kind, "name": x.name, "step": x.step} for x in run.media],
        "sinks": sink_states(run.path),
        "faults": [*run.faults, *run.damage],
    }


def sink_states(folder: Path) -> list[dict[str, Any]]:
    states = []
    for store in cursor_stores(folder):
        progress = store.progress()
        states.append(
            {
                "sink": store.address().sink,
                "complete": store.is_complete(),
                "unsent_bytes": max(journal.size(folder) - progress.cursor, 0),
                "rejected": progress.rejected,
                "error": progress.error,
                "location": progress.location,
            }
        )
    return states


def describe_sink(state: dict[str, Any], status: str) -> str:
    if state["unsent_bytes"]:
        text = f"lacks {state['unsent_bytes']:,} bytes"
    else:
        text = "ok" if state["complete"] or status == "running" else "lacks the final status"
    return f"{text}, {state['rejected']} rejected" if state["rejected"] else text


def headline_first(name: str) -> tuple[int, str]:
    """A sort key that puts losses first and per-layer statistics last."""
    section, _, rest = name.partition("/")
    phase = section in ("train", "val", "test")
    later = {"optim": 3, "epoch": 4, "gradients": 5, "weights": 5}
    return (0 if rest == "loss" else 1) if phase else later.get(section, 2), name


def _identity(run: Contents) -> dict[str, Any]:
    fields = ("id", "name", "project", "status", "step", "started")
    return {**{name: getattr(run, name) for name in fields}, "path": str(run.path)}


def _number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)  # JSON has no NaN.

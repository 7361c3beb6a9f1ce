"""Reads a run's folder as data."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hookbus import records
from hookbus._journal import lines as journal
from hookbus._journal.cursors import cursor_stores
from hookbus._journal.liveness import is_live
from hookbus.records import RunStatus


class Series(NamedTuple):
    """One metric, in the order of logging. A step repeats after a checkpoint is restored."""

    steps: list[int]
    values: list[float]
    times: list[float]


@dataclass(repr=False)
class Contents:
    """Everything that a run's folder holds."""

    path: Path
    id: str
    name: str
    project: str | None
    started: float
    status: RunStatus = "running"
    step: int = 0
    """The highest step of any record."""
    scalars: dict[str, Series] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    media: list[Any] = field(default_factory=list)
    """The text, image, figure, audio, histogram, table, artifact and model records."""
    faults: list[str] = field(default_factory=list)
    """Failures of plugins and sinks."""
    damage: list[str] = field(default_factory=list)
    """The journal's unreadable lines."""


def read_contents(folder: Path) -> Contents:
    return assemble(folder, (record for record, _ in journal.read(folder)))


def assemble(folder: Path, lines: Iterable[records.Record | journal.Damage]) -> Contents:
    header = journal.read_header(folder)
    live = is_live(folder, patience=0.05)
    run = Contents(folder, header.run_id, header.name, header.project, header.time)
    scalars, previous = run.scalars, None
    for record in lines:
        before, previous = previous, record
        if isinstance(record, journal.Damage):
            run.damage.append(record.message)
            continue
        step = record.step
        run.step = max(run.step, step)
        if isinstance(record, records.Scalars):
            for name, value in record.values.items():
                steps, values, times = scalars.get(name) or scalars.setdefault(
                    name, Series([], [], [])
                )
                steps.append(step)
                values.append(value)
                times.append(record.time)
        elif isinstance(record, records.Params):
            run.params.update(record.values)
        elif isinstance(record, records.Tags):
            run.tags.update(record.values)
        elif isinstance(record, records.Status):
            run.status = record.status
            if isinstance(before, journal.Damage) and record.status == "running":
                run.damage.pop()  # Torn by the crash that this resume follows.
        elif isinstance(record, records.Fault):
            run.faults.append(f"{record.source}: {record.message}")
        elif not isinstance(record, records.Header | records.Mark):
            run.media.append(record)
    if run.status == "running" and not live:
        run.status = "killed"
    for store in cursor_stores(folder):
        sink, progress = store.address().sink, store.progress()
        if progress.first_error:
            run.faults.append(f"the sink {sink}: {progress.first_error}")
        if crash := store.crash():
            run.faults.append(f"the courier of {sink} crashed: {crash.error}")
        if progress.rejected:
            run.faults.append(
                f"the sink {sink} rejected {progress.rejected} records: {progress.first_rejection}"
            )
    return run

"""Finds runs, and reads one as data."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hookbus import records
from hookbus._journal import lines as journal
from hookbus._journal.cursors import ledgers
from hookbus._journal.liveness import is_live
from hookbus.errors import RunError, require
from hookbus.records import RunStatus

if TYPE_CHECKING:
    import pandas


class Series(NamedTuple):
    """One metric, in the order of logging. A step repeats after a checkpoint is restored."""

    steps: list[int]
    values: list[float]
    times: list[float]


@dataclass(repr=False)
class Run:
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

    def to_dataframe(self) -> pandas.DataFrame:
        """A row for each step and a column for each metric. A repeated step has its last value."""
        require("pandas", extra="pandas")
        import pandas

        columns = {}
        for name, series in self.scalars.items():
            column = pandas.Series(series.values, index=series.steps, dtype=float)
            columns[name] = column[~column.index.duplicated(keep="last")]
        return pandas.DataFrame(columns).sort_index().rename_axis("step")

    def __repr__(self) -> str:
        return f"<hookbus.Run {self.name!r}, {self.status} at step {self.step}, in {self.path}>"

    def _repr_html_(self) -> str:
        from hookbus._cli.page import notebook_frame

        return notebook_frame(self)


def read_run(run: str | os.PathLike[str]) -> Run:
    """Read a run, live or not, by its path, id prefix or name, or as "latest"."""
    folder = find_run(run)
    return assemble(folder, (record for record, _ in journal.read(folder)))


def assemble(folder: Path, lines: Iterable[records.Record | journal.Damage]) -> Run:
    header = journal.read_header(folder)
    live = is_live(folder, patience=0.05)
    run = Run(folder, header.run_id, header.name, header.project, header.time)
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
    for ledger in ledgers(folder):
        sink, progress = ledger.address().sink, ledger.progress()
        if progress.first_error:
            run.faults.append(f"the sink {sink}: {progress.first_error}")
        if progress.rejected:
            run.faults.append(
                f"the sink {sink} rejected {progress.rejected} records: {progress.first_rejection}"
            )
    return run


def runs_root() -> Path:
    return Path(os.environ.get("HOOKBUS_DIR") or ".hookbus").expanduser().resolve()


def run_folders() -> list[Path]:
    """Every run under the root, oldest first."""
    return [path.parent for path in sorted(runs_root().glob(f"*/{journal.JOURNAL}"))]


def find_run(run: str | os.PathLike[str]) -> Path:
    wanted = os.fspath(run)
    path = Path(wanted).resolve()
    if path.name == journal.JOURNAL and path.is_file():
        return path.parent
    if wanted and os.path.isfile(path / journal.JOURNAL):
        return path
    headers = {}
    for folder in run_folders():
        try:
            headers[folder] = journal.read_header(folder)
        except RunError:
            # Known by its folder alone, so that asking for it tells what is wrong with it.
            run_id = folder.name.rpartition("-")[2]
            written = (folder / journal.JOURNAL).stat().st_mtime
            headers[folder] = records.Header(0, run_id, folder.name, step=0, time=written)
    if wanted == "latest" and headers:
        return max(headers, key=lambda folder: headers[folder].time)
    matches = [f for f, header in headers.items() if wanted in (header.name, f.name)] or [
        f for f, header in headers.items() if wanted and header.run_id.startswith(wanted.lower())
    ]
    if len(matches) > 1:
        ids = ", ".join(headers[folder].run_id for folder in matches)
        raise RunError(f"{wanted!r} matches {len(matches)} runs: {ids}. Use one of these ids.")
    if matches:
        return matches[0]
    if os.path.exists(wanted):
        raise RunError(f"{path} is not a run: it has no {journal.JOURNAL}.")
    raise RunError(
        f"There is no run {wanted!r}: no such folder, and no such id or name under {runs_root()}."
    )

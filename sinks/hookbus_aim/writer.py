"""Translates records into Aim calls."""

import json
import tempfile
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import aim

from hookbus import records, sinkkit
from hookbus.sinkkit import sanitize_name, shorten
from hookbus_aim import private

_SUBSETS = ("train", "val", "test")
_PREVIEW_ROWS = 100


@lru_cache(maxsize=2**14)
def _sequence(name: str) -> tuple[str, str | None]:
    """The phase becomes the `subset` context, as Aim's users expect."""
    subset, _, rest = name.partition("/")
    in_phase = subset in _SUBSETS and bool(rest)
    fitted = sanitize_name(rest if in_phase else name, forbidden="^__|\0", limit=5000)
    return fitted, subset if in_phase else None


class RunWriter(sinkkit.RecordWriter):
    def __init__(self, run: Any, state: dict[str, Any]) -> None:
        self._run = run
        self._kinds: dict[str, str] = state.setdefault("kinds", {})
        self._last_steps: dict[tuple[str, str], int] = {}

    def _track(self, record: records.Record, name: str, value: Any, kind: str) -> None:
        sequence, subset = _sequence(name)
        context: dict[str, Any] = {"subset": subset} if subset else {}
        if self._kinds.setdefault(name, kind) != kind:
            context["kind"] = kind  # One sequence holds one type.
        last = self._last_steps.get((name, kind))
        if last is None:
            last = private.last_step(self._run, sequence, context)
        if record.step > last or self._make_room(record, sequence, context):
            private.track(self._run, value, sequence, record.step, record.time, context)
        self._last_steps[name, kind] = max(last, record.step)

    def _make_room(self, record: records.Record, name: str, context: Any) -> bool:
        """Aim holds one value a step. The older one moves to a `superseded` context."""
        found = private.stored(self._run, name, context, record.step)
        if found is None:
            return True
        old, logged_at = found
        if logged_at >= record.time:
            # A replay. The very same point is written again, since a crash may have torn it.
            return logged_at == record.time
        # The first free context, found by doubling and bisecting since they fill in order.
        low, high = 0, 1
        while self._holds(name, context, high, record.step, logged_at):
            low, high = high, high * 2
        while high - low > 1:
            middle = (low + high) // 2
            taken = self._holds(name, context, middle, record.step, logged_at)
            low, high = (middle, high) if taken else (low, middle)
        private.track(self._run, old, name, record.step, logged_at, {**context, "superseded": high})
        return True

    def _holds(self, name: str, context: Any, number: int, step: int, logged_at: float) -> bool:
        """Whether this context has a value at the step that is older than `logged_at`."""
        context = {**context, "superseded": number}
        if private.last_step(self._run, name, context) < step:
            return False
        found = private.stored(self._run, name, context, step)
        return found is not None and found[1] < logged_at

    def scalars(self, batch: Sequence[records.Scalars]) -> None:
        for record in batch:
            for name, value in record.values.items():
                self._track(record, name, value, "scalar")

    def params(self, record: records.Params) -> None:
        for name, value in record.values.items():
            self._run[sanitize_name(name, forbidden=r"^hookbus\Z|^__|\0", limit=5000)] = value

    def tags(self, record: records.Tags) -> None:
        for name, value in record.values.items():
            label = f"{name}:{value}" if value else name
            if label not in self._run.tags:
                self._run.add_tag(label)

    def text(self, record: records.Text) -> None:
        self._track(record, record.name, aim.Text(record.text), "text")

    def image(self, record: records.Image) -> None:
        self._track(record, record.name, aim.Image(str(record.path), record.caption), "image")

    def figure(self, record: records.Figure) -> None:
        self._track(record, record.name, aim.Figure(sinkkit.plotly_figure(record)), "figure")

    def audio(self, record: records.Audio) -> None:
        clip = aim.Audio(str(record.path), format="wav", caption=record.caption)
        self._track(record, record.name, clip, "audio")

    def histogram(self, batch: Sequence[records.Histogram]) -> None:
        for record in batch:
            counts = aim.Distribution(hist=list(record.counts), bin_range=(record.low, record.high))
            self._track(record, record.name, counts, "histogram")

    def table(self, record: records.Table) -> None:
        self._upload(record, "tables")
        lines = [record.columns, *record.rows[:_PREVIEW_ROWS]]
        preview = "\n".join(" | ".join(map(_cell_text, line)) for line in lines)
        self._track(record, record.name, aim.Text(preview), "table")

    def artifact(self, record: records.Artifact | records.Model) -> None:
        about = {**sinkkit.description(record), "path": self._upload(record, "files")}
        self._track(record, f"artifacts/{record.name}", aim.Text(json.dumps(about)), "artifact")

    model = artifact

    def _upload(self, record: Any, section: str) -> str:
        name = f"{section}/{sinkkit.unique_name(record)}"
        with tempfile.TemporaryDirectory() as scratch:
            source = getattr(record, "path", None) or sinkkit.store_files(record, Path(scratch))
            if source.is_dir():
                self._run.log_artifacts(str(source), name, block=True)
            else:
                self._run.log_artifact(str(source), f"{name}/{source.name}", block=True)
        return name


def _cell_text(cell: records.Cell) -> str:
    return (
        f"[image] {cell.caption}"
        if isinstance(cell, records.ImageCell)
        else shorten(str(cell), 200)
    )

"""Translates records into W&B calls."""

import html
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import PIL.Image
import wandb

from hookbus import records, sinkkit
from hookbus.sinkkit import new_params, path_name, sanitize_name, shorten

AXIS = "step"
"""W&B drops a row whose own step is not the newest, so the training step is a column."""


@lru_cache(maxsize=2**14)
def key(name: str) -> str:
    return sanitize_name(name, forbidden=rf"^_|\*|^(?={AXIS}\Z)", limit=1000)


def media_key(name: str) -> str:
    return key(name) if path_name(name) == name else key(path_name(name))  # It names a file.


class RunWriter(sinkkit.RecordWriter):
    def __init__(self, run: Any, state: dict[str, Any], own: bool) -> None:
        self._run, self._state, self._own = run, state, own
        self._defined: set[str] = set()
        run.define_metric(AXIS, hidden=own)
        if own:
            run.define_metric("*", step_metric=AXIS)
            if state.get("tags"):
                self._tag([])

    def _log(self, step: int, time: float, row: dict[str, Any]) -> None:
        if not self._own:  # The user's own metrics keep their axis.
            for name in row.keys() - self._defined:
                self._run.define_metric(name, step_metric=AXIS)
                self._defined.add(name)
        self._run.log({**row, AXIS: step, "_timestamp": time})

    def _log_merged(self, batch: Sequence[Any], rows: Sequence[dict[str, Any]]) -> None:
        """A row costs the same whatever its width, so the records of one step share one."""
        merged: dict[str, Any] = {}
        first = batch[0]
        for record, row in zip(batch, rows, strict=True):
            if record.step != first.step or not merged.keys().isdisjoint(row):
                self._log(first.step, first.time, merged)
                merged, first = {}, record
            merged.update(row)
        self._log(first.step, first.time, merged)

    def _media(self, record: Any, value: Any) -> None:
        self._log(record.step, record.time, {media_key(record.name): value})

    def scalars(self, batch: Sequence[records.Scalars]) -> None:
        self._log_merged(batch, [{key(k): v for k, v in r.values.items()} for r in batch])

    def histogram(self, batch: Sequence[records.Histogram]) -> None:
        counted = [(r.name, (np.array(r.counts), np.array(r.edges))) for r in batch]
        rows = [{key(name): wandb.Histogram(np_histogram=bins)} for name, bins in counted]
        self._log_merged(batch, rows)

    def params(self, record: records.Params) -> None:
        values = {sanitize_name(k, forbidden="^_", limit=1000): v for k, v in record.values.items()}
        # A joined run or a sweep may have set the same name already.
        fresh = values if self._own else new_params(dict(self._run.config), values)
        self._run.config.update(fresh, allow_val_change=True)

    def tags(self, record: records.Tags) -> None:
        labels = [f"{k}:{v}" if v else k for k, v in record.values.items()]
        self._tag([shorten(label, 64) for label in labels])
        whole = {f"tags/{shorten(label, 64)}": label for label in labels if len(label) > 64}
        self._run.config.update(whole, allow_val_change=True)

    def _tag(self, labels: list[str]) -> None:
        self._state["tags"] = list(dict.fromkeys([*self._state.get("tags", []), *labels]))
        self._run.tags = tuple(dict.fromkeys([*(self._run.tags or ()), *self._state["tags"]]))

    def text(self, record: records.Text) -> None:
        page = f'<meta charset="utf-8"><pre>{html.escape(record.text)}</pre>'
        self._media(record, wandb.Html(page, inject=False, data_is_not_path=True))

    def image(self, record: records.Image) -> None:
        self._media(record, _image(record))

    def figure(self, record: records.Figure) -> None:
        self._media(record, wandb.Plotly(sinkkit.plotly_figure(record)))

    def audio(self, record: records.Audio) -> None:
        clip = wandb.Audio(str(record.path), record.sample_rate, record.caption or None)
        self._media(record, clip)

    def table(self, record: records.Table) -> None:
        rows = [
            [_image(c) if isinstance(c, records.ImageCell) else c for c in r] for r in record.rows
        ]
        self._media(record, wandb.Table(list(record.columns), rows, allow_mixed_types=True))

    def artifact(self, record: records.Artifact | records.Model) -> None:
        about = sinkkit.description(record)
        # W&B ties a name to one type for good, and keeps some types for itself.
        kind = sanitize_name(about["type"], forbidden=r"[/:]|^wandb-|^job\Z", limit=120)
        name = sanitize_name(record.name, forbidden=r"[^a-zA-Z0-9_\-.]", limit=128)
        artifact = wandb.Artifact(name, kind, metadata=about)
        (artifact.add_dir if record.path.is_dir() else artifact.add_file)(str(record.path))
        aliases = [
            sanitize_name(alias, forbidden=r"[/:]|^v(?=\d+\Z)", limit=128)
            for alias in record.aliases
        ]
        self._run.log_artifact(artifact, aliases=aliases)

    model = artifact


def _image(source: records.Image | records.ImageCell) -> Any:
    with PIL.Image.open(source.path) as image:  # Given a path, W&B would keep it uncompressed.
        return wandb.Image(image, caption=source.caption or None)

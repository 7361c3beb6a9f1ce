"""Translates records into TensorBoard's protocol buffers, with no torch or TensorFlow."""

import io
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import PIL.Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from hookbus import records, sinkkit
from hookbus.sinkkit import sanitize_name, shorten
from hookbus_tensorboard.folders import Folder

_PREVIEW_ROWS = 200


def file_version(time: float) -> Any:
    return Event(wall_time=time, file_version="brain.Event:2")


def encode(events: Sequence[Any]) -> bytes:
    content = io.BytesIO()
    writer = RecordWriter(content)
    for event in events:
        writer.write(event.SerializeToString())
    return content.getvalue()


class EventMaker(sinkkit.RecordWriter):
    """Gathers the events that the records of one write become."""

    def __init__(self, folder: Folder) -> None:
        self.events: list[Any] = []
        self._folder = folder

    def _add(self, record: records.Record, *values: Any) -> None:
        summary = Summary(value=values)
        self.events.append(Event(wall_time=record.time, step=record.step, summary=summary))

    def scalars(self, batch: Sequence[records.Scalars]) -> None:
        for record in batch:
            self.events.append(Event(wall_time=record.time, step=record.step))
            add = self.events[-1].summary.value.add
            for name, value in record.values.items():
                add(tag=name or _tag(name), simple_value=value)

    def histogram(self, batch: Sequence[records.Histogram]) -> None:
        for record in batch:
            self._add(record, Summary.Value(tag=_tag(record.name), histo=_histogram(record)))

    def image(self, record: records.Image) -> None:
        self._add(record, _image(record.name, record.path), *_caption(record))

    def audio(self, record: records.Audio) -> None:
        audio = Summary.Audio(
            sample_rate=record.sample_rate,
            encoded_audio_string=record.path.read_bytes(),
            content_type="audio/wav",
        )
        self._add(record, Summary.Value(tag=_tag(record.name), audio=audio), *_caption(record))

    def text(self, record: records.Text) -> None:
        self._add(record, _text(record.name, _verbatim(record.text)))

    def params(self, record: records.Params | records.Tags) -> None:
        values = json.dumps(record.values, indent=1, ensure_ascii=False)
        self._add(record, _text(record.kind, _verbatim(values)))

    tags = params

    def status(self, record: records.Status) -> None:
        self._add(record, _text("status", record.status))

    def table(self, record: records.Table) -> None:
        stored = self._folder.store(record, "tables")
        table = sinkkit.table_markdown(record, _PREVIEW_ROWS, _image_cell)
        self._add(record, _text(record.name, f"{table}\n\n{_verbatim(stored)}"))

    def figure(self, record: records.Figure) -> None:
        stored = self._folder.store(record, "figures")
        self._add(record, _text(record.name, _verbatim(stored)))

    def artifact(self, record: records.Artifact | records.Model) -> None:
        stored = self._folder.store(record, "files")
        about = json.dumps({**sinkkit.description(record), "path": stored}, indent=1)
        self._add(record, _text(f"artifacts/{record.name}", _verbatim(about)))

    model = artifact


def _tag(name: str) -> str:
    return name or sanitize_name(name, forbidden="^$", limit=100)


def _caption(record: records.Image | records.Audio) -> list[Any]:
    return [_text(f"{record.name}/caption", _verbatim(record.caption))] if record.caption else []


def _histogram(record: records.Histogram) -> dict[str, Any]:
    edges = record.edges
    centres = [left / 2 + right / 2 for left, right in itertools.pairwise(edges)]
    return {
        "min": record.low,
        "max": record.high,
        "num": sum(record.counts),
        "sum": sum(c * n for c, n in zip(centres, record.counts, strict=True)),
        "sum_squares": sum(c * c * n for c, n in zip(centres, record.counts, strict=True)),
        "bucket_limit": edges[1:],
        "bucket": record.counts,
    }


def _image(name: str, path: Path) -> Any:
    content = io.BytesIO()
    sinkkit.compress_png(path, content)
    with PIL.Image.open(path) as picture:
        image = Summary.Image(
            height=picture.height,
            width=picture.width,
            colorspace=len(picture.getbands()),
            encoded_image_string=content.getvalue(),
        )
    return Summary.Value(tag=_tag(name), image=image)


def _image_cell(cell: records.ImageCell) -> str:
    return sinkkit.escape_markdown(f"[image] {cell.caption}")


def _text(name: str, markdown: str) -> Any:
    return text_pb(f"{name}/text_summary", markdown).value[0]


def _verbatim(text: str) -> str:
    """An indented block, in which Markdown and HTML stay text."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def hparams(values: Mapping[str, Any]) -> dict[str, Any]:
    """The dashboard takes numbers, booleans and strings. The text tab has each value whole."""
    return {
        name: value if isinstance(value, int | float) else shorten(str(value), 500)
        for name, value in values.items()
    }


def session(params: Mapping[str, Any], started: float, status: str) -> list[Any]:
    outcome = api_pb2.STATUS_SUCCESS if status == "finished" else api_pb2.STATUS_FAILURE
    end = plugin_data_pb2.HParamsPluginData(session_end_info={"status": outcome})
    ended = Summary.Value(
        tag=metadata.SESSION_END_INFO_TAG, metadata=metadata.create_summary_metadata(end)
    )
    ended.tensor.CopyFrom(metadata.NULL_TENSOR)
    values = [*hparams_pb(params, start_time_secs=started).value, ended, _text("outcome", status)]
    return [Event(wall_time=started, summary=Summary(value=values))]

"""Translates records into TensorBoard's protocol buffers, with no torch or TensorFlow."""

import io
import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import PIL.Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb

from hookbus import records
from hookbus.sinkkit import _conversions as conversions
from hookbus.sinkkit._names import fit_name, shorten

_PREVIEW_ROWS = 200


def file_version(time: float) -> Any:
    return Event(wall_time=time, file_version="brain.Event:2")


def event(record: records.Record, folder: Path) -> Any:
    made = Event(wall_time=record.time, step=record.step)
    if isinstance(record, records.Scalars):
        add = made.summary.value.add
        for name, value in record.values.items():
            add(tag=name or _tag(name), simple_value=value)
    else:
        made.summary.value.extend(_values(record, folder))
    return made


def _tag(name: str) -> str:
    return name or fit_name(name, forbidden="^$", limit=100)


def _values(record: records.Record, folder: Path) -> Iterator[Any]:
    match record:
        case records.Histogram():
            yield Summary.Value(tag=_tag(record.name), histo=_histogram(record))
        case records.Image():
            yield _image(record.name, record.path)
        case records.Audio():
            content = record.path.read_bytes()
            audio = Summary.Audio(
                sample_rate=record.sample_rate,
                encoded_audio_string=content,
                content_type="audio/wav",
            )
            yield Summary.Value(tag=_tag(record.name), audio=audio)
        case records.Text():
            yield _text(record.name, _verbatim(record.text))
        case records.Params() | records.Tags():
            yield _text(
                record.kind, _verbatim(json.dumps(record.values, indent=1, ensure_ascii=False))
            )
        case records.Status():
            yield _text("status", record.status)
        case records.Table():
            stored = conversions.store_files(record, folder / "tables")
            table = conversions.table_markdown(record, _PREVIEW_ROWS, _image_cell)
            yield _text(record.name, f"{table}\n\n{_verbatim(str(stored))}")
        case records.Figure():
            yield _text(
                record.name, _verbatim(str(conversions.store_files(record, folder / "figures")))
            )
        case records.Artifact() | records.Model():
            stored = conversions.store_files(record, folder / "files")
            about = json.dumps({**conversions.description(record), "path": str(stored)}, indent=1)
            yield _text(f"artifacts/{record.name}", _verbatim(about))
    if isinstance(record, records.Image | records.Audio) and record.caption:
        yield _text(f"{record.name}/caption", _verbatim(record.caption))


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
    conversions.compress_png(path, content)
    with PIL.Image.open(path) as picture:
        image = Summary.Image(
            height=picture.height,
            width=picture.width,
            colorspace=len(picture.getbands()),
            encoded_image_string=content.getvalue(),
        )
    return Summary.Value(tag=_tag(name), image=image)


def _image_cell(cell: records.ImageCell) -> str:
    return conversions.escape_markdown(f"[image] {cell.caption}")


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

"""Translates records into MLflow calls. Every file has a fixed path, so replay adds nothing."""

import json
import posixpath
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import PIL.Image
from mlflow.entities import Metric, Param, RunTag

from hookbus import records, sinkkit
from hookbus.sinkkit import new_params, path_name, sanitize_name, shorten
from hookbus_mlflow.models import log_model

_LONGEST_PARAM = 6000
_LONGEST_TAG = 8000
_IMAGES_TAG = "mlflow.loggedImages"
_TABLES_TAG = "mlflow.loggedArtifacts"


@lru_cache(maxsize=2**14)
def key(name: str) -> str:
    return sanitize_name(
        name, forbidden=r"[^\w\-. /:]|^/|/\Z|/(?=/)|(?<![^/])\.(?=[./]|\Z)", limit=250
    )


class RunWriter(sinkkit.RecordWriter):
    def __init__(self, client: Any, run: Any) -> None:
        self._client, self._info, self._id = client, run.info, run.info.run_id
        self.ended: int | None = None
        self._params = dict(run.data.params)
        self._tables = json.loads(run.data.tags.get(_TABLES_TAG, "[]"))

    def status(self, record: records.Status) -> None:
        self.ended = None if record.status == "running" else int(record.time * 1000)

    def is_active(self) -> bool:
        return bool(self._client.get_run(self._id).info.lifecycle_stage == "active")

    def scalars(self, batch: Sequence[records.Scalars]) -> None:
        # The store skips a point that it has, if the timestamp is the same too.
        metrics = [
            Metric(key(name), value, int(record.time * 1000), record.step)
            for record in batch
            for name, value in record.values.items()
        ]
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def params(self, record: records.Params) -> None:
        texts = {key(k): shorten(str(v), _LONGEST_PARAM) for k, v in record.values.items()}
        if texts != {name: str(value) for name, value in record.values.items()}:
            self._put(f"params/{record.id}.json", json.dumps(record.values, indent=1).encode())
        # A joined run may have a param of the same name, which MLflow would refuse to change.
        fresh = {
            key(k) if len(k) > 250 else k: v for k, v in new_params(self._params, texts).items()
        }
        params = [Param(name, value) for name, value in fresh.items()]
        self._client.log_batch(self._id, params=params, synchronous=True)
        self._params.update(fresh)

    def tags(self, record: records.Tags) -> None:
        texts = {key(k): shorten(v, _LONGEST_TAG) for k, v in record.values.items()}
        if texts != record.values:
            self._put(f"tags/{record.id}.json", json.dumps(record.values, indent=1).encode())
        self._tag(texts)

    def text(self, record: records.Text) -> None:
        self._put(f"text/{sinkkit.unique_name(record)}.txt", record.text.encode())

    def image(self, record: records.Image) -> None:
        """The layout of `log_image(key=...)`, which MLflow's image charts read."""
        name = sanitize_name(record.name, forbidden=r"[^a-zA-Z0-9_\-./ ]|^\.", limit=120).replace(
            "/", "~"
        )
        stem = (
            f"{name}+step+{record.step}+timestamp+{int(record.time * 1000)}"
            f"+{uuid.UUID(int=record.id)}"
        )
        with self._staged("images") as folder:
            _save_pair(record.path, folder / f"{stem}.png", folder / f"{stem}+compressed.webp")
        self._caption(record, f"images/{stem}.png")
        self._tag({_IMAGES_TAG: "True"})

    def figure(self, record: records.Figure) -> None:
        path = f"figures/{sinkkit.unique_name(record)}.html"
        self._put(path, sinkkit.figure_html(record).encode())

    def audio(self, record: records.Audio) -> None:
        path = f"audio/{sinkkit.unique_name(record)}.wav"
        self._put(path, record.path.read_bytes())
        self._caption(record, path)

    def histogram(self, batch: Sequence[records.Histogram]) -> None:
        for record in batch:
            content = {
                "edges": record.edges,
                "counts": record.counts,
                "nonfinite": record.nonfinite,
            }
            path = f"histograms/{sinkkit.unique_name(record)}.svg"
            self._put(path, sinkkit.histogram_svg(record, json.dumps(content)).encode())

    def table(self, record: records.Table) -> None:
        """The layout of `log_table`, which `load_table` and the table viewer read."""
        stem = f"tables/{sinkkit.unique_name(record)}"
        with self._staged(f"table_images/{stem}") as folder:

            def image(cell: records.ImageCell, number: int) -> dict[str, str]:
                _save_pair(cell.path, folder / f"{number}.png", folder / f"{number}.webp")
                return {
                    "type": "image",
                    "filepath": f"table_images/{stem}/{number}.png",
                    "compressed_filepath": f"table_images/{stem}/{number}.webp",
                    "caption": cell.caption,
                }

            content = sinkkit.table_json(record, image)
        self._put(f"{stem}.json", content)
        entry = {"path": f"{stem}.json", "type": "table"}
        self._tables = [*(known for known in self._tables if known != entry), entry]
        while len(json.dumps(self._tables)) > _LONGEST_TAG:
            del self._tables[0]  # The file stays. Only the viewer's list is short of room.
        self._tag({_TABLES_TAG: json.dumps(self._tables)})

    def artifact(self, record: records.Artifact) -> None:
        path = f"files/{sinkkit.unique_name(record)}"
        upload = self._client.log_artifacts if record.path.is_dir() else self._client.log_artifact
        upload(self._id, str(record.path), path)
        self._put(f"{path}.json", json.dumps(sinkkit.description(record)).encode())
        aliases = ("latest", *record.aliases)
        self._tag({key(f"artifact/{path_name(record.name)}/{alias}"): path for alias in aliases})

    def model(self, record: records.Model) -> None:
        uri = log_model(self._client, self._info, record)
        self._tag({key(f"model/{path_name(record.name)}/{alias}"): uri for alias in record.aliases})

    def _caption(self, record: records.Image | records.Audio, path: str) -> None:
        if record.caption:
            self._put(f"captions/{path}.txt", record.caption.encode())

    def _tag(self, values: dict[str, str]) -> None:
        tags = [RunTag(name, value) for name, value in values.items()]
        self._client.log_batch(self._id, tags=tags, synchronous=True)

    def _put(self, path: str, content: bytes) -> None:
        parent, name = posixpath.split(path)
        with self._staged(parent) as folder:
            (folder / name).write_bytes(content)

    @contextmanager
    def _staged(self, path: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
            if any(Path(folder).iterdir()):
                self._client.log_artifacts(self._id, folder, path)


def _save_pair(source: Path, full: Path, small: Path) -> None:
    sinkkit.compress_png(source, full)
    with PIL.Image.open(source) as image:
        image.thumbnail((256, 256))
        image.save(small)

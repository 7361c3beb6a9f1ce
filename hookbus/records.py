"""Immutable plain data: the lines of a journal, and what sinks receive.

A path is relative to the run's folder on disk, and absolute once it has been read.
"""

from pathlib import Path
from typing import Any, Literal, TypeAlias

from msgspec import Struct

RunStatus: TypeAlias = Literal["running", "finished", "failed", "killed"]


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind"):
    """What every record has."""

    step: int
    time: float
    """Seconds since the Unix epoch, taken at the logging call."""
    id: int = 0
    """The record's byte offset in the journal: unique in its run, and the same on each replay."""

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class Scalars(Record, frozen=True, tag="scalars"):
    values: dict[str, float]
    update: bool = False
    """Logged by plugins as an update ended, so `step` is the run's own count."""


class Params(Record, frozen=True, tag="params"):
    values: dict[str, Any]
    """Flat. A value is None, a bool, a number, a string or a list. No key is ever sent twice."""


class Tags(Record, frozen=True, tag="tags"):
    values: dict[str, str]
    """A plain label has the empty string as its value."""


class Text(Record, frozen=True, tag="text"):
    name: str
    text: str


class Image(Record, frozen=True, tag="image"):
    name: str
    path: Path
    """A PNG file."""
    caption: str = ""


class Figure(Record, frozen=True, tag="figure"):
    name: str
    path: Path
    """A plotly figure as JSON."""
    caption: str = ""


class Audio(Record, frozen=True, tag="audio"):
    name: str
    path: Path
    """A 16-bit WAV file."""
    sample_rate: int
    caption: str = ""


class Histogram(Record, frozen=True, tag="histogram"):
    name: str
    low: float
    high: float
    counts: tuple[int, ...]
    """Finite values, in bins of equal width from `low` to `high`."""
    nonfinite: int = 0

    @property
    def edges(self) -> list[float]:
        bins = len(self.counts)
        # Weighting the ends cannot overflow, where `high - low` can.
        return [self.low * (1 - i / bins) + self.high * (i / bins) for i in range(bins + 1)]


class ImageCell(Struct, frozen=True, omit_defaults=True):
    path: Path
    caption: str = ""


Cell: TypeAlias = bool | int | float | str | ImageCell | None


class Table(Record, frozen=True, tag="table"):
    name: str
    columns: tuple[str, ...]
    rows: tuple[tuple[Cell, ...], ...]


class Artifact(Record, frozen=True, tag="artifact"):
    name: str
    path: Path
    """A file or a folder."""
    type: str
    aliases: tuple[str, ...] = ()


class Model(Record, frozen=True, tag="model"):
    name: str
    path: Path
    """A folder with `model.pth`, a pickled torch module. A sink never loads it."""
    requirements: dict[str, str]
    """The version of each distribution that loading needs."""
    aliases: tuple[str, ...] = ()
    registered_name: str | None = None


class Status(Record, frozen=True, tag="status"):
    status: RunStatus


class Header(Record, frozen=True, tag="header"):
    """The first line of a journal. Sinks get it as the `run` of `sink_open`."""

    format: int
    run_id: str
    name: str
    project: str | None = None


class Fault(Record, frozen=True, tag="fault"):
    """A problem in logging that training went past. Not sent to sinks."""

    source: str
    message: str


class Mark(Record, frozen=True, tag="mark"):
    """Ties `step` to the framework's own counter, for checkpoints. Not sent to sinks."""

    fit: int
    first_epoch: int
    position: int
    stride: int
    """How far the counter moves with each step, until the next mark."""


AnyRecord: TypeAlias = (
    Scalars
    | Params
    | Tags
    | Text
    | Image
    | Figure
    | Audio
    | Histogram
    | Table
    | Artifact
    | Model
    | Status
    | Header
    | Fault
    | Mark
)

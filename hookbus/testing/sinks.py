"""What every sink must do."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from hookbus._delivery.routes import ChosenSink, sink
from hookbus._journal.cursors import cursor_stores
from hookbus.bus import Bus
from hookbus.media import Audio, Histogram, Image, Table, Text
from hookbus.testing.lost_replies import LosesReplies
from hookbus.testing.task import bus_in


@dataclass(frozen=True)
class Stored:
    """Holds what a tracker's own reader finds."""

    scalars: Mapping[str, Sequence[tuple[int, float]]]
    """Each name's steps and values, in any order."""
    params: Mapping[str, Any] | None = None
    status: str | None = None
    media: Collection[str] | None = None
    """The name or path of each stored image, sound, text, histogram, table and artifact."""


def _media() -> dict[str, Any]:
    picture = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    return {
        "image": Image(picture, caption="<b>"),
        "audio": Audio(np.zeros(800), 8000),
        "text": Text("text"),
        "histogram": Histogram([1.0, 2.0, math.nan]),
        "table": Table([[1, Image(picture)], ["a", None]], columns=["x", "y"]),
    }


class SinkSuite(ABC):
    """Subclass this as `TestMySink`, and implement `make_sink` and `read_back`."""

    keeps_repeated_steps: ClassVar[bool] = True
    """False for a tracker that holds one value a step, which must then be the newest."""

    lacks: ClassVar[Collection[str]] = ()
    """The kinds of record that the tracker has no place for, such as "audio", "params" or "status".

    The sink must raise `Rejected` for these, except for a status, so that the user hears of it.
    """

    @abstractmethod
    def make_sink(self, folder: Path) -> object:
        """Return anything that `sinks=` takes, storing under `folder`."""

    @abstractmethod
    def read_back(self, folder: Path) -> Stored: ...

    @contextmanager
    def _bus(self, folder: Path, sink: object = None, **options: Any) -> Iterator[Bus]:
        strict = sink is None and not set(self.lacks) - {"status"}
        sinks = [sink or self.make_sink(folder)]
        with bus_in(folder, sinks=sinks, strict=strict, **options) as bus:
            yield bus
        assert bus.close(), "delivery did not finish"

    def _params(self, stored: Stored) -> set[str]:
        assert stored.params is not None, 'read_back gives no params, and `lacks` has no "params"'
        return set(map(str, stored.params.values()))

    def test_scalars_keep_their_names_steps_and_values(self, tmp_path: Path) -> None:
        with self._bus(tmp_path, config={"model": {"width": 32}}) as bus:
            for step in range(1, 301):
                bus.log({"train/loss": step / 4, "optim/lr": 0.5}, step=step)
            bus.log({"val/loss": 2.0, "train/nan": math.nan}, step=7)
        stored = self.read_back(tmp_path)
        assert sorted(stored.scalars["train/loss"]) == [(s, s / 4) for s in range(1, 301)]
        assert sorted(stored.scalars["optim/lr"]) == [(s, 0.5) for s in range(1, 301)]
        assert list(stored.scalars["val/loss"]) == [(7, 2.0)], "a step may go backwards"
        assert all(math.isnan(value) for _, value in stored.scalars.get("train/nan", ()))
        assert "params" in self.lacks or "32" in self._params(stored)
        assert "status" in self.lacks or stored.status == "finished"

    def test_each_kind_is_stored_or_else_rejected(self, tmp_path: Path) -> None:
        (tmp_path / "notes.txt").write_text("notes")
        with self._bus(tmp_path, config={"width": 32}) as bus:
            bus.log(
                {"x": 1.0, **{f"sample{kind}": value for kind, value in _media().items()}}, step=1
            )
            bus.log_artifact(tmp_path / "notes.txt", name="sampleartifact")
        stored, kinds = self.read_back(tmp_path), {*_media(), "artifact"}
        for kind in kinds - set(self.lacks):
            assert any(f"sample{kind}" in name for name in stored.media or ()), (
                f"the {kind} is missing"
            )
        rejected = sum(store.progress().rejected for store in cursor_stores(bus.path))
        expected = len({*kinds, "params"}.intersection(self.lacks))
        assert rejected == expected, f"{rejected} records were rejected, and not {expected}"

    def test_a_write_that_comes_again_is_stored_once(self, tmp_path: Path) -> None:
        given = self.make_sink(tmp_path)
        chosen = given if isinstance(given, ChosenSink) else ChosenSink(given)
        unreliable = (
            sink(
                f"{LosesReplies.__module__}:LosesReplies", sink=chosen.name, options=chosen.options
            )
            if isinstance(chosen.name, str)
            else LosesReplies(chosen.name)
        )
        with self._bus(tmp_path, unreliable) as bus:
            for step in range(1, 41):
                bus.log({"x": float(step)}, step=step)
        points = sorted(self.read_back(tmp_path).scalars["x"])
        assert points == [(step, step) for step in range(1, 41)], "a retry lost or doubled points"

    def test_every_kind_of_record_and_any_name_is_accepted(self, tmp_path: Path) -> None:
        names = ["a@b", "a%b", "a_b", "../up", "/root", "a//b", "", "step", "_x", "é" * 300, "a*"]
        (tmp_path / "notes.txt").write_text("notes")
        odd = {"none": None, "list": [1, "a"], "long": "x" * 10_000, **dict.fromkeys(names, 1)}
        with self._bus(tmp_path, config=odd, tags=["a label", "t" * 100]) as bus:
            bus.log({name: float(index) for index, name in enumerate(names)}, step=1)
            for name in ("media", "../" + "é" * 300):
                bus.log({f"{name}/{kind}": value for kind, value in _media().items()}, step=1)
                bus.log_artifact(tmp_path / "notes.txt", name=name, aliases=["best"])
        points = [point for series in self.read_back(tmp_path).scalars.values() for point in series]
        assert sorted(points) == [(1, float(index)) for index in range(len(names))]
        lengths = {len(series) for series in self.read_back(tmp_path).scalars.values()}
        assert lengths == {1}, "two names were merged"

    def test_a_resumed_run_continues_and_ends_with_its_true_status(self, tmp_path: Path) -> None:
        with self._bus(tmp_path, config={"epochs": 1}) as bus:
            bus.log({"x": 1.0}, step=1)
            bus.log({"x": 2.0}, step=2)
        with self._bus(tmp_path, config={"epochs": 2}, resume=bus.path) as resumed:
            resumed.log({"x": 3.0}, step=2)
            resumed.log({"x": 4.0}, step=3)
            resumed.close("failed")
        stored = self.read_back(tmp_path)
        abandoned = [(2, 2.0)] if self.keeps_repeated_steps else []
        assert sorted(stored.scalars["x"]) == [(1, 1.0), *abandoned, (2, 3.0), (3, 4.0)]
        assert "params" in self.lacks or {"1", "2"} <= self._params(stored)
        assert "status" in self.lacks or stored.status == "failed"
        assert len(cursor_stores(bus.path)) == 1, (
            "sink_locate must give one destination one address"
        )

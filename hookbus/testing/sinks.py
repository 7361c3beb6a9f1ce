"""What every sink must do."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import numpy as np

from hookbus._journal.cursors import ledgers
from hookbus.bus import Bus
from hookbus.media import Audio, Histogram, Image, Table, Text


@dataclass(frozen=True)
class Stored:
    """What a tracker's own reader finds. Leave out what the tracker has no place for."""

    scalars: Mapping[str, Sequence[tuple[int, float]]]
    """Each name's steps and values, in any order."""
    params: Mapping[str, Any] | None = None
    status: str | None = None


class SinkSuite(ABC):
    """Subclass this as `TestMySink`, and implement `make_sink` and `read_back`."""

    keeps_repeated_steps: ClassVar[bool] = True
    """False for a tracker that holds one value a step, which must then be the newest."""

    @abstractmethod
    def make_sink(self, folder: Path) -> object:
        """Anything that `sinks=` takes, storing under `folder`."""

    @abstractmethod
    def read_back(self, folder: Path) -> Stored: ...

    @contextmanager
    def _bus(self, folder: Path, **options: Any) -> Iterator[Bus]:
        with mock.patch.dict("os.environ", HOOKBUS_DIR=str(folder / ".hookbus")):
            bus = Bus([self.make_sink(folder)], strict=True, close_timeout=120, **options)
        with bus:
            yield bus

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
        assert stored.params is None or str(stored.params["model.width"]) == "32"
        assert stored.status in (None, "finished")

    def test_every_kind_of_record_and_any_name_is_accepted(self, tmp_path: Path) -> None:
        names = ["a@b", "a%b", "a_b", "../up", "/root", "a//b", "", "step", "_x", "é" * 300, "a*"]
        (tmp_path / "notes.txt").write_text("notes")
        picture = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
        odd = {"none": None, "list": [1, "a"], "long": "x" * 10_000, **dict.fromkeys(names, 1)}
        with self._bus(tmp_path, config=odd, tags=["a label", "t" * 100]) as bus:
            bus.log({name: float(index) for index, name in enumerate(names)}, step=1)
            for name in ("media", "../" + "é" * 300):
                values = {
                    f"{name}/image": Image(picture, caption="<b>"),
                    f"{name}/audio": Audio(np.zeros(800), 8000),
                    f"{name}/text": Text("text"),
                    f"{name}/histogram": Histogram([1.0, 2.0, math.nan]),
                    f"{name}/table": Table([[1, Image(picture)], ["a", None]], columns=["x", "y"]),
                }
                bus.log(values, step=1)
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
        assert stored.params is None or {"1", "2"} <= set(map(str, stored.params.values()))
        assert stored.status in (None, "failed")
        assert len(ledgers(bus.path)) == 1, "sink_locate must give one destination one address"

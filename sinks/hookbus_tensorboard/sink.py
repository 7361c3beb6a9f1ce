"""Appends to one event file. TensorBoard is imported by the courier alone."""

import os
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hookbus import Connection, Destination, hookimpl
from hookbus.records import Header, Params, Record, RunStatus
from hookbus.sinkkit import digest, expect_text, path_name, require


class TensorBoardSink:
    """
    Args:
        log_dir: Each run gets a folder in it, inside its project's. The default is `runs`.
    """

    def __init__(self, log_dir: str | None = None) -> None:
        require("tensorboard", extra="tensorboard")
        expect_text(log_dir=log_dir)
        self._log_dir = log_dir or "runs"

    @hookimpl
    def sink_locate(self) -> Destination:
        self._log_dir = os.path.abspath(os.path.expanduser(self._log_dir))
        return Destination({"log_dir": self._log_dir})

    @hookimpl
    def sink_open(self, run: Header, state: dict[str, Any]) -> Connection:
        from hookbus_tensorboard import events

        name = run.name if run.name.endswith(run.run_id) else f"{run.name}-{run.run_id}"
        self._folder = Path(
            self._log_dir, path_name(run.project) if run.project else "", path_name(name)
        )
        self._folder.mkdir(parents=True, exist_ok=True)
        self._file = self._folder / f"events.out.tfevents.{int(run.time)}.{digest(run.run_id)}"
        self._state, self._started = state, run.time
        if not state.get("size") or not self._file.exists():
            state["size"] = 0
            self._append([events.file_version(run.time)])
        return Connection(f"tensorboard --logdir {shlex.quote(self._log_dir)}")

    @hookimpl
    def sink_write(self, records: Sequence[Record]) -> None:
        from hookbus_tensorboard import events

        maker = events.EventMaker(self._folder)
        maker.write(records)
        self._append(maker.events)
        if isinstance(records[0], Params):
            self._state.setdefault("params", {}).update(events.hparams(records[0].values))

    @hookimpl
    def sink_close(self, status: RunStatus) -> None:
        from hookbus_tensorboard import events

        if status != "running":
            # The HParams dashboard reads only a run's first set, so it is written when complete.
            self._append(events.session(self._state.get("params", {}), self._started, status))

    def _append(self, events: Iterable[Any]) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._file.open("ab") as file:
            # What lies past the saved size is from a write that the cursor never passed.
            if file.tell() > self._state["size"]:
                file.truncate(self._state["size"])
            writer = RecordWriter(file)
            for event in events:
                writer.write(event.SerializeToString())
            file.flush()
            self._state["size"] = os.fstat(file.fileno()).st_size

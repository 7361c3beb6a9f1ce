"""Appends to a run's event files. TensorBoard is imported by the courier alone."""

import os
import posixpath
import shlex
from collections.abc import Sequence
from typing import Any

from hookbus import Connection, Destination, SetupError, hookimpl
from hookbus.records import Header, Params, Record, RunStatus
from hookbus.sinkkit import digest, expect_text, path_name, require
from hookbus_tensorboard.folders import Folder, LocalFolder, RemoteFolder


class TensorBoardSink:
    """
    Args:
        log_dir: A path, or a URL that fsspec opens. Each run gets a folder in it, inside its
            project's. The default is `runs`.
    """

    def __init__(self, log_dir: str | None = None) -> None:
        require("tensorboard", extra="tensorboard")
        expect_text(log_dir=log_dir)
        self._log_dir = log_dir or "runs"
        self._is_url = "://" in self._log_dir
        if self._is_url:
            _check_protocols(self._log_dir.partition("://")[0])

    @hookimpl
    def sink_locate(self) -> Destination:
        if not self._is_url:
            self._log_dir = os.path.abspath(os.path.expanduser(self._log_dir))
        return Destination({"log_dir": self._log_dir})

    @hookimpl
    def sink_open(self, run: Header, state: dict[str, Any]) -> Connection:
        name = run.name if run.name.endswith(run.run_id) else f"{run.name}-{run.run_id}"
        path = posixpath.join(path_name(run.project) if run.project else "", path_name(name))
        self._folder: Folder = (RemoteFolder if self._is_url else LocalFolder)(self._log_dir, path)
        self._state, self._run = state, run
        if not state.get("size") or not self._folder.exists(self._file):
            state["size"] = 0
        elif state.get("ended"):
            # The HParams dashboard reads only a run's first ending, so that one has to go.
            self._folder.write_at(self._file, state["size"], b"")
            self._begin_next_file()  # A running TensorBoard has read past this one's new end.
        state["ended"] = False
        self._append([])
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
            ending = events.session(self._state.get("params", {}), self._run.time, status)
            # The saved size stays in front of it, for a resumed run to cut it off.
            self._folder.write_at(self._file, self._state["size"], events.encode(ending))
            self._state["ended"] = True

    @property
    def _file(self) -> str:
        first = f"events.out.tfevents.{int(self._run.time)}.{digest(self._run.run_id)}"
        return f"{first}.{part:08d}" if (part := self._state.get("part")) else first

    def _begin_next_file(self) -> None:
        self._state.update(part=self._state.get("part", 0) + 1, size=0)

    def _append(self, new: Sequence[Any]) -> None:
        from hookbus_tensorboard import events

        if self._state["size"] >= self._folder.largest_file:
            self._begin_next_file()
        size = self._state["size"]
        content = events.encode(new if size else [events.file_version(self._run.time), *new])
        # What lies past the saved size is from a write that the cursor never passed.
        self._folder.write_at(self._file, size, content)
        self._state["size"] = size + len(content)


def _check_protocols(chain: str) -> None:
    require("fsspec", extra="tensorboard")
    import fsspec

    for protocol in chain.split("::"):
        try:
            fsspec.get_filesystem_class(protocol)
        except (ImportError, ValueError) as error:
            raise SetupError(f"A log_dir at {protocol}:// cannot be written. {error}") from None

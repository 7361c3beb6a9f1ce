"""What is known on disk about one sink's delivery of one run."""

import secrets
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from hookbus._journal import lines as journal
from hookbus.records import Record

_SINKS = "sinks"
T = TypeVar("T")


class Selection(msgspec.Struct, omit_defaults=True):
    """Says which records a sink gets, under which names."""

    include: list[str] | None = None
    exclude: list[str] = []
    rename: dict[str, str] = {}
    every: int = 1


class Window(msgspec.Struct, array_like=True):
    """Holds one metric's values since its last mean was sent, and where the latest one is."""

    total: str
    """As text, since JSON has no NaN."""
    count: int
    step: int
    time: float
    id: int
    update: bool


class Address(msgspec.Struct):
    """Written by whoever starts the delivery. Credentials are masked."""

    sink: str
    options: dict[str, Any] = {}
    named: bool = True
    """False for a live object, which cannot be rebuilt from its name."""
    selection: Selection = msgspec.field(default_factory=Selection)


class Progress(msgspec.Struct):
    """Written by the courier alone."""

    cursor: int = 0
    state: dict[str, Any] = {}
    windows: dict[str, Window] = {}
    """What lies before the cursor, and waits to be sent as a mean."""
    closed: bool = False
    """The tracker has been told the final status of everything up to the cursor."""
    rewind_to: int | None = None
    """Where a buffering sink's writes stop being safe, until it closes."""
    rewind_windows: dict[str, Window] = {}
    location: str | None = None
    error: str | None = None
    """Why the latest attempt failed."""
    first_error: str | None = None
    rejected: int = 0
    first_rejection: str | None = None
    beats: int = 0
    """Counts signs of life while the tracker is being imported and opened."""
    allowance: float = 0.0
    """Extra seconds that the call in hand may take, for its size."""


class Crash(msgspec.Struct):
    """Says what last ended a courier. Credentials are masked."""

    error: str
    traceback: str
    time: float


class CursorStore:
    def __init__(self, run: Path, key: str) -> None:
        self.run = run
        self.key = key
        self.folder = run / _SINKS / key
        self.lock_path = self.folder / "courier.lock"
        self.rejected_path = self.folder / "rejected.jsonl"

    def address(self) -> Address:
        return self._load("address.json", Address) or Address(self.key, named=False)

    def save_address(self, address: Address) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._save("address.json", address)

    def progress(self) -> Progress:
        return self._load("progress.json", Progress) or Progress()

    def save_progress(self, progress: Progress) -> None:
        self._save("progress.json", progress)

    def set_aside(self, record: Record, reason: str) -> None:
        entry = {"id": record.id, "kind": record.kind, "step": record.step, "reason": reason}
        with self.rejected_path.open("ab") as file:
            file.write(msgspec.json.encode(entry) + b"\n")

    def crash(self) -> Crash | None:
        return self._load("crash.json", Crash)

    def save_crash(self, crash: Crash) -> None:
        self._save("crash.json", crash)

    def is_complete(self) -> bool:
        progress = self.progress()
        return progress.closed and progress.cursor >= journal.size(self.run)

    def _load(self, name: str, kind: type[T]) -> T | None:
        try:
            return msgspec.json.decode((self.folder / name).read_bytes(), type=kind)
        except (OSError, msgspec.MsgspecError):
            return None

    def _save(self, name: str, value: object) -> None:
        draft = self.folder / f"{secrets.token_hex(4)}.new"
        try:
            draft.write_bytes(msgspec.json.encode(value))
            draft.replace(self.folder / name)
        except OSError:
            draft.unlink(missing_ok=True)
            raise


def cursor_stores(run: Path) -> list[CursorStore]:
    return [
        CursorStore(run, path.parent.name) for path in sorted(run.glob(f"{_SINKS}/*/address.json"))
    ]

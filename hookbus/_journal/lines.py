"""A run's journal: versioned JSON lines that are only ever appended. See docs/guarantees.md."""

import codecs
import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from hookbus.errors import RunError
from hookbus.records import AnyRecord, Header, Record, Scalars

FORMAT = 1
JOURNAL = "journal.jsonl"
FILES = "files"
BACKLOG_LIMIT = 16 * 2**20
"""Bytes kept in memory while the disk refuses them."""

_encode = msgspec.json.Encoder(enc_hook=Path.as_posix).encode


def encode(record: Record) -> bytes:
    """One line of the journal."""
    if type(record) is Scalars and not math.isfinite(sum(record.values.values())):
        # JSON has no NaN or infinity, so they are written as "nan", "inf" and "-inf".
        values = {k: v if math.isfinite(v) else str(v) for k, v in record.values.items()}
        record = msgspec.structs.replace(record, values=values)
    return _encode(record) + b"\n"


class Writer:
    """Appends records. Lines that the disk refuses are held, and go out with a later append."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        (folder / FILES).mkdir(parents=True, exist_ok=True)
        self._file = (folder / JOURNAL).open("ab", buffering=0)
        self.size = self._file.tell()
        # An earlier writer may have died in mid-line.
        self._backlog = bytearray(b"\n" if self.size else b"")
        self.dropped = 0

    def append(self, record: Record) -> None:
        line = encode(record)
        if len(self._backlog) < BACKLOG_LIMIT:
            self._backlog += line
        else:
            self.dropped += 1
        while self._backlog:
            written = self._file.write(self._backlog)
            del self._backlog[:written]
            self.size += written

    def replace_header(self, header: Header) -> None:
        """Rewrite the first line. This moves every record's id, so no sink may have any yet."""
        path, draft = self.folder / JOURNAL, self.folder / f"{JOURNAL}.new"
        self.size = draft.write_bytes(encode(header) + path.read_bytes().partition(b"\n")[2])
        draft.replace(path)
        self._file.close()
        self._file = path.open("ab", buffering=0)

    def notice_growth(self) -> bool:
        """Say whether another process has appended since this one last did or asked."""
        before, self.size = self.size, size(self.folder)
        return self.size != before

    @property
    def unwritten(self) -> int:
        """How many records have not reached the disk."""
        return self.dropped + self._backlog.count(b"\n")

    def new_file(self, suffix: str = "") -> Path:
        """An unused path for a record's data, relative to the run's folder."""
        return Path(FILES, secrets.token_hex(8) + suffix)

    def close(self) -> None:
        self._file.close()


@dataclass(frozen=True)
class Damage:
    """A line that cannot be read. It costs that line alone."""

    id: int
    message: str


def read(folder: Path, offset: int = 0) -> Iterator[tuple[AnyRecord | Damage, int]]:
    """Yield each record from `offset` on, with the offset of the next one.

    A last line that is still being written, or was torn, is left out.
    """
    folder = folder.resolve()
    decode = msgspec.json.Decoder(
        AnyRecord, strict=False, dec_hook=lambda _, path: _inside(folder, path)
    ).decode
    with (folder / JOURNAL).open("rb") as file:
        file.seek(offset)
        for line in file:
            start, offset = offset, offset + len(line)
            if line.isspace():
                continue
            try:
                record = decode(line if start else line.removeprefix(codecs.BOM_UTF8))
            except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
                if not line.endswith(b"\n"):
                    return
                yield Damage(start, f"The line at byte {start} is damaged: {error}"), offset
            else:
                msgspec.structs.force_setattr(record, "id", start)
                yield record, offset


def size(folder: Path) -> int:
    return (folder / JOURNAL).stat().st_size


def read_header(folder: Path) -> Header:
    """The run's identity, or a `RunError` that says why the run cannot be read."""
    try:
        with (folder / JOURNAL).open("rb") as file:
            line = file.read(2**16).removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")[0]
    except (FileNotFoundError, NotADirectoryError):
        raise RunError(f"{folder} is not a run: it has no {JOURNAL}.") from None
    except OSError as error:
        raise RunError(f"The journal of {folder} cannot be read: {error}") from None
    if not line:
        raise RunError(f"The journal of {folder} is empty.")
    try:
        # The version comes first, because a later format may change every other field.
        version = msgspec.json.decode(line, type=_Version).format
        if version > FORMAT:
            raise RunError(
                f"{folder} has journal format {version}, which is newer than this hookbus "
                f"reads ({FORMAT}). Upgrade hookbus."
            )
        return msgspec.json.decode(line, type=Header)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise RunError(f"The first line of the journal of {folder} is damaged: {error}") from None


class _Version(msgspec.Struct):
    format: int


def _inside(folder: Path, relative: str) -> Path:
    # A run from someone else must not make a sink upload this machine's files.
    path = (folder / relative).resolve()
    if not path.is_relative_to(folder / FILES):
        raise ValueError(f"{relative!r} is outside the run's folder")
    if path.is_dir() and any(child.is_symlink() for child in path.rglob("*")):
        raise ValueError(f"{relative!r} holds a symbolic link")
    return path

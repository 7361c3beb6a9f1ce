"""The folder that a run's event files go to, on disk or behind a URL."""

import tempfile
from pathlib import Path
from typing import Any, Protocol

from hookbus.sinkkit import store_files


class Folder(Protocol):
    largest_file: float
    """The size at which the next event file is begun."""

    def exists(self, name: str) -> bool: ...

    def write_at(self, name: str, offset: int, content: bytes) -> None:
        """Put `content` in the place of all that the file has from `offset` on."""

    def store(self, record: Any, subfolder: str) -> str:
        """Keep a record as ordinary files, and return where."""


class LocalFolder:
    largest_file = float("inf")

    def __init__(self, log_dir: str, run: str) -> None:
        self._path = Path(log_dir, run)
        self._path.mkdir(parents=True, exist_ok=True)

    def exists(self, name: str) -> bool:
        return (self._path / name).exists()

    def write_at(self, name: str, offset: int, content: bytes) -> None:
        with (self._path / name).open("ab") as file:
            if file.tell() > offset:
                file.truncate(offset)
            file.write(content)

    def store(self, record: Any, subfolder: str) -> str:
        return str(store_files(record, self._path / subfolder))


class RemoteFolder:
    """An object store cannot append, so each write sends the whole file, which is kept small."""

    largest_file = float(2**18)

    def __init__(self, log_dir: str, run: str) -> None:
        import fsspec

        self._files, root = fsspec.url_to_fs(log_dir)
        self._path = f"{root.rstrip('/')}/{run}"
        self._files.makedirs(self._path, exist_ok=True)
        self._latest: dict[str, bytes] = {}

    def exists(self, name: str) -> bool:
        return bool(self._files.exists(f"{self._path}/{name}"))

    def write_at(self, name: str, offset: int, content: bytes) -> None:
        path = f"{self._path}/{name}"
        before = (self._latest.get(name) or self._files.cat_file(path)) if offset else b""
        self._latest = {name: before[:offset] + content}
        self._files.pipe_file(path, self._latest[name])

    def store(self, record: Any, subfolder: str) -> str:
        with tempfile.TemporaryDirectory() as scratch:
            stored = store_files(record, Path(scratch, subfolder))

            def remote(local: Path) -> str:
                return f"{self._path}/{local.relative_to(scratch).as_posix()}"

            # One by one, since a recursive `put` reads brackets in a name as a pattern.
            for file in filter(Path.is_file, stored.rglob("*")):
                self._files.makedirs(remote(file.parent), exist_ok=True)
                self._files.put_file(str(file), remote(file))
            return str(self._files.unstrip_protocol(remote(stored)))

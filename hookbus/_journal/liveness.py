"""Whether some process is still writing a run."""

import socket
import time
from contextlib import suppress
from pathlib import Path

import filelock
import msgspec

from hookbus.errors import RunError

_LOCK = "writer.lock"
_HEARTBEAT = "heartbeat.json"
_BEAT_EVERY = 10.0
_BEAT_EXPIRES = 90.0


class _Heartbeat(msgspec.Struct):
    host: str
    time: float


class Claim:
    """The writer's hold on a run. The system drops the lock however the process ends."""

    def __init__(self, folder: Path) -> None:
        self._heartbeat = folder / _HEARTBEAT
        self._lock = filelock.FileLock(folder / _LOCK, thread_local=False)
        self._next_beat = 0.0
        try:
            # Couriers take the lock for an instant, to see whether it is free.
            self._lock.acquire(timeout=2)
        except filelock.Timeout:
            raise RunError(f"{folder} is still open. Close its bus before resuming it.") from None
        self.beat()

    def beat(self) -> None:
        """Show life to other machines, which may not see this one's locks."""
        if time.monotonic() >= self._next_beat:
            self._next_beat = time.monotonic() + _BEAT_EVERY
            with suppress(OSError):
                draft = self._heartbeat.with_suffix(".new")
                draft.write_bytes(
                    msgspec.json.encode(_Heartbeat(socket.gethostname(), time.time()))
                )
                draft.replace(self._heartbeat)

    def release(self) -> None:
        with suppress(OSError):
            self._heartbeat.unlink()
        self._lock.release()


def is_live(folder: Path, patience: float = 0.0) -> bool:
    """`patience` is how long to wait in case another reader is asking at the same instant."""
    try:
        with filelock.FileLock(folder / _LOCK, timeout=patience, poll_interval=0.01):
            pass
    except filelock.Timeout:
        return True
    except OSError:
        pass  # A read-only copy has no writer here.
    try:
        beat = msgspec.json.decode((folder / _HEARTBEAT).read_bytes(), type=_Heartbeat)
    except (OSError, msgspec.MsgspecError):
        return False
    return beat.host != socket.gethostname() and time.time() - beat.time < _BEAT_EXPIRES

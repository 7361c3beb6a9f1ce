"""Lets one rank stop all of them at the same place, with no collective.

Each rank notes the furthest position that it has been allowed to go to. When one asks to stop, a
thread on each rank freezes that note and publishes it. All then go as far as the furthest, so that
none waits in a collective for a rank that has left.
"""

import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import msgspec

Position: TypeAlias = tuple[int, int, int]
PEER_TIMEOUT = 15.0
_POLL_SECONDS = 0.1
_THE_END = (sys.maxsize, 0, 0)


class Request(NamedTuple):
    reason: str
    failed: bool


_Note: TypeAlias = tuple[Position, Request | None]


class StopAgreement:
    def __init__(self, store: Any, rank: int, size: int, notice: Callable[[str], None]) -> None:
        self._store, self._rank, self._size, self._notice = store, rank, size, notice
        self._lock = threading.Lock()
        self._allowed: Position = (0, 0, 0)
        self._own: Request | None = None
        self._frozen = self._closed = False
        self._woken, self._decided = threading.Event(), threading.Event()
        self._decision: _Note = (_THE_END, None)
        threading.Thread(target=self._watch, name="hookbus-stop", daemon=True).start()

    def ask(self, request: Request) -> None:
        with self._lock:
            self._own, self._frozen = request, True
        self._woken.set()
        self._store.set("stop", "asked")

    def look(self) -> None:
        """Ask the store now, and not at the thread's next turn, whether any rank wants to stop."""
        if not (self._frozen or self._decided.is_set()) and self._store.check(["stop"]):
            with self._lock:
                self._frozen = True
            self._woken.set()

    def refuses(self, position: Position) -> bool:
        """Say whether this rank must stop short of `position`. Only a request makes this wait."""
        with self._lock:
            if not self._frozen or position <= self._allowed:
                self._allowed = max(self._allowed, position)
                return False
        self._decided.wait()
        return position > self._decision[0]

    def close(self) -> Request | None:
        """Return the request that the ranks agreed on, if any."""
        with self._lock:
            self._closed = True
        self._woken.set()
        self._decided.wait()
        return self._decision[1]

    def _watch(self) -> None:
        try:
            while not (self._own or self._store.check(["stop"]) or self._closed):
                self._woken.wait(_POLL_SECONDS)
            wanted = self._own is not None or self._store.check(["stop"])
            with self._lock:
                self._frozen = True
                note = (self._allowed if wanted else _THE_END), self._own
            self._store.set(f"stop/{self._rank}", msgspec.json.encode(note))
            if wanted:
                self._decision = self._decide()
        except Exception as error:
            if not self._closed:  # Otherwise the store's host has merely finished first.
                self._notice(f"the ranks cannot agree on a stop. {type(error).__name__}: {error}")
        finally:
            self._decided.set()

    def _decide(self) -> _Note:
        keys = [f"stop/{rank}" for rank in range(self._size)]
        proposal: _Note = (_THE_END, None)
        if wait_for_keys(self._store, keys):
            notes = [msgspec.json.decode(note, type=_Note) for note in self._store.multi_get(keys)]
            requests = (request for _, request in notes if request is not None)
            worst = max(requests, key=lambda request: request.failed)
            proposal = max(position for position, _ in notes), worst
        # Ranks may differ on who answered in time, so the first decision holds for all.
        first = self._store.compare_set("stop/decision", "", msgspec.json.encode(proposal))
        decision: _Note = msgspec.json.decode(first, type=_Note)
        if decision[1] is None:
            self._notice(
                "the fit goes on, since a rank without a bus would hang if others stopped."
            )
        return decision


def wait_for_keys(store: Any, keys: list[str], seconds: float = PEER_TIMEOUT) -> bool:
    """Poll, since a store's own `wait` blocks its other users."""
    deadline, pause = time.monotonic() + seconds, 0.001
    while not store.check(keys):
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 2, 0.02)
    return True

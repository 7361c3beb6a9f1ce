"""The two places where a courier runs: a child process, or a thread."""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Protocol

from hookbus._delivery.courier import Courier
from hookbus._delivery.routes import Route
from hookbus._journal.cursors import CursorStore


class Worker(Protocol):
    def is_running(self) -> bool: ...

    def exit_status(self) -> int | None:
        """Return that of a process that has ended. Below 0, it is the signal that ended it."""

    def wake(self) -> None:
        """Have the courier look at the journal, or retry, now."""

    def stop(self, grace: float = 0.0) -> None:
        """End the courier, after `grace` seconds in which it may end by itself."""


class ThreadWorker:
    def __init__(self, courier: Courier) -> None:
        self._courier = courier
        # A daemon, so that a sink that hangs cannot keep the process from exiting.
        self._thread = threading.Thread(target=courier.run, name="hookbus-courier", daemon=True)
        self._thread.start()

    def is_running(self) -> bool:
        return self._thread.is_alive()

    def exit_status(self) -> int | None:
        return None

    def wake(self) -> None:
        self._courier.wake()

    def stop(self, grace: float = 0.0) -> None:
        self._thread.join(grace)
        self._courier.stop()


class ProcessWorker:
    def __init__(self, store: CursorStore, route: Route, patience: float) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "hookbus._delivery.child"],
            stdin=subprocess.PIPE,
            # It outlives the trainer, so it must not hold the trainer's pipes open.
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
                "OMP_NUM_THREADS": "1",
            },
            process_group=0,  # Ctrl-C is for the trainer alone.
        )
        assert self._process.stdin is not None
        self._stdin = self._process.stdin
        orders = {
            "run": str(store.run),
            "key": store.key,
            "sink": route.name,
            "options": route.options,
            "patience": patience,
        }
        with suppress(OSError):
            self._stdin.write(json.dumps(orders).encode() + b"\n")
            os.set_blocking(self._stdin.fileno(), False)

    def is_running(self) -> bool:
        return self.exit_status() is None

    def exit_status(self) -> int | None:
        return self._process.poll()

    def wake(self) -> None:
        with suppress(OSError, ValueError):
            self._stdin.write(b"\n")

    def stop(self, grace: float = 0.0) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self._process.kill()
        self._process.wait()
        self._stdin.close()

"""The program that a courier's process runs. Its orders, with any credentials, come on stdin."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

from hookbus._delivery.courier import Courier, StallClock
from hookbus._delivery.crashes import keeping_crash
from hookbus._discovery import entry_points as discovery
from hookbus._journal.cursors import CursorStore
from hookbus._journal.liveness import is_live
from hookbus._text.masking import secrets_in


def main() -> None:
    if sys.platform != "win32":
        os.nice(10)
    orders = json.loads(sys.stdin.buffer.readline())
    store = CursorStore(Path(orders["run"]), orders["key"])
    credentials = secrets_in(orders["options"].items())
    with keeping_crash(store, credentials):
        sink = discovery.build("sink", orders["sink"], orders["options"])
        courier = Courier(store, sink, isolated=True, credentials=credentials)
        _serve(courier, store.run, orders["patience"])


def _serve(courier: Courier, run: Path, patience: float) -> None:
    # A scheduler sends SIGTERM to every process of a job. The trainer's end is the cue to finish.
    signal.signal(signal.SIGTERM, lambda *_: courier.wake())
    threading.Thread(target=_relay_wakes, args=(courier,), daemon=True).start()
    threading.Thread(target=_exit_when_stuck, args=(courier, run, patience), daemon=True).start()
    courier.run()


def _relay_wakes(courier: Courier) -> None:
    while os.read(sys.stdin.fileno(), 1024):
        courier.wake()
    courier.wake()


def _exit_when_stuck(courier: Courier, run: Path, patience: float) -> None:
    """Once the run has ended, a dead tracker must not keep this process for ever."""
    while is_live(run):
        time.sleep(1)
    clock = StallClock(patience + 2)  # A waiting trainer gives up first, and says so.
    while not clock.expired(courier.progress):
        time.sleep(0.2)
    os._exit(1)


if __name__ == "__main__":
    main()

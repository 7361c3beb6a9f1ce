"""Closes the runs that are still open when the process ends, with a truthful status."""

import os
import sys
import threading
import weakref
from contextlib import suppress
from typing import Protocol

from hookbus._text.messages import logger
from hookbus.records import RunStatus

_SIGNAL_EXITS = (130, 143)


class Run(Protocol):
    def close(self, error: BaseException | None) -> bool: ...

    def forked(self) -> None: ...


_existing: weakref.WeakSet[Run] = weakref.WeakSet()
_open: dict[Run, BaseException | None] = {}
_watcher: threading.Thread | None = None


def created(run: Run) -> None:
    _existing.add(run)


def opened(run: Run) -> None:
    global _watcher
    _open[run] = _uncaught()
    if _watcher is None:
        # `atexit` would be too late: by then trackers have shut down, and threads cannot start.
        _watcher = threading.Thread(target=_close_at_exit, name="hookbus-exit", daemon=False)
        _watcher.start()


def closed(run: Run) -> None:
    _open.pop(run, None)


def fit_status(error: BaseException | None) -> RunStatus:
    if error is None:
        return "finished"
    # A signal handler leaves a fit through SystemExit, as Lightning's does.
    return "killed" if isinstance(error, KeyboardInterrupt | SystemExit) else "failed"


def run_status(error: BaseException | None, last_fit: RunStatus) -> RunStatus:
    if isinstance(error, SystemExit):
        if error.code in _SIGNAL_EXITS or last_fit == "killed":
            return "killed"
        return "failed" if error.code else last_fit
    return last_fit if error is None else fit_status(error)


def _uncaught() -> BaseException | None:
    interactive = hasattr(sys, "ps1")  # There, an exception does not end the program.
    return None if interactive else getattr(sys, "last_value", None)


def _close_at_exit() -> None:
    threading.main_thread().join()
    while others := [
        thread
        for thread in threading.enumerate()
        if thread is not _watcher and not thread.daemon and thread.is_alive()
    ]:
        others[0].join()  # Training may be running on any of them.
    for run, earlier in list(_open.items()):
        try:
            run.close(None if _uncaught() is earlier else _uncaught())
        except Exception as error:
            logger.warning(f"A run could not be closed: {error}")
    if type(_uncaught()) is KeyboardInterrupt:
        # CPython exits by SIGINT only if the latest `exec` was interrupted, and imports run `exec`.
        with suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _after_fork() -> None:
    global _watcher
    _watcher = None
    _open.clear()
    for run in list(_existing):
        run.forked()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)

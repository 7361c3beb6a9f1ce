"""Starts a run's couriers, restarts those that die, and waits for them."""

import shlex
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hookbus._delivery.courier import Courier, StallClock
from hookbus._delivery.routes import Route
from hookbus._delivery.workers import ProcessWorker, ThreadWorker, Worker
from hookbus._journal import lines as journal
from hookbus._journal.cursors import CursorStore, Progress
from hookbus._text.masking import secrets_in
from hookbus._text.messages import announce, logger
from hookbus.errors import DeliveryError

_BAR_DELAY = 3.0
_WAKE_EVERY = 2.0


class Delivery:
    """One sink's courier, as seen from outside."""

    def __init__(self, store: CursorStore, route: Route, start: Callable[[], Worker]) -> None:
        self.store = store
        self.route = route
        self.death: str | None = None
        """Why the courier last died."""
        self._seen_crash = store.crash()
        self.worker = start()
        self._start = start
        self._restarts = 0
        self._next_restart = 0.0
        # Problems from an earlier delivery of this run have been reported by that one.
        self._rejected_before = store.progress().rejected
        self._reported: set[str] = set()

    def revive(self) -> None:
        if time.monotonic() < self._next_restart or self.worker.is_running():
            return
        if not self.store.is_complete():
            self.death = self._cause_of_death()
            cause = f" ({self.death})" if self.death else ""
            message = f"The courier of {self.route.name} died{cause}, and is being restarted."
            self._report("died", message)
            self.worker.stop()
            self.worker = self._start()
            self._restarts += 1
            self._next_restart = time.monotonic() + min(self._restarts, 30)

    def _cause_of_death(self) -> str | None:
        if (crash := self.store.crash()) and crash != self._seen_crash:
            self._seen_crash = crash
            return crash.error
        if not (status := self.worker.exit_status()):
            return None
        return f"exit status {status}" if status > 0 else f"signal: {signal.strsignal(-status)}"

    def problem(self, progress: Progress) -> str | None:
        """Warn about each kind of problem once, and return the one in hand."""
        name, problem = self.route.name, None
        if progress.rejected > self._rejected_before:
            problem = (
                f"{name} rejected a record for good ({progress.first_rejection}). "
                f"It stays in the journal, and is listed in {self.store.rejected_path}"
            )
            self._report("rejected", problem)
        if progress.error or (progress.first_error and not self._reported):
            failure = f"{name} failed ({progress.error or progress.first_error})."
            self._report("failed", f"{failure} Its records are kept, and are being sent again.")
            problem = problem or failure
        return problem

    def _report(self, kind: str, message: str) -> None:
        if kind not in self._reported:
            self._reported.add(kind)
            logger.warning(message)


class Supervisor:
    def __init__(self, run: Path, patience: float, strict: bool = False) -> None:
        self.deliveries: list[Delivery] = []
        self.run = run
        self._patience = patience
        self._strict = strict
        self._lock = threading.Lock()

    def add_process(self, store: CursorStore, route: Route) -> None:
        self.deliveries.append(
            Delivery(store, route, lambda: ProcessWorker(store, route, self._patience))
        )

    def add_thread(self, store: CursorStore, route: Route, *, isolated: bool, follow: bool) -> None:
        def start() -> Worker:
            credentials = secrets_in(route.options.items())
            return ThreadWorker(
                Courier(
                    store, route.sink, isolated=isolated, follow=follow, credentials=credentials
                )
            )

        self.deliveries.append(Delivery(store, route, start))

    def supervise(self) -> None:
        with self._lock:
            for delivery in self.deliveries:
                delivery.problem(delivery.store.progress())
                delivery.revive()

    def announce_locations(self) -> None:
        for delivery in self.deliveries:
            if location := delivery.store.progress().location:
                announce(f"  {delivery.route.name}: {location}")

    def flush(self) -> bool:
        """Wait until each sink has what is in the journal now. False if one stalled."""
        target = journal.size(self.run)
        stalled = self._wait(target, lambda _, progress: progress.cursor >= target)
        for delivery in stalled:
            logger.warning(f"{self._stall(delivery)} Its courier keeps trying.")
        return not stalled

    def finish(self, *, ended: bool = True) -> bool:
        """Wait until each sink has closed, and leave no courier behind. False if one stalled."""
        target = journal.size(self.run)

        def done(delivery: Delivery, progress: Progress) -> bool:
            if ended:
                return progress.closed and progress.cursor >= target
            return progress.cursor >= target or not delivery.worker.is_running()

        try:
            stalled = self._wait(target, done)
        except DeliveryError:
            for delivery in self.deliveries:
                delivery.worker.stop()
            raise
        for delivery in self.deliveries:
            delivery.worker.stop(0.0 if delivery in stalled else 5.0)
        for delivery in stalled:
            logger.warning(f"{self._stall(delivery)} To finish, run: {self._command(delivery)}")
        return not stalled

    def _wait(self, target: int, done: Callable[[Delivery, Progress], bool]) -> list[Delivery]:
        waiting = {delivery: StallClock(self._patience) for delivery in self.deliveries}
        cursors = {delivery: delivery.store.progress().cursor for delivery in waiting}
        started, next_wake, pause = time.monotonic(), 0.0, 0.001
        stalled, problems, bar = [], [], None
        while waiting:
            wake = time.monotonic() >= next_wake
            next_wake = time.monotonic() + _WAKE_EVERY if wake else next_wake
            for delivery, clock in list(waiting.items()):
                progress = delivery.store.progress()
                cursors[delivery] = progress.cursor
                with self._lock:
                    problem = delivery.problem(progress)
                    if self._strict and problem:
                        problems.append(problem)
                    elif not done(delivery, progress):
                        if not clock.expired(progress):
                            delivery.revive()
                            if wake:
                                delivery.worker.wake()
                            continue
                        stalled.append(delivery)
                del waiting[delivery]
            if bar is None and waiting and time.monotonic() - started > _BAR_DELAY:
                bar = _progress_bar(target * len(cursors))
            if bar is not None:
                bar.update(sum(min(cursor, target) for cursor in cursors.values()) - bar.n)
            if waiting:
                time.sleep(pause)
                pause = min(pause * 1.5, 0.05)
        if bar is not None:
            bar.close()
        if self._strict and (problems or stalled):
            raise DeliveryError(" ".join([*problems, *map(self._stall, stalled)]))
        return stalled

    def _stall(self, delivery: Delivery) -> str:
        progress = delivery.store.progress()
        unsent = max(journal.size(self.run) - progress.cursor, 0)
        lacks = f"{unsent:,} bytes of the journal" if unsent else "the final status"
        error = progress.error or (delivery.death and f"its courier died: {delivery.death}")
        cause = f" ({error})" if error else ""
        return (
            f"{delivery.route.name} made no progress for {self._patience:g} s{cause}, "
            f"and lacks {lacks}."
        )

    def _command(self, delivery: Delivery) -> str:
        words = ["hookbus", "sync", str(self.run)]
        address, cls = delivery.store.address(), type(delivery.route.sink)
        if not address.named or ":" in address.sink:
            words += ["--to", address.sink if address.named else f"{cls.__module__}:{cls.__name__}"]
        return shlex.join(words)


def _progress_bar(total: int) -> Any:
    from tqdm import tqdm

    # Without tqdm's monitor, a thread that Python 3.12.1 cannot start at exit.
    unmonitored = type("Bar", (tqdm,), {"monitor_interval": 0})
    return unmonitored(
        desc="hookbus: delivering", total=total, mininterval=1, unit="B", unit_scale=True
    )

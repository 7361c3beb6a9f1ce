"""Starts a run's couriers, and looks after them and the run from a thread."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

from hookbus._delivery.routes import Route, store_for
from hookbus._delivery.supervisor import Supervisor
from hookbus._journal.cursors import Address
from hookbus._journal.liveness import Claim
from hookbus._session.faults import Faults
from hookbus._session.recorder import Recorder
from hookbus._text.messages import announce

_SUPERVISE_EVERY = 0.5


class Couriers:
    def __init__(self, supervisor: Supervisor, faults: Faults) -> None:
        self._supervisor, self._faults = supervisor, faults
        self._addresses: defaultdict[str, list[Address]] = defaultdict(list)
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, routes: Sequence[Route], flush: Callable[[], object]) -> None:
        for route in routes:
            try:
                self._start_one(route, route.locate(flush))
            except Exception as error:
                self._faults.report(f"the sink {route.name}", error)

    def _start_one(self, route: Route, address: Address) -> None:
        run = self._supervisor.run
        earlier = self._addresses[store_for(run, address).key]
        if earlier and address.named:  # One destination, named twice, gets each record once.
            if earlier[0].selection != address.selection:
                message = "it is named twice with different filters, and the first one holds."
                self._faults.notice(f"the sink {route.name}", message)
            return
        store = store_for(run, address, len(earlier))
        earlier.append(address)
        store.save_address(address)
        if route.in_process:
            self._supervisor.add_thread(store, route, isolated=False, follow=True)
        else:
            self._supervisor.add_process(store, route)

    def keep_watch(self, claim: Claim, recorder: Recorder) -> None:
        def watch() -> None:
            while not self._closing.wait(_SUPERVISE_EVERY):
                with suppress(Exception):  # Strict mode raises on the user's thread, not here.
                    claim.beat()
                    if not self._faults.strict:
                        recorder.drain()
                    self._supervisor.supervise()

        self._thread = threading.Thread(target=watch, name="hookbus", daemon=True)
        self._thread.start()

    def stop_watching(self) -> None:
        self._closing.set()
        if self._thread is not None:
            self._thread.join()

    def flush(self) -> bool:
        return self._supervisor.flush()

    def finish(self, outcome: str) -> bool:
        delivered = self._supervisor.finish()
        announce(outcome)
        self._supervisor.announce_locations()
        return delivered

"""Delivers a run from its folder, with the same couriers that the trainer uses."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from hookbus._delivery.routes import Route, sink, store_for, stored_route
from hookbus._delivery.supervisor import Supervisor
from hookbus._journal import lines as journal
from hookbus._journal.cursors import CursorStore, Selection, cursor_stores
from hookbus._journal.liveness import is_live
from hookbus._text.messages import announce, logger
from hookbus.errors import RunError, SetupError


def sync(
    run: Path,
    to: Sequence[str] = (),
    options: Mapping[str, Any] | None = None,
    *,
    follow: bool = False,
    patience: float = 30.0,
) -> bool:
    """Finish the run's own deliveries, or deliver it to the sinks in `to`. True if all got it."""
    journal.read_header(run)
    options, possible = options or {}, True
    work: list[tuple[CursorStore, Route]] = []
    if to:
        work = [_new_delivery(run, name, options) for name in dict.fromkeys(to)]
    elif not cursor_stores(run):
        raise RunError("This run has no sink yet. Name one, as in: --to mlflow")
    else:
        unfinished = [store for store in cursor_stores(run) if not store.is_complete()]
        if options and len(unfinished) > 1:
            raise SetupError("Several sinks are unfinished. Say which one with --to.")
        for store in unfinished:
            try:
                work.append((store, stored_route(store.address(), options)))
            except SetupError as error:
                logger.warning(str(error))
                possible = False
    supervisor = Supervisor(run, patience)
    for store, route in work:
        announce(f"delivering to {route.name} {store.address().options or ''}")
        supervisor.add_thread(store, route, isolated=True, follow=follow)
    while follow and is_live(run, patience=0.1):
        supervisor.supervise()
        time.sleep(0.5)
    delivered = supervisor.finish(ended=not is_live(run, patience=0.1))
    supervisor.announce_locations()
    return delivered and possible


def _new_delivery(run: Path, name: str, options: Mapping[str, Any]) -> tuple[CursorStore, Route]:
    route = Route(sink(name, **options))
    address = route.locate(lambda: None)
    store = store_for(run, address)
    if address.selection == Selection():  # A delivery that is being finished keeps its filters.
        address = msgspec.structs.replace(address, selection=store.address().selection)
    try:
        store.save_address(address)
    except OSError as error:
        raise RunError(
            f"Delivery keeps its place in the run's folder, which cannot be written ({error}). "
            "Copy the run somewhere writable."
        ) from None
    return store, route

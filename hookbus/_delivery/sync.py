"""Delivers a run from its folder, with the same couriers that the trainer uses."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hookbus._delivery.routes import Route, ledger_for, sink, stored_route
from hookbus._delivery.supervisor import Fleet
from hookbus._journal import lines as journal
from hookbus._journal.cursors import Ledger, ledgers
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
    work: list[tuple[Ledger, Route]] = []
    if to:
        work = [_new_delivery(run, name, options) for name in dict.fromkeys(to)]
    elif not ledgers(run):
        raise RunError("This run has no sink yet. Name one, as in: --to mlflow")
    else:
        unfinished = [ledger for ledger in ledgers(run) if not ledger.is_complete()]
        if options and len(unfinished) > 1:
            raise SetupError("Several sinks are unfinished. Say which one with --to.")
        for ledger in unfinished:
            try:
                work.append((ledger, stored_route(ledger.address(), options)))
            except SetupError as error:
                logger.warning(str(error))
                possible = False
    fleet = Fleet(run, patience=patience)
    for ledger, route in work:
        announce(f"delivering to {route.name} {ledger.address().options or ''}")
        fleet.add_thread(ledger, route, isolated=True, follow=follow)
    while follow and is_live(run, patience=0.1):
        fleet.supervise()
        time.sleep(0.5)
    delivered = fleet.finish(ended=not is_live(run, patience=0.1))
    fleet.announce_locations()
    return delivered and possible


def _new_delivery(run: Path, name: str, options: Mapping[str, Any]) -> tuple[Ledger, Route]:
    route = Route(sink(name, **options))
    address = route.locate(lambda: None)
    ledger = ledger_for(run, address)
    try:
        ledger.save_address(address)
    except OSError as error:
        raise RunError(
            f"Delivery keeps its place in the run's folder, which cannot be written ({error}). "
            "Copy the run somewhere writable."
        ) from None
    return ledger, route

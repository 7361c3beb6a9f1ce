"""Decides, each time that an adapter asks, whether a fit stops there."""

from typing import Literal, TypeAlias

from hookbus.torchkit._stop_agreement import Position, Request, StopAgreement

Next: TypeAlias = Literal["batch", "epoch", "evaluation"]


class Stopper:
    """With several ranks, the answer is the same on each of them at the same position."""

    def __init__(self, agreement: StopAgreement | None) -> None:
        self.stopped = False
        self._agreement = agreement
        self._own: Request | None = None
        self._batches = self._epochs = self._pauses = 0

    def ask(self, request: Request) -> None:
        """Take the first request, unless a later one says that the fit has failed."""
        if self._own is None or (request.failed and not self._own.failed):
            self._own = request
            if self._agreement is not None:
                self._agreement.ask(request)

    def batch_started(self) -> None:
        self._batches, self._pauses = self._batches + 1, 0

    def epoch_started(self) -> None:
        self._epochs, self._pauses = self._epochs + 1, 0

    def stops_before(self, what: Next) -> bool:
        if self._agreement is None:
            self.stopped = self._own is not None
        elif not self.stopped:
            if what == "epoch":
                self._agreement.look()
            self.stopped = self._agreement.refuses(self._position_of(what))
        return self.stopped

    def _position_of(self, what: Next) -> Position:
        # An evaluation that one rank runs alone sorts before whatever all of them do next.
        if what == "batch":
            return self._batches + 1, 0, 0
        if what == "epoch":
            return self._batches, self._epochs + 1, 0
        self._pauses += 1
        return self._batches, self._epochs, self._pauses

    def finish(self) -> Request | None:
        """Return the request that holds for this fit, now that it is over."""
        agreement, self._agreement = self._agreement, None
        if agreement is not None:
            agreed = agreement.close()
            if agreed is None or not (self._own and self._own.failed and not agreed.failed):
                self._own = agreed
        return self._own

"""Brings back the step, the epoch and the plugins' states that a checkpoint had."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hookbus._session.history import find_checkpoint
from hookbus._session.session import Session
from hookbus.torchkit._optimizers import counted_updates

if TYPE_CHECKING:
    from hookbus.adapterkit._adapter import Adapter


@dataclass(frozen=True)
class Start:
    """Where a fit starts."""

    step: int
    first_epoch: int
    guessed_from: int = 0
    """The batches that were taken for one step each, until a first update shows better."""
    floor: int = 0
    """The run's step before the checkpoint was restored."""

    def corrected(self, window: int, optimizers: Sequence[Any]) -> int:
        """Return the step, now that the first update has taken `window` batches."""
        estimate, counted = self.guessed_from // window, counted_updates(optimizers)
        # A count that is far too low belongs to an optimizer that came in late.
        trusted = len(optimizers) == 1 and counted * 2 > estimate
        return max(counted if trusted else estimate, self.floor)


class Resumer:
    """Trusts what was saved with a checkpoint, then the run's own files, then the framework."""

    def __init__(self, loop: Adapter, session: Session) -> None:
        self._loop, self._session = loop, session
        self._first_epoch = 0
        self._position: int | None = None
        """Where the trainer's last fit ended. A fit that starts there has restored nothing."""

    def begin(self, position: int, steps: int | None, saved: Mapping[str, Any] | None) -> Start:
        """Move the step and the plugins to where a fit starts."""
        session = self._session
        restored = bool(saved or (position and position != self._position))
        start = Start(self._loop.step, self._first_epoch if position else session.history.epochs)
        with self._loop.guarding("resume"):
            if restored:
                start = self._restored_start(position, steps, saved)
                session.recorder.move_to(start.step)
            if saved and "plugins" in saved:
                session.plugin_states.restore(saved["plugins"])
            elif session.plugin_states and (restored or session.history.is_taking_over):
                session.plugin_states.restore_from_run(session.folder, start.step)
        self._first_epoch = start.first_epoch
        return start

    def _restored_start(
        self, position: int, steps: int | None, saved: Mapping[str, Any] | None
    ) -> Start:
        session, now = self._session, self._loop.step
        if saved:
            own = saved.get("run", session.header.run_id) == session.header.run_id
            step = saved["step"] if own else max(saved["step"], now)
            return Start(step, saved.get("first_epoch", 0))
        readable = self._loop.is_writer or session.history.is_resumed
        if found := readable and find_checkpoint(session.folder, position):
            return Start(*found)
        if steps is None:
            return Start(max(position, now), 0, position, now)
        return Start(max(steps, now), 0)

    def end(self, position: int | None) -> None:
        self._position = position

    def state_dict(self) -> dict[str, Any]:
        session = self._session
        session.recorder.drain(wait=True)
        state = {
            "run": self._loop.bus.id,
            "step": self._loop.step,
            "first_epoch": self._first_epoch,
        }
        if session.plugin_states:
            state["plugins"] = session.plugin_states.collect()
        return state

    def keep_states(self) -> None:
        """Keep the plugins' states in the run, for a resume whose checkpoint lacks them."""
        if self._session.plugin_states and self._loop.is_writer:
            with self._loop.guarding("keep_states"):
                self._session.plugin_states.keep_in_run(self._session.folder, self._loop.step)

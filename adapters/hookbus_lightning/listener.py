"""Hears what is sent to a trainer's loggers, and passes each call on once."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import hookbus
from hookbus.adapterkit import Reporter, guarded, guarded_around, split_phase
from hookbus.media import Media
from hookbus.patching import patch
from hookbus_lightning import calls, private

_CANONICAL = ("epoch", "optim/", "grad/norm")


class _Deafness(threading.local):
    """Shared by all listeners, since several trainers may have one logger."""

    depth = 0


_deafness = _Deafness()


@contextmanager
def deaf() -> Iterator[None]:
    """Hear nothing in this block, which only passes on what is logged already."""
    _deafness.depth += 1
    try:
        yield
    finally:
        _deafness.depth -= 1


class Listener:
    """Logs to a trainer's loop, or straight to the bus while there is no trainer."""

    def __init__(self, target: hookbus.Adapter | hookbus.Bus) -> None:
        self._target = target
        self._taps = ExitStack()
        self._heard: defaultdict[Any, Counter[int]] = defaultdict(Counter)
        self._heard_at: Any = None
        self._own_axis: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Listener, (None,), {"_target": self._target}

    @property
    def _reporter(self) -> Reporter:
        target = self._target
        return Reporter(target if isinstance(target, hookbus.Bus) else target.bus, "HookbusLogger")

    def fault(self, where: str, error: Exception) -> None:
        self._reporter.fault(where, error)

    def notice(self, message: str) -> None:
        self._reporter.notice(message)

    def tap(self, owner: object, methods: Mapping[str, Any]) -> None:
        """Hear these methods of another library's logger or writer, until `untap`."""
        for name in methods:
            if hasattr(type(owner), name):
                patch(self._taps, owner, name, _Tap(self, owner, name).call)

    def untap(self) -> None:
        self._taps.close()

    @guarded
    def hear(self, owner: object, method: str, args: Any, kwargs: Mapping[str, Any]) -> None:
        if _deafness.depth:
            return
        read = calls.LOGGER.get(method) or calls.EXPERIMENT.get(method)
        if read is None:
            self.notice(f"{method} has no counterpart in hookbus, so what it is given is left out.")
            return
        try:
            call = read(*args, **kwargs)
        except (TypeError, ValueError) as error:
            name = next(iter((*args, *kwargs.values())), None)
            self.notice(f"{method}({name if isinstance(name, str) else ''}) is left out: {error}")
            return
        if call.params:
            self._reporter.bus.log_params(call.params)
        if call.values and self._is_first(owner, call.values):
            self._log(call)

    def _is_first(self, owner: object, values: Mapping[str, Any]) -> bool:
        """Say whether no other logger has had this call, as in `for logger in trainer.loggers`."""
        trainer = getattr(self._target, "trainer", None)
        if trainer is None or len(trainer.loggers) < 2:
            return True
        if (now := (trainer.global_step, trainer.state.stage)) != self._heard_at:
            self._heard_at = now
            self._heard.clear()
        counts = self._heard[tuple(values)]
        most = max(counts.values(), default=0)
        counts[id(owner)] += 1
        return counts[id(owner)] > most

    def _log(self, call: calls.Call) -> None:
        loop = self._target
        if isinstance(loop, hookbus.Bus):
            self._reporter.log(call.values, _whole(call.step))
            return
        running = loop.trainer.state.status == "running"
        step, in_phase, as_given = self._step(loop, call, running), {}, {}
        for key, value in call.values.items():
            name = str(key)
            if isinstance(value, Media) or (
                not split_phase(name)[0]
                and not name.startswith(_CANONICAL)
                and ("/" in name or not running)
            ):
                as_given[name] = value
            else:
                in_phase[name] = value
        loop.events.log(in_phase, "val" if loop.trainer.sanity_checking else loop.phase, step=step)
        loop.events.log(as_given, step=step)

    def _step(self, loop: hookbus.Adapter, call: calls.Call, running: bool) -> int | None:
        """Return None, for the run's step, if the call's step is one of Lightning's counters."""
        step, trainer = _whole(call.step), loop.trainer
        counters = {None, trainer.global_step}
        if running:
            stepped = private.batches_that_stepped(trainer)
            counters |= {trainer.global_step - 1, stepped, trainer.current_epoch}
        if step in counters and self._own_axis.isdisjoint(call.values):
            return None
        self._own_axis.update(call.values)
        return step


def _whole(step: Any) -> int | None:
    return None if step is None or step < 0 else int(step)


class _Tap:
    def __init__(self, listener: Listener, owner: object, method: str) -> None:
        self._listener, self._owner, self._method = listener, owner, method

    def fault(self, where: str, error: Exception) -> None:
        self._listener.fault(self._method, error)

    @guarded_around
    def call(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._listener.hear(self._owner, self._method, args, kwargs)
        with deaf():  # A logger's methods call each other, and its writer's.
            return original(*args, **kwargs)

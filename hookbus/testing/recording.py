"""A sink and a plugin that remember what they were given."""

from collections.abc import Callable, Sequence
from typing import Any

from hookbus._discovery.registration import hook_names
from hookbus.hookspecs import LifecycleHooks, hookimpl
from hookbus.loop import Loop
from hookbus.records import Header, Params, Record, RunStatus, Scalars


class RecordingSink:
    """Read it after `bus.flush()` or `bus.close()`."""

    def __init__(self) -> None:
        self.run: Header | None = None
        self.records: list[Record] = []
        self.status: RunStatus | None = None

    @hookimpl
    def sink_open(self, run: Header) -> None:
        self.run = run

    @hookimpl
    def sink_write(self, records: Sequence[Record]) -> None:
        self.records += records

    @hookimpl
    def sink_close(self, status: RunStatus) -> None:
        self.status = status

    @property
    def scalars(self) -> dict[str, list[tuple[int, float]]]:
        """The steps and values of each name."""
        found: dict[str, list[tuple[int, float]]] = {}
        for record in self.records:
            for name, value in record.values.items() if isinstance(record, Scalars) else ():
                found.setdefault(name, []).append((record.step, value))
        return found

    @property
    def params(self) -> dict[str, Any]:
        return {k: v for r in self.records if isinstance(r, Params) for k, v in r.values.items()}


class RecordingPlugin:
    """`calls` has the hook, phase and step of each lifecycle event."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, str, int]] = []

    def unclosed(self) -> list[str]:
        """The scopes that were started and not ended, or were ended out of turn."""
        stack: list[str] = []
        for hook, _, _ in self.calls:
            scope, _, edge = hook.rpartition("_")
            if edge == "end" and stack[-1:] == [scope]:
                stack.pop()
            elif edge in ("start", "end") and scope != "step":
                stack.append(scope if edge == "start" else hook)
        return stack


def _recorder(hook: str) -> Callable[[RecordingPlugin, Loop], None]:
    def record(self: RecordingPlugin, loop: Loop) -> None:
        self.calls.append((hook, loop.phase, loop.step))

    return hookimpl(record)


for _hook in hook_names(LifecycleHooks):
    setattr(RecordingPlugin, _hook, _recorder(_hook))

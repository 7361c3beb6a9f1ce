"""Applies a sink's `include`, `exclude`, `rename` and `every` to the records on their way to it."""

import fnmatch
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from hookbus import records
from hookbus._journal.cursors import Selection, Window
from hookbus._text.messages import valid_text
from hookbus.errors import expect, expect_count
from hookbus.records import Record, Scalars

OPTIONS = Selection.__struct_fields__
_EVALUATIONS = ("val/", "test/")
_FILES = (records.Artifact, records.Model)


def checked_selection(
    include: Any = None, exclude: Any = (), rename: Any = None, every: Any = 1
) -> Selection:
    expect_count("every", every)
    valid = rename is None or (
        isinstance(rename, Mapping)
        and all(isinstance(name, str) and name for name in (*rename, *rename.values()))
        and len(set(rename.values())) == len(rename)
    )
    expect("rename", rename, valid, "a dict from names to new names that all differ")
    names = {valid_text(old): valid_text(new) for old, new in (rename or {}).items()}
    included = None if include is None else _globs("include", include)
    return Selection(included, _globs("exclude", exclude), names, every)


def _globs(option: str, given: Any) -> list[str]:
    globs = [given] if isinstance(given, str) else given
    valid = isinstance(globs, Sequence) and all(isinstance(glob, str) for glob in globs)
    expect(option, given, valid, 'a glob or a list of globs, such as ["val/*"]')
    return list(map(valid_text, globs))


class Selector:
    """Turns a batch into what the sink gets. The same input and windows give the same output."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._takes_all = selection == Selection()
        self._name = functools.lru_cache(maxsize=2**16)(self._new_name)

    def apply(self, batch: list[Record], windows: dict[str, Window]) -> list[list[Record]]:
        """Return the batches to write, each of one kind, and move `windows` on."""
        if self._takes_all:
            return [batch]
        first = batch[0]
        if isinstance(first, Scalars):
            return self._scalars([r for r in batch if isinstance(r, Scalars)], windows)
        if isinstance(first, records.Status):
            return [*self.flush(windows), batch]
        kept = [renamed for record in batch if (renamed := self._other(record)) is not None]
        return [kept] if kept else []

    def flush(self, windows: dict[str, Window]) -> list[list[Record]]:
        """Return the means of the windows that are still open, and close them."""
        closed = self._lines(list(windows.items()))
        windows.clear()
        return [closed] if closed else []

    def _new_name(self, name: str, is_file: bool = False) -> str | None:
        selection = self._selection
        if not (is_file or selection.include is None or _matches(name, selection.include)):
            return None
        if _matches(name, selection.exclude):
            return None
        if name in selection.rename:
            return selection.rename[name]
        while name in selection.rename.values():  # Two metrics never merge.
            name += "_original"
        return name

    def _other(self, record: Any) -> Record | None:
        if not hasattr(record, "name"):
            kept: Record = record
            return kept
        name = self._name(record.name, isinstance(record, _FILES))
        return None if name is None else msgspec.structs.replace(record, name=name)

    def _scalars(self, batch: list[Scalars], windows: dict[str, Window]) -> list[list[Record]]:
        every, ready = self._selection.every, []
        for record in batch:
            period = (record.step - 1) // every
            if record.update:  # A name that has fallen silent does not wait for the run's end.
                over = [n for n, window in windows.items() if (window.step - 1) // every != period]
                ready += [(name, windows.pop(name)) for name in over]
            for index, (name, value) in enumerate(record.values.items()):
                if self._name(name) is None:
                    continue
                # A line is longer than it has names, so this id is no other record's.
                point = Window(
                    repr(value), 1, record.step, record.time, record.id + index, record.update
                )
                if (earlier := windows.pop(name, None)) is not None:
                    if _continues(earlier, point, every):
                        total = value if name == "epoch" else float(earlier.total) + value
                        point.total = repr(total)
                        point.count = 1 if name == "epoch" else earlier.count + 1
                    else:
                        ready.append((name, earlier))
                if record.step % every == 0 or name.startswith(_EVALUATIONS):
                    ready.append((name, point))
                else:
                    windows[name] = point
        lines = self._lines(ready)
        return [lines] if lines else []

    def _lines(self, ready: list[tuple[str, Window]]) -> list[Record]:
        """Join the means that end at one logging call into one record."""
        groups: defaultdict[tuple[int, float, bool], list[dict[str, Window]]] = defaultdict(list)
        for name, window in ready:
            lines = groups[window.step, window.time, window.update]
            if not lines or name in lines[-1]:
                lines.append({})
            lines[-1][name] = window
        joined = [
            Scalars(
                {str(self._name(name)): float(w.total) / w.count for name, w in line.items()},
                update,
                step=step,
                time=time,
                id=min(window.id for window in line.values()),
            )
            for (step, time, update), lines in groups.items()
            for line in lines
        ]
        return sorted(joined, key=lambda record: record.id)


def _continues(earlier: Window, point: Window, every: int) -> bool:
    """Say whether both are per-step values of one window, and not results that came close."""
    in_one = (earlier.step - 1) // every == (point.step - 1) // every
    return in_one and (
        point.step > earlier.step if point.update else point.step == earlier.step + 1
    )


def _matches(name: str, globs: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs)

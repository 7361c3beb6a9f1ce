"""Tells apart the data that one evaluator is run on, so that two sets never share a name."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def same_data(first: Any, second: Any) -> bool:
    return first is not None and getattr(first, "dataset", first) is getattr(
        second, "dataset", second
    )


class LoaderNames:
    """The first set of data has no name, and later ones are numbered from 1.

    Data that is built anew for each evaluation takes over the name of what it replaces.
    """

    def __init__(self) -> None:
        self._seats: list[Callable[[int], Any]] = []

    def name(self, loader: Any, step: int) -> str | None:
        data = getattr(loader, "dataset", loader)
        holders = [seat(step) for seat in self._seats]
        index = next((i for i, holder in enumerate(holders) if holder is data), None)
        if index is None:
            index = next((i for i, holder in enumerate(holders) if holder is None), len(holders))
        self._seats[index : index + 1] = [_seat(data, step)]
        return str(index) if index else None


def _seat(data: Any, taken_at: int) -> Callable[[int], Any]:
    with suppress(TypeError):
        reference = weakref.ref(data)
        return lambda step: reference()
    # A list cannot be watched for its end, so it keeps its seat for one step.
    return lambda step: data if step == taken_at else None

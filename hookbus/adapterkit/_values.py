"""Sorts what a framework reports into single numbers and media, and names what is neither."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hookbus.media import Image, Media, Table, Text
from hookbus.torchkit._tensors import HostCopy, as_number, is_tensor

MOST_ELEMENTS = 1000
"""In one vector or matrix."""
_MOST_LEVELS = 8


class Sorter:
    """Joins nested names with slashes. A vector's elements are named by class, or by index."""

    def __init__(
        self, classes: Callable[[], Sequence[str]], refuse: Callable[[str], None], media: bool
    ) -> None:
        self._classes, self._refuse, self._takes_media = classes, refuse, media

    def sort(self, values: Mapping[Any, Any]) -> dict[str, Any]:
        """Return numbers, which may be on a GPU, and `Media`, by name."""
        found: dict[str, Any] = {}
        for name, value in values.items():
            if type(value) is float and type(name) is str and name not in found:
                found[name] = value
            else:
                self._add(found, str(name), value, 0)
        return found

    def _add(self, found: dict[str, Any], name: str, value: Any, depth: int) -> None:
        if (kept := as_number(value)) is None:
            if value is None:
                return
            if depth < _MOST_LEVELS and (parts := self._parts(value)) is not None:
                for key, part in parts:
                    self._add(found, f"{name}/{key}", part, depth + 1)
                return
            if not self._takes_media or (kept := _as_media(value)) is None:
                self._refuse(
                    f"{name!r} is left out, because it is {describe(value)}. A metric is a "
                    f"number, a dict of numbers, or a vector of up to {MOST_ELEMENTS:,}."
                )
                return
        while name in found:
            name += "_"
        found[name] = kept

    def _parts(self, value: Any) -> list[tuple[Any, Any]] | None:
        if isinstance(value, Mapping) or (hasattr(value, "items") and _shape(value)[1:] == ()):
            return list(value.items()) if len(value) <= MOST_ELEMENTS else None
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return list(value._asdict().items())
        if isinstance(value, str | bytes) or not (
            isinstance(value, Sequence) or len(_shape(value)) == 1
        ):
            return None
        if len(value) > MOST_ELEMENTS or any(isinstance(part, str) for part in value):
            return None
        classes = self._classes()
        named = len(classes) == len(set(classes)) == len(value)
        return list(zip(classes if named else range(len(value)), value, strict=True))


def describe(value: Any) -> str:
    """Name a value's type, and what makes it unfit, in the same words at every step."""
    shape, kind = _shape(value), f"a {type(value).__name__}"
    if len(shape) > 1:
        return f"{kind} of {len(shape)} dimensions"
    length = shape[0] if shape else len(value) if isinstance(value, list | tuple | dict) else 0
    return f"{kind} of over {MOST_ELEMENTS:,} values" if length > MOST_ELEMENTS else kind


def _shape(value: Any) -> tuple[int, ...]:
    return () if getattr(value, "is_nested", False) else tuple(getattr(value, "shape", ()))


def _as_media(value: Any) -> Media | None:
    if isinstance(value, Media):
        return value
    if isinstance(value, str):
        return Text(value)
    if isinstance(value, list | tuple) and all(isinstance(line, str) for line in value):
        return Text("\n".join(value))
    if hasattr(value, "itertuples"):
        return Table(value)
    picture = getattr(sys.modules.get("PIL.Image"), "Image", ())
    if hasattr(value, "savefig") or hasattr(value, "to_plotly_json") or isinstance(value, picture):
        return Image(value)
    shape = _shape(value)
    if len(shape) == 2 and 0 < math.prod(shape) <= MOST_ELEMENTS**2 and shape[1] <= MOST_ELEMENTS:
        rows = HostCopy(value).result() if is_tensor(value) else value
        return Table(rows.tolist(), columns=[str(index) for index in range(shape[1])])
    return None

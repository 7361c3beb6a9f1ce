"""Checks what the user logs, and turns it into records."""

import operator
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hookbus import records
from hookbus._journal.lines import Writer
from hookbus._text.masking import mask, secrets_in
from hookbus._text.messages import valid_text
from hookbus._text.params import masked
from hookbus.errors import SetupError, expect
from hookbus.media import Media, Text
from hookbus.torchkit._tensors import HostCopy, Pending, as_number


class Entry:
    """The values of one logging call. Nothing is kept unless all of them are valid."""

    __slots__ = ("_media", "_remote", "_scalars", "waits")

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._scalars: dict[str, float] = {}
        self._remote: dict[str, HostCopy] = {}
        self._media: dict[str, Media] = {}
        self.waits: list[Pending] = []
        if not hasattr(values, "items"):
            raise TypeError(f"log takes a dict of names and values, not a {type(values).__name__}.")
        for name, value in values.items():
            if type(value) is float and type(name) is str and name.isascii():
                self._scalars[name] = value
            else:
                self._add(name, value)

    def _add(self, name: object, value: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A logged name must be a str, but got {name!r}.")
        name = valid_text(str.__str__(name))
        if isinstance(value, str):
            value = Text(value)
        if isinstance(value, Media):
            self._media[name] = value
            self.waits += value.waits
        elif (number := as_number(value)) is None:
            shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
            raise TypeError(
                f"{name!r} is a {type(value).__name__}{shape}. log accepts one real number, a "
                "str, or a hookbus Image, Audio, Text, Histogram or Table."
            )
        elif type(number) is float:
            self._scalars[name] = number
        else:
            self._remote[name] = HostCopy(number)
            self.waits.append(self._remote[name])

    def records(self, step: int, time: float, writer: Writer | None) -> Iterator[records.Record]:
        if writer is None:
            return
        for name, copy in self._remote.items():
            self._scalars[name] = float(copy.result())
        if self._scalars:
            yield records.Scalars(self._scalars, step=step, time=time)
        for name, media in self._media.items():
            yield media.record(name, step, time, writer)


def checked_step(step: Any) -> int:
    valid = hasattr(step, "__index__") and 0 <= operator.index(step) < 2**63
    expect("step", step, valid, "a whole number from 0")
    return operator.index(step)


def checked_tags(tags: Sequence[str] | Mapping[str, Any]) -> dict[str, str]:
    if isinstance(tags, Mapping):
        return {name: str(value) for name, value in masked(tags).items()}
    known = secrets_in()
    return {mask(tag, known): "" for tag in checked_labels("tags", tags)}


def checked_labels(option: str, labels: Any) -> tuple[str, ...]:
    listed = isinstance(labels, Sequence | set) and not isinstance(labels, str)
    valid = listed and all(isinstance(label, str) and label for label in labels)
    expect(option, labels, valid, "a list of non-empty strings")
    return tuple(map(valid_text, labels))


def copy_into_run(source: Path, target: Path, run: Path) -> None:
    """Make a real copy, since `torch.save` overwrites in place, which a hard link would show."""
    if source in (run, run.parent):
        raise SetupError(f"{source} holds this run, so it cannot be an artifact of it.")
    if source.is_dir():
        runs = run.parent.resolve()
        shutil.copytree(
            source,
            target,
            copy_function=shutil.copyfile,
            ignore=lambda parent, names: [
                name
                for name in names
                if not (path := Path(parent, name)).exists()
                # The runs themselves, and a link back up the tree, would never end.
                or path.resolve() == runs
                or Path(parent).resolve().is_relative_to(path.resolve())
            ],
        )
    else:
        shutil.copyfile(source, target)

import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from hookbus import records
from hookbus._journal.lines import Writer
from hookbus._text.messages import valid_text
from hookbus.media.base import Media
from hookbus.media.image import Image
from hookbus.torchkit._tensors import HostCopy, is_remote

MOST_ROWS = 200_000
_ACCEPTED = "a DataFrame, a dict of columns, a list of dicts, or rows with columns=[...]"


class Table(Media):
    """Rows of numbers, text and `Image`s. Any other cell is kept as its text."""

    def __init__(self, data: Any, columns: Sequence[str] | None = None) -> None:
        names, rows = _columns_and_rows(data, columns)
        self._columns = tuple(valid_text(str(name)) for name in names)
        if not self._columns or len(set(self._columns)) < len(self._columns):
            raise ValueError(f"Table got the columns {self._columns}. It needs distinct names.")
        self._rows = [self._row(index, row) for index, row in enumerate(rows)]
        cells = [cell for row in self._rows for cell in row]
        self.waits = [
            *(wait for cell in cells if isinstance(cell, Image) for wait in cell.waits),
            *(cell for cell in cells if isinstance(cell, HostCopy)),
        ]

    def _row(self, index: int, row: Any) -> list[Any]:
        if isinstance(row, str) or not hasattr(row, "__len__") or len(row) != len(self._columns):
            raise ValueError(
                f"Table row {index} is {row!r:.80}, but the columns are {self._columns}."
            )
        return [_kept(cell) for cell in row]

    def record(self, name: str, step: int, time: float, writer: Writer) -> records.Table:
        rows = tuple(tuple(_stored(cell, writer) for cell in row) for row in self._rows)
        return records.Table(name, self._columns, rows, step=step, time=time)


def _columns_and_rows(data: Any, columns: Sequence[str] | None) -> tuple[Iterable[Any], list[Any]]:
    names: Any = columns
    if hasattr(data, "itertuples"):
        frame = data if columns is None else data[list(columns)]
        names, data = frame.columns, frame.itertuples(index=False, name=None)
    elif isinstance(data, Mapping):
        names = columns or list(data)
        lengths = {name: len(data[name]) for name in names if hasattr(data[name], "__len__")}
        if len(lengths) < len(names) or len(set(lengths.values())) > 1:
            raise ValueError(f"Table needs columns of one length, but got the lengths {lengths}.")
        data = zip(*(data[name] for name in names), strict=True)
    elif isinstance(data, str) or not isinstance(data, Iterable):
        raise TypeError(f"Table got a {type(data).__name__}. It accepts {_ACCEPTED}.")
    rows = list(islice(data, MOST_ROWS + 1))
    if len(rows) > MOST_ROWS:
        raise ValueError(f"Table got over {MOST_ROWS:,} rows. Log a file as an artifact instead.")
    if rows and all(isinstance(row, Mapping) for row in rows):
        names = columns or list(dict.fromkeys(name for row in rows for name in row))
        rows = [[row.get(name) for name in names] for row in rows]
    if names is None:
        raise TypeError(f"Table got rows without columns. It accepts {_ACCEPTED}.")
    return names, rows


def _kept(cell: Any) -> Any:
    if isinstance(cell, Image) and not cell.interactive:
        return cell
    if isinstance(cell, Media):
        raise TypeError(
            f"Table got a cell of type {type(cell).__name__}. Cells hold numbers, text and "
            "still Images."
        )
    return HostCopy(cell) if is_remote(cell) else _plain(cell)


def _plain(cell: Any) -> records.Cell:
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if cell is None or isinstance(cell, bool):
        return cell
    if isinstance(cell, numbers.Integral) and abs(int(cell)) < 2**63:
        return int(cell)
    if isinstance(cell, float) and math.isfinite(cell):
        return cell
    return valid_text(os.fsdecode(cell) if isinstance(cell, os.PathLike) else str(cell))


def _stored(cell: Any, writer: Writer) -> records.Cell:
    if isinstance(cell, Image):
        return records.ImageCell(cell.save(writer), cell.caption)
    return _plain(cell.result() if isinstance(cell, HostCopy) else cell)

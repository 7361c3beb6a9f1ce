"""Hands each record to the method for its kind."""

from collections.abc import Sequence
from typing import Any

from hookbus import records
from hookbus.errors import Rejected


class RecordWriter:
    """Is a base whose `write` calls one method for each kind of record, such as `image`.

    A kind whose method is not overridden is rejected, and so reported and kept in the journal.
    """

    def write(self, batch: Sequence[records.Record]) -> None:
        """Take the argument of `sink_write`."""
        method: Any = getattr(self, batch[0].kind, self._reject)
        if isinstance(batch[0], records.Scalars | records.Histogram):
            method(batch)
        else:
            for record in batch:
                method(record)

    def scalars(self, batch: Sequence[records.Scalars]) -> None:
        self._reject(batch[0])

    def histogram(self, batch: Sequence[records.Histogram]) -> None:
        self._reject(batch[0])

    def status(self, record: records.Status) -> None:
        """Do nothing, since `sink_close` is given the final status."""

    def _reject(self, record: records.Record) -> None:
        raise Rejected(f"{type(self).__name__} has no place for a record of the kind {record.kind}")

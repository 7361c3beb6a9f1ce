import json
import os
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import hookbus
from hookbus import records, sinkkit

TABLE = "CREATE TABLE IF NOT EXISTS rows (run, id, kind, step, name, value, UNIQUE (run, id, name))"


class SqliteSink(sinkkit.RecordWriter):
    """Keeps numbers, params and text in one table, and files in a folder beside it."""

    def __init__(self, path: str = "metrics.db") -> None:
        self.path = path

    @hookbus.hookimpl
    def sink_locate(self) -> hookbus.Destination:
        return hookbus.Destination({"path": os.path.abspath(self.path)})

    @hookbus.hookimpl
    def sink_open(self, run: records.Header) -> None:
        self.run = run.run_id

    @hookbus.hookimpl
    def sink_write(self, records: Sequence[records.Record]) -> None:
        self.rows: list[tuple[object, ...]] = []
        self.write(records)
        with closing(sqlite3.connect(self.path)) as db, db:
            db.execute(TABLE)
            # A record's id is the same when it comes again, so a retry adds nothing.
            db.executemany("INSERT OR IGNORE INTO rows VALUES (?, ?, ?, ?, ?, ?)", self.rows)

    def add(self, record: records.Record, name: str, value: object) -> None:
        self.rows.append((self.run, record.id, record.kind, record.step, name, json.dumps(value)))

    def scalars(self, batch: Sequence[records.Scalars]) -> None:
        for record in batch:
            self.params(record)

    def params(self, record: records.Params | records.Tags | records.Scalars) -> None:
        for name, value in record.values.items():
            self.add(record, name, value)

    def status(self, record: records.Status) -> None:
        self.add(record, "status", record.status)

    def text(self, record: records.Text) -> None:
        self.add(record, record.name, record.text)

    def histogram(self, batch: Sequence[records.Histogram]) -> None:
        for record in batch:
            self.add(record, record.name, [record.edges, record.counts])

    def image(self, record: records.Image) -> None:
        folder = sinkkit.store_files(record, Path(f"{self.path}-files", self.run))
        self.add(record, record.name, str(folder))

    tags = params
    audio = figure = table = artifact = model = image

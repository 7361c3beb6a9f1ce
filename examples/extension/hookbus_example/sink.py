import sqlite3
from collections.abc import Sequence
from contextlib import closing

import hookbus
from hookbus.records import Record, Scalars

TABLE = "CREATE TABLE IF NOT EXISTS points (time, step, name, value, UNIQUE (time, step, name))"


class SqliteSink:
    def __init__(self, path: str = "metrics.db") -> None:
        self.path = path

    @hookbus.hookimpl
    def sink_write(self, records: Sequence[Record]) -> None:
        scalars = [record for record in records if isinstance(record, Scalars)]
        rows = [(r.time, r.step, *item) for r in scalars for item in r.values.items()]
        with closing(sqlite3.connect(self.path)) as db, db:
            db.execute(TABLE)
            db.executemany("INSERT OR IGNORE INTO points VALUES (?, ?, ?, ?)", rows)

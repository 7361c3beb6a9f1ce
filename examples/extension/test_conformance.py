import sqlite3
from contextlib import closing

from hookbus_example.coach import Coach

import hookbus
from hookbus.testing import AdapterSuite, Rig, SinkSuite, Stored


class TestSqliteSink(SinkSuite):
    def make_sink(self, folder):
        return hookbus.sink("sqlite", path=folder / "metrics.db")

    def read_back(self, folder):
        scalars = {}
        with closing(sqlite3.connect(folder / "metrics.db")) as db:
            for name, step, value in db.execute("SELECT name, step, value FROM points"):
                if value is not None:  # SQLite stores NaN as NULL.
                    scalars.setdefault(name, []).append((step, value))
        return Stored(scalars)


class TestCoachAdapter(AdapterSuite):
    def rig(self, task, folder):
        optimizer = task.make_optimizer(task.model.parameters())
        coach = Coach(task.model, optimizer, task.loss, task.accumulate)
        data = task.train_loader
        return Rig(coach, lambda: coach.fit(data, task.epochs, task.val_loader), fit_args=[data])

import json
import sqlite3
from contextlib import closing

from hookbus_example.average import WeightAverage
from hookbus_example.coach import Coach
from hookbus_example.plugin import BestLoss

import hookbus
from hookbus.testing import AdapterSuite, PluginSuite, Rig, SinkSuite, Stored


class TestSqliteSink(SinkSuite):
    def make_sink(self, folder):
        return hookbus.sink("sqlite", path=folder / "metrics.db")

    def read_back(self, folder):
        scalars, params, media, status = {}, {}, [], None
        with closing(sqlite3.connect(folder / "metrics.db")) as db:
            for kind, step, name, text in db.execute("SELECT kind, step, name, value FROM rows"):
                value = json.loads(text)
                if kind == "scalars":
                    scalars.setdefault(name, []).append((step, value))
                elif kind == "params":
                    params[name] = value
                elif kind == "status":
                    status = value
                else:
                    media.append(name)
        return Stored(scalars, params, status, media)


class TestCoachAdapter(AdapterSuite):
    def rig(self, task, folder):
        optimizer = task.make_optimizer(task.model.parameters())
        coach = Coach(task.model, optimizer, task.loss, task.accumulate)
        data = task.train_loader
        return Rig(coach, lambda: coach.fit(data, task.epochs, task.val_loader), fit_args=[data])


class TestBestLoss(PluginSuite):
    def make_plugin(self):
        return BestLoss()

    def check(self, run):
        assert run.scalars["train/best_loss"].values[-1] == min(run.scalars["train/loss"].values)


class TestWeightAverage(PluginSuite):
    def make_plugin(self):
        return WeightAverage(decay=1.0)

    def check(self, run):
        # The average stays at the first step's weights, and only batch norm's statistics move.
        first, second = run.scalars["val/loss"].values
        assert abs(second - first) < 0.1 < first - min(run.scalars["train/loss"].values)

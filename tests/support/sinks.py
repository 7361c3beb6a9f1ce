"""Sinks with planted faults, importable by a courier's process."""

import json
import os
import time
from pathlib import Path

import hookbus


class FileSink:
    """Appends each point to a file, and uses its saved state to undo an unfinished write."""

    def __init__(self, path, password=None, pause=0.0):
        self.path, self.password, self.pause = Path(path), password, pause

    @hookbus.hookimpl
    def sink_open(self, state):
        self.state = state

    @hookbus.hookimpl
    def sink_write(self, records):
        time.sleep(self.pause)
        if self.path.with_suffix(".down").exists():
            raise ConnectionError(f"cannot log in with {self.password}")
        points = [[r.step, r.values] for r in records if r.kind == "scalars"]
        with self.path.open("a") as file:
            file.truncate(self.state.get("size", 0))
            file.writelines(json.dumps(point) + "\n" for point in points)
        self.state["size"] = self.path.stat().st_size

    @hookbus.hookimpl
    def sink_close(self, status):
        self.path.with_suffix(".status").write_text(f"{status} {os.nice(0)}")


class TrainerOnlySink(FileSink):
    """Can be built only in the process that it is told of."""

    def __init__(self, path, pid, password):
        if os.getpid() != pid:
            raise RuntimeError(f"no licence for {password}")
        super().__init__(path)


def file_sink(path="points.jsonl", **options):
    return hookbus.sink("support.sinks:FileSink", path=str(Path(path).resolve()), **options)


def delivered_steps(path="points.jsonl"):
    return [json.loads(line)[0] for line in Path(path).read_text().splitlines()]

"""Rebuild the truth, run the finders, or print the tables from what is cached."""

import argparse
import os

import torch

from . import finders, report, truth
from .tasks import FRESH, SET_ASIDE, TASKS, TUNING

GROUPS = {"tuning": TUNING, "set-aside": SET_ASIDE, "fresh": FRESH}
SEEDS = range(100, 105)
"""None of the truth's seeds, so that no finder sees a model that it is scored on."""


def main() -> None:
    """Run the command that the arguments name."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lr", description=__doc__)
    parser.add_argument("command", choices=["truth", "find", "table"])
    parser.add_argument("--tasks", nargs="+", choices=[*GROUPS, *TASKS], default=[*GROUPS])
    parser.add_argument("--finders", nargs="+", choices=finders.FINDERS, default=finders.FINDERS)
    arguments = parser.parse_args()
    groups = {name: GROUPS.get(name) or (TASKS[name],) for name in arguments.tasks}

    if arguments.command == "table":
        for name, tasks in groups.items():
            print(f"### {name}", report.by_rule(tasks), report.by_task(tasks), "", sep="\n\n")
        return

    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Dead networks are otherwise many times slower.
    for task in (task for tasks in groups.values() for task in tasks):
        print(task.name, flush=True)
        if arguments.command == "truth":
            truth.store(task.name, truth.measure(task))
            continue
        for finder in arguments.finders:
            runs = [finders.run(finder, task, seed) for seed in SEEDS]
            for rule in runs[0]:
                report.store(rule, task.name, [run[rule] for run in runs])


if __name__ == "__main__":
    main()

"""The cache of suggestions, and the tables that score them against the truth."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

from . import truth
from .tasks import Task

FILE = Path(__file__).with_name("suggestions.json")

Rates = dict[str, dict[str, list[float | None]]]
"""Suggestions by rule, task and seed."""


def load() -> Rates:
    """The cached suggestions."""
    return json.loads(FILE.read_text()) if FILE.exists() else {}


def store(rule: str, task: str, rates: list[float | None]) -> None:
    """Replace one rule's suggestions for one task in the cache."""
    found = load()
    found.setdefault(rule, {})[task] = rates
    blocks = []
    for name, tasks in sorted(found.items()):
        rows = (f"  {json.dumps(key)}: {json.dumps(row)}" for key, row in sorted(tasks.items()))
        blocks.append(f"{json.dumps(name)}: {{\n" + ",\n".join(rows) + "\n}")
    FILE.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


def _markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _scores(tasks: Sequence[Task]) -> dict[str, dict[str, list[float]]]:
    """Loss ratios of each rule that has run on all these tasks, best rule first."""
    grids = truth.load()
    scores = {
        rule: {
            task.name: [truth.ratio(grids[task.name], rate) for rate in found[task.name]]
            for task in tasks
        }
        for rule, found in load().items()
        if all(task.name in found for task in tasks)
    }
    return dict(sorted(scores.items(), key=lambda item: _excess(item[1].values())))


def _excess(rows: Iterable[list[float]]) -> float:
    return geometric_mean(map(geometric_mean, rows)) - 1


def by_rule(tasks: Sequence[Task]) -> str:
    """A table with one row for each rule."""
    found = load()
    rows = []
    for rule, scores in _scores(tasks).items():
        ratios = [ratio for row in scores.values() for ratio in row]
        over = f"{sum(ratio > 2 for ratio in ratios)} of {len(ratios)}"
        refusals = sum(found[rule][task.name].count(None) for task in tasks)
        rows.append((rule, f"{_excess(scores.values()):.1%}", over, f"{max(ratios):.2f}", refusals))
    return _markdown(("Rule", "Excess loss", "Over twice the best", "Worst", "Refusals"), rows)


def by_task(tasks: Sequence[Task], rules: int = 4) -> str:
    """A table with one row for each task, and the excess loss of the leading rules."""
    grids = truth.load()
    leaders = dict(list(_scores(tasks).items())[:rules])
    rows = (
        (
            task.name,
            "AdamW" if task.adamw else "SGD",
            task.steps,
            f"{truth.best_rate(grids[task.name]):.2g}",
            *(f"{_excess([scores[task.name]]):.0%}" for scores in leaders.values()),
        )
        for task in tasks
    )
    return _markdown(("Task", "Optimizer", "Steps", "Best rate", *leaders), rows)

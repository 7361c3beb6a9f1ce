"""Alternates contenders, and words the results."""

import contextlib
import logging
import math
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TextIO


def alternate(
    contenders: Mapping[str, Callable[[], float]],
    rounds: int,
    settle: Callable[[], object] = lambda: None,
) -> dict[str, list[float]]:
    """Each round starts one contender later, since the machine's noise comes in spells.

    `settle` finishes one contender's background work, which would hold the GIL against the next.
    """
    names, found = list(contenders), {name: [] for name in contenders}
    for start in range(rounds):
        for name in names[start % len(names) :] + names[: start % len(names)]:
            found[name].append(contenders[name]())
            settle()
    return found


def seconds(call: Callable[[], object], repeats: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - started) / repeats


def ms(values: Sequence[float]) -> str:
    return (
        f"{statistics.median(values) * 1000:,.3f} ms"
        if abs(statistics.median(values)) < 0.1
        else f"{statistics.median(values):.2f} s"
    )


def ratio(theirs: Sequence[float], ours: Sequence[float]) -> str:
    """The ratio of the medians, then the lowest and highest ratio of any one round.

    An added time that came out negative was smaller than the noise, and gives no ratio.
    """

    def divide(a: float, b: float) -> str:
        if min(a, b) <= 0:
            return "noise"
        return f"{a / b:,.{0 if a / b >= 20 else 1 if a / b >= 0.1 else 2}f}"

    pairs = sorted(
        zip(theirs, ours, strict=True), key=lambda p: p[0] / p[1] if p[1] > 0 else math.inf
    )
    middle = divide(statistics.median(theirs), statistics.median(ours))
    return f"{middle} ({divide(*pairs[0])} to {divide(*pairs[-1])})"


def header(*titles: str) -> Iterator[Sequence[str]]:
    yield titles
    yield ["---"] * len(titles)


@contextlib.contextmanager
def quiet_scratch_folder() -> Iterator[TextIO]:
    """Yields the real standard output, while the frameworks' chatter goes nowhere."""
    out = sys.stdout
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        contextlib.chdir(folder),
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stdout(nowhere),
    ):
        os.environ["WANDB_DATA_DIR"] = os.environ["WANDB_CACHE_DIR"] = folder
        yield out

"""The default way to choose a rate: a quick sweep, then a race of miniature training runs."""

import math
from collections.abc import Generator

import numpy as np

from .trials import INITIAL, Curve, Method, Setting, Update, Verdict


def search(setting: Setting) -> Method:
    """Choose the peak rate of a warm-up-then-cosine schedule."""
    rates = np.geomspace(1e-7, 100, setting.budget // 5)
    losses: list[float] = []
    for step, rate in enumerate(rates):
        loss = yield Update(float(rate), step, restore=None if step else INITIAL)
        if not math.isfinite(loss):
            break
        losses.append(loss)
        start = losses[:8]
        if step > 8 and loss > np.mean(start) + 10 * np.std(start):
            break
    if len(losses) < 8:
        return Verdict(None, "The loss is not finite even at the lowest rates.")
    if min(losses) == max(losses):
        return Verdict(None, "The loss does not change with the rate.")
    curves = [Curve("sweep", tuple(rates[: len(losses)].tolist()), tuple(losses))]
    peaks = [float(rates[len(losses) - 1]) / 3**power for power in range(5, 0, -1)]
    scores = []
    for peak in peaks:
        scores.append((yield from _miniature(peak, (setting.budget - len(losses) - 1) // 5)))
    curves.append(Curve("miniature runs", tuple(peaks), tuple(scores)))
    best = peaks[int(np.argmin(scores))] / 1.5
    return Verdict(best, "Short runs did best near this rate.", (best / 2, best * 2), tuple(curves))


def _miniature(peak: float, steps: int) -> Generator[Update, float, float]:
    losses = []
    for step in range(steps):
        rate = peak * math.sin(math.pi * (step + 1) / (steps + 1))
        losses.append((yield Update(rate, step, restore=None if step else INITIAL)))
    score = float(np.mean(losses[-steps // 4 :]))
    return score if math.isfinite(score) else math.inf

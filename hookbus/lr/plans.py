"""The two ways to find a rate, with their options checked."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

from hookbus.errors import expect, expect_count
from hookbus.lr.rules import RULES, judge, smooth
from hookbus.lr.search import search
from hookbus.lr.trials import Method, Setting, Update


def _ratios(peaks: Sequence[float]) -> list[float]:
    """Each group's rate against the highest, which is the one that a suggestion is for."""
    return [peak / max(peaks) if max(peaks) > 0 else 1.0 for peak in peaks]


class Search:
    revisits = True
    schedule = "the peak of a warm-up followed by cosine decay, as in one-cycle"

    def __init__(self, budget: int = 300) -> None:
        expect_count("budget", budget, least=60)
        self.budget = budget

    def start(self, setting: Setting, peaks: Sequence[float]) -> Method:
        self._ratios = _ratios(peaks)
        return search(setting)

    def spread(self, rate: float) -> list[float]:
        return [rate * ratio for ratio in self._ratios]


class Sweep:
    """The classic range test: one run in which the rate rises until the loss diverges."""

    revisits = False
    schedule = "the peak of a one-cycle schedule"

    def __init__(
        self,
        num_iter: int = 100,
        start_lr: float | Sequence[float] = 1e-7,
        end_lr: float | Sequence[float] = 10.0,
        step_mode: str = "exp",
        smooth_f: float = 0.05,
        diverge_th: float = 5.0,
        rule: str = "minimum",
    ) -> None:
        expect_count("num_iter", num_iter, least=2)
        expect("step_mode", step_mode, step_mode in ("exp", "linear"), '"exp" or "linear"')
        valid = isinstance(smooth_f, numbers.Real) and 0 <= smooth_f < 1
        expect("smooth_f", smooth_f, valid, "a number from 0 up to, but not including, 1")
        valid = isinstance(diverge_th, numbers.Real) and diverge_th > 1
        expect("diverge_th", diverge_th, valid, "a number above 1")
        expect("rule", rule, rule in RULES, " or ".join(map(repr, RULES)))
        self._ends = {"start_lr": _rates("start_lr", start_lr), "end_lr": _rates("end_lr", end_lr)}
        self._check_rising(max(self._ends["start_lr"]), max(self._ends["end_lr"]))
        self.budget, self._exponential = num_iter, step_mode == "exp"
        self.smooth_f, self._diverge_th, self._rule = smooth_f, diverge_th, rule

    def start(self, setting: Setting, peaks: Sequence[float]) -> Method:
        for name, rates in self._ends.items():
            wanted = f"a number, or one for each of the {len(peaks)} parameter groups"
            expect(name, rates, len(rates) in (1, len(peaks)), wanted)
        # A single number is for the highest group. The others keep the ratio that is known.
        ratios = _ratios(next((r for r in self._ends.values() if len(r) > 1), peaks))
        starts, ends = (
            r if len(r) > 1 else [r[0] * x for x in ratios] for r in self._ends.values()
        )
        self._paths = list(zip(starts, ends, strict=True))
        for start, end in self._paths:
            if end:
                self._check_rising(start, end)
        self._reference = max(self._paths, key=lambda path: path[1])
        return self._sweep()

    def spread(self, rate: float) -> list[float]:
        start, end = self._reference
        if self._exponential:
            share = math.log(rate / start) / math.log(end / start)
            return [self._along(path, share) for path in self._paths]
        if rate < start:
            return [first * rate / start for first, _ in self._paths]
        return [self._along(path, (rate - start) / (end - start)) for path in self._paths]

    def _along(self, path: tuple[float, float], share: float) -> float:
        start, end = path
        if self._exponential and start:
            return float(start * (end / start) ** share)
        return start + (end - start) * share

    def _sweep(self) -> Method:
        rates: list[float] = []
        losses: list[float] = []
        best = math.inf
        for index in range(self.budget):
            rates.append(self._along(self._reference, index / (self.budget - 1)))
            losses.append((yield Update(rates[-1], batch=index)))
            smoothed = smooth(losses[-1000:], self.smooth_f)[-1]
            best = min(best, smoothed)
            # A multiple of a negative loss would lie below it, so the margin comes from its size.
            size = best if best > 0 else max(-best, abs(losses[0]))
            limit = best + (self._diverge_th - 1) * size
            if not math.isfinite(smoothed) or min(smoothed, *losses[-2:]) > limit:
                break
        return judge(rates, losses, self.smooth_f, self._rule)

    @staticmethod
    def _check_rising(start: float, end: float) -> None:
        expect("end_lr", end, start < end, f"above start_lr ({start:g})")


def _rates(name: str, given: Any) -> list[float]:
    given = given.tolist() if hasattr(given, "tolist") else given
    listed: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    valid = bool(listed) and all(isinstance(r, int | float) and 0 < r < math.inf for r in listed)
    expect(name, given, valid, "a positive number, or one for each parameter group")
    return [float(rate) for rate in listed]

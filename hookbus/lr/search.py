"""The default way to choose a rate: probe for its scale, then race miniature training runs.

Rates are handled as their log10, called a power. The choice rests on differences between losses,
measured against their own noise, so a loss may have any sign, scale or offset.
"""

import math
from itertools import pairwise

import numpy as np

from . import search_probe
from .search_probe import Probe, probe
from .search_race import STRIDE, TIE, Losses, Race, race
from .trials import Method, Setting, Verdict

MINIMUM_BUDGET = 60

_PROBE_BATCHES = 3
# Decades from the probe's halfway point up to the usual best peak. The race corrects the rest.
_ADAPTIVE_OFFSET, _PLAIN_OFFSET = 0.5, 0.25
# A tie spans at most this share of the progress: a collapsed network can end only just behind.
_WIDEST_TIE = 0.05
# A run this many ties behind has no weight left, however far it diverged.
_HOPELESS = 8.0
# Progress counts once it exceeds this many standard errors, and this share of the loss.
_STANDARD_ERRORS, _ROUNDING = 2.0, 1e-5
# A model is far from converged if one step gains this many times the noise between batches.
_UNTRAINED = 4.0
# The race's choice suits a real run of about this many times a miniature's length.
_HORIZON = 8
_HORIZON_EXPONENT = 0.2
_USUAL_RUN = 600  # Assumed where no length is planned.


def search(setting: Setting) -> Method:
    """Choose the peak rate of a warm-up-then-cosine schedule, or say why there is none."""
    if setting.budget < MINIMUM_BUDGET:
        return Verdict(None, f"The search needs a budget of at least {MINIMUM_BUDGET} steps.")

    spent, allowance = 0, max(setting.budget // 4, MINIMUM_BUDGET // 2)
    for batch in range(_PROBE_BATCHES):  # One batch can be unlucky.
        probed = yield from probe(batch, setting.adaptive, allowance - spent)
        spent += probed.cost
        if probed.gain > 0 or allowance - spent < search_probe.MINIMUM_COST:
            break
    if probed.gain == 0:
        return Verdict(None, _why_no_gain(probed), curves=probed.curves())

    guess = probed.halfway() + (_ADAPTIVE_OFFSET if setting.adaptive else _PLAIN_OFFSET)
    raced = yield from race(guess, setting.budget - spent, setting.run_length)
    return _verdict(probed, raced, setting)


def _why_no_gain(probed: Probe) -> str:
    if not math.isfinite(probed.before):
        return "The loss is not finite even before training."
    if not any(map(math.isfinite, probed.after.values())):
        return "Training diverges at once, even at the lowest rate tried."
    if all(loss == probed.before for loss in probed.after.values()):
        return "The loss is flat: it does not change with the rate."
    return "No rate lowers the loss, so the model may have converged already."


def _verdict(probed: Probe, raced: Race, setting: Setting) -> Verdict:
    curves = raced.curves() + probed.curves()
    if raced.scores[raced.winner] == math.inf:
        return Verdict(None, "Training diverged in every trial run.", curves=curves)

    if _slow_start(probed, raced, setting):
        edge = _harmless_edge(raced)
        low, middle, high = edge - 2 * STRIDE, edge - STRIDE / 2, edge + STRIDE / 2
        reason = (
            f"Trial runs of {raced.length} steps were too short to show progress, "
            "so this is a rough answer, a little under a rate that did no harm"
        )
    elif _learned(raced):
        low, middle, high = _estimate(raced)
        reason = f"Trial runs of {raced.length} steps ended lowest near this rate"
        if raced.winner == min(raced.tails):
            low -= STRIDE
            reason += ", but lower rates were not tried"
        elif raced.winner == max(raced.tails):
            high += STRIDE
            reason += ", but higher rates were not tried"
    else:
        reason = (
            f"No rate clearly lowered the loss in {raced.length} steps: "
            "the model has converged, or needs a longer search to show progress."
        )
        return Verdict(None, reason, curves=curves)

    # Longer runs want lower rates. The bounds keep a far extrapolation modest.
    horizon = _HORIZON * raced.length / (setting.run_length or max(_USUAL_RUN, raced.length))
    factor = min(max(math.pow(horizon, _HORIZON_EXPONENT), 0.3), 1.2)
    plausible = (factor * 10**low, factor * 10**high)
    return Verdict(factor * 10**middle, f"{reason}.", plausible, curves)


def _slow_start(probed: Probe, raced: Race, setting: Setting) -> bool:
    """Whether the runs stayed level although the model has much to learn.

    All that a step can gain on a converged model is to fit the noise of its batch.
    """
    if setting.epoch_length is not None and setting.epoch_length < raced.untrained.size:
        return False  # Too few batches to measure the noise between them.
    noise = float(raced.untrained.std())
    return abs(raced.progress) < 2 * noise and probed.gain > _UNTRAINED * noise


def _harmless_edge(raced: Race) -> float:
    """The power above the winner where the loss starts to suffer, or else the winner."""
    limit = raced.scores[raced.winner] + TIE * float(raced.untrained.std())
    for (low, below), (high, above) in pairwise(raced.scores.items()):
        if low >= raced.winner and above > limit:
            return low + (high - low) * (limit - below) / (above - below)
    return raced.winner


def _learned(raced: Race) -> bool:
    """Whether the winner ended lower than it began, by more than chance."""
    best = raced.tails[raced.winner]
    if raced.progress <= _ROUNDING * np.abs(raced.untrained).mean():
        return False
    # The gentlest run also shares the winner's dropout masks, so it is the finer yardstick.
    gentlest = raced.tails[min(raced.tails)]
    return _significant(raced.untrained - best) or _significant(gentlest - best)


def _significant(gains: Losses) -> bool:
    if gains.size < 2 or not np.isfinite(gains).all() or not gains.any():
        return False
    gains = gains / np.abs(gains).max()  # Squares of a diverged run's losses could overflow.
    return bool(gains.mean() > _STANDARD_ERRORS * gains.std(ddof=1) / math.sqrt(gains.size))


def _estimate(raced: Race) -> tuple[float, float, float]:
    """A low, a best and a high power, from a mean that weighs each power by its score.

    Unlike a fitted parabola, this is not thrown by the cliff where training diverges.
    """
    powers, scores = list(raced.scores), np.array(list(raced.scores.values()))
    # Differences between neighbouring steps leave out the trend.
    noise = float(np.diff(raced.tails[raced.winner]).std()) / math.sqrt(2)
    tie = min(max(TIE * noise, _ROUNDING * raced.progress), _WIDEST_TIE * raced.progress)
    behind = np.minimum(scores - scores.min(), _HOPELESS * tie) / tie

    grid = np.linspace(powers[0], powers[-1], 201)
    weights = np.exp(-np.interp(grid, powers, behind))
    middle = float(np.average(grid, weights=weights))
    deviation = math.sqrt(np.average((grid - middle) ** 2, weights=weights))
    # Even a clear winner is only a guide to a real run, and the shorter the race the less so.
    spread = math.hypot(deviation, 2 / math.sqrt(raced.length))
    return middle - spread, middle, middle + spread

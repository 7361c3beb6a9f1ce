"""Reads a rate off the curve of a classic sweep."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from hookbus.lr.trials import Curve, Verdict

RULES = ("minimum", "steepest", "valley")
_FEWEST_POINTS = 10
_SIGNIFICANT = 4.0
"""How many standard errors the loss must fall by."""


def smooth(losses: Sequence[float], smooth_f: float) -> list[float]:
    """A moving average in which the newest loss has the weight `smooth_f`. 0 is no smoothing."""
    if not smooth_f:
        return list(losses)
    smoothed, total, weight = [], 0.0, 0.0
    for loss in losses:
        total, weight = total * (1 - smooth_f) + loss, weight * (1 - smooth_f) + 1
        smoothed.append(total / weight)
    return smoothed


def judge(rates: Sequence[float], losses: Sequence[float], smooth_f: float, rule: str) -> Verdict:
    usable = next((i for i, loss in enumerate(losses) if not np.isfinite(loss)), len(losses))
    shown = (Curve("smoothed loss", tuple(rates), tuple(smooth(losses, smooth_f))),)
    if usable < _FEWEST_POINTS:
        return Verdict(
            None,
            f"The sweep gave {usable} usable points, too few to judge. Raise num_iter, or lower "
            "start_lr if the loss diverged at once.",
            curves=shown,
        )
    raw = np.array(losses[:usable])
    despiked = np.median(sliding_window_view(np.pad(raw, 2, mode="reflect"), 5), axis=1)
    trailing = np.array(smooth(despiked.tolist(), smooth_f))
    width = max(usable // 10 | 1, 3)
    centred = _centred(despiked, width)
    first = max(usable // 10, 3)
    lowest = first + int(trailing[first:].argmin())
    bottom = int(centred[: lowest + 1].argmin())
    plateau = float(np.median(raw[: max(bottom // 3, 3)]))
    drop = plateau - centred[bottom]
    noise = 1.05 * float(np.median(np.abs(np.diff(raw[: lowest + 1]))))
    error = noise * np.sqrt(1.5 / width + 1.5 / max(bottom // 3, 3))
    if bottom < 2 or drop <= max(_SIGNIFICANT * error, abs(plateau) * 1e-5):
        return Verdict(
            None,
            "The loss never fell by more than its noise. The model may have converged, or the "
            "useful rates may lie outside start_lr and end_lr.",
            curves=shown,
        )
    onset = int(np.flatnonzero(np.r_[True, centred[1:bottom] >= plateau - drop / 5])[-1])
    if rule == "minimum":
        rate, reason = rates[lowest] / 10, "A tenth of the rate with the lowest smoothed loss."
    elif rule == "steepest":
        slopes = np.gradient(_centred(centred, width))[onset : bottom + 1]
        rate, reason = rates[onset + int(slopes.argmin())], "The rate where the loss falls fastest."
    else:
        rate, reason = rates[(onset + bottom) // 2], "The rate halfway down the fall in the loss."
    if lowest == len(losses) - 1:
        reason += " The loss was still falling at end_lr, so a higher end_lr may find more."
    return Verdict(rate, reason, (min(rates[onset], rate), max(rates[bottom], rate)), shown)


def _centred(values: NDArray[np.float64], width: int) -> NDArray[np.float64]:
    padded = np.pad(values, width // 2, mode="reflect")
    return np.convolve(padded, np.full(width, 1 / width), mode="valid")

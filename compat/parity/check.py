"""Compares a hookbus run with what the native logger got in the same training."""

import math
import re
from collections import Counter

import hookbus
from parity.native import OBJECT

_PHASES = {"train": "train", "training": "train", "test": "test"}
_PHASES |= dict.fromkeys(("val", "valid", "validation", "eval"), "val")
_SYNONYMS = {"learning": "lr", "rate": "lr", "mom": "momentum", "wd": "decay", "pg": "group"}
_FILLERS = {"step", "epoch", "dataloader", "idx"}


def check(bus, native, updates, *, same_steps=False, renamed=None, faults=()):
    """Fail unless the run has all that `native` has, and exactly `updates` updates.

    `renamed` gives the counterparts whose names share no words. `faults` are expected ones.
    """
    run = hookbus.read_run(bus.path)
    assert native.scalars, "the native logger got nothing, so there is nothing to compare"
    gaps = missing(run, native, same_steps, renamed or {})
    assert not gaps, "\n".join(gaps)
    for name in ("epoch", "optim/lr"):
        assert run.scalars[name].steps == list(range(1, updates + 1)), name
    assert len(run.faults) == len(faults), run.faults
    assert all(wanted in fault for wanted, fault in zip(faults, run.faults, strict=True))
    assert run.status == "finished"
    return run


def missing(run, native, same_steps=False, renamed=None):
    media = Counter(record.name for record in run.media)
    return [
        *(
            f"metric {tag}: {points[:4]}"
            for tag, points in native.scalars.items()
            if not _has_metric(run, (renamed or {}).get(tag, tag), points, same_steps)
        ),
        *(f"figure {tag}" for tag, count in native.media.items() if media[tag] != count),
        *(
            f"param {name}: {value!r}"
            for name, value in _leaves(native.params)
            if not _has_param(run.params, name, value)
        ),
    ]


def _words(name):
    words = [_SYNONYMS.get(word, word) for word in re.findall(r"[a-z]+|\d+", name.lower())]
    return _PHASES.get(words[0]), {w for w in words if w not in _PHASES}


def _corresponds(tag, name):
    (phase, words), (our_phase, our_words) = _words(tag), _words(name)
    in_phase = phase is None or phase == (our_phase or "train")
    return in_phase and (words - _FILLERS or words) <= our_words


def _has_metric(run, tag, points, same_steps):
    for name, series in run.scalars.items():
        if _corresponds(tag, name) and _holds(series, points, same_steps):
            return True
    # A hyperparameter that never changes is a param.
    return any(
        _corresponds(tag, name) and all(_close(value, other) for _, other in points)
        for name, value in run.params.items()
        if "/optim/" in name and isinstance(value, float | int)
    )


def _holds(series, points, same_steps):
    """Say whether each point is in the series, in order. A repeat needs no second copy."""
    ours, index = list(zip(series.steps, series.values, strict=True)), 0
    for step, value in points:
        while index < len(ours) and not (
            _close(ours[index][1], value) and (not same_steps or ours[index][0] == step)
        ):
            index += 1
        if index == len(ours):
            return False
    return True


def _close(ours, theirs):
    both_nan = math.isnan(ours) and math.isnan(theirs)
    return both_nan or math.isclose(ours, theirs, rel_tol=1e-5, abs_tol=1e-12)


def _leaves(tree, prefix=""):
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _has_param(params, name, value):
    if _holds_object(value):
        return any(key == name or key.startswith(f"{name}.") for key in params)
    wanted = "{}" if value == {} else value
    return any(key in params and params[key] == wanted for key in (name, f"model/{name}"))


def _holds_object(value):
    return value is OBJECT or (isinstance(value, list) and any(map(_holds_object, value)))

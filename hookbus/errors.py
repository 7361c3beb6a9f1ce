"""The exceptions that hookbus raises, and the helpers that word set-up mistakes."""

import difflib
import importlib.util
import inspect
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

__all__ = [
    "DeliveryError",
    "FitFailed",
    "FitRetried",
    "HookbusError",
    "Rejected",
    "RunError",
    "SetupError",
    "choices",
    "expect",
    "expect_count",
    "expect_text",
    "require",
]


class HookbusError(Exception):
    """Base of every error that is particular to hookbus."""


class SetupError(HookbusError, ValueError):
    """A mistake in how a bus, sink, plugin or trainer was set up."""


class RunError(HookbusError):
    """A run is missing, damaged, in use or too new to read."""


class DeliveryError(HookbusError):
    """A sink failed while the bus was strict."""


class Rejected(HookbusError):
    """Raised by `sink_write` when trying again cannot help.

    The courier finds the record at fault, sets it aside and delivers the rest.
    """


class FitFailed(HookbusError):
    """The `error` of a fit that was ended with `loop.stop(reason, failed=True)`."""


class FitRetried(HookbusError):
    """The `error` of an attempt at a fit that was given up, as in a search for a batch size."""


def expect(name: str, value: object, valid: bool, wanted: str) -> None:
    """Refuse an option unless `valid`, saying what arrived and what is accepted."""
    if not valid:
        raise SetupError(f"{name} must be {wanted}, but got {reprlib.repr(value)}.")


def expect_count(name: str, value: object, least: int = 1) -> None:
    """Refuse an option that is not a whole number of at least `least`."""
    valid = isinstance(value, int) and not isinstance(value, bool) and value >= least
    expect(name, value, valid, f"a whole number of at least {least}")


def expect_text(**options: object) -> None:
    """Refuse any option that is neither None nor a non-empty string."""
    for name, value in options.items():
        valid = value is None or (isinstance(value, str) and value != "")
        expect(name, value, valid, "a non-empty string")


def check_options(
    who: str, function: Any, options: Mapping[str, Any], *args: Any, also_known: Sequence[str] = ()
) -> None:
    """Refuse a call that `function` would not accept, naming the option at fault."""
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **options)
    except TypeError as error:
        known = list(signature.parameters)[len(args) :]
        unknown = next((option for option in options if option not in known), None)
        if unknown is None:
            raise SetupError(f"Wrong arguments for {who}: {error}.") from None
        raise SetupError(
            f"Unknown option {unknown!r} for {who}. {choices(unknown, [*known, *also_known])}"
        ) from None


def require(module: str, *, extra: str) -> None:
    """Check that a package is installed, without paying for its import."""
    if importlib.util.find_spec(module) is None:
        raise SetupError(
            f"The package {module!r} is not installed. "
            f'In the hookbus folder, run: pip install ".[{extra}]"'
        )


def choices(given: str, known: Iterable[str]) -> str:
    """Word the nearest match and the full list, for the end of an error message."""
    names = sorted(set(known))
    nearest = difflib.get_close_matches(given.lower(), names, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Known: {', '.join(names) or 'none'}."

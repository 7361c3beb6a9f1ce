"""Keeps the error that ends a courier, whose own output goes nowhere."""

import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from hookbus._journal.cursors import Crash, CursorStore
from hookbus._text.masking import mask


def describe(error: BaseException, credentials: Sequence[str]) -> str:
    return mask(f"{type(error).__name__}: {error}", credentials)[:1000]


@contextmanager
def keeping_crash(store: CursorStore, credentials: Sequence[str]) -> Iterator[None]:
    """Put an exception into the run's folder, in place of raising it."""
    try:
        yield
    except BaseException as error:
        trace = mask("".join(traceback.format_exception(error)), credentials)
        with suppress(OSError):
            store.save_crash(Crash(describe(error, credentials), trace, time.time()))

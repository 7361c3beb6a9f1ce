"""Reports what goes wrong in logging, once for each cause."""

import re
import traceback
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hookbus._text.masking import mask_text
from hookbus._text.messages import logger

MOST_CAUSES = 100
"""Reported for one source."""
_VARYING = re.compile(r"0x[0-9a-f]+|\d+")


class Faults:
    """Warns about each fault, and gives it to `keep`. With no `keep`, notices go unsaid."""

    def __init__(self, strict: bool, keep: Callable[[str, str], None] | None) -> None:
        self.strict = strict
        self.running: str | None = None
        """The plugin hook that is being called, to be blamed for what it leaves for later."""
        self._keep = keep
        self._causes: defaultdict[str, set[Hashable]] = defaultdict(set)

    def report(self, source: str, error: Exception) -> None:
        """Report code that failed. Training goes on, unless strict."""
        if self.strict:
            raise error
        # Unlike `str`, this copes with an exception whose own `__str__` fails.
        text = str(traceback.TracebackException(type(error), error, None, compact=True))
        if self._is_new(source, _cause(error, text)):
            self._say(source, " failed, and training goes on.", f"{type(error).__name__}: {text}")

    @contextmanager
    def guarding(self, source: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.report(source, error)

    def guard(self, function: Callable[..., Any], source: str, wrapper: bool) -> Callable[..., Any]:
        """Make a plugin's exception a fault, so that the other plugins still run."""

        def guard(*args: Any, **kwargs: Any) -> None:
            self.running = source
            try:
                function(*args, **kwargs)
            except Exception as error:
                self.report(source, error)
            finally:
                self.running = None

        def guard_wrapper(*args: Any, **kwargs: Any) -> Generator[None, Any, Any]:
            generator = None
            with self.guarding(source):
                generator = function(*args, **kwargs)
                next(generator)
            result = yield
            if generator is not None:
                with self.guarding(source), suppress(StopIteration):
                    generator.send(result)
            return result

        return guard_wrapper if wrapper else guard

    def notice(self, source: str, message: str) -> None:
        """Report something that cannot be logged, or looks wrong. This never raises."""
        if self._is_new(source, message):
            self._say(source, ":", message)

    def _is_new(self, source: str, cause: Hashable) -> bool:
        known = self._causes[source]
        if cause in known or len(known) > MOST_CAUSES:
            return False
        known.add(cause)
        if len(known) > MOST_CAUSES:
            self._say(source, ":", f"It has had {MOST_CAUSES} faults. Later ones go unreported.")
        return len(known) <= MOST_CAUSES

    def _say(self, source: str, joint: str, message: str) -> None:
        if self._keep is not None:
            message = mask_text(message)[:2000]
            logger.warning(f"{source}{joint} {message}")
            self._keep(source, message)


def _cause(error: Exception, text: str) -> Hashable:
    """Tell errors apart, but not by a step number, an address or a file's random name."""
    if isinstance(error, OSError) and error.errno:
        return error.errno
    places = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return type(error), *places[-1:], _VARYING.sub("", text[:500])

"""Speaks to the user, and spells out what a terminal or a file cannot take."""

import logging
import os
import re
import sys
from contextlib import suppress

# Not `warnings`, whose filters can turn a message into an exception inside training.
logger = logging.getLogger("hookbus")


def _prefix(record: logging.LogRecord) -> bool:
    record.msg = "hookbus: " + printable(str(record.msg), keep="\n")
    return True


def printable(text: str, keep: str = "") -> str:
    """Spell out control characters, so that logged text cannot drive a terminal."""
    return re.sub(
        r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]",
        lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1],
        text,
    )


def valid_text(text: str) -> str:
    """Spell out lone surrogates, as file names may hold, because UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def announce(message: str) -> None:
    """Say where a run is, unless `HOOKBUS_QUIET` is set."""
    if not os.environ.get("HOOKBUS_QUIET"):
        with suppress(OSError, ValueError):
            print(f"hookbus: {printable(message)}", file=sys.stderr)


logger.addFilter(_prefix)

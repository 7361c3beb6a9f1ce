"""Every use of fastai's private API."""

from typing import Any


def skipped_epochs(callback: Any) -> int:
    """Return the epoch that a `SkipToEpoch` callback skips to."""
    return int(callback._skip_to)

"""The learning-rate finder. See docs/lr-finder.md."""

from hookbus.lr.finder import find_lr
from hookbus.lr.result import LRResult

__all__ = ["LRResult", "find_lr"]

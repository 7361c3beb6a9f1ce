"""The hookbus adapter for Ignite."""

from hookbus_ignite.adapter import IgniteAdapter

__all__ = ["IgniteAdapter"]

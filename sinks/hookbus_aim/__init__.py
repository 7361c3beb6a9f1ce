"""The hookbus sink for Aim."""

from hookbus_aim.sink import AimSink

__all__ = ["AimSink"]

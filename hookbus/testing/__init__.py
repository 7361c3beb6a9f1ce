"""Helpers for testing your own sink, plugin or adapter. The suites are pytest classes."""

from hookbus.testing.adapters import AdapterSuite, Rig, Task, assert_same_stream
from hookbus.testing.recording import RecordingPlugin, RecordingSink
from hookbus.testing.sinks import SinkSuite, Stored

__all__ = [
    "AdapterSuite",
    "RecordingPlugin",
    "RecordingSink",
    "Rig",
    "SinkSuite",
    "Stored",
    "Task",
    "assert_same_stream",
]

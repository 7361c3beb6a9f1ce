"""Helpers for testing your own sink, plugin or adapter. The suites are pytest classes."""

from hookbus.testing.adapters import AdapterSuite
from hookbus.testing.plugins import PluginSuite, installed_trainers, train_with
from hookbus.testing.recording import RecordingPlugin, RecordingSink
from hookbus.testing.sinks import SinkSuite, Stored
from hookbus.testing.task import Rig, Task, assert_same_stream

__all__ = [
    "AdapterSuite",
    "PluginSuite",
    "RecordingPlugin",
    "RecordingSink",
    "Rig",
    "SinkSuite",
    "Stored",
    "Task",
    "assert_same_stream",
    "installed_trainers",
    "train_with",
]

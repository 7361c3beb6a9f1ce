"""Carries a journal to sinks: batching, retry, cursors and shutdown, written once."""

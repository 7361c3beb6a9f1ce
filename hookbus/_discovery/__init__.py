"""Finds and registers adapters, sinks and plugins."""

"""Features that are written once, against the lifecycle hooks."""

"""Shows a run without any tracker: as JSON, in the terminal, or as a page."""

"""Makes text and settings safe to store and to print."""

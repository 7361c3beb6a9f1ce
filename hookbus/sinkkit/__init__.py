"""What sinks share."""

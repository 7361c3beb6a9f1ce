"""What logging costs, beside the native integrations. Run `python -m benchmarks.speed`."""

"""A benchmark of learning-rate finders. See docs/lr-benchmark.md."""

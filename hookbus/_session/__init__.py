"""A run in the training process."""

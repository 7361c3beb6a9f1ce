"""The hookbus sink for Weights & Biases."""

from hookbus_wandb.sink import WandbSink

__all__ = ["WandbSink"]

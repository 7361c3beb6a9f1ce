"""The hookbus sink for TensorBoard."""

from hookbus_tensorboard.sink import TensorBoardSink

__all__ = ["TensorBoardSink"]

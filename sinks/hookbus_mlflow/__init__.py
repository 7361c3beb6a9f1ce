"""The hookbus sink for MLflow."""

from hookbus_mlflow.sink import MLflowSink

__all__ = ["MLflowSink"]

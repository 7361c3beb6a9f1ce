"""Every use of the private API of transformers."""

from typing import Any


def load_best_model(trainer: Any) -> None:
    """Have the trainer load its best checkpoint. It knows PEFT's format, and a subclass's own."""
    trainer._load_best_model()

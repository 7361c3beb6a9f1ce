"""The hookbus adapter for the Hugging Face `Trainer`."""

from hookbus_transformers.adapter import TransformersAdapter

__all__ = ["TransformersAdapter"]

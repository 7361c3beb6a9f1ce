"""The hookbus adapter for both `lightning.pytorch` and `pytorch_lightning`."""

from hookbus_lightning.adapter import LightningAdapter

__all__ = ["LightningAdapter"]

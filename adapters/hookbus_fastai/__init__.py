"""The hookbus adapter for fastai."""

from hookbus_fastai.adapter import FastaiAdapter

__all__ = ["FastaiAdapter"]

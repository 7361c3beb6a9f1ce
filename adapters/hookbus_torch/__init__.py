"""The hookbus adapter for a plain PyTorch loop, also with Accelerate or Lightning Fabric."""

from hookbus_torch.adapter import TorchAdapter
from hookbus_torch.loop import TorchLoop, track

__all__ = ["TorchAdapter", "TorchLoop", "track"]

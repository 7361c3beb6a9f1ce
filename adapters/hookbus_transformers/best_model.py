"""Reads the weights of the best checkpoint, and leaves the live model as it was."""

from pathlib import Path
from typing import Any

from hookbus.torchkit import Snapshot
from hookbus_transformers import private


def weights(trainer: Any, model: Any, checkpoint: Path) -> dict[str, Any]:
    # PEFT's checkpoint holds no base model, which can be too large to copy.
    partial = (checkpoint / "adapter_config.json").exists()
    adapters = list(getattr(model, "peft_config", ())) if partial else []
    trainable = {name for name, p in model.named_parameters() if p.requires_grad}

    def copied() -> dict[str, Any]:
        return {
            name: tensor.to("cpu", copy=True)
            for name, tensor in model.state_dict().items()
            if not adapters
            or name in trainable
            or any(each in name.split(".") for each in adapters)
        }

    undo, final = Snapshot(), copied()
    undo.keep_attributes(*model.modules())
    try:
        private.load_best_model(trainer)
        return copied()
    finally:
        model.load_state_dict(final, strict=False)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in trainable)
        undo.restore()

"""Describes a model's layers and graph without running it."""

import sys
from typing import Any

from hookbus.media import Table, Text
from hookbus.torchkit import Snapshot


def summary(model: Any) -> Table:
    is_lazy = sys.modules["torch"].nn.parameter.is_lazy
    rows = []
    for name, layer in model.named_modules():
        parameters = [p for p in layer.parameters() if not is_lazy(p)]
        total = sum(p.numel() for p in parameters)
        trainable = sum(p.numel() for p in parameters if p.requires_grad)
        rows.append([name or "(model)", type(layer).__name__, layer.extra_repr(), total, trainable])
    return Table(rows, columns=["layer", "type", "settings", "parameters", "trainable"])


def graph(model: Any) -> Text:
    """The traced data flow. A model whose control flow depends on data gets its module tree."""
    from torch import fx

    undo = Snapshot()
    undo.keep_attributes(*model.modules())  # Tracing calls `forward`, which may set attributes.
    try:
        return Text(f"{fx.Tracer().trace(model).python_code('self').src.strip()}\n\n{model}")
    except Exception as error:
        return Text(f"The data flow cannot be traced ({type(error).__name__}).\n\n{model}")
    finally:
        undo.restore()

"""Finds the loss and other metrics in whatever a training or evaluation step returns."""

from collections.abc import Mapping
from typing import Any

from hookbus.torchkit._batches import possible_sizes
from hookbus.torchkit._tensors import as_number

LOSS_NAMES = ("loss", "train_loss", "train/loss", "Loss")
_LONGEST_VECTOR = 100
_MOST_LEVELS = 4


def loss_in(output: Any) -> Any:
    """Return the output itself, its "loss" entry or attribute, or a tuple's only single number."""
    if type(output) is float or output is None:
        return output
    if isinstance(output, Mapping):
        return next((as_number(output[name]) for name in LOSS_NAMES if name in output), None)
    if hasattr(output, "loss"):
        return as_number(output.loss)
    if not isinstance(output, tuple | list):
        return as_number(output)
    if output and all(isinstance(sample, Mapping) for sample in output):
        # One dict for each sample, each with that sample's loss or a copy of the batch's.
        losses = [loss for loss in map(loss_in, output) if loss is not None]
        return sum(losses) / len(losses) if losses else None
    numbers = [x for x in output if isinstance(x, float) or getattr(x, "ndim", 1) == 0]
    return as_number(numbers[0]) if len(numbers) == 1 else None


class OutputMetrics:
    """Tells the metrics in a step's dict from the data that travels in it, such as predictions."""

    def __init__(self) -> None:
        self._is_metric: dict[tuple[Any, ...], bool] = {}

    def pick(self, output: Any, batch: Any, path: tuple[Any, ...] = ()) -> dict[Any, Any]:
        found: dict[Any, Any] = {}
        for name, value in output.items() if isinstance(output, Mapping) else ():
            if type(value) is float:
                found[name] = value
            elif isinstance(value, Mapping):
                if len(path) < _MOST_LEVELS:
                    found[name] = self.pick(value, batch, (*path, name))
            else:
                # Decided once, since a short last batch makes data look like anything.
                key = (*path, name)
                if key not in self._is_metric and value is not None:
                    self._is_metric[key] = _is_metric(value, batch)
                if self._is_metric.get(key):
                    found[name] = value
        return found


def _is_metric(value: Any, batch: Any) -> bool:
    if getattr(value, "is_nested", False):
        return False
    if isinstance(value, list | tuple):
        floats = all(isinstance(item, float) for item in value)
    elif getattr(value, "ndim", 0) == 0:
        return as_number(value) is not None
    elif value.ndim == 1:
        floats = "float" in str(value.dtype)
    else:
        return False
    return (
        floats and 0 < len(value) <= _LONGEST_VECTOR and [len(value)] != possible_sizes(batch)[:1]
    )

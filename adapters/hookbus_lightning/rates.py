"""Applies the suggestion of a rate search."""

import math
from collections.abc import Sequence
from typing import Any

from hookbus import torchkit
from hookbus_lightning.namespace import in_namespace


class HookbusRates:
    """Applies a suggestion after each call of `configure_optimizers`, until the user changes it."""

    namespace: str
    rates: Sequence[float]
    searched: Sequence[float]

    def __reduce__(self) -> tuple[Any, ...]:
        return in_namespace, (HookbusRates, self.namespace), vars(self)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        peaks = torchkit.peak_rates(trainer.optimizers)
        untouched = len(peaks) == len(self.rates) and all(
            math.isclose(peak, searched) or math.isclose(max(peaks), max(self.rates))
            for peak, searched in zip(peaks, self.searched, strict=True)
        )
        if untouched and trainer.ckpt_path is None:
            torchkit.rescale_rates(trainer.optimizers, self.rates)

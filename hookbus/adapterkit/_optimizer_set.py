"""Keeps track of which optimizers train a run's model, as they come and go."""

import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from hookbus.torchkit._optimizers import inner_optimizers


class OptimizerSet:
    """Holds the innermost optimizers, each in a place that passes on to its replacement."""

    def __init__(self) -> None:
        self.current: list[Any] = []
        self._declared: Sequence[Any] = ()
        self._passed_over: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def __contains__(self, optimizer: object) -> bool:
        return any(each is optimizer for each in self.current)

    def is_declared(self, optimizer: object) -> bool:
        return any(each is optimizer for each in _innermost(self._declared))

    def declare(self, declared: Sequence[Any]) -> bool:
        """Start from what the trainer says it has. Return whether that is news."""
        if declared == self._declared:
            return False
        self._declared = declared[:]
        self.current = _innermost(declared)
        return True

    def adopt(self, optimizer: Any, model: Any, stepped: Collection[int]) -> bool:
        """Take in an optimizer if it trains this model. `stepped` has this batch's ids."""
        groups = len(optimizer.param_groups)
        if self._passed_over.get(optimizer) == groups:
            return False
        own = {id(p) for p in getattr(model, "parameters", tuple)()}
        own |= _parameter_ids(_innermost(self._declared))
        inner = inner_optimizers(optimizer)
        fresh = [] if own.isdisjoint(_parameter_ids([optimizer])) else inner
        if not fresh or inner[0] is not optimizer:
            self._passed_over[optimizer] = groups
        for each in fresh:
            if each not in self:
                self._place(each, stepped)
        return bool(fresh)

    def _place(self, optimizer: Any, stepped: Collection[int]) -> None:
        trained = _parameter_ids([optimizer])
        for index, earlier in enumerate(self.current):
            if id(earlier) not in stepped and trained & _parameter_ids([earlier]):
                self.current[index] = optimizer
                return
        self.current.append(optimizer)


def _innermost(optimizers: Iterable[Any]) -> list[Any]:
    found = (inner for o in optimizers if o is not None for inner in inner_optimizers(o))
    return list({id(inner): inner for inner in found}.values())


def _parameter_ids(optimizers: Iterable[Any]) -> set[int]:
    groups = (group for o in optimizers for group in getattr(o, "param_groups", ()))
    return {id(parameter) for group in groups for parameter in group["params"]}

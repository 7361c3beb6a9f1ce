"""Tells real optimizer updates from skipped ones, through torch's step hooks."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from hookbus.tensors import is_remote, is_sharded

if TYPE_CHECKING:
    from hookbus.events import Events


def fused_scaling(optimizer: Any) -> tuple[Any, Any]:
    """The overflow flag and gradient scale that a GradScaler hands a fused optimizer, or None."""
    state = vars(optimizer)
    return state.get("found_inf"), state.get("grad_scale")


class UpdateWatcher:
    def __init__(self, events: Events, optimizers: Sequence[Any]) -> None:
        self._events = events
        self.optimizers = list(optimizers)
        self._depth = 0
        self._updating = False
        self._sample: tuple[Any, weakref.ref[Any]] | None = None
        self._handles = [
            handle
            for optimizer in self.optimizers
            for handle in (
                optimizer.register_step_pre_hook(self._before),
                optimizer.register_step_post_hook(self._after),
            )
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def batch_started(self) -> None:
        self._depth = 0  # An exception inside a step skips its post-hook.

    def batch_ended_without_update(self) -> bool:
        """Whether the gradients are gone, which is all that a skipped AMP step leaves to see."""
        self._check_window()
        for parameter in self._parameters():
            if is_sharded(parameter):
                return False  # FSDP keeps the gradients of an unfinished window out of sight.
            if parameter.grad is not None:
                if not parameter.grad.is_sparse:
                    self._sample = parameter, weakref.ref(parameter.grad)
                return False
        return True

    def _check_window(self) -> None:
        # Accumulation adds in place, so a new tensor means that earlier batches were discarded.
        if self._sample is not None:
            (parameter, earlier), self._sample = self._sample, None
            if parameter.grad is None or parameter.grad is not earlier():
                self._events.discard_window()

    def _parameters(self) -> Iterator[Any]:
        return (p for o in self.optimizers for group in o.param_groups for p in group["params"])

    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        if self._depth > 1:
            return None  # A subclass's step is calling its parent's.
        self._updating = False
        if (closure := kwargs.get("closure")) is not None:
            return args, {**kwargs, "closure": self._after_closure(optimizer, closure)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._after_closure(optimizer, args[1]), *args[2:]), kwargs
        self._begin(optimizer)
        return None

    def _after_closure(self, optimizer: Any, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The gradients exist only once the closure has run. L-BFGS runs it many times."""

        def run() -> Any:
            loss = closure()
            if not self._updating:
                self._begin(optimizer)
            return loss

        return run

    def _begin(self, optimizer: Any) -> None:
        if not _has_gradients(optimizer):
            return
        self._check_window()
        overflow, scale = fused_scaling(optimizer)
        if overflow is not None and not is_remote(overflow):
            if overflow:
                return
            overflow = None
        self._updating = True
        self._events.update_start(optimizer, overflow, 1.0 if scale is None else scale)

    def _after(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._depth -= 1
        if self._depth == 0 and self._updating:
            self._updating = False
            self._events.update_end(optimizer)


def _has_gradients(optimizer: Any) -> bool:
    # From the last parameter back, because frozen ones come first.
    for group in reversed(optimizer.param_groups):
        for parameter in reversed(group["params"]):
            if parameter.grad is not None:
                return True
    return False

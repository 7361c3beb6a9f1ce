"""Sees the real updates of a model's optimizers, and tells them from skipped ones."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

from hookbus.adapterkit._guard import guarded, guarded_around
from hookbus.adapterkit._optimizer_set import OptimizerSet
from hookbus.patching import patch
from hookbus.torchkit import _private as torch_private
from hookbus.torchkit._optimizers import inner_optimizers
from hookbus.torchkit._own_rates import RateReader
from hookbus.torchkit._tensors import is_remote, is_sharded


class Trainer(Protocol):
    @property
    def model(self) -> Any: ...

    @property
    def optimizers(self) -> Sequence[Any]: ...

    def fault(self, where: str, error: Exception) -> None: ...


class UpdateEvents(Protocol):
    @property
    def in_batch(self) -> bool: ...

    @property
    def in_update(self) -> bool: ...

    def update_start(self, optimizer: Any, overflow: Any, grad_scale: Any) -> None: ...

    def update_end(self, optimizer: Any, rates: Sequence[Any] | None) -> None: ...

    def update_skipped(self) -> None: ...

    def discard_window(self) -> None: ...

    def clipping(self, gradients: Sequence[Any]) -> None: ...


class UpdateWatcher:
    """Watches the optimizers that the trainer declares, and any other that trains its model."""

    def __init__(self, trainer: Trainer, events: UpdateEvents) -> None:
        self.optimizers = OptimizerSet()
        self.saw_any = self.saw_declared = False
        """Whether any optimizer, and one that the trainer itself names, has made an update."""
        self._trainer, self._events = trainer, events
        self._listening, self._hooks = ExitStack(), ExitStack()
        self._readers: dict[int, RateReader] = {}
        self._stepped: set[int] = set()
        self._depth = 0
        self._updating = False
        self._sample: tuple[Any, weakref.ref[Any]] | None = None

    def fault(self, where: str, error: Exception) -> None:
        self._trainer.fault(where, error)

    def start(self) -> None:
        torch_private.listen(self._listening, self)
        self.optimizers.declare(self._trainer.optimizers)
        self._hook_optimizers()

    def stop(self) -> None:
        with self._listening:
            self._hooks.close()

    def _hook_optimizers(self) -> None:
        self._hooks.close()
        self._readers = {}
        for optimizer in self.optimizers.current:
            if torch_private.calls_step_hooks(optimizer):
                # Added last, so that they see what the user's own hooks have done.
                self._hooks.callback(optimizer.register_step_pre_hook(self.before_step).remove)
                self._hooks.callback(optimizer.register_step_post_hook(self.after_step).remove)
            elif hasattr(optimizer, "param_groups") and hasattr(optimizer, "step"):
                patch(self._hooks, optimizer, "step", _StepWithHooks(self, optimizer).step)
            else:
                continue
            self._readers[id(optimizer)] = RateReader(optimizer)

    # Called by `Events`.

    def batch_started(self) -> None:
        self._depth = 0  # An exception inside a step skips its post-hook.
        self._stepped.clear()
        if self.optimizers.declare(self._trainer.optimizers):
            self._hook_optimizers()

    def gradients_are_gone(self) -> bool:
        """Say whether a batch that made no update left no gradients for a later one."""
        self._check_window()
        for parameter in self._parameters():
            if is_sharded(parameter):
                return False  # FSDP keeps the gradients of an unfinished window out of sight.
            if parameter.grad is not None:
                if not parameter.grad.is_sparse:
                    self._sample = parameter, weakref.ref(parameter.grad)
                return False
        return bool(self._readers)

    def _check_window(self) -> None:
        # Accumulation adds in place, so a new tensor means that earlier batches were discarded.
        if self._sample is not None:
            (parameter, earlier), self._sample = self._sample, None
            if parameter.grad is None or parameter.grad is not earlier():
                self._events.discard_window()

    def _parameters(self) -> Iterator[Any]:
        watched = (o for o in self.optimizers.current if id(o) in self._readers)
        return (p for o in watched for group in o.param_groups for p in group["params"])

    # Called for every optimizer in the process.

    @guarded
    def optimizer_called(self, optimizer: Any) -> None:
        # Between batches, the model may well be training under another trainer.
        if id(optimizer) in self._readers or self._depth or not self._events.in_batch:
            return
        changed = self.optimizers.declare(self._trainer.optimizers)
        if optimizer not in self.optimizers:
            changed |= self.optimizers.adopt(optimizer, self._trainer.model, self._stepped)
        if changed:
            self._hook_optimizers()

    @guarded
    def scaler_called(self, optimizer: Any) -> None:
        if not self._events.in_batch:
            return
        if id(optimizer) in self._readers or any(
            id(inner) in self._readers for inner in inner_optimizers(optimizer)
        ):
            self._events.update_skipped()  # Unless an update follows.

    @guarded
    def clipping(self, gradients: Sequence[Any]) -> None:
        self._events.clipping(gradients)

    # Called for the watched optimizers.

    @guarded
    def before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        if self._depth > 1:
            self._readers[id(optimizer)].parent_called()
            return None
        self._updating = False
        if (closure := kwargs.get("closure")) is not None:
            return args, {**kwargs, "closure": self._begin_after(closure, optimizer)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._begin_after(args[1], optimizer), *args[2:]), kwargs
        self._begin(optimizer)
        return None

    def _begin_after(self, closure: Callable[..., Any], optimizer: Any) -> Callable[..., Any]:
        """The gradients exist only once the closure has run. L-BFGS runs it many times."""

        def guard(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            if not self._updating:
                self._begin(optimizer)
            return loss

        return guard

    @guarded
    def _begin(self, optimizer: Any) -> None:
        events = self._events
        if events.in_update or not _has_gradients(optimizer):
            return
        if not events.in_batch and self._is_another_runs(optimizer):
            return
        self._check_window()
        # A GradScaler hands these to a fused optimizer, which skips the step by itself.
        overflow, scale = vars(optimizer).get("found_inf"), vars(optimizer).get("grad_scale")
        if overflow is not None and not is_remote(overflow):
            if overflow:
                events.update_skipped()
                return
            overflow = None
        depth, self._updating = self._depth, True
        events.update_start(optimizer, overflow, 1.0 if scale is None else scale)
        self._depth = depth  # An update between batches starts one of its own.
        self._stepped.add(id(optimizer))
        self.saw_any = True
        self.saw_declared = self.saw_declared or self.optimizers.is_declared(optimizer)
        self._readers[id(optimizer)].start()

    def is_training_with(self, optimizer: Any) -> bool:
        return self._events.in_batch and optimizer in self.optimizers

    def _is_another_runs(self, optimizer: Any) -> bool:
        others = (w for w in torch_private.listeners if isinstance(w, UpdateWatcher))
        return any(other.is_training_with(optimizer) for other in others)

    @guarded
    def after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._depth == 0 and self._updating:
            self._updating = False
            self._events.update_end(optimizer, self._readers[id(optimizer)].finish())


class _StepWithHooks:
    """Calls the watcher's hooks for an optimizer that lacks torch's, such as fastai's."""

    def __init__(self, watcher: UpdateWatcher, optimizer: Any) -> None:
        self._watcher, self._optimizer = watcher, optimizer

    def fault(self, where: str, error: Exception) -> None:
        self._watcher.fault(where, error)

    @guarded_around
    def step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        optimizer = self._optimizer
        if changed := self._watcher.before_step(optimizer, (optimizer, *args), kwargs):
            args, kwargs = changed[0][1:], changed[1]
        result = step(*args, **kwargs)
        self._watcher.after_step(optimizer, args, kwargs)
        return result


def _has_gradients(optimizer: Any) -> bool:
    # From the last parameter back, because frozen ones come first.
    for group in reversed(optimizer.param_groups):
        for parameter in reversed(group["params"]):
            if parameter.grad is not None:
                return True
    return False

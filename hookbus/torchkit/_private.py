"""Every use of torch's private API, and of its process-wide hooks."""

import copy
import re
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

from hookbus.patching import patch_everywhere


class Listener(Protocol):
    """Hears of every optimizer and gradient in the process. No method may raise."""

    def optimizer_called(self, optimizer: Any) -> None: ...

    def scaler_called(self, optimizer: Any) -> None: ...

    def clipping(self, gradients: Sequence[Any]) -> None: ...


listeners: tuple[Listener, ...] = ()
_installed = ExitStack()
_lock = threading.RLock()


def listen(cleanup: ExitStack, listener: Listener) -> None:
    """Add a listener until `cleanup` closes. With none left, torch is as it was."""
    global listeners
    with _lock:
        if not listeners:
            _install()
        listeners = (*listeners, listener)
    cleanup.callback(_remove, listener)


def _remove(listener: Listener) -> None:
    global listeners
    with _lock:
        listeners = tuple(each for each in listeners if each is not listener)
        if not listeners:
            _installed.close()


def _install() -> None:
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    # One hook serves all, since adding one would disturb another thread's step.
    _installed.callback(register_optimizer_step_pre_hook(_on_step).remove)
    # A scaler that skips a step tells nobody.
    patch_everywhere(_installed, torch.amp.GradScaler, "step", _on_scaler_step)
    # Every clipping function calls this first, under whatever name it was itself imported.
    grouping = "_group_tensors_by_device_and_dtype"
    patch_everywhere(_installed, torch.nn.utils.clip_grad, grouping, _on_grouping)


def _on_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    for listener in listeners:
        listener.optimizer_called(optimizer)


def _on_scaler_step(
    step: Callable[..., Any], /, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    for listener in listeners:
        listener.scaler_called(optimizer)
    return step(scaler, optimizer, *args, **kwargs)


def _on_grouping(group: Callable[..., Any], /, lists: Any, *args: Any, **kwargs: Any) -> Any:
    # `get_total_norm` calls it too, and only reads.
    if not sys.modules["torch"].compiler.is_compiling() and "clip" in _caller():
        for listener in listeners:
            listener.clipping(lists[0])
    return group(lists, *args, **kwargs)


def _caller() -> str:
    return sys._getframe(3).f_code.co_name


def calls_step_hooks(optimizer: Any) -> bool:
    """Say whether torch's step hooks work. They need `Optimizer.__init__` to have run."""
    hooked = getattr(getattr(type(optimizer), "step", None), "hooked", False)
    return hooked and "_optimizer_step_pre_hooks" in vars(optimizer)


def loader_with_own_workers(loader: Any) -> Any:
    """Return a loader with workers of its own, since persistent ones cannot be rewound."""
    if getattr(loader, "persistent_workers", False):
        loader = copy.copy(loader)
        loader._iterator = None
    return loader


def uncompiled(model: Any) -> Any:
    """Return the module inside `torch.compile`'s wrapper, or None if this is no such wrapper."""
    return vars(model).get("_modules", {}).get("_orig_mod")


def without_wrapper_prefixes(name: str) -> str:
    """Remove from a parameter's name what compilation, checkpointing and FSDP add to it."""
    return _PREFIXES.sub("", name)


def has_forward(model: Any) -> bool:
    """Say whether a module's class, or anything else, has given it a `forward`."""
    return getattr(model.forward, "__name__", "") != "_forward_unimplemented"


def remove_forward_wrappers(module: Any) -> None:
    """Remove what mixed precision and compilation put around one module's `forward`."""
    if hasattr(vars(module).get("forward"), "__wrapped__"):
        del vars(module)["forward"]
        vars(module).pop("_original_forward", None)  # Accelerate's copy.


def holds_hooks(attribute: str, value: object) -> bool:
    """Say whether this attribute of a module or optimizer is one of its tables of hooks."""
    return "_hooks" in attribute and isinstance(value, dict)


SCHEDULER_RATES = frozenset({"base_lrs", "max_lrs", "_last_lr"})
"""The attributes in which torch's schedulers keep a rate for each group."""
_PREFIXES = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")

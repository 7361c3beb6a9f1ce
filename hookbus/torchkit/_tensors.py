"""Reads tensors without importing torch, and without waiting for a GPU."""

import numbers
import sys
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


class Pending(Protocol):
    """A value that is on its way."""

    def ready(self) -> bool: ...

    def result(self) -> Any:
        """The value, after waiting for it if need be."""


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_remote(value: Any) -> bool:
    """Whether reading this value now would wait for a device."""
    return is_tensor(value) and value.is_cuda


def is_sharded(value: object) -> bool:
    return hasattr(value, "device_mesh")


class HostCopy:
    """A copy of a tensor or array as it is now. From a GPU, it arrives later."""

    def __init__(self, value: Any) -> None:
        self._arrived: Any = None
        if not is_tensor(value):
            self._host = np.array(value)
            return
        value = value.detach()
        if is_remote(value):
            cuda = sys.modules["torch"].cuda
            self._host = value.to("cpu", non_blocking=True)
            self._arrived = cuda.Event()
            self._arrived.record(cuda.current_stream(value.device))
        else:
            self._host = value.to("cpu", copy=True)

    def ready(self) -> bool:
        return self._arrived is None or bool(self._arrived.query())

    def result(self) -> NDArray[Any]:
        if not self.ready():
            self._arrived.synchronize()
        return as_array(self._host)


def as_array(value: Any) -> NDArray[Any]:
    """A NumPy view of host data, where NumPy has the dtype, and a float32 copy where not."""
    if is_tensor(value):
        torch = sys.modules["torch"]
        if value.is_floating_point() and value.dtype not in (torch.float32, torch.float64):
            value = value.float()
        value = value.numpy(force=True)
    return np.asarray(value)


def as_number(value: Any) -> Any:
    """A float, a private copy that stays on its GPU, or None if this is not one real number."""
    if type(value) is float:
        return value
    if is_tensor(value):
        if value.is_nested or value.numel() != 1:
            return None
        if is_sharded(value):
            value = value.to_local()
        if not value.is_cuda:
            return None if type(number := value.item()) is complex else float(number)
        if value.is_complex():
            return None
        return value.detach().reshape(()).to(sys.modules["torch"].float64, copy=True)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        return float(value.item()) if value.dtype.kind in "biuf" else None
    return None

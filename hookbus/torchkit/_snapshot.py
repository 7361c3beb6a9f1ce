"""Keeps training state on the host, and puts it back into the same objects."""

import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from hookbus.errors import SetupError
from hookbus.torchkit._private import holds_hooks
from hookbus.torchkit._tensors import is_sharded, is_tensor

Restore = Callable[[], Any]
"""Puts one object back as it was, and returns it."""

_DATA_LINKS = ("dataset", "datasets", "sampler", "batch_sampler", "base_dataloader", "loaders")


class RandomState:
    """The global generators of Python, NumPy and torch, and of the GPU in use."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._torch: Any = None
        self._cuda: list[Any] = []
        if torch := sys.modules.get("torch"):
            self._torch = torch.get_rng_state()
            self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        if self._torch is not None:
            sys.modules["torch"].set_rng_state(self._torch)
        for device, state in enumerate(self._cuda):
            sys.modules["torch"].cuda.set_rng_state(state, device)


class Snapshot:
    """Keeps the random state, and what it is then given. It can be restored any number of times."""

    def __init__(self) -> None:
        self._torch: Any = sys.modules.get("torch")
        self._random = RandomState()
        self._restores: list[Restore] = []
        self._seen: dict[int, Restore] = {}

    def keep(self, *objects: object) -> None:
        """Keep attributes, and all the tensors, modules, containers and generators under them."""
        self._restores += [self._object(each, self._deep) for each in objects if each is not None]

    def keep_attributes(self, *objects: object) -> None:
        """Keep what each attribute refers to, and the state of generators, but copy no data."""
        self._restores += [
            self._object(each, self._shallow) for each in objects if each is not None
        ]

    def keep_data(self, loader: object) -> None:
        """Keep whatever decides the order and augmentation of a loader's batches."""
        if hasattr(loader, "__dict__") and id(loader) not in self._seen:
            self.keep_attributes(loader)
            for name in vars(loader).keys() & _DATA_LINKS:
                linked = vars(loader)[name]
                for each in linked if name.endswith("s") and isinstance(linked, list) else [linked]:
                    self.keep_data(each)

    def on_restore(self, function: Callable[[], object]) -> None:
        """Call `function` at each restore, for state that `keep` cannot reach."""
        self._restores.append(function)

    def restore(self) -> None:
        self._restored: set[int] = set()
        with self._torch.no_grad() if self._torch else nullcontext():
            for restore in reversed(self._restores):
                restore()
        self._random.restore()

    def _once(self, value: Any, save: Callable[[], Restore]) -> Restore:
        """Shared and cyclic references are saved once, and stay shared."""
        key = id(value)
        if key not in self._seen:
            results: list[Any] = [None if is_tensor(value) else value]

            def restore() -> Any:
                if key not in self._restored:
                    self._restored.add(key)
                    result = inner()
                    results[0] = weakref.ref(result) if is_tensor(result) else result
                    return result
                return results[0]() if isinstance(results[0], weakref.ref) else results[0]

            self._seen[key] = restore
            inner = save()
        return self._seen[key]

    def _object(self, owner: Any, save: Callable[[Any], Restore]) -> Restore:
        def save_attributes() -> Restore:
            # Hooks belong to whoever registered them, who may have done so since.
            saved = {k: save(v) for k, v in vars(owner).items() if not holds_hooks(k, v)}

            def restore() -> Any:
                attributes = vars(owner)
                for name in [k for k, v in attributes.items() if not holds_hooks(k, v)]:
                    if name not in saved:
                        del attributes[name]
                attributes.update({name: each() for name, each in saved.items()})
                return owner

            return restore

        return self._once(owner, save_attributes)

    def _shallow(self, value: Any) -> Restore:
        if self._torch and isinstance(value, self._torch.Generator):
            return _stateful(value, value.set_state, value.get_state())
        if isinstance(value, np.random.RandomState):
            return _stateful(value, value.set_state, value.get_state())
        if isinstance(value, np.random.Generator):
            bits = value.bit_generator
            return _stateful(value, lambda state: setattr(bits, "state", state), bits.state)
        if type(value) is random.Random:
            return _stateful(value, value.setstate, value.getstate())
        return lambda: value

    def _deep(self, value: Any) -> Restore:
        if is_tensor(value):
            return self._once(value, lambda: self._tensor(value))
        if hasattr(type(value), "zero_grad"):  # Modules, and optimizers of any library.
            return self._object(value, self._deep)
        if isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
            return self._once(value, lambda: self._dict(value))
        if type(value) in (list, deque, set):
            return self._once(value, lambda: self._collection(value))
        if isinstance(value, Sequence) and hasattr(value, "append") and hasattr(value, "__dict__"):
            # A library's own kind of list, which keeps its items in an attribute.
            return self._object(value, self._deep)
        return self._shallow(value)

    def _dict(self, mapping: dict[Any, Any]) -> Restore:
        saved = {
            # An optimizer's state is rebuilt, since keeping its dict would keep it on the GPU.
            key: self._rebuilt(item) if is_tensor(key) and type(item) is dict else self._deep(item)
            for key, item in mapping.items()
        }

        def restore() -> Any:
            items = {key: each() for key, each in saved.items()}
            mapping.clear()
            mapping.update(items)
            return mapping

        return restore

    def _rebuilt(self, mapping: dict[Any, Any]) -> Restore:
        saved = {key: self._deep(item) for key, item in mapping.items()}
        return lambda: {key: each() for key, each in saved.items()}

    def _collection(self, collection: Any) -> Restore:
        saved = [self._deep(item) for item in collection]

        def restore() -> Any:
            items = [each() for each in saved]
            collection.clear()
            (collection.update if isinstance(collection, set) else collection.extend)(items)
            return collection

        return restore

    def _tensor(self, tensor: Any) -> Restore:
        if self._torch.nn.parameter.is_lazy(tensor):
            raise SetupError(
                "The model has lazy layers. Run one forward pass first, to build them."
            )
        if tensor.grad_fn is not None:
            return _constant(tensor)
        values = _HostTensor(tensor)
        gradient = None if tensor.grad is None else _HostTensor(tensor.grad)
        is_parameter = isinstance(tensor, self._torch.nn.Parameter)
        pinned = tensor if is_parameter else None  # Its identity matters to optimizers.

        def restore() -> Any:
            restored = values.restore()
            if pinned is not None:
                pinned.grad = None if gradient is None else gradient.restore()
            return restored

        return restore


class _HostTensor:
    """A host copy that does not keep the original, which may be on a GPU, alive."""

    def __init__(self, tensor: Any) -> None:
        self._original = weakref.ref(tensor)
        self._layout = None
        if is_sharded(tensor):
            self._layout = type(tensor), tensor.device_mesh, tensor.placements
            self._shape = {"shape": tensor.shape, "stride": tensor.stride()}
        local = _local(tensor)
        self._device, self._values = local.device, local.to("cpu", copy=True)

    def restore(self) -> Any:
        tensor, values = self._original(), self._values
        if tensor is None or (tensor.is_inference() or tensor.is_sparse):
            tensor = values.to(self._device, copy=True)
            if self._layout is not None:
                cls, mesh, placements = self._layout
                tensor = cls.from_local(tensor, mesh, placements, **self._shape)
            self._original = weakref.ref(tensor)
            return tensor
        local = _local(tensor)
        same = (local.device, local.dtype, local.shape) == (
            self._device,
            values.dtype,
            values.shape,
        )
        if not same:
            tensor.data = values.to(self._device, copy=True)
        elif 0 not in local.stride() or local.numel() == 1:  # An expanded view cannot be written.
            local.copy_(values)
        return tensor


def _local(tensor: Any) -> Any:
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def _constant(value: Any) -> Restore:
    return lambda: value


def _stateful(value: Any, set_state: Callable[[Any], object], state: Any) -> Restore:
    def restore() -> Any:
        set_state(state)
        return value

    return restore

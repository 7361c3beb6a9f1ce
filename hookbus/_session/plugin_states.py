"""Saves and restores the state of plugins that have `state_dict` and `load_state_dict`."""

import io
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from hookbus._discovery.registration import label
from hookbus._session.faults import Faults
from hookbus.torchkit import is_sharded, is_tensor

_FOLDER = "plugin-states"
_ALWAYS_KEPT, _MOST_KEPT, _MOST_BYTES = 2, 100, 16 * 2**20
_MOST_LEVELS = 32


class PluginStates:
    """Knows a plugin by its class's name, and by its place among those of that class."""

    def __init__(self, plugins: Sequence[Any], faults: Faults) -> None:
        self._faults = faults
        self._plugins: dict[str, Any] = {}
        counts: Counter[str] = Counter()
        for plugin in plugins:
            if hasattr(plugin, "state_dict") and hasattr(plugin, "load_state_dict"):
                name = label(plugin)
                self._plugins[f"{name}/{counts[name]}" if counts[name] else name] = plugin
                counts[name] += 1

    def __bool__(self) -> bool:
        return bool(self._plugins)

    def collect(self) -> dict[str, Any]:
        """Return a copy of each state, as data that `torch.load` takes with `weights_only`."""
        states = {}
        for name, plugin in self._plugins.items():
            with self._faults.guarding(f"{name}.state_dict"):
                states[name] = _plain(plugin.state_dict(), 0)
        return states

    def restore(self, states: Mapping[str, Any]) -> None:
        for name, plugin in self._plugins.items():
            if name in states:
                with self._faults.guarding(f"{name}.load_state_dict"):
                    plugin.load_state_dict(states[name])

    def keep_in_run(self, run: Path, step: int) -> None:
        (run / _FOLDER).mkdir(exist_ok=True)
        draft = run / _FOLDER / "draft"
        try:
            draft.write_bytes(msgspec.msgpack.encode(self.collect(), enc_hook=_pack))
            draft.replace(run / _FOLDER / f"{step}.msgpack")
        finally:
            draft.unlink(missing_ok=True)
        size, kept = 0, 0
        for saved_at, path in _files(run):
            if saved_at <= step:  # A later one is from before a checkpoint was restored.
                size, kept = size + path.stat().st_size, kept + 1
            if saved_at > step or (
                kept > _ALWAYS_KEPT and (kept > _MOST_KEPT or size > _MOST_BYTES)
            ):
                path.unlink()

    def restore_from_run(self, run: Path, step: int) -> None:
        """Restore the latest state that the run kept at or before `step`."""
        files = _files(run)
        if path := next((path for saved_at, path in files if saved_at <= step), None):
            self.restore(msgspec.msgpack.decode(path.read_bytes(), ext_hook=_unpack))
        elif files and step:
            message = f"the run has none from step {step} or before, so they start afresh."
            self._faults.notice("the states of plugins", message)


def _files(run: Path) -> list[tuple[int, Path]]:
    """Return each kept step and its file, newest first."""
    paths = (path for path in run.glob(f"{_FOLDER}/*.msgpack") if path.stem.isdigit())
    return sorted(((int(path.stem), path) for path in paths), reverse=True)


def _plain(value: Any, depth: int) -> Any:
    # Anything else could make the user's whole checkpoint refuse to load.
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or type(value) in (bool, int, float, str):
        return value
    if is_tensor(value) and not is_sharded(value):
        return value.detach().as_subclass(sys.modules["torch"].Tensor).to("cpu", copy=True)
    if isinstance(value, Mapping) and depth < _MOST_LEVELS:
        return {_plain(key, _MOST_LEVELS): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth < _MOST_LEVELS:
        return [_plain(item, depth + 1) for item in value]
    raise TypeError(
        f"The state holds a {type(value).__name__}. It may hold None, booleans, numbers, strings "
        f"and whole tensors, in up to {_MOST_LEVELS} levels of lists and dicts."
    )


def _pack(tensor: Any) -> msgspec.msgpack.Ext:
    content = io.BytesIO()
    sys.modules["torch"].save(tensor, content)
    return msgspec.msgpack.Ext(1, content.getvalue())


def _unpack(code: int, content: memoryview) -> Any:
    return sys.modules["torch"].load(io.BytesIO(content), weights_only=True)

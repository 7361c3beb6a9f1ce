"""Flattens a config of any common kind into plain, masked params."""

import argparse
import dataclasses
import enum
import inspect
import math
import numbers
import os
import re
import sys
import types
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from hookbus._text.masking import MASK, is_secret, mask, secrets_in
from hookbus.errors import SetupError

MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_CHARACTERS = 10_000_000
_LARGEST_ARRAY = 1000


def flatten(config: object) -> dict[str, Any]:
    """Nested names are joined with dots. The config itself is left unchanged."""
    if _items(config) is None:
        raise SetupError(
            "Params must be a dict, dataclass, argparse namespace, OmegaConf config or pydantic "
            f"model, but got {type(config).__name__}."
        )
    flat: dict[str, Any] = {}
    for name, value in _leaves(_Converter().convert(config), ""):
        _put(flat, name, value)
    return flat


def masked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with the same nesting and no credentials."""
    converted: dict[str, Any] = _Converter().convert(settings)
    return converted


def _put(target: dict[str, Any], name: str, value: Any) -> None:
    # Two keys can share a spelling, as 1 and "1" do, or "a.b" and a nested b.
    while name in target:
        name += "_"
    target[name] = value


def _leaves(tree: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, "{}" if value == {} else value


class _Converter:
    """Copies a config as JSON data, within the limits."""

    def __init__(self) -> None:
        self._ancestors: list[int] = []
        self._values = 0
        self._characters = 0
        self._known = secrets_in()

    def convert(self, value: Any, name: str = "") -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise SetupError(f"The config has over {MAX_VALUES:,} values. Log it as an artifact.")
        if isinstance(value, enum.Enum):
            value = value.name
        elif hasattr(value, "tolist") and hasattr(value, "shape") and not inspect.isclass(value):
            small = math.prod(value.shape) <= _LARGEST_ARRAY
            value = value.tolist() if small else f"array of shape {tuple(value.shape)}"
        if is_secret(name, value):
            return MASK
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, numbers.Integral):
            return int(value) if abs(int(value)) < 2**63 else str(value)
        if isinstance(value, numbers.Real):
            return float(value) if math.isfinite(value) else str(float(value))
        items = _items(value)
        listed = isinstance(value, Sequence | Set) and not isinstance(value, str | bytes | range)
        if items is None and not listed:
            return self._text(_describe(value))
        if id(value) in self._ancestors:
            return "<cycle>"
        if len(self._ancestors) >= MAX_DEPTH:
            raise SetupError(f"The config is nested over {MAX_DEPTH} levels deep, at {name!r}.")
        self._ancestors.append(id(value))
        converted = self._list(value) if items is None else self._dict(items)
        self._ancestors.pop()
        return converted

    def _dict(self, items: Iterator[tuple[Any, Any]]) -> dict[str, Any]:
        converted: dict[str, Any] = {}
        for key, value in items:
            _put(converted, self._text(str(key)), self.convert(value, str(key)))
        return converted

    def _list(self, values: Any) -> list[Any]:
        converted, flag = [], ""
        for value in sorted(values, key=str) if isinstance(values, Set) else values:
            is_flag = isinstance(value, str) and value.startswith("--")
            # In a list of arguments, a flag names the item after it.
            converted.append(self.convert(value, "" if is_flag else flag))
            flag = value if is_flag and "=" not in value else ""
        return converted

    def _text(self, text: str) -> str:
        self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            raise SetupError(
                f"The config has over {MAX_CHARACTERS:,} characters. Log it as an artifact."
            )
        return mask(text, self._known)


def _items(value: Any) -> Iterator[tuple[Any, Any]] | None:
    if _is_instance(value, "omegaconf", "DictConfig"):
        return ((key, _resolved(value, key)) for key in value)
    if isinstance(value, Mapping):
        return iter(value.items())
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return iter(vars(value).items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value))
    if _is_instance(value, "pydantic", "BaseModel"):
        return ((name, item) for name, item in value)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return ((name, item) for name, item in value._asdict().items())
    return None


def _is_instance(value: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _resolved(config: Any, key: Any) -> Any:
    omegaconf = sys.modules["omegaconf"]
    try:
        value = config[key]
        if isinstance(value, omegaconf.ListConfig):
            return omegaconf.OmegaConf.to_container(value, resolve=True)
        return value
    except omegaconf.errors.OmegaConfBaseException:
        # A missing value, or an interpolation that cannot be resolved here, stays as written.
        return omegaconf.OmegaConf.to_container(config, resolve=False)[key]


def _describe(value: Any) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if inspect.isclass(value) or inspect.isroutine(value):
        return str(getattr(value, "__qualname__", value))
    # An address would make the value new in each run.
    return re.sub(r" at 0x[0-9a-f]+>", ">", str(value)) if type(value) is not str else value

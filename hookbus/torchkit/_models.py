"""Sees through the wrappers that distribution and compilation put around a model."""

import re
import sys
from collections.abc import Iterator
from typing import Any

from hookbus.errors import expect

_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "_FabricModule": "module",
}
_PREFIXES = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def unwrap_model(model: Any) -> Any:
    for cls in type(model).__mro__:
        if cls.__name__ in _WRAPPERS:
            return unwrap_model(getattr(model, _WRAPPERS[cls.__name__]))
    return model


def checked_model(model: Any) -> Any:
    torch = sys.modules.get("torch")
    valid = torch is not None and isinstance(model, torch.nn.Module)
    expect("model", model, valid, "the torch.nn.Module that is trained, as in model=model")
    return unwrap_model(model)


def named_parameters(model: Any) -> Iterator[tuple[str, Any]]:
    """The parameters that exist so far, under the names that the unwrapped model gives them."""
    is_lazy = sys.modules["torch"].nn.parameter.is_lazy
    for name, parameter in model.named_parameters():
        if not is_lazy(parameter):
            yield _PREFIXES.sub("", name), parameter

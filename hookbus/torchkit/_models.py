"""Sees through the wrappers that distribution and compilation put around a model."""

import sys
from collections.abc import Iterator
from typing import Any

from hookbus.errors import expect
from hookbus.torchkit import _private


def unwrap_model(model: Any) -> Any:
    """Return the user's own module, from inside any distributed, compiled or proxy wrapper."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        return model
    if (inner := _private.uncompiled(model)) is not None:
        return unwrap_model(inner)
    parallel = torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel
    # A library's proxy shows its module in the same way. FSDP does too, but holds the parameters.
    is_proxy = isinstance(getattr(type(model), "module", None), property) and not isinstance(
        model, getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    )
    if isinstance(model, parallel) or (is_proxy and _holds_all_of(model.module, model)):
        return unwrap_model(model.module)
    return model


def _holds_all_of(inner: Any, outer: Any) -> bool:
    own = set(map(id, inner.parameters())) if hasattr(inner, "parameters") else set()
    return inner is not outer and own == set(map(id, outer.parameters()))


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
            yield _private.without_wrapper_prefixes(name), parameter

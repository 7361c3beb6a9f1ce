"""Logs the training arguments and the model's config as params."""

import json
from collections.abc import Mapping
from typing import Any

from hookbus.adapterkit import Adapter

_MOST_ENTRIES = 100
"""Past this, a table such as `id2label` is one param."""


def batch_size(trainer: Any) -> int:
    """Return the size on each device that is in use, which `auto_find_batch_size` may have cut."""
    args, used = trainer.args, trainer.state.train_batch_size
    found = args.auto_find_batch_size and used
    return int(used // max(args.n_gpu, 1) if found else args.per_device_train_batch_size)


def log(loop: Adapter, shown: Any) -> None:
    """Log the settings. `shown` are the arguments that callbacks get, which a library may swap."""
    arguments = loop.trainer.args.to_dict()
    if shown is not loop.trainer.args:
        arguments.update(_as_dict(shown))
    arguments["per_device_train_batch_size"] = batch_size(loop.trainer)
    loop.bus.log_params(arguments)
    params = {}
    for name, value in _as_dict(getattr(loop.model, "config", None)).items():
        if isinstance(value, Mapping) and len(value) > _MOST_ENTRIES:
            value = json.dumps(value, default=str)
        params[f"model/{name}" if name in arguments else name] = value
    if adapters := getattr(loop.model, "peft_config", None):
        params["peft_config"] = {name: _as_dict(each) for name, each in adapters.items()}
    loop.bus.log_params(params)


def _as_dict(config: Any) -> Mapping[str, Any]:
    found = config.to_dict() if hasattr(config, "to_dict") else config
    return found if isinstance(found, Mapping) else getattr(config, "__dict__", {})

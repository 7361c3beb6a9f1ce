"""Reads torch objects, without importing torch. docs/torchkit.md describes each name."""

from hookbus.torchkit._batches import batch_size, length_of, possible_sizes
from hookbus.torchkit._closures import reachable, trainable_state
from hookbus.torchkit._model_file import (
    own_code_by_value,
    packages_of,
    requirements_of,
    save_pickled,
)
from hookbus.torchkit._models import checked_model, named_parameters, unwrap_model
from hookbus.torchkit._optimizers import (
    any_schedulers,
    checked_optimizers,
    describe_schedulers,
    find_schedulers,
    hyperparameters,
    inner_optimizers,
    peak_rates,
    rescale_rates,
    set_rates,
    unwrap_optimizer,
)
from hookbus.torchkit._private import has_forward, remove_forward_wrappers
from hookbus.torchkit._ranks import is_lead, world_size
from hookbus.torchkit._snapshot import RandomState, Snapshot
from hookbus.torchkit._tensors import HostCopy, as_number, is_remote, is_sharded, is_tensor

__all__ = [
    "HostCopy",
    "RandomState",
    "Snapshot",
    "any_schedulers",
    "as_number",
    "batch_size",
    "checked_model",
    "checked_optimizers",
    "describe_schedulers",
    "find_schedulers",
    "has_forward",
    "hyperparameters",
    "inner_optimizers",
    "is_lead",
    "is_remote",
    "is_sharded",
    "is_tensor",
    "length_of",
    "named_parameters",
    "own_code_by_value",
    "packages_of",
    "peak_rates",
    "possible_sizes",
    "reachable",
    "remove_forward_wrappers",
    "requirements_of",
    "rescale_rates",
    "save_pickled",
    "set_rates",
    "trainable_state",
    "unwrap_model",
    "unwrap_optimizer",
    "world_size",
]

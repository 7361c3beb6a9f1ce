"""Says which rank this is."""

import os
import sys
from typing import Any


def process_group() -> Any:
    """`torch.distributed`, if it is running with more than one rank."""
    dist = sys.modules.get("torch.distributed")
    running = dist is not None and dist.is_available() and dist.is_initialized()
    return dist if dist is not None and running and dist.get_world_size() > 1 else None


def is_lead() -> bool:
    """Whether this is global rank zero, also before the process group exists."""
    if dist := process_group():
        return bool(dist.get_rank() == 0)
    if os.environ.get("WORLD_SIZE", "1") in ("", "1"):
        return True
    # Lightning's launcher sets the last two alone.
    names = ["RANK"] if "RANK" in os.environ else ["LOCAL_RANK", "NODE_RANK"]
    return all(os.environ.get(name, "0") in ("", "0") for name in names)


def world_size() -> int:
    return int(dist.get_world_size()) if (dist := process_group()) else 1


def mean_over_ranks(value: float, device: Any) -> float:
    """A blocking collective, for work that every rank is known to be doing."""
    if not (dist := process_group()):
        return value
    torch = sys.modules["torch"]
    total = torch.tensor(value, dtype=torch.float64, device=device)
    dist.all_reduce(total)
    return float(total) / int(dist.get_world_size())

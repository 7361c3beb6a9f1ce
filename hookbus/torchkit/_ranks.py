"""Which rank this is, and how ranks share values without ever waiting for each other."""

import itertools
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import msgspec
import numpy as np

from hookbus.torchkit._tensors import HostCopy, is_tensor

_PEER_TIMEOUT = 15.0
_exchanges = itertools.count()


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


class Gathered:
    """Every rank's values for one update, rank zero's first."""

    def __init__(self) -> None:
        self.future: Future[list[dict[str, Any]]] = Future()

    def ready(self) -> bool:
        return self.future.done()

    def result(self) -> list[dict[str, Any]]:
        return self.future.result()


class Exchange:
    """Passes values to rank zero through the group's key-value store, on a thread.

    A collective would hang if one rank had no bus, or had a plugin fail. A missing key cannot.
    """

    def __init__(self, dist: Any, step: int, on_fault: Callable[[str, Exception], None]) -> None:
        self._store = dist.PrefixStore(
            f"hookbus/{next(_exchanges)}", dist.group.WORLD.get_group_store()
        )
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._on_fault = on_fault
        self._silent: dict[str, set[int]] = {}
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._store.set(f"step/{self._rank}", str(step))
        self._thread = threading.Thread(target=self._work, name="hookbus-exchange", daemon=True)
        self._thread.start()

    def lead_step(self) -> int | None:
        """The step that rank zero began the fit with, known after a shared backward pass."""
        return int(self._store.get("step/0")) if self._store.check(["step/0"]) else None

    def gather(self, topic: str, update: int, values: Mapping[str, Any]) -> Gathered:
        gathered = Gathered()
        copies = {name: HostCopy(v) if is_tensor(v) else v for name, v in values.items()}
        self._jobs.put((topic, update, copies, gathered.future))
        return gathered

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join(_PEER_TIMEOUT)

    def _work(self) -> None:
        for topic, update, copies, future in iter(self._jobs.get, None):
            shares = []
            try:
                own = {k: v.result() if isinstance(v, HostCopy) else v for k, v in copies.items()}
                shares.append(own)
                if self._rank:
                    packed = msgspec.msgpack.encode(own, enc_hook=lambda a: np.asarray(a).tolist())
                    self._store.set(f"{topic}/{update}/{self._rank}", packed)
                else:
                    shares += self._collect(topic, update)
            except Exception as error:
                self._on_fault("the exchange between ranks", error)
            future.set_result(shares)

    def _collect(self, topic: str, update: int) -> list[dict[str, Any]]:
        keys = {rank: f"{topic}/{update}/{rank}" for rank in range(1, self._size)}
        if topic not in self._silent:
            self._silent[topic] = {r for r in keys if not self._store.check([f"step/{r}"])}
        awaited = [key for rank, key in keys.items() if rank not in self._silent[topic]]
        deadline = time.monotonic() + _PEER_TIMEOUT
        while awaited and not (arrived := self._store.check(awaited)):
            if time.monotonic() > deadline:
                break
            time.sleep(0.02)
        if len(awaited) < len(keys) or not arrived:
            self._silent[topic] = {r for r, key in keys.items() if not self._store.check([key])}
            awaited = [key for rank, key in keys.items() if rank not in self._silent[topic]]
            if self._silent[topic]:
                ranks = sorted(self._silent[topic])
                self._on_fault(
                    f"gathering {topic}",
                    TimeoutError(f"ranks {ranks} sent nothing, so are left out"),
                )
        packed = self._store.multi_get(awaited) if awaited else []
        for key in awaited:
            self._store.delete_key(key)
        return [msgspec.msgpack.decode(share) for share in packed]

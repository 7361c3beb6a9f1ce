"""Shares values between ranks, without a collective."""

import itertools
import queue
import threading
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, Protocol

import msgspec
import numpy as np

from hookbus.torchkit._ranks import process_group
from hookbus.torchkit._stop_agreement import PEER_TIMEOUT, StopAgreement, wait_for_keys
from hookbus.torchkit._tensors import HostCopy, is_tensor

_LEAD_TIMEOUT = 60.0
_exchanges = itertools.count()


class Faults(Protocol):
    def report(self, source: str, error: Exception) -> None: ...

    def notice(self, source: str, message: str) -> None: ...


class Gathered:
    """Waits for every rank's values for one update, rank zero's first."""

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

    def __init__(self, dist: Any, step: int, faults: Faults) -> None:
        self._store = dist.PrefixStore(
            f"hookbus/{next(_exchanges)}", dist.group.WORLD.get_group_store()
        )
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._on_fault = faults.report
        self._turns: Counter[str] = Counter()
        self._unanswered: set[str] = set()
        self.stops = StopAgreement(
            self._store, self._rank, self._size, lambda text: faults.notice("loop.stop", text)
        )
        self._silent: dict[str, set[int]] = {}
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._store.set(f"step/{self._rank}", str(step))
        self._thread = threading.Thread(target=self._work, name="hookbus-exchange", daemon=True)
        self._thread.start()

    def lead_step(self) -> int | None:
        """The step that rank zero began the fit with, known after a shared backward pass."""
        return int(self._store.get("step/0")) if self._store.check(["step/0"]) else None

    def lead_value(self, topic: str, value: float) -> float | None:
        """Return what rank zero gives in the same call, or None if it does not make one."""
        self._turns[topic] += 1
        key = f"lead/{topic}/{self._turns[topic]}"
        if self._rank == 0:
            self._store.set(key, repr(value))
            return value
        if topic in self._unanswered or not wait_for_keys(self._store, [key], _LEAD_TIMEOUT):
            self._unanswered.add(topic)
            return None
        return float(self._store.get(key))

    def gather(self, topic: str, update: int, values: Mapping[str, Any]) -> Gathered:
        gathered = Gathered()
        copies = {name: HostCopy(v) if is_tensor(v) else v for name, v in values.items()}
        self._jobs.put((topic, update, copies, gathered.future))
        return gathered

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join(PEER_TIMEOUT)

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
        arrived = not awaited or wait_for_keys(self._store, awaited)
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


def open_exchange(step: int, faults: Faults) -> Exchange | None:
    """Return None if there is only one rank."""
    dist = process_group()
    return None if dist is None else Exchange(dist, step, faults)

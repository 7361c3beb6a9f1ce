"""Logs statistics and histograms of weights and gradients."""

import fnmatch
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from hookbus.errors import expect, expect_count
from hookbus.hookspecs import hookimpl
from hookbus.loop import Loop
from hookbus.media import MOST_BINS, Histogram
from hookbus.plugins import _moments as moments
from hookbus.plugins._structure import graph, summary
from hookbus.torchkit import is_lead, is_sharded, is_tensor, world_size


class Watch:
    """Measures the model just before every `every`-th update, and does nothing in between.

    Args:
        every: Steps between two measurements.
        log: Which tensors get their own statistics. `grad/norm` is always logged.
        include: Globs for parameter names, or a function of the name. The default is all.
        bins: Bins in a histogram, or 0 for none.
        summary: Log a table of the layers at the start of each fit.
        graph: Log the model's graph as text at the start of each fit.
    """

    def __init__(
        self,
        every: int = 100,
        *,
        log: Literal["weights", "gradients", "both"] = "both",
        include: str | Sequence[str] | Callable[[str], bool] = "*",
        bins: int = 64,
        summary: bool = False,
        graph: bool = False,
    ) -> None:
        expect_count("every", every)
        valid = log in ("weights", "gradients", "both")
        expect("log", log, valid, '"weights", "gradients" or "both"')
        expect("bins", bins, bins in range(MOST_BINS + 1), f"a whole number from 0 to {MOST_BINS}")
        self._include = [include] if isinstance(include, str) else include
        valid = callable(self._include) or (
            isinstance(self._include, list | tuple)
            and all(isinstance(g, str) for g in self._include)
        )
        expect("include", include, valid, "a glob, a list of globs or a function")
        self._every, self._bins, self._summary, self._graph = every, bins, summary, graph
        self._kinds = ("weights", "gradients") if log == "both" else (log,)
        self._taken: _Measurements | None = None

    @hookimpl
    def fit_start(self, loop: Loop) -> None:
        if self._summary:
            loop.bus.log({"model/summary": summary(loop.model)})
        if self._graph and is_lead():
            loop.bus.log({"model/graph": graph(loop.model)})
        names = [name for name, _ in loop.named_parameters()]
        if names and not any(map(self._included, names)):
            raise ValueError(
                f"include={self._include!r} matches none of {', '.join(names[:5])}, ..."
            )

    @hookimpl
    def clip_before(self, loop: Loop, gradients: Sequence[Any], step: int) -> None:
        if step % self._every:
            return
        clipped, lead = set(map(id, gradients)), is_lead()
        for name, parameter in loop.named_parameters():
            if id(parameter.grad) in clipped and (lead or is_sharded(parameter)):
                self._taken = self._taken or _Measurements(self._bins)
                self._taken.add_unclipped(name, parameter.grad)

    @hookimpl
    def batch_end(self, loop: Loop) -> None:
        if self._taken is not None and not loop.evaluating:
            self._taken = None  # No update came of it.

    @hookimpl
    def optimizer_before(self, loop: Loop, optimizer: Any) -> None:
        if loop.step % self._every:
            return
        taken = self._taken = self._taken or _Measurements(self._bins)
        owned = {id(p) for group in optimizer.param_groups for p in group["params"]}
        lead = is_lead()
        for name, parameter in loop.named_parameters():
            if not (lead or is_sharded(parameter)):
                continue
            included = self._included(name)
            if included and "weights" in self._kinds and f"weights/{name}" not in taken.sizes:
                taken.add(f"weights/{name}", parameter, 1.0, shown=True)
            if id(parameter) in owned and parameter.grad is not None:
                shown = included and "gradients" in self._kinds
                taken.add_gradient(name, parameter.grad, loop.grad_scale, shown)

    @hookimpl
    def step_end(self, loop: Loop) -> None:
        if (taken := self._taken) is None:
            return
        self._taken = None
        if taken.sharded:
            size = world_size()
            loop.log_gathered(
                "the shards of Watch",
                taken.pending,
                lambda ranks, _: taken.finish(ranks, complete=len(ranks) == size),
            )
        else:
            loop.log_later(taken.pending, lambda own, _: taken.finish([own], complete=True))

    def _included(self, name: str) -> bool:
        if callable(self._include):
            return self._include(name)
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self._include)


class _Measurements:
    """Holds one step's statistics. Those of a whole tensor on the host are finished at once."""

    def __init__(self, bins: int) -> None:
        self.sizes: dict[str, int] = {}
        self.sharded: set[str] = set()
        self.pending: dict[str, Any] = {}
        """Moments and samples that are on a GPU, or must meet those of other ranks."""
        self._bins = bins
        self._waiting: dict[str, bool] = {}
        self._values: dict[str, Any] = {}
        self._norms: dict[str, float] = {}
        self._unclipped: dict[str, weakref.ref[Any]] = {}
        self._clipped_after: dict[str, int] = {}
        self._in_norm: dict[str, str] = {}
        """The measurement that stands for each parameter in `grad/norm`."""

    def add_unclipped(self, name: str, gradient: Any) -> None:
        # Of two clippings in a row, the first counts. After an update, gradients may be new.
        if name not in self._in_norm and self._clipped_after.get(name) != len(self._in_norm):
            self._clipped_after[name] = len(self._in_norm)
            self._unclipped[name] = weakref.ref(gradient)
            self.add(f"unclipped/{name}", gradient, 1.0, shown=False)

    def add_gradient(self, name: str, gradient: Any, scale: Any, shown: bool) -> None:
        clipped = name in self._unclipped and self._unclipped[name]() is gradient
        self._in_norm[name] = f"{'unclipped' if clipped else 'gradients'}/{name}"
        if shown or not clipped:
            self.add(f"gradients/{name}", gradient, scale, shown)

    def add(self, key: str, tensor: Any, scale: Any, shown: bool) -> None:
        self.sizes[key] = tensor.numel()
        if is_sharded(tensor):
            self.sharded.add(key)
            self._waiting[key] = shown
            places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
            if any(place.is_partial() for place in tensor.placements):
                raise ValueError(f"{key} is not reduced yet, so no rank knows its values.")
            if any(place.is_replicate() and index for place, index in places):
                return  # Another rank holds the same values.
            tensor = tensor.to_local()
        rows, sample = moments.measure(tensor, scale, shown and self._bins > 0)
        sparse = moments.is_sparse(tensor)
        if key in self.sharded or is_tensor(rows):
            self._waiting[key] = shown
            self.pending[f"rows/{key}"], self.pending[f"sparse/{key}"] = rows, sparse
            self.pending[f"sample/{key}"] = sample if is_tensor(sample) else sample.copy()
        else:
            self._describe(key, [(sample, rows.tolist(), sparse)], shown)

    def finish(self, ranks: list[dict[str, Any]], complete: bool) -> dict[str, Any]:
        for key, shown in self._waiting.items():
            if complete or key not in self.sharded:
                parts = [
                    (
                        np.asarray(rank[f"sample/{key}"]),
                        np.asarray(rank[f"rows/{key}"]).tolist(),
                        rank[f"sparse/{key}"],
                    )
                    for rank in ranks
                    if f"rows/{key}" in rank
                ]
                self._describe(key, parts, shown)
        if self._in_norm and complete:
            self._values["grad/norm"] = math.hypot(
                *(self._norms[k] for k in self._in_norm.values())
            )
        return self._values

    def _describe(self, key: str, parts: list[moments.Part], shown: bool) -> None:
        found = moments.merge([row for _, rows, _ in parts for row in rows])
        nonfinite = self.sizes[key] - (found.count if found else 0)
        self._norms[key] = math.nan if nonfinite else found.norm if found else 0.0
        if not shown:
            return
        self._values[f"{key}/nonfinite"] = float(nonfinite)
        if found is None:
            return
        for name in ("min", "max", "mean", "std", "norm"):
            self._values[f"{key}/{name}"] = getattr(found, name)
        if self._bins:
            counts, low, high = moments.histogram(found, parts, self._bins, nonfinite)
            self._values[key] = Histogram.from_counts(counts, low, high, nonfinite)

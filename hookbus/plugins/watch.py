"""Logs statistics and histograms of weights and gradients."""

import fnmatch
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from hookbus import moments
from hookbus.distributed import is_lead, world_size
from hookbus.errors import expect, expect_count
from hookbus.hookspecs import hookimpl
from hookbus.loop import Loop
from hookbus.media import Histogram
from hookbus.media.histogram import MOST_BINS
from hookbus.models import named_parameters
from hookbus.structure import graph, summary
from hookbus.tensors import is_sharded


class Watch:
    """Looks at the model just before every `every`-th update, and does nothing in between.

    Args:
        every: Steps between two looks.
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
        self._measured: dict[str, Any] = {}
        self._sizes: dict[str, int] = {}
        self._sharded: set[str] = set()

    @hookimpl
    def fit_start(self, loop: Loop) -> None:
        if self._summary:
            loop.bus.log({"model/summary": summary(loop.model)})
        if self._graph and is_lead():
            loop.bus.log({"model/graph": graph(loop.model)})
        names = [name for name, _ in named_parameters(loop.model)]
        if names and not any(map(self._included, names)):
            raise ValueError(
                f"include={self._include!r} matches none of {', '.join(names[:5])}, ..."
            )

    @hookimpl
    def optimizer_before(self, loop: Loop, optimizer: Any) -> None:
        if loop.step % self._every:
            return
        owned = {id(p) for group in optimizer.param_groups for p in group["params"]}
        lead = is_lead()
        for name, parameter in named_parameters(loop.model):
            if not (lead or is_sharded(parameter)):
                continue
            unseen = f"weights/{name}" not in self._sizes
            if unseen and "weights" in self._kinds and self._included(name):
                self._measure(f"weights/{name}", parameter, 1.0, shown=True)
            if id(parameter) in owned and parameter.grad is not None:
                shown = "gradients" in self._kinds and self._included(name)
                self._measure(f"gradients/{name}", parameter.grad, loop.grad_scale, shown)

    @hookimpl
    def step_end(self, loop: Loop) -> None:
        if not self._sizes:
            return
        measured, sizes, sharded = self._measured, self._sizes, self._sharded
        self._measured, self._sizes, self._sharded = {}, {}, set()
        if sharded:
            size = world_size()
            loop.log_gathered(
                "the shards of Watch",
                measured,
                lambda ranks, _: self._finish(
                    ranks, sizes, set() if len(ranks) == size else sharded
                ),
            )
        else:
            loop.log_later(measured, lambda own, _: self._finish([own], sizes, set()))

    def _included(self, name: str) -> bool:
        if callable(self._include):
            return self._include(name)
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self._include)

    def _measure(self, key: str, tensor: Any, scale: Any, shown: bool) -> None:
        self._sizes[key] = tensor.numel() if shown else -tensor.numel()
        if is_sharded(tensor):
            self._sharded.add(key)
            places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
            if any(place.is_partial() for place in tensor.placements):
                raise ValueError(f"{key} is not reduced yet, so no rank knows its values.")
            if any(place.is_replicate() and index for place, index in places):
                return  # Another rank holds the same values.
            tensor = tensor.to_local()
        wanted = shown and self._bins > 0
        rows, sample = moments.measure(tensor, scale, wanted)
        self._measured[f"rows/{key}"] = rows
        if wanted:
            self._measured[f"sample/{key}"] = sample
            self._measured[f"sparse/{key}"] = moments.is_sparse(tensor)

    def _finish(
        self, ranks: list[dict[str, Any]], sizes: dict[str, int], incomplete: set[str]
    ) -> dict[str, Any]:
        values: dict[str, Any] = {}
        totals: defaultdict[str, list[float]] = defaultdict(list)
        for key, size in sizes.items():
            if key in incomplete:
                continue
            holders = [rank for rank in ranks if f"rows/{key}" in rank]
            rows = [np.asarray(rank[f"rows/{key}"]).tolist() for rank in holders]
            found = moments.merge([row for part in rows for row in part])
            nonfinite = abs(size) - (found.count if found else 0)
            totals[key.partition("/")[0]].append(
                math.nan if nonfinite else found.norm if found else 0
            )
            if size < 0:
                continue
            values[f"{key}/nonfinite"] = float(nonfinite)
            if found is None:
                continue
            for name in ("min", "max", "mean", "std", "norm"):
                values[f"{key}/{name}"] = getattr(found, name)
            if self._bins:
                parts = [
                    (np.asarray(rank[f"sample/{key}"]), part, rank[f"sparse/{key}"])
                    for rank, part in zip(holders, rows, strict=True)
                ]
                counts, low, high = moments.histogram(found, parts, self._bins)
                values[key] = Histogram.from_counts(counts, low, high, nonfinite)
        if totals["gradients"] and not incomplete:
            values["grad/norm"] = math.hypot(*totals["gradients"])
        return values

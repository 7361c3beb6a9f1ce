"""Exact statistics and a histogram of a tensor, in pieces that can be merged across ranks."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hookbus.media import bin_range, count_bins
from hookbus.torchkit import is_remote

SAMPLE = 2**15
"""Values that a larger tensor's histogram is drawn from."""
_CHUNK = 2**16
"""Values that are converted at a time on the host: half a megabyte, which stays in cache."""
_DEVICE_CHUNKS = 16
_FIELDS = 6
"""A chunk's finite count, minimum, maximum, scale, scaled mean and scaled squared deviations."""

Part = tuple[NDArray[Any], list[list[float]], bool]
"""One shard's sample, its rows, and whether it is sparse."""


def measure(tensor: Any, scale: Any = 1.0, histogram: bool = True) -> tuple[Any, Any]:
    """A row of moments for each chunk, and a sample of values, of `tensor / scale`.

    On a GPU both are tensors, and nothing here waits for them. On the host, the sample of a
    small tensor is a view of it.
    """
    flat, zeros = _flatten(tensor)
    if is_remote(flat):
        rows, sample = _on_device(flat, scale, histogram)
        if is_sparse(tensor):
            blank = rows.new_zeros(1, _FIELDS)
            blank[0, 0] = zeros
            rows = sys.modules["torch"].cat([rows, blank])
        return rows, sample
    factor = float(scale)
    torch = sys.modules["torch"]
    flat = flat.cpu()
    native = flat.dtype in (torch.float32, torch.float64)
    values = flat.numpy() if native else flat
    found = [
        _on_host(values[i : i + _CHUNK] if native else flat[i : i + _CHUNK].float().numpy(), factor)
        for i in range(0, len(flat), _CHUNK)
    ]
    rows = np.array([*found, *[(zeros, 0, 0, 0, 0, 0)] * is_sparse(tensor)], dtype=float)
    if not histogram:
        return rows, np.empty(0)
    picked = values if len(flat) <= SAMPLE else values[_positions(len(flat))]
    sample = picked if native else picked.float().numpy()
    return rows, sample if factor == 1 else np.divide(sample, factor, dtype=np.float64)


def _flatten(tensor: Any) -> tuple[Any, int]:
    """The stored values in one dimension, and how many zeros a sparse layout leaves out."""
    torch = sys.modules["torch"]
    tensor, zeros = tensor.detach(), 0
    if type(tensor) is not torch.Tensor:
        tensor = tensor.as_subclass(torch.Tensor)
    if tensor.layout != torch.strided:
        values = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
        tensor, zeros = values, tensor.numel() - values.numel()
    if tensor.is_complex():
        tensor = tensor.abs()
    if not tensor.is_contiguous():  # In memory order, channels-last needs no copy.
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.reshape(-1), zeros


_PLACES = (np.arange(SAMPLE) + np.random.default_rng(0).random(SAMPLE)) / SAMPLE
"""One random place in each of `SAMPLE` equal stretches, from a generator of our own."""


def _positions(count: int) -> NDArray[np.intp]:
    positions: NDArray[np.intp] = (_PLACES * count).astype(np.intp)
    return positions


def _on_host(chunk: NDArray[Any], factor: float) -> tuple[float, ...]:
    low, high = float(chunk.min()), float(chunk.max())
    if not (math.isfinite(low) and math.isfinite(high)):
        chunk = chunk[np.isfinite(chunk)]
        if not chunk.size:
            return (0.0,) * _FIELDS
        low, high = float(chunk.min()), float(chunk.max())
    values, size = chunk.astype(np.float64), 1.0
    if not 1e-100 < max(-low, high) < 1e100:  # Squares would leave the range of a float64.
        size = max(-low, high)
        values /= size or 1.0
    mean = float(values.sum()) / values.size
    squares = float(values @ values)
    spread = squares - mean * mean * values.size
    if spread < squares * 1e-4:  # The subtraction has lost too many digits.
        values -= mean
        spread = float(values @ values)
    return values.size, low / factor, high / factor, size / factor, mean, spread


def _on_device(flat: Any, scale: Any, histogram: bool) -> tuple[Any, Any]:
    torch = sys.modules["torch"]
    rows = [flat.new_zeros(_FIELDS, dtype=torch.float64)]
    for chunk in flat.split(max(-(-len(flat) // _DEVICE_CHUNKS), 2**20)) if len(flat) else ():
        finite = chunk.isfinite()
        values = chunk.to(torch.float64, copy=True).div_(scale)
        count, absent = finite.sum(), ~finite
        low = values.masked_fill_(absent, math.inf).min()
        high = values.masked_fill_(absent, -math.inf).max()
        size = torch.maximum(-low, high).clamp(min=1e-300)
        mean = values.masked_fill_(absent, 0).div_(size).sum() / count.clamp(min=1)
        spread = values.sub_(mean).masked_fill_(absent, 0).square_().sum()
        rows.append(torch.stack([count.double(), low, high, size, mean, spread]))
    if not histogram:
        flat = flat[:0]
    elif len(flat) > SAMPLE:
        flat = flat[torch.from_numpy(_positions(len(flat))).to(flat.device, non_blocking=True)]
    return torch.stack(rows), flat.double() / scale


@dataclass(frozen=True)
class Moments:
    """Of the finite values. `std` is that of the population."""

    count: int
    min: float
    max: float
    mean: float
    std: float
    norm: float


def merge(rows: Sequence[Sequence[float]]) -> Moments | None:
    """None if no value is finite."""
    rows = [row for row in rows if row[0]]
    if not rows:
        return None
    size = max(row[3] for row in rows) or 1.0
    parts = [(n, mean * (s / size), spread * (s / size) ** 2) for n, _, _, s, mean, spread in rows]
    count = sum(n for n, _, _ in parts)
    mean = sum(n * m for n, m, _ in parts) / count
    spread = sum(part + n * (m - mean) ** 2 for n, m, part in parts)
    return Moments(
        int(count),
        min(row[1] for row in rows),
        max(row[2] for row in rows),
        mean * size,
        math.sqrt(spread / count) * size,
        math.sqrt(spread + count * mean * mean) * size,
    )


def is_sparse(tensor: Any) -> bool:
    return bool(tensor.layout != sys.modules["torch"].strided)


def histogram(
    moments: Moments, parts: Sequence[Part], bins: int, nonfinite: int
) -> tuple[list[int], float, float]:
    """Counts that add up to the finite count, and the range that they cover."""
    low, high = bin_range(moments.min, moments.max)
    shares = np.zeros(bins)
    for sample, rows, sparse in parts:
        if sparse:  # Its last row stands for the zeros that are not stored.
            *rows, zeros = rows
            shares += count_bins(np.zeros(1), low, high, bins) * zeros[0]
        finite = sample[np.isfinite(sample)] if nonfinite else sample
        if finite.size:
            counts = count_bins(finite, low, high, bins)
            if len(parts) == 1 and finite.size == moments.count:
                return counts.tolist(), low, high
            shares += counts * (sum(row[0] for row in rows) / finite.size)
    if not shares.any():  # The few finite values all escaped the sample.
        shares += count_bins(np.array([moments.mean]), low, high, bins)
    totals = np.rint(shares.cumsum() * (moments.count / shares.sum()))
    return np.diff(totals, prepend=0).astype(int).tolist(), low, high

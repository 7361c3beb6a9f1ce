import io
import math
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hookbus import records
from hookbus._journal.lines import Writer
from hookbus.media.base import Media, checked_caption, numeric
from hookbus.torchkit._tensors import HostCopy, is_remote, is_tensor

_CHANNELS = (1, 3, 4)
_ACCEPTED = (
    "a tensor or array of real numbers shaped (H, W), (C, H, W), (H, W, C), (N, C, H, W) or "
    "(N, H, W, C) with C of 1, 3 or 4, a PIL image, a path, or a matplotlib or plotly figure"
)


class Image(Media):
    """A picture. A batch becomes one grid.

    Floats from 0 to 1 and integers from 0 to 255 are shown as they are. Anything else, such as
    a normalised input, is stretched from its minimum to its maximum.
    """

    def __init__(self, data: Any, caption: object = None) -> None:
        self.caption = checked_caption(caption)
        self._encoded: bytes | None = None
        self.interactive = hasattr(data, "to_plotly_json")
        if isinstance(data, str | os.PathLike):
            data = _opened(Path(data))
        if self.interactive:
            self._encoded = data.to_json().encode()
        elif "matplotlib" in sys.modules and hasattr(getattr(data, "figure", None), "savefig"):
            buffer = io.BytesIO()
            data.figure.savefig(buffer, format="png")
            self._encoded = buffer.getvalue()
        else:
            if "PIL.Image" in sys.modules and isinstance(data, sys.modules["PIL.Image"].Image):
                kept = data.mode in ("L", "RGB", "RGBA", "F", "I", "I;16")
                data = (
                    data if kept else data.convert("RGBA" if data.has_transparency_data else "RGB")
                )
            data = numeric("Image", data, _ACCEPTED)
            self._channels_first = _has_channels_first(tuple(data.shape), is_tensor(data))
            self._pixels = HostCopy(data)
            self.waits = (self._pixels,) if is_remote(data) else ()

    def record(self, name: str, step: int, time: float, writer: Writer) -> records.Record:
        kind = records.Figure if self.interactive else records.Image
        return kind(name, self.save(writer), self.caption, step=step, time=time)

    def save(self, writer: Writer) -> Path:
        path = writer.new_file(".json" if self.interactive else ".png")
        if self._encoded is not None:
            (writer.folder / path).write_bytes(self._encoded)
        else:
            import PIL.Image  # Here, to keep it out of the trainer's start-up.

            pixels = _arranged(_as_bytes(self._pixels.result()), self._channels_first)
            # Compressing costs several times more than writing, and sinks do it off this thread.
            PIL.Image.fromarray(pixels).save(writer.folder / path, "png", compress_level=0)
        return path


def _opened(path: Path) -> Any:
    import PIL.Image

    if not path.is_file():
        raise FileNotFoundError(f"Image got the path {str(path)!r}, where there is no file.")
    try:
        with PIL.Image.open(path) as image:
            return image.copy()
    except OSError as error:
        raise ValueError(f"Image cannot read {str(path)!r} as a picture: {error}") from None


def _has_channels_first(shape: tuple[int, ...], tensor: bool) -> bool:
    if len(shape) == 2:
        return False
    if len(shape) in (3, 4):
        first, last = shape[-3] in _CHANNELS, shape[-1] in _CHANNELS
        if first or last:
            return first and (tensor or not last)  # On a tie, each library's own habit wins.
    raise ValueError(f"Image got the shape {shape}. It accepts {_ACCEPTED}.")


def _as_bytes(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    if pixels.dtype == np.uint8:
        return pixels
    whole = pixels.dtype.kind in "iu"
    low, high = float(pixels.min()), float(pixels.max())
    if not math.isfinite(high - low):
        finite = pixels[np.isfinite(pixels)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
        pixels = np.nan_to_num(pixels, nan=low, neginf=low, posinf=high)
    if whole and low >= 0 and high <= 255:
        return pixels.astype(np.uint8)
    if low < 0 or high > 1:
        pixels = (pixels.astype(np.float64) - low) / ((high - low) or 1)
    scaled: NDArray[np.uint8] = (pixels * np.float32(255) + np.float32(0.5)).astype(np.uint8)
    return scaled


def _arranged(pixels: NDArray[np.uint8], channels_first: bool) -> NDArray[np.uint8]:
    """One picture with its channels last, or with none if it is grey."""
    if channels_first:
        pixels = np.moveaxis(pixels, -3, -1)
    if pixels.ndim == 4:
        count, height, width, channels = pixels.shape
        columns = math.ceil(math.sqrt(count))
        rows = math.ceil(count / columns)
        tiles = np.pad(pixels, ((0, rows * columns - count), (0, 0), (0, 0), (0, 0)))
        grid = tiles.reshape(rows, columns, height, width, channels).swapaxes(1, 2)
        pixels = grid.reshape(rows * height, columns * width, channels)
    return pixels[..., 0] if pixels.ndim == 3 and pixels.shape[-1] == 1 else pixels

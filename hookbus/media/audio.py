import wave
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hookbus import records
from hookbus._journal.lines import Writer
from hookbus.media.base import Media, checked_caption, numeric
from hookbus.torchkit._tensors import HostCopy, is_remote

_MOST_CHANNELS = 8
_ACCEPTED = (
    "a tensor or array of floats, uint8, int16 or int32, shaped (T,), (C, T) or (T, C) "
    f"with at most {_MOST_CHANNELS} channels"
)


class Audio(Media):
    """A clip. Floats run from -1 to 1, and a louder clip is turned down, not clipped."""

    def __init__(self, data: Any, sample_rate: int, caption: object = None) -> None:
        if not (isinstance(sample_rate, int | float | np.integer) and 1 <= sample_rate <= 10**6):
            raise ValueError(
                f"Audio got the sample_rate {sample_rate!r}. It accepts 1 to 1,000,000 per second."
            )
        data = numeric("Audio", data, _ACCEPTED)
        dtype = str(data.dtype).removeprefix("torch.")
        if "float" not in dtype and dtype not in ("uint8", "int16", "int32"):
            raise TypeError(f"Audio got data of dtype {dtype}. It accepts {_ACCEPTED}.")
        if data.ndim not in (1, 2) or (data.ndim == 2 and min(data.shape) > _MOST_CHANNELS):
            raise ValueError(f"Audio got the shape {tuple(data.shape)}. It accepts {_ACCEPTED}.")
        self._rate = int(sample_rate)
        self._caption = checked_caption(caption)
        self._samples = HostCopy(data)
        self.waits = (self._samples,) if is_remote(data) else ()

    def record(self, name: str, step: int, time: float, writer: Writer) -> records.Audio:
        samples = _as_pcm(self._samples.result())
        if samples.ndim == 2 and samples.shape[0] < samples.shape[1]:
            samples = samples.T
        path = writer.new_file(".wav")
        with (writer.folder / path).open("wb") as target, wave.open(target, "wb") as file:
            file.setparams((samples.size // len(samples), 2, self._rate, len(samples), "NONE", ""))
            file.writeframes(np.ascontiguousarray(samples).data)
        return records.Audio(name, path, self._rate, self._caption, step=step, time=time)


def _as_pcm(samples: NDArray[Any]) -> NDArray[np.int16]:
    if samples.dtype == np.uint8:
        samples = (samples.astype(np.int16) - 128) << 8
    elif samples.dtype == np.int32:
        samples = samples >> 16
    elif samples.dtype.kind == "f":
        peak = float(max(samples.max(), -samples.min()))
        if not np.isfinite(peak):
            samples = np.nan_to_num(samples, posinf=0, neginf=0)
            peak = float(np.abs(samples).max())
        samples = samples * np.float32(32767 / max(peak, 1))
    return samples.astype(np.int16, copy=False)

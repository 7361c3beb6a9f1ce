from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from hookbus._journal.lines import Writer
from hookbus._text.messages import valid_text
from hookbus.records import Record
from hookbus.torchkit._tensors import Pending, is_tensor


class Media(ABC):
    """A value that becomes one record."""

    waits: Sequence[Pending] = ()
    """Copies from a GPU that must arrive before `record` is called."""

    @abstractmethod
    def record(self, name: str, step: int, time: float, writer: Writer) -> Record:
        """Write any files, and return the record that points to them."""


def numeric(who: str, data: Any, accepted: str) -> Any:
    """`data` as a non-empty tensor or array of real numbers, or an error that says why not."""
    if is_tensor(data):
        real = not data.is_complex()
        data = data.to_dense() if data.is_sparse else data
    else:
        given = type(data).__name__
        try:
            data = np.asarray(data)
        except ValueError:
            raise TypeError(f"{who} got a ragged {given}. It accepts {accepted}.") from None
        if data.ndim == 0 and data.dtype.kind not in "biuf":
            raise TypeError(f"{who} got a {given}. It accepts {accepted}.")
        real = data.dtype.kind in "biuf"
    if not real:
        raise TypeError(f"{who} got data of dtype {data.dtype}. It accepts {accepted}.")
    if 0 in data.shape:
        raise ValueError(f"{who} got empty data of shape {tuple(data.shape)}.")
    return data


def checked_caption(caption: object) -> str:
    return "" if caption is None else valid_text(str(caption))

"""Copied into a model that brings its own predictor, as the entry point that MLflow calls."""

import pickle
from pathlib import Path
from typing import Any


class _Model:
    def __init__(self, folder: Path) -> None:
        self._predict = pickle.loads((folder / "predictor.pkl").read_bytes())(folder)

    def predict(self, data: Any, params: Any = None) -> Any:
        return self._predict(data)


def _load_pyfunc(path: str) -> _Model:
    return _Model(Path(path))

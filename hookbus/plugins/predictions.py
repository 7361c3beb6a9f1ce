"""Logs a few inputs with their prediction and ground truth."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hookbus.errors import SetupError, expect, expect_count
from hookbus.hookspecs import hookimpl
from hookbus.loop import Loop
from hookbus.media import Image, Table
from hookbus.torchkit import RandomState, has_forward, is_sharded, is_tensor

Examples = tuple[Any, Any, Any]
"""Inputs, predictions and ground truths, each with one item for each sample."""

_COLUMNS = ("input", "prediction", "ground_truth")
_LONGEST_LIST = 64


class Predictions:
    """Logs the first `n` samples of each evaluation, and with `train=True` of each epoch.

    Args:
        n: How many samples.
        train: Also log training samples.
        classes: Names for class numbers.
        extract: `extract(batch, output)` returns inputs, predictions and ground truths, or None
            to skip the batch. The default takes `predictions` and `ground_truths` from the
            step's output, or else runs the model on the samples.
    """

    def __init__(
        self,
        n: int = 8,
        *,
        train: bool = False,
        classes: Sequence[str] | None = None,
        extract: Callable[[Any, Any], Examples | None] | None = None,
    ) -> None:
        expect_count("n", n)
        expect("extract", extract, extract is None or callable(extract), "a function")
        valid = classes is None or (hasattr(classes, "__len__") and not isinstance(classes, str))
        expect("classes", classes, valid, "a list of names")
        self._n, self._train, self._extract = n, train, extract
        self._classes = [] if classes is None else list(classes)
        self._rows: dict[bool, list[list[Any]]] = {False: [], True: []}

    @hookimpl
    def batch_end(self, loop: Loop, batch: Any, output: Any) -> None:
        rows = self._rows[loop.evaluating]
        wanted = self._n - len(rows)
        if wanted <= 0 or batch is None or not (loop.evaluating or self._train):
            return
        if not loop.is_writer:
            return
        extract = self._extract
        examples = extract(batch, output) if extract else _examples(loop, batch, output, wanted)
        if examples is not None:
            columns = [_first(column, wanted) for column in examples]
            rows += map(list, zip(*columns, strict=False))

    @hookimpl
    def evaluation_end(self, loop: Loop) -> None:
        self._log(loop)

    @hookimpl
    def epoch_end(self, loop: Loop) -> None:
        self._log(loop)

    def _log(self, loop: Loop) -> None:
        rows, self._rows[loop.evaluating] = self._rows[loop.evaluating], []
        name = f"{loop.phase}/predictions"
        cells = {f"{r}/{c}": cell for r, row in enumerate(rows) for c, cell in enumerate(row)}

        def finish(host: dict[str, Any], step: int) -> dict[str, Any]:
            table = [self._row(*(host[f"{r}/{c}"] for c in range(3))) for r in range(count)]
            pictures = {
                f"{name}/{r}": row[0] for r, row in enumerate(table) if isinstance(row[0], Image)
            }
            return {name: Table(table, columns=_COLUMNS), **pictures}

        if count := len(rows):
            loop.log_later(cells, finish)

    def _row(self, sample: Any, prediction: Any, truth: Any) -> list[Any]:
        if _is_class(truth) and getattr(prediction, "ndim", 0) > getattr(truth, "ndim", 0):
            # Scores, with the classes first for a picture and last for a sequence.
            axis = 0 if prediction.ndim == 3 else -1
            if prediction.shape[axis] > 1:
                prediction = prediction.argmax(axis)
        predicted, true = self._cell(prediction, named=True), self._cell(truth, named=True)
        shown = self._cell(sample, named=False)
        if isinstance(shown, Image) and not isinstance(predicted, Image):
            shown.caption = f"prediction: {predicted}, ground truth: {true}"
        return [shown, predicted, true]

    def _cell(self, value: Any, named: bool) -> Any:
        shape = getattr(value, "shape", None)
        if shape is not None:
            grey = len(shape) == 2 and min(shape) > 4
            if grey or (len(shape) == 3 and {shape[0], shape[-1]} & {1, 3, 4}):
                return Image(value)
            flat = value.ravel()
            items = [
                f"{x:.4g}" if isinstance(x, float) else x for x in flat[:_LONGEST_LIST].tolist()
            ]
            if len(flat) != 1:
                return f"[{', '.join(map(str, items))}{', ...' * (len(flat) > _LONGEST_LIST)}]"
            value = flat.item()
        if named and isinstance(value, int) and 0 <= value < len(self._classes):
            return str(self._classes[value])
        return value


def _is_class(truth: Any) -> bool:
    return isinstance(truth, int) or (hasattr(truth, "dtype") and truth.dtype.kind in "iu")


def _first(column: Any, count: int) -> list[Any]:
    if column is None:
        return [None] * count
    if is_tensor(column):
        return list(column[:count].detach().as_subclass(sys.modules["torch"].Tensor).clone())
    return list(column[:count])


def _examples(loop: Loop, batch: Any, output: Any, count: int) -> Examples:
    inputs, truths = _split(batch)
    if isinstance(output, Mapping) and output.get("predictions") is not None:
        predictions, truths = output["predictions"], output.get("ground_truths", truths)
    else:
        predictions = _predict(loop.model, inputs, count)
    return _leading(inputs), _leading(predictions), truths


def _split(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        key = next((k for k in ("labels", "label", "targets", "target", "y") if k in batch), None)
        return {k: v for k, v in batch.items() if k != key}, batch.get(key)
    if isinstance(batch, list | tuple) and len(batch) > 1:
        return batch[:-1], batch[-1]
    return batch if isinstance(batch, list | tuple) else [batch], None


def _leading(value: Any) -> Any:
    """The first tensor of a model's several inputs or outputs."""
    if isinstance(value, Mapping):
        return _leading(value.get("logits", next(iter(value.values()))))
    if isinstance(value, list | tuple) and value and is_tensor(value[0]) and value[0].ndim:
        return value[0]
    return value


def _predict(model: Any, inputs: Any, count: int) -> Any:
    """An extra forward pass that leaves the modes, batch-norm statistics and RNGs alone."""
    torch = sys.modules["torch"]
    weight = next(model.parameters())
    if is_sharded(weight) or not has_forward(model):
        raise SetupError(
            "Predictions cannot run this model itself. Return predictions and ground_truths "
            "from the step, or pass extract=."
        )

    def head(value: Any) -> Any:
        return value[:count].to(weight.device) if is_tensor(value) else value[:count]

    modes, random = [(module, module.training) for module in model.modules()], RandomState()
    try:
        for module, _ in modes:
            module.training = False
        with torch.no_grad():
            if not isinstance(inputs, Mapping):
                return model(*map(head, inputs))
            if inputs.keys() & inspect.signature(model.forward).parameters.keys():
                return model(**{name: head(value) for name, value in inputs.items()})
            return model(head(_leading(inputs)))
    finally:
        for module, training in modes:
            module.training = training
        random.restore()

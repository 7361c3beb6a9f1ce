"""Relays evaluations, and finds the one that a logged metric belongs to."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from hookbus.adapterkit import Adapter, LoaderNames, Relay, guarded, guarded_around, split_phase
from hookbus.loop import Phase

Place: TypeAlias = tuple[Phase, str | None]
"""A phase, and the name of a set of data."""


class Evaluations(Relay):
    """An evaluation stays open after its loop, since subclasses add metrics before they log."""

    def __init__(self, loop: Adapter, when_done: Callable[[], None]) -> None:
        super().__init__(loop)
        self._when_done = when_done
        self._names: dict[str, LoaderNames] = {}
        self._places: dict[str, Place] = {}
        """Of the latest evaluation with each prefix."""
        self._place: Place = ("val", None)
        self._source: tuple[Any, Any] = (None, None)
        """The latest loader, and the dataset that it was made from."""
        self._depth = 0
        self._pending: Mapping[str, Any] = {}
        self._reported: set[str] = set()
        self._unlogged: dict[str, tuple[int, Any]] = {}
        """Reported without `Trainer.log`, which may yet be called with it."""

    @guarded_around
    def evaluate(self, evaluate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._depth:
            self._place, self._reported = ("val", None), set()
        self._depth, result = self._depth + 1, None
        try:
            result = evaluate(*args, **kwargs)
            return result
        finally:
            self._end(getattr(result, "metrics", result))
            self._depth -= 1
            if not self._depth:
                self._when_done()

    @guarded_around
    def get_dataloader(self, get: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # The loader's own dataset is a new object each time, without the unused columns.
        loader = get(*args, **kwargs)
        given, own = next(iter((*args, *kwargs.values())), None), self.loop.trainer.eval_dataset
        self._source = loader, own if given is None else own[given] if type(given) is str else given
        return loader

    @guarded_around
    def evaluation_loop(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._end(None)
        prefix = args[4] if len(args) > 4 else kwargs.get("metric_key_prefix", "eval")
        self._start(prefix, args[0] if args else kwargs["dataloader"])
        try:
            output = run(*args, **kwargs)
        except BaseException:
            self.loop.events.evaluation_end()
            raise
        self._pending = output.metrics or {}
        self._reported.difference_update(self._pending)
        if not self._depth:
            self._end(None)
        return output

    @guarded_around
    def prediction_step(
        self, step: Callable[..., Any], /, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.loop.evaluating:
            return step(model, inputs, *args, **kwargs)
        self.loop.events.batch_start(copy.copy(inputs))
        _, logits, labels = output = step(model, inputs, *args, **kwargs)
        self.loop.events.batch_end({"predictions": logits, "ground_truths": labels})
        return output

    @guarded
    def _start(self, prefix: str, loader: Any) -> None:
        trainer, (made, source), self._source = self.loop.trainer, self._source, (None, None)
        own = trainer.eval_dataset
        if isinstance(own, Mapping):
            own = own.get(prefix.removeprefix("eval_"))
        elif prefix != "eval" and source is not own:
            own = None
        names = self._names.setdefault(prefix, LoaderNames(prefix))
        data = source if made is loader else loader
        self._place = names.identify(data, self.loop.step, training=trainer.train_dataset, own=own)
        self._places[prefix] = self._place
        self.loop.events.evaluation_start(self._place[0])

    @guarded
    def _end(self, returned: Any) -> None:
        """Report what was computed and never logged, as `predict` does, and end the evaluation."""
        pending, self._pending = self._pending, {}
        found = {**pending, **(returned if isinstance(returned, Mapping) else {})}
        found.pop("epoch", None), found.pop("num_input_tokens_seen", None)
        fresh = {key: value for key, value in found.items() if key not in self._reported}
        self._report(fresh, inside=True)
        self._unlogged.update({key: (self.loop.step, value) for key, value in fresh.items()})
        self.loop.events.evaluation_end()

    def take(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        """Report the evaluation results among logged values, and return the others."""
        fresh = {}
        for key, value in logs.items():
            step, earlier = self._unlogged.pop(key, (None, None))
            if step != self.loop.step or earlier is not value:
                fresh[key] = value
        return self._report(fresh, inside=self._depth > 0)

    def _report(self, values: Mapping[str, Any], inside: bool) -> dict[str, Any]:
        events, others = self.loop.events, {}
        groups: defaultdict[Place, dict[str, Any]] = defaultdict(dict)
        for key, value in values.items():
            if found := self._locate(str(key), inside):
                groups[found[0]][found[1]] = value
            else:
                others[key] = value
        self._reported.update(values)
        for place, metrics in groups.items():
            if events.evaluating and place == self._place:
                events.report(metrics, place[1])
            else:
                events.log(metrics, *place)
        return others

    def _locate(self, key: str, inside: bool) -> tuple[Place, str] | None:
        for prefix in sorted(self._places, key=len, reverse=True):
            place = self._places[prefix]
            # Outside an evaluation, `train_runtime` is the fit's own.
            if key.startswith((f"{prefix}_", f"{prefix}/")) and (inside or prefix != "train"):
                return place, key[len(prefix) + 1 :]
        if not inside:
            return None
        phase, rest = split_phase(key)
        return ((phase, None), rest) if phase and rest else (self._place, key)

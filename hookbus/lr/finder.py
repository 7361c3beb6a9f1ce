"""`find_lr`: one implementation for every framework."""

import inspect
from contextlib import ExitStack
from typing import Any, Literal

from hookbus.adapterkit import RateSearch
from hookbus.adapterkit._attachment import attachment_of
from hookbus.bus import Bus, adapter_class, silent_bus
from hookbus.errors import SetupError, check_options, expect, expect_count
from hookbus.loop import MakeFeed
from hookbus.lr.driver import Driver
from hookbus.lr.plans import Search, Sweep
from hookbus.lr.result import LRResult
from hookbus.lr.rules import smooth
from hookbus.media import Image, Table
from hookbus.torchkit import _ranks as distributed
from hookbus.torchkit._snapshot import Snapshot


def find_lr(
    trainer: object,
    /,
    *fit_args: Any,
    method: Literal["search", "sweep"] | None = None,
    run_length: int | None = None,
    progress: bool = True,
    **options: Any,
) -> LRResult:
    """Find a learning rate, and leave the trainer exactly as it was.

    Pass the trainer, what its fit call takes, and what `wrap` needs unless it is wrapped.

    Args:
        method: The default is "search", or "sweep" if one of the sweep's options is given.
        run_length: The optimizer steps planned for the real run.
        progress: Show a progress bar.
        **options: For the search, `budget`. For the sweep, `num_iter`, `start_lr`, `end_lr`,
            `step_mode`, `smooth_f`, `diverge_th` and `rule`.
    """
    plan = _plan(method, options)
    if run_length is not None:
        expect_count("run_length", run_length)
    attachment = attachment_of(trainer)
    wrapped = attachment.loop if attachment else None
    cls = adapter_class(
        trainer, options.pop("adapter", None) or (type(wrapped) if wrapped else None)
    )
    wrap_options = {**(wrapped.options if wrapped else {}), **_take(options, cls)}
    check_options("find_lr", cls, wrap_options, trainer)
    loop = cls(trainer, **wrap_options)
    own = loop.rate_search()
    search = own or _QuietRun(loop)
    known = [*inspect.signature(Sweep).parameters, "budget", "method", "run_length"]
    run = own.run if own else loop.run_quietly
    check_options("find_lr", run, options, None, None, *fit_args, also_known=known)
    from tqdm.auto import tqdm

    with ExitStack() as stack:
        if attachment is not None:
            stack.enter_context(attachment.suspended())
        undo = Snapshot()
        stack.callback(undo.restore)
        hidden = not (progress and distributed.is_lead())
        bar = tqdm(total=plan.budget, desc="find_lr", leave=False, disable=hidden)
        driver = Driver(plan, search, run_length, undo, stack.enter_context(bar).update)
        stack.callback(driver.close)
        loop.bind(silent_bus([driver]), wrap_options)
        with loop.events.ending_fit():
            search.run(driver.feed, undo, *fit_args, **options)
    if driver.verdict is None:
        raise SetupError(
            f"The trainer stopped after {len(driver.losses)} updates, before find_lr had finished."
        )
    verdict, peaks = driver.verdict, driver.peaks
    losses = smooth(driver.losses, plan.smooth_f if isinstance(plan, Sweep) else 0)
    result = LRResult(
        verdict.suggestion,
        verdict.reason,
        verdict.plausible,
        None if verdict.suggestion is None else tuple(plan.spread(verdict.suggestion)),
        plan.schedule,
        {"lr": driver.rates, "loss": losses, "raw_loss": driver.losses},
        verdict.curves,
        lambda rates: search.apply_rates(rates, peaks),
    )
    if wrapped is not None:
        with wrapped.guarding("log_search"):
            _log(wrapped.bus, result)
    return result


class _QuietRun(RateSearch):
    """Searches with an adapter that implements only `run_quietly`."""

    def run(self, feed: MakeFeed, undo: Snapshot, /, *args: Any, **kwargs: Any) -> None:
        self.loop.run_quietly(feed, undo, *args, **kwargs)


def _take(options: dict[str, Any], function: Any) -> dict[str, Any]:
    names = options.keys() & inspect.signature(function).parameters.keys()
    return {name: options.pop(name) for name in sorted(names)}


def _plan(method: str | None, options: dict[str, Any]) -> Search | Sweep:
    expect("method", method, method in (None, "search", "sweep"), '"search" or "sweep"')
    given = {"search": _take(options, Search), "sweep": _take(options, Sweep)}
    method = method or ("sweep" if given["sweep"] else "search")
    for name in given["search" if method == "sweep" else "sweep"]:
        raise SetupError(f'The option {name} does not belong to method="{method}".')
    return Sweep(**given["sweep"]) if method == "sweep" else Search(**given["search"])


def _log(bus: Bus, result: LRResult) -> None:
    rows = [
        (curve.label, rate, loss)
        for curve in result.curves
        for rate, loss in zip(curve.rates, curve.losses, strict=True)
    ]
    values: dict[str, Any] = {
        "lr_find/curve": Table(rows, columns=["curve", "lr", "loss"]),
        "lr_find/plot": Image(result.figure(), caption=repr(result)),
    }
    if result.suggestion is not None:
        values["lr_find/suggestion"] = result.suggestion
    bus.log(values)

"""`find_lr`: one implementation for every framework."""

import inspect
from contextlib import ExitStack
from typing import Any, Literal

from hookbus._discovery import entry_points as discovery
from hookbus.adapterkit._adapter import Adapter, attached_to
from hookbus.bus import Bus
from hookbus.errors import SetupError, expect, expect_count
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
    cls, wrapped = discovery.adapter_for(trainer), attached_to(trainer)
    wrap_options = {**(wrapped.options if wrapped else {}), **_take(options, cls)}
    discovery.check_options("find_lr", cls, wrap_options, trainer)
    loop: Adapter = cls(trainer, **wrap_options)
    also_known = [*inspect.signature(Sweep).parameters, "budget", "method", "run_length"]
    discovery.check_options(
        "find_lr", loop.run_quietly, options, None, None, *fit_args, also_known=also_known
    )
    from tqdm.auto import tqdm

    with ExitStack() as stack:
        if wrapped is not None:
            stack.enter_context(wrapped.suspended())
        undo = Snapshot()
        stack.callback(undo.restore)
        hidden = not (progress and distributed.is_lead())
        bar = tqdm(total=plan.budget, desc="find_lr", leave=False, disable=hidden)
        driver = Driver(plan, run_length, undo, stack.enter_context(bar).update)
        stack.callback(driver.close)
        loop.bus = Bus.silent([driver])
        with loop.events.ending_fit():
            loop.run_quietly(driver.feed, undo, *fit_args, **options)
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
        lambda rates: loop.apply_rates(rates, peaks),
    )
    if wrapped is not None:
        with wrapped.guarded("logging the rate search"):
            _log(wrapped.bus, result)
    return result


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

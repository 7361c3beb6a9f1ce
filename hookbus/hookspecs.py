"""Every hook that a plugin or sink can implement. An implementation takes any of the arguments.

    fit_start
    for each epoch:
        epoch_start
        for each training batch:
            batch_start
            forward and backward
            for each optimizer that really updates on this batch:
                clip_before             # if its gradients are clipped
                optimizer_before        # the first one moves loop.step
                optimizer.step()
                optimizer_after
            if one did:
                step_end
            or, if the gradients were thrown away:
                step_skipped
            batch_end
        evaluation_start                # also in mid-epoch, and outside any fit
        for each evaluation batch:
            batch_start
            batch_end
        metrics_reported                # also before epoch_end, for the training epoch
        evaluation_end
        epoch_end
    fit_end

Every start has its end, even after an early stop or an exception. Plugins are called in the order
given, and in the reverse order for the hooks that close a scope, so that two of them can nest.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from hookbus.loop import Loop
    from hookbus.records import Header, Record, RunStatus

PROJECT = "hookbus"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)
CLOSING_HOOKS = ("fit_end", "epoch_end", "batch_end", "evaluation_end", "optimizer_after")


class LifecycleHooks:
    """Are called on the training thread of every rank."""

    @hookspec
    def fit_start(self, loop: Loop) -> None:
        """The model and the optimizers exist, and a checkpoint has been restored."""

    @hookspec
    def fit_end(self, loop: Loop, error: BaseException | None) -> None:
        """The fit is over. The run stays open."""

    @hookspec
    def epoch_start(self, loop: Loop) -> None: ...

    @hookspec
    def epoch_end(self, loop: Loop) -> None: ...

    @hookspec
    def batch_start(self, loop: Loop, batch: Any) -> None: ...

    @hookspec
    def batch_end(self, loop: Loop, batch: Any, output: Any) -> None:
        """`output` is what the step returned, or None if it did not return."""

    @hookspec
    def clip_before(self, loop: Loop, gradients: Sequence[Any], step: int) -> None:
        """These tensors are about to be clipped in place, for an update that would be `step`."""

    @hookspec
    def optimizer_before(self, loop: Loop, optimizer: Any) -> None:
        """Gradients are complete and clipped. Divide them by `loop.grad_scale`."""

    @hookspec
    def optimizer_after(self, loop: Loop, optimizer: Any, rates: Sequence[Any] | None) -> None:
        """`rates` is None unless the optimizer chose its own. One that cannot be known is None."""

    @hookspec
    def step_end(self, loop: Loop, values: Mapping[str, Any], metrics: Mapping[str, Any]) -> None:
        """`values` has the means over this step's batches, under names such as `train/loss`.

        `metrics` has those besides the loss, under the names that the user gave them.
        """

    @hookspec
    def step_skipped(self, loop: Loop, loss: Any) -> None:
        """An update did not take place, as when a loss scaler finds an overflow. The step stays."""

    @hookspec
    def evaluation_start(self, loop: Loop) -> None: ...

    @hookspec
    def evaluation_end(self, loop: Loop) -> None: ...

    @hookspec
    def metrics_reported(
        self,
        loop: Loop,
        values: Mapping[str, Any],
        metrics: Mapping[str, Any],
        loader: str | None,
    ) -> None:
        """`values` has the results of an epoch or evaluation, under names such as `val/loss`.

        `metrics` has them under the user's names, and `loader` tells which data they are of.
        """


@dataclass(frozen=True)
class Destination:
    """Where a sink's records go, as seen from the training process."""

    options: Mapping[str, Any] = field(default_factory=dict)
    """Constructor arguments that reach the same place from any process and directory."""
    in_process: bool = False
    """The tracker's run exists only in this process, so the courier must be a thread."""


@dataclass(frozen=True)
class Connection:
    """What an opened sink tells its courier."""

    location: str | None = None
    """A link, or the command that opens the tracker's UI."""
    buffered: bool = False
    """Writes are safe only after `sink_close`. After a crash they are all sent again."""


class SinkHooks:
    """Called by the sink's courier, one at a time, except for `sink_locate`."""

    @hookspec(firstresult=True)
    def sink_locate(self, flush: Callable[[], object]) -> Destination | None:
        """Called on the user's thread when delivery starts. It must be quick.

        `flush` waits until everything logged so far has been delivered.
        """

    @hookspec(firstresult=True)
    def sink_open(self, run: Header, state: dict[str, Any], isolated: bool) -> Connection | None:
        """Create the tracker's run, or reopen it. Raising means retry.

        `state` is JSON data that belongs to the sink. It is saved with the cursor after each
        call, and comes back after a restart. `isolated` is true outside the training process.
        """

    @hookspec
    def sink_write(self, records: Sequence[Record]) -> None:
        """Returning means delivered. Raising means retry, unless the error is `Rejected`.

        The records of one call are of one kind. Only scalars and histograms come in numbers.
        """

    @hookspec
    def sink_close(self, status: RunStatus) -> None:
        """Everything is delivered. "running" means that the run goes on without this courier."""

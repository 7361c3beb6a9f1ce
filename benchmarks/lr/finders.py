"""Every finder, run through its own public interface for the same number of steps."""

import contextlib
import io
import logging
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from .tasks import Task, loss

BUDGET = 300

Suggestions = dict[str, float | None]
"""A rate, or None for a refusal, under the name of each rule that a finder offers."""


def _engine(model: nn.Module, optimizer: Optimizer):
    from ignite.engine import create_supervised_trainer

    return create_supervised_trainer(model, optimizer, loss)


def _hookbus(task: Task, seed: int) -> Suggestions:
    import hookbus

    found = {}
    for name, options in {"hookbus": {}, "hookbus, run_length": {"run_length": task.steps}}.items():
        model, optimizer = task.start(seed)
        engine = _engine(model, optimizer)
        result = hookbus.find_lr(engine, task.loader(), model=model, optimizer=optimizer, **options)
        found[name] = result.suggestion
    return found


def _fastai(task: Task, seed: int) -> Suggestions:
    from fastai.callback import schedule
    from fastai.data.core import DataLoaders
    from fastai.learner import Learner
    from fastai.optimizer import OptimWrapper

    def guarded(rule: Callable) -> Callable:
        """Keep one rule's failure on a short curve from costing the others their answer."""

        def suggest(lrs, losses, num_it):
            try:
                return rule(lrs, losses, num_it)
            except (IndexError, RuntimeError, ValueError, UnboundLocalError):
                return None, (None, None)

        suggest.__name__ = rule.__name__
        return suggest

    rules = {
        "fastai, minimum / 10": schedule.minimum,
        "fastai, valley": schedule.valley,
        "fastai, slide": schedule.slide,
        "fastai, steep": schedule.steep,
    }
    model, optimizer = task.start(seed)
    loaders = DataLoaders(task.loader(), task.loader(), device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        learner = Learner(loaders, model, loss_func=loss, path=Path(folder))
        learner.opt = OptimWrapper(opt=optimizer)
        with learner.no_bar():
            rates = learner.lr_find(
                num_it=BUDGET, show_plot=False, suggest_funcs=[*map(guarded, rules.values())]
            )
    return dict(zip(rules, rates, strict=True))


def _lightning(task: Task, seed: int) -> Suggestions:
    import lightning
    from lightning.pytorch.tuner import Tuner

    model, optimizer = task.start(seed)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model
            self.lr = task.default_rate

        def training_step(self, batch, _):
            return loss(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer

    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(
            accelerator="cpu",
            default_root_dir=folder,
            max_epochs=BUDGET,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        found = Tuner(trainer).lr_find(
            Module(), task.loader(), num_training=BUDGET, update_attr=False
        )
    return {"Lightning": found.suggestion()}


def _ignite(task: Task, seed: int) -> Suggestions:
    from ignite.handlers import FastaiLRFinder

    model, optimizer = task.start(seed)
    finder = FastaiLRFinder()
    state = {"model": model, "optimizer": optimizer}
    # By default it starts at the optimizer's own rate, which may already be too high.
    with finder.attach(_engine(model, optimizer), state, num_iter=BUDGET, start_lr=1e-7) as engine:
        engine.run(task.loader(), max_epochs=BUDGET)
    try:
        return {"Ignite": finder.lr_suggestion()}
    except RuntimeError:
        return {"Ignite": None}


def _torch_lr_finder(task: Task, seed: int) -> Suggestions:
    from matplotlib.figure import Figure
    from torch_lr_finder import LRFinder

    finder = LRFinder(*task.start(seed), loss, device="cpu")
    finder.range_test(task.loader(), start_lr=1e-7, num_iter=BUDGET)
    try:
        drawn = finder.plot(ax=Figure().subplots())
    except RuntimeError:
        drawn = None
    return {"torch-lr-finder": drawn[1] if isinstance(drawn, tuple) else None}


def _fixed(task: Task, seed: int) -> Suggestions:
    return {"fixed rate": task.default_rate}


FINDERS = {
    "hookbus": _hookbus,
    "fastai": _fastai,
    "lightning": _lightning,
    "ignite": _ignite,
    "torch-lr-finder": _torch_lr_finder,
    "fixed": _fixed,
}


def run(finder: str, task: Task, seed: int) -> Suggestions:
    """Run one finder on a new model, without its progress bars and advice."""
    sink = io.StringIO()
    logging.disable(logging.CRITICAL)
    try:
        with (
            contextlib.redirect_stdout(sink),
            contextlib.redirect_stderr(sink),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            found = FINDERS[finder](task, seed)
    finally:
        logging.disable(logging.NOTSET)
    return {rule: None if rate is None else float(f"{rate:.4g}") for rule, rate in found.items()}

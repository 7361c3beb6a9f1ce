import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset

import hookbus
from hookbus.lr import feed
from hookbus.lr.rules import RULES, judge
from hookbus.testing import Task
from support import rigs
from support.rigs import RIGS
from support.runs import media, steps, stream, train, values

every_adapter = pytest.mark.parametrize("framework", RIGS)
SWEEP = {"num_iter": 40, "start_lr": 1e-4, "end_lr": 10}


def find(rig, **options):
    return hookbus.find_lr(
        rig.trainer, *rig.fit_args, progress=False, **rig.wrap_options, **options
    )


@pytest.mark.parametrize("options", [SWEEP, {"budget": 100}])
def test_every_framework_gives_the_same_history_one_point_an_update(options, tmp_path):
    first, *others = (
        find(build(Task(2, noisy=False), tmp_path), run_length=50, **options)
        for build in RIGS.values()
    )
    assert first.suggestion is not None
    for other in others:
        assert other.history["lr"][:25] == pytest.approx(first.history["lr"][:25])
        assert other.history["raw_loss"][:25] == pytest.approx(
            first.history["raw_loss"][:25], rel=1e-3
        )
        assert other.suggestion == pytest.approx(first.suggestion, rel=0.05)


def test_accumulating_gives_the_curve_of_the_large_batch(tmp_path):
    large = Task(noisy=False)
    large.train_loader = DataLoader(large.train_loader.dataset, 32)
    curves = [
        find(rigs.ignite_rig(task, tmp_path), **SWEEP).history["loss"]
        for task in (large, Task(4, noisy=False))
    ]
    assert curves[0][:30] == pytest.approx(curves[1][:30], rel=1e-3)


class Jittered(torch.utils.data.Dataset):
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + (torch.rand(1) + random.random() + np.random.rand()) / 10, y


class Hard(Task):
    def __init__(self):
        super().__init__()
        random.seed(0), np.random.seed(0)
        own = torch.Generator().manual_seed(1)
        data = Jittered(self.train_loader.dataset)
        self.train_loader = DataLoader(
            data, 8, True, num_workers=1, persistent_workers=True, generator=own
        )

    def make_optimizer(self, parameters):
        return torch.optim.AdamW(parameters, 0.01)


@every_adapter
def test_no_trace_with_workers_a_loss_scaler_and_a_trained_optimizer(framework, tmp_path):
    def two_fits(search):
        task = Hard()
        rig = rigs.scaled_rig(framework, task, tmp_path, 4096.0)
        rig.fit()
        if search:
            files = set(Path().rglob("*"))
            task.fail(KeyboardInterrupt(), after=30)
            with pytest.raises(KeyboardInterrupt):
                find(rig, budget=60)
            assert repr(find(rig, budget=60).history) == repr(find(rig, budget=60).history)
            assert set(Path().rglob("*")) == files
        if framework == "lightning":
            rig.trainer.fit_loop.max_epochs += 2
        before = task.weights()
        rig.fit()
        assert task.weights() != before
        return task.weights()

    assert two_fits(search=True) == two_fits(search=False)


@every_adapter
def test_on_a_wrapped_trainer_the_result_is_logged_and_uses_no_steps(framework, tmp_path):
    rig = RIGS[framework](Task(), tmp_path)
    with hookbus.Bus(strict=True) as bus:
        bus.wrap(rig.trainer, **rig.wrap_options)
        result = hookbus.find_lr(rig.trainer, *rig.fit_args, progress=False, budget=100)
        assert stream(bus) == {"lr_find/suggestion": [(0, result.suggestion)]}
        result.apply()
        rig.fit()
    assert steps(bus, "train/loss") == list(range(1, 17))
    assert values(bus, "optim/lr") == pytest.approx([result.suggestion] * 16)
    assert media(bus, "lr_find/plot") and media(bus, "lr_find/curve")[0].rows
    assert result.plausible[0] <= result.suggestion <= result.plausible[1]


@pytest.mark.parametrize("framework", ["fastai", "lightning", "ignite", "transformers"])
def test_no_user_callback_fires(framework, tmp_path):
    rig, calls = RIGS[framework](Task(), tmp_path), []

    def spy(base, *names):
        return type("Spy", (base,), {name: lambda *_, **__: calls.append(1) for name in names})()

    if framework == "fastai":
        from fastai.callback.core import Callback

        rig.trainer.add_cb(spy(Callback, "before_fit", "after_batch", "after_fit"))
    elif framework == "lightning":
        from lightning.pytorch import Callback

        rig.trainer.callbacks.append(spy(Callback, "setup", "on_train_batch_end"))
        rig.fit_args[0].configure_callbacks = lambda: spy(Callback, "on_fit_start")
    elif framework == "ignite":
        from ignite.engine import Events

        rig.trainer.add_event_handler(
            Events.STARTED | Events.ITERATION_COMPLETED, lambda: calls.append(1)
        )
    else:
        from transformers import TrainerCallback

        rig.trainer.add_callback(spy(TrainerCallback, "on_train_begin", "on_step_end", "on_log"))
    find(rig, **SWEEP)
    assert not calls
    rig.fit()
    assert calls


SCHEDULERS = {
    "step": lambda o, lr: lr_scheduler.StepLR(o, 3),
    "exponential": lambda o, lr: lr_scheduler.ExponentialLR(o, 0.9),
    "cosine": lambda o, lr: lr_scheduler.CosineAnnealingLR(o, 20),
    "restarts": lambda o, lr: lr_scheduler.CosineAnnealingWarmRestarts(o, 4),
    "lambda": lambda o, lr: lr_scheduler.LambdaLR(o, lambda step: step / 20),
    "polynomial": lambda o, lr: lr_scheduler.PolynomialLR(o, 20),
    "one_cycle": lambda o, lr: lr_scheduler.OneCycleLR(o, [lr / 10, lr], total_steps=20),
    "cyclic": lambda o, lr: lr_scheduler.CyclicLR(o, [lr / 50, lr / 5], [lr / 10, lr], 4),
    "sequential": lambda o, lr: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1), lr_scheduler.CosineAnnealingLR(o, 12)], [5]
    ),
    "chained": lambda o, lr: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ConstantLR(o, 0.5), lr_scheduler.MultiStepLR(o, [7])]
    ),
}


def scheduled_rig(framework, name, lr, folder):
    task = Task(noisy=False)

    def configure(parameters):
        first, *rest = parameters
        optimizer = torch.optim.SGD([{"params": [first], "lr": lr / 10}, {"params": rest}], lr, 0.9)
        return optimizer, SCHEDULERS[name](optimizer, lr)

    if framework == "lightning":

        class Scheduled(rigs.Steps):
            def configure_optimizers(self):
                optimizer, scheduler = configure(self.parameters())
                return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        return rigs.lightning_rig(task, folder, steps=Scheduled)
    from ignite.engine import Events

    optimizer, scheduler = configure(task.model.parameters())
    rig = rigs.ignite_rig(task, folder, optimizer)
    rig.trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: scheduler.step())
    return rig


@pytest.mark.parametrize("framework", ["ignite", "lightning"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_apply_equals_a_schedule_built_at_that_rate_and_keeps_the_ratio(framework, name, tmp_path):
    rig = scheduled_rig(framework, name, 0.003, tmp_path)
    result = find(rig, **SWEEP)
    assert result.rates == pytest.approx((result.suggestion / 10, result.suggestion))
    result.apply()
    applied, built = train(rig), train(scheduled_rig(framework, name, result.suggestion, tmp_path))
    for group in ("optim/lr/group0", "optim/lr/group1"):
        assert values(applied, group) == pytest.approx(values(built, group))


def test_apply_moves_ignites_own_scheduler_and_the_trainers_argument(tmp_path):
    from ignite.engine import Events
    from ignite.handlers import PiecewiseLinear

    rig = rigs.ignite_rig(Task(noisy=False), tmp_path)
    schedule = PiecewiseLinear(
        rig.wrap_options["optimizer"], "lr", [(0, 0.0), (4, 0.002), (16, 0.0)]
    )
    rig.trainer.add_event_handler(Events.ITERATION_STARTED, schedule)
    second = rigs.transformers_rig(
        Task(noisy=False), tmp_path, own_optimizer=False, lr_scheduler_type="linear"
    )
    for each, name in ((rig, "optim/lr"), (second, "optim/lr/group0")):
        result = find(each, **SWEEP)
        result.apply()
        assert max(values(train(each), name)) == pytest.approx(result.suggestion)


def test_each_group_can_have_its_own_linear_range(tmp_path):
    rig, used = scheduled_rig("ignite", "step", 0.1, tmp_path), []
    rig.wrap_options["optimizer"].register_step_post_hook(
        lambda o, *_: used.append([g["lr"] for g in o.param_groups])
    )
    result = find(rig, num_iter=3, start_lr=[0.1, 0.2], end_lr=[0.3, 0.8], step_mode="linear")
    assert np.array(used) == pytest.approx(np.array([[0.1, 0.2], [0.2, 0.5], [0.3, 0.8]]))
    assert (result.suggestion, "too few" in result.reason) == (None, True)
    with pytest.raises(hookbus.HookbusError, match="no suggestion"):
        result.apply()


def test_a_negative_loss_an_iterable_dataset_and_output_transform(tmp_path):
    from ignite.engine import create_supervised_trainer

    task = Task(noisy=False)
    reference = find(rigs.ignite_rig(task, tmp_path), budget=100)

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(task.train_loader.dataset)

    optimizer = task.make_optimizer(task.model.parameters())
    engine = create_supervised_trainer(
        task.model,
        optimizer,
        lambda *pair: task.loss(*pair) - 50,
        output_transform=lambda *parts: {"value": parts[-1]},
    )
    rig = rigs.Rig(
        engine, None, {"model": task.model, "optimizer": optimizer}, (DataLoader(Stream(), 8),)
    )
    with pytest.raises(hookbus.SetupError, match="output_transform"):
        find(rig, **SWEEP)
    rig.wrap_options["output_transform"] = lambda output: output["value"]
    assert find(rig, **SWEEP).suggestion > 0.01
    assert 1 / 3 < find(rig, budget=100).suggestion / reference.suggestion < 3


@pytest.mark.parametrize("room", [False, True])
def test_trials_share_batches_and_past_the_cache_limit_get_fresh_ones(room, tmp_path, monkeypatch):
    class Counting:
        fetched = 0

        def __iter__(self):
            for batch in task.train_loader:
                type(self).fetched += 1  # On the class, which the search does not restore.
                yield batch

    if not room:
        monkeypatch.setattr(feed, "CACHE_BYTES", 1)
    rig = rigs.ignite_rig(task := Task(noisy=False), tmp_path)
    rig.fit_args = (Counting(),)
    updates = len(find(rig, budget=100).history["lr"])
    # The first batch is always kept, and each trial starts with it.
    assert Counting.fetched < updates / 2 if room else Counting.fetched > updates * 0.7


def test_persistent_workers_still_live_where_the_private_copy_expects():
    loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
    assert iter(loader) is iter(loader) is not iter(feed.loader_with_own_workers(loader))


@pytest.mark.parametrize(
    "option",
    [
        {"num_iter": 1}, {"start_lr": 0}, {"start_lr": [1e-3, 1e-2]}, {"end_lr": 1e-9},
        {"end_lr": math.nan}, {"step_mode": "log"}, {"smooth_f": 1}, {"diverge_th": 0.5},
        {"rule": "best"}, {"output_transform": 3}, {"budget": 10}, {"run_length": 0},
        {"method": "guess"}, {"num_itr": 3}, {"num_iter": 20, "method": "search"},
    ],
)  # fmt: skip
def test_a_bad_option_is_named(option, tmp_path):
    with pytest.raises(hookbus.SetupError, match=next(iter(option))):
        find(rigs.ignite_rig(Task(), tmp_path), **option)


def test_the_plot_takes_its_options(tmp_path):
    from matplotlib.figure import Figure

    result, axes = find(rigs.ignite_rig(Task(noisy=False), tmp_path), **SWEEP), Figure().subplots()
    assert result.plot(3, 2, log_lr=False, display_suggestion=False, ax=axes) is axes
    (line,) = axes.get_lines()
    assert (list(line.get_xdata()), axes.get_xscale()) == (result.history["lr"][3:-2], "linear")
    assert result.figure().axes[0].get_lines()[-1].get_xdata()[0] == result.suggestion
    assert "<img" in result._repr_html_()
    with pytest.raises(hookbus.SetupError, match="skip_start"):
        result.plot(skip_start=99)


RATES = np.logspace(-8, 0, 100)
CURVE = 2 - 1.5 / (1 + np.exp(-4 * (np.log10(RATES) + 3))) + (RATES * 4) ** 2


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_withstands_noise_and_spikes_and_refuses_a_flat_curve(rule):
    def suggest(losses):
        return judge(RATES.tolist(), losses.tolist(), 0.05, rule).suggestion

    clean, noise = suggest(CURVE), np.random.default_rng(0).uniform(-0.15, 0.15, (100, 100))
    assert sum(1 / 3 < suggest(CURVE + row) / clean < 3 for row in noise) >= 95
    for position in range(45):
        spiked = CURVE + 20 * (np.arange(100) == position)
        assert abs(math.log(suggest(spiked) / clean)) <= math.log(RATES[1] / RATES[0]) * 1.01
    assert sum(suggest(2 + row) is None for row in noise) >= 95
    assert suggest(np.full(100, 2.0)) is suggest(CURVE * math.nan) is suggest(RATES * 9) is None

"""The default search, driven through its contract on a small regression in NumPy."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import pytest

from hookbus.lr.search import search
from hookbus.lr.trials import INITIAL, Setting, Update, Verdict


@cache
def examples(seed):
    """A hundred batches of 16 rows with columns of mixed scale, and the weights behind them."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(100, 16, 12)) * np.geomspace(0.1, 1, 12)
    weights = random.normal(size=12)
    return x, x @ weights + 0.1 * random.normal(size=(100, 16)), weights


@dataclass
class Trainer:
    """Linear regression under SGD or RMSprop. `report` may alter the loss that is sent back."""

    seed: int = 0
    adaptive: bool = False
    scale: float = 1.0
    batches: int = 100
    converged: bool = False
    frozen: bool = False
    skipped: int = 0
    report: Callable[[float, Update, int], float] = lambda loss, update, index: loss
    updates: list[Update] = field(default_factory=list, init=False)

    def __post_init__(self):
        self.x, self.y, self.answer = examples(self.seed)
        weights = np.zeros(12)
        if self.converged:
            x, y = self.x[: self.batches].reshape(-1, 12), self.y[: self.batches].ravel()
            weights = np.linalg.lstsq(x, y, rcond=None)[0]
        self.slots = {INITIAL: (weights, np.zeros(12), 0)}
        self.state = self.slots[INITIAL]

    def step(self, update):
        weights, squares, count = self.slots[update.restore] if update.restore else self.state
        x, y = self.x[update.batch % self.batches], self.y[update.batch % self.batches]
        with np.errstate(all="ignore"):
            errors = x @ weights - y
            loss = self.scale * float(errors @ errors) / 16
            direction = self.scale * errors @ x / 8
            if self.adaptive:
                squares = 0.9 * squares + 0.1 * direction**2
                direction = direction / np.sqrt(squares + 1e-30)
            if not self.frozen and count >= self.skipped:
                weights = weights - update.rate * direction
        self.state = weights, squares, count + 1
        if update.save:
            self.slots[update.save] = self.state
        self.updates.append(update)
        return self.report(loss, update, len(self.updates) - 1)

    def search(self, budget=300, run_length=None) -> Verdict:
        method = search(Setting(budget, run_length, self.batches, self.adaptive))
        try:
            update = next(method)
            while True:
                update = method.send(self.step(update))
        except StopIteration as stop:
            return stop.value

    def train(self, peak, steps=300):
        """The expected loss on new rows after warm-up and cosine decay."""
        warm = steps // 10
        for step in range(steps):
            decay = (1 + math.cos(math.pi * (step - warm) / (steps - warm))) / 2
            share = (step + 1) / warm if step < warm else decay
            self.step(Update(peak * share, step, restore=None if step else INITIAL))
        with np.errstate(all="ignore"):
            errors = (self.state[0] - self.answer) * np.geomspace(0.1, 1, 12)
            return np.nan_to_num(errors @ errors, nan=math.inf) + 0.1**2


def decades_apart(first, second):
    return abs(math.log10(first / second))


def since_restore(updates):
    return updates[max(index for index, update in enumerate(updates) if update.restore) :]


either_optimizer = pytest.mark.parametrize("adaptive", [False, True])


@either_optimizer
@pytest.mark.parametrize("seed", range(3))
def test_training_at_the_suggestion_ends_near_the_best_of_a_grid(seed, adaptive):
    trainer = Trainer(seed, adaptive)
    suggestion = trainer.search(run_length=300).suggestion
    best = min(trainer.train(rate) for rate in np.geomspace(1e-3, 10, 17))
    assert trainer.train(suggestion) < 1.25 * best


@either_optimizer
@pytest.mark.parametrize("budget", [60, 61, 75, 100, 149, 180, 300, 530, 2000])
def test_any_budget_is_respected_and_gives_a_usable_rate(budget, adaptive):
    trainer = Trainer(adaptive=adaptive)
    verdict = trainer.search(budget)
    assert len(trainer.updates) <= budget
    assert trainer.train(verdict.suggestion) < 0.05


def test_it_asks_for_one_slot_and_for_few_batches_in_order():
    trainer = Trainer()
    trainer.search()
    first_uses = list(dict.fromkeys(update.batch for update in trainer.updates))
    assert first_uses == list(range(len(first_uses)))
    assert len(first_uses) < 75
    assert len(trainer.slots) == 2


def test_two_searches_take_the_same_steps_to_the_same_verdict():
    first, second = Trainer(), Trainer()
    assert first.search() == second.search()
    assert first.updates == second.updates


def test_the_range_and_the_curves_explain_the_suggestion():
    verdict = Trainer().search()
    low, high = verdict.plausible
    runs, before, _ = verdict.curves
    assert low < verdict.suggestion < high
    assert low < runs.rates[np.argmin(runs.losses)] < high
    assert min(runs.losses) < before.losses[0]
    for curve in verdict.curves:
        assert list(curve.rates) == sorted(curve.rates)
        assert len(curve.rates) == len(curve.losses)
        assert np.isfinite(curve.losses).all()


def test_longer_runs_get_lower_rates_within_bounds():
    short, long, endless = (Trainer().search(run_length=n).suggestion for n in (300, 3000, 10**9))
    assert short / 5 < endless < long < short


@pytest.mark.parametrize("run_length", [10, 20, 40])
def test_a_planned_run_shorter_than_a_trial_gets_a_rate_for_that_length(run_length):
    trainer = Trainer()
    suggestion = trainer.search(run_length=run_length).suggestion
    best = min(trainer.train(rate, run_length) for rate in np.geomspace(1e-3, 10, 17))
    assert trainer.train(suggestion, run_length) < 2 * best


@pytest.mark.parametrize(("factor", "offset"), [(1, -100), (1, -1), (1, 100), (1e-9, 0), (1e9, 0)])
def test_the_sign_scale_and_offset_of_the_reported_loss_do_not_matter(factor, offset):
    moved = Trainer(report=lambda loss, *_: factor * loss + offset).search()
    assert moved.suggestion == pytest.approx(Trainer().search().suggestion, rel=0.05)


@pytest.mark.parametrize("scale", [1e-6, 1e-3, 1e3, 1e8])
def test_under_sgd_the_rate_follows_the_scale_of_the_gradients(scale):
    scaled = Trainer(scale=scale).search().suggestion
    assert decades_apart(scaled * scale, Trainer().search().suggestion) < 0.1


@pytest.mark.parametrize("batches", [1, 2, 3])
def test_a_loader_of_a_few_batches_gets_a_rate(batches):
    assert 0.03 < Trainer(batches=batches).search().suggestion < 1


def test_steps_that_a_loss_scaler_skips_at_first_do_not_look_flat():
    assert (
        decades_apart(Trainer(skipped=4).search().suggestion, Trainer().search().suggestion) < 0.3
    )


def test_bounded_noise_rarely_moves_the_suggestion_threefold():
    clean, close = Trainer().search().suggestion, 0
    for seed in range(100):
        noise = np.random.default_rng(seed).uniform(-0.05, 0.05, 300)
        noisy = Trainer(report=lambda loss, _, index, noise=noise: loss + noise[index]).search()
        close += noisy.suggestion is not None and clean / 3 < noisy.suggestion < clean * 3
    assert close >= 95


@pytest.mark.parametrize("spike", [50.0, math.inf, math.nan])
def test_one_spike_before_the_descent_moves_the_suggestion_less_than_one_stride(spike):
    trainer = Trainer()
    clean = trainer.search().suggestion
    descent = next(index for index, update in enumerate(trainer.updates) if update.rate >= 0.1)
    for at in range(descent):
        spiked = Trainer(report=lambda loss, _, index, at=at: spike if index == at else loss)
        assert decades_apart(spiked.search().suggestion, clean) < 0.5, at


@pytest.mark.parametrize("bad", [0, 30, 60])
def test_one_batch_without_a_finite_loss_is_passed_over(bad):
    trainer = Trainer(report=lambda loss, update, _: math.nan if update.batch == bad else loss)
    assert decades_apart(trainer.search().suggestion, Trainer().search().suggestion) < 0.3


@either_optimizer
@pytest.mark.parametrize("budget", [60, 300])
@pytest.mark.parametrize(
    ("trainer", "reason"),
    [
        (Trainer(frozen=True), "flat"),
        (Trainer(report=lambda *_: 0.0), "flat"),
        (Trainer(report=lambda *_: math.nan), "not finite"),
        (Trainer(report=lambda *_: -math.inf), "not finite"),
        (Trainer(converged=True), "converged"),
        (Trainer(converged=True, batches=1), "converged"),
        (Trainer(report=lambda loss, up, _: math.nan if up.batch else loss), "diverged"),
    ],
)
def test_a_search_without_signal_gives_a_reason_and_no_rate(trainer, reason, budget, adaptive):
    trainer = replace(trainer, adaptive=adaptive)
    verdict = trainer.search(budget)
    assert (verdict.suggestion, verdict.plausible) == (None, None)
    assert reason in verdict.reason
    assert len(trainer.updates) <= budget


def test_a_slow_start_gets_a_rough_rate_under_those_that_do_harm():
    def plateau(loss, update, _):
        """One batch can be fitted, but new ones only show the harm of rates over 0.1."""
        if update.batch == 0:
            return loss
        peak = max(earlier.rate for earlier in since_restore(trainer.updates))
        return 2.3 + 0.01 * math.sin(update.batch) + 0.1 * max(peak - 0.1, 0)

    trainer = Trainer(report=plateau)
    verdict = trainer.search()
    assert 0.02 < verdict.suggestion < 0.15
    assert "rough" in verdict.reason


def test_the_race_comes_down_from_rates_that_kill_the_network():
    def dying(loss, update, _):
        peak = max(earlier.rate for earlier in since_restore(trainer.updates))
        return loss if update.batch == 0 or peak < 0.03 else 3.0

    trainer = Trainer(report=dying)
    assert 0.003 < trainer.search().suggestion < 0.03


def test_instant_divergence_gives_a_reason_and_no_rate():
    trainer = Trainer()
    trainer.report = lambda loss, *_: math.inf if trainer.state[0].any() else loss
    verdict = trainer.search()
    assert verdict.suggestion is None
    assert "diverges at once" in verdict.reason


def test_three_steps_are_refused_without_taking_any():
    trainer = Trainer()
    verdict = trainer.search(budget=3)
    assert verdict.suggestion is None
    assert "at least 60" in verdict.reason
    assert trainer.updates == []

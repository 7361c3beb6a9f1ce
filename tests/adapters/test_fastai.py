import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.tracker import EarlyStoppingCallback
from fastai.learner import SkipToEpoch
from fastai.metrics import accuracy
from fastai.optimizer import SGD, Adam

import hookbus
from hookbus.testing import RecordingPlugin, Task
from hookbus_fastai.private import skipped_epochs
from support import processes
from support.rigs import fastai_rig, tabular_learner
from support.runs import media, steps, stream, train, values


@pytest.fixture
def learn(tmp_path):
    def split(model):
        return [list(model[:2].parameters()), list(model[2:].parameters())]

    return fastai_rig(Task(), tmp_path, opt_func=Adam, splitter=split, metrics=accuracy).trainer


def test_fine_tune_is_one_run_whose_phases_keep_their_own_params(learn):
    with hookbus.Bus(strict=True) as bus:
        bus.wrap(learn).fine_tune(2, 0.01)
    params = hookbus.read_run(bus.path).params
    assert steps(bus, "train/loss") == list(range(1, 25))
    assert steps(bus, "val/accuracy") == steps(bus, "val/loss") == [8, 16, 24]
    assert values(bus, "val/accuracy")[-1] == learn.recorder.values[-1][2]
    assert values(bus, "optim/lr/group1")[8:] == pytest.approx(learn.recorder.lrs)
    assert (params["fit1/frozen_idx"], params["fit2/frozen_idx"]) == (1, 0)
    assert params["fit1/trainable_parameters"] < params["fit2/trainable_parameters"]
    assert (params["fit1/optimizer"], params["fit1/scheduler"]) == ("Adam", "ParamScheduler")
    assert params["fit1/decoupled_weight_decay"] is params["fit1/train_bn"] is True
    assert params["fit1/wd_bn_bias"] is False
    assert params["fit2/optim/lr/group1/max"] == pytest.approx(max(learn.recorder.lrs))
    assert params["fit2/optim/momentum/group0/initial"] == pytest.approx(0.95)
    assert media(bus, "fit2/schedule/lr") and media(bus, "fit1/schedule/momentum")
    assert not media(bus, "fit2/schedule/weight_decay")


def test_inference_and_fastais_own_finder_leave_no_points(learn, tmp_path):
    tabular = tabular_learner(tmp_path)
    with hookbus.Bus(strict=True) as bus:
        bus.wrap(learn).lr_find(num_it=12, show_plot=False, suggest_funcs=None)
        bus.wrap(tabular).get_preds()
        assert stream(bus) == {}
        learn.fit(1)
    assert steps(bus, "train/loss") == list(range(1, 9))


def test_validate_labels_its_values_and_keeps_loaders_apart(learn):
    other = torch.utils.data.DataLoader(
        torch.utils.data.Subset(learn.dls.valid.dataset, range(8)), 4
    )
    with hookbus.Bus(strict=True) as bus:
        bus.wrap(learn)
        own, extra, on_train = learn.validate(), learn.validate(dl=other), learn.validate(0)
    found = {name: points[0][1] for name, points in stream(bus).items()}
    names = [
        "val/loss",
        "val/accuracy",
        "val/loss/1",
        "val/accuracy/1",
        "train/loss_eval",
        "train/accuracy",
    ]
    assert found == dict(zip(names, [*own, *extra, *on_train], strict=True))


def test_validation_in_mid_epoch_sits_on_its_step(learn):
    class EveryThird(Callback):
        order, run_valid = 70, False

        def after_batch(self):
            if self.iter % 3 == 2:
                loader, count = self.learn.dl, self.learn.n_iter
                self.learn._do_epoch_validate()
                self.learn.dl, self.learn.n_iter, self.learn.training = loader, count, True
                self.model.train()

    with hookbus.Bus(strict=True) as bus:
        bus.wrap(learn).fit(1, cbs=EveryThird())
    assert steps(bus, "val/loss") == [3, 6, 8]
    assert steps(bus, "train/loss") == list(range(1, 9))


def test_an_early_stop_closes_its_epoch_and_training_metrics_arrive(learn):
    learn.recorder.train_metrics, spy = True, RecordingPlugin()
    with hookbus.Bus(plugins=[spy], strict=True) as bus:
        bus.wrap(learn).fit(9, cbs=EarlyStoppingCallback(min_delta=100))
    assert steps(bus, "train/accuracy") == steps(bus, "val/accuracy") == [8, 16]
    assert spy.unclosed() == []


def test_plain_sgd_is_not_said_to_use_the_momentum_that_one_cycle_sets(tmp_path):
    rig = fastai_rig(Task(), tmp_path, opt_func=SGD)
    rig.fit = lambda: rig.trainer.fit_one_cycle(1)
    assert set(values(train(rig), "optim/momentum")) == {0.0}


def test_start_epoch_continues_from_that_epochs_step(learn):
    assert skipped_epochs(SkipToEpoch(3)) == 3
    with hookbus.Bus(strict=True) as bus:
        bus.wrap(learn).fit(2)
    with hookbus.Bus(resume=bus.path, strict=True) as bus:
        bus.wrap(learn).fit(3, start_epoch=1)
    assert steps(bus, "train/loss") == [*range(1, 17), *range(9, 25)]
    assert values(bus, "epoch")[16:] == [1] * 8 + [2] * 8


def test_an_exported_learner_loads_and_trains_without_hookbus(tmp_path):
    learn = tabular_learner(tmp_path)
    with hookbus.Bus(strict=True) as bus:
        bus.wrap(learn).fit(1)
        learn.export()
        learn.fit(1)
    assert len(steps(bus, "val/loss")) == 2
    processes.run("""
        import sys
        sys.modules["hookbus"] = sys.modules["hookbus_fastai"] = None
        import pandas
        from fastai.tabular.all import load_learner
        learn = load_learner("export.pkl")
        assert learn.predict(pandas.Series({"a": 1.0, "b": "x"}))[2].shape == (2,)
    """)

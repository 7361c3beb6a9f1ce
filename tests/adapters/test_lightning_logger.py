"""What is sent to Lightning's logger arrives once, whichever logger the trainer has."""

import copy
import importlib
import pickle
import warnings
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from matplotlib import pyplot

import hookbus
from hookbus.testing import Task, assert_same_stream
from hookbus_lightning import HookbusLogger
from support.rigs import Steps, lightning_rig
from support.runs import faults, media, steps, stream, train, values


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def lightning(request):
    return importlib.import_module(request.param)


class Talkative(Steps):
    def on_train_start(self):
        self.logger.log_hyperparams({"given": 3})

    def training_step(self, batch, index):
        for logger in self.loggers:
            logger.log_metrics({"index": index}, step=self.global_step)
        return super().training_step(batch, index)

    def on_validation_epoch_end(self):
        if self.trainer.sanity_checking:
            return
        writer = self.logger.experiment
        self.logger.log_metrics({"val_f1": 0.5})
        writer.add_scalar("own/score", 0.25, self.current_epoch)
        writer.add_figure("plot", pyplot.figure(figsize=(1, 1)), self.global_step)
        writer.add_image("picture", np.zeros((3, 5, 3), np.uint8), dataformats="HWC")
        writer.add_histogram("spread", torch.arange(9.0), self.global_step)
        writer.add_audio("sound", torch.zeros(1, 80), sample_rate=8000)

    def on_train_end(self):
        for position in range(30, 33):
            self.logger.log_metrics({"curve/y": position / 2}, step=position)


@pytest.mark.parametrize("loggers", ["none", "native", "two", "ours", "ours last"])
def test_each_call_arrives_once(lightning, loggers, tmp_path):
    ours = HookbusLogger(strict=True)
    native = [lightning.loggers.TensorBoardLogger(tmp_path, name) for name in "ab"]
    chosen = {"native": native[0], "two": native, "ours": ours, "ours last": [native[0], ours]}
    monitors = lightning.callbacks.LearningRateMonitor(), lightning.callbacks.DeviceStatsMonitor()
    options = {
        "logger": chosen.get(loggers, False),
        "callbacks": [*monitors],
        "log_every_n_steps": 4,
    }
    rig = lightning_rig(Task(noisy=False), tmp_path, lightning.__name__, Talkative, **options)
    with ours.bus as bus:
        if not loggers.startswith("ours"):
            bus.wrap(rig.trainer)
        rig.fit()
    found = stream(bus)
    assert found.pop("train/index") == [(step + 1, step % 8) for step in range(16)]
    assert (found.pop("val/f1"), found.pop("own/score")) == (
        [(8, 0.5), (16, 0.5)],
        [(8, 0.25), (16, 0.25)],
    )
    assert found.pop("curve/y") == [(30, 15.0), (31, 15.5), (32, 16.0)]
    assert {value for _, value in found.pop("train/lr-SGD")} == {0.1}
    assert steps(bus, "DeviceStatsMonitor.on_train_batch_end/cpu_percent") == [4, 8, 12, 16]
    own = {name: points for name, points in found.items() if not name.startswith("Device")}
    assert_same_stream(own, Task(noisy=False).train_by_hand())
    for name in ("plot", "picture", "spread", "sound"):
        assert [record.step for record in media(bus, name)] == [8, 16]
    assert PIL.Image.open(media(bus, "picture")[0].path).size == (5, 3)
    assert (hookbus.read_run(bus.path).params["given"], faults(bus)) == (3, [])
    assert pyplot.get_fignums() == []


@pytest.mark.parametrize("logger", [False, True])
def test_wrapping_moves_no_checkpoint_and_adds_no_warning(lightning, logger, tmp_path):
    seen = []
    for wrapped in (False, True):
        folder = tmp_path / str(wrapped)
        rig = lightning_rig(
            Task(), folder, lightning.__name__, logger=logger, enable_checkpointing=True
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(rig) if wrapped else rig.fit()
        best = Path(rig.trainer.checkpoint_callback.best_model_path).relative_to(folder)
        interval = [each for each in caught if "logging interval" in str(each.message)]
        seen.append((best, len(interval), len(rig.trainer.loggers)))
    assert seen[0] == seen[1]


def test_a_data_modules_hparams_arrive_even_if_they_clash(lightning, tmp_path):
    rig = lightning_rig(task := Task(), tmp_path, lightning.__name__)
    data = lightning.LightningDataModule.from_datasets(task.train_loader.dataset, batch_size=8)
    module = rig.fit_args[0]
    module.save_hyperparameters({"width": 16})
    data.save_hyperparameters({"width": 6, "split": 0.2})
    rig.fit = lambda: rig.trainer.fit(module, data)
    params = hookbus.read_run(train(rig).path).params
    assert (params["width"], params["width.v2"], params["split"]) == (16, 6, 0.2)
    assert (params["fit1/hparams/split"], params["fit1/hparams/datamodule/width"]) == (0.2, 6)


def test_code_for_another_tracker_is_reported_and_ends_nothing(tmp_path):
    class Foreign(Steps):
        def on_train_epoch_end(self):
            self.logger.experiment.config.update({"a": 1})
            self.logger.experiment["train/x"].append(1)
            self.logger.experiment.add_image("flat", torch.ones(4))
            self.logger.experiment.log({"kept": 1.0})
            self.logger.log_image("samples", [torch.ones(3, 4, 4)], caption=["one"])

    bus = train(lightning_rig(Task(), tmp_path, steps=Foreign), strict=False)
    assert [fault.split()[1] for fault in faults(bus)] == [
        "config.update",
        "['train/x'].append",
        "add_image(flat)",
    ]
    assert (steps(bus, "train/kept"), media(bus, "samples")[0].caption) == ([8, 16], "one")


def test_a_validation_value_that_is_logged_on_each_batch_keeps_each_value(tmp_path):
    class EachBatch(Steps):
        def validation_step(self, batch, index):
            self.log("index", float(index), on_step=True, on_epoch=False)

    bus = train(lightning_rig(Task(), tmp_path, steps=EachBatch, max_epochs=1))
    assert (values(bus, "val/index_step"), values(bus, "val/index")) == ([0, 1, 2], [0.8])


def test_the_logger_before_a_trainer_in_copies_and_in_a_dev_run(lightning, tmp_path):
    logger = HookbusLogger(name="job")
    assert isinstance(logger, lightning.loggers.Logger) and copy.deepcopy(logger) is logger
    with pickle.loads(pickle.dumps(logger)).bus as elsewhere, logger.bus as bus:
        assert (hookbus.read_run(elsewhere.path).name, elsewhere is bus) == ("job", False)
        logger.log_metrics({"before": 1.0}, step=0)
        hookbus.wrap(lightning_rig(Task(), tmp_path).trainer)  # This closes abandoned runs.
        for options in ({"fast_dev_run": True}, {"enable_autolog_hparams": False}):
            rig = lightning_rig(Task(), tmp_path, lightning.__name__, logger=logger, **options)
            rig.fit()
        assert b"hookbus" not in pickle.dumps(logger)
    assert (values(bus, "before"), steps(bus, "train/loss")) == ([1.0], list(range(1, 17)))

"""A Lightning project as people set one up, and the libraries that are built on Lightning."""

import sys
from pathlib import Path

import hydra
import lightning
import numpy as np
import omegaconf
import pandas
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from matplotlib import pyplot

import hookbus
from hookbus_lightning import HookbusLogger
from parity import native
from parity.check import check
from parity.project import Classifier, Digits

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def run_project(logger, wrap=lambda trainer: trainer, stats=False):
    lightning.seed_everything(0)
    usual = [
        callbacks.ModelCheckpoint(monitor="val_loss"),
        callbacks.EarlyStopping("val_loss", patience=9),
        callbacks.LearningRateMonitor("step", log_momentum=True),
        *[callbacks.DeviceStatsMonitor()] * stats,
    ]
    trainer = lightning.Trainer(
        max_epochs=3, logger=logger, callbacks=usual, log_every_n_steps=2, **QUIET
    )
    wrap(trainer).fit(Classifier(), Digits())
    trainer.test(datamodule=Digits(), ckpt_path="best", verbose=False)
    return trainer


def read_project():
    found = native.read("tb")
    found.scalars["epoch"].pop()  # Lightning stamps the test with an epoch that never ran.
    return found


def test_a_wrapped_project_beside_its_own_logger():
    with hookbus.Bus(plugins=["log_model", "predictions"]) as bus:
        trainer = run_project(TensorBoardLogger("tb"), bus.wrap, stats=True)
    run = check(bus, read_project(), 12)
    assert run.params["fit1/scheduler"] == "ReduceLROnPlateau"
    assert run.params["noise"] == 0.1
    assert "tb/lightning_logs/version_0/checkpoints" in trainer.checkpoint_callback.best_model_path


@pytest.mark.parametrize("way", ["logger", "wrap"])
def test_alone_it_gets_what_the_native_logger_would(way):
    run_project(TensorBoardLogger("tb"))
    logger = HookbusLogger()
    with logger.bus as bus:
        run_project(logger) if way == "logger" else run_project(False, bus.wrap)
    check(bus, read_project(), 12)
    assert pyplot.get_fignums() == []


def test_the_logger_from_hydra():
    config = omegaconf.OmegaConf.create(
        {
            "_target_": "lightning.Trainer",
            "max_epochs": 1,
            "logger": {
                "_target_": "hookbus_lightning.HookbusLogger",
                "sinks": [{"name": "tensorboard", "log_dir": "ours"}],
                "plugins": [{"_target_": "hookbus.Watch", "every": 2}, "throughput"],
                "tags": ["hydra"],
                "config": {"group": {"depth": 2}},
            },
            **QUIET,
        }
    )
    trainer = hydra.utils.instantiate(config)
    with trainer.logger.bus as bus:
        trainer.fit(Classifier(), Digits())
    run = check(bus, native.read("ours"), 4)
    assert run.scalars["grad/norm"].steps == [2, 4]
    assert (run.tags, run.params["group.depth"]) == ({"hydra": ""}, 2)


def test_the_logger_from_lightning_cli_twice(monkeypatch):
    Path("fit.yaml").write_text("""
        trainer:
          max_epochs: 1
          accelerator: cpu
          logger:
            class_path: hookbus_lightning.HookbusLogger
            init_args:
              name: from-cli
              sinks: [tensorboard]
              plugins:
                - {class_path: hookbus.Watch, init_args: {every: 2}}
        model: {width: 5}
    """)
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", "fit.yaml"])
    for _ in range(2):
        with LightningCLI(Classifier, Digits).trainer.logger.bus as bus:
            pass
        run = hookbus.read_run(bus.path)
        assert (run.name, run.params["width"], run.faults) == ("from-cli", 5, [])
        assert run.scalars["train/loss"].steps == [1, 2, 3, 4]
        assert run.scalars["grad/norm"].steps == [2, 4]
        assert Path("lightning_logs", bus.id, "config.yaml").exists()


def test_pytorch_forecasting():
    import pytorch_forecasting as forecasting

    times = np.tile(np.arange(30), 2)
    frame = pandas.DataFrame(
        {"time": times, "shop": np.repeat(["a", "b"], 30), "sales": np.sin(times / 3) + 2}
    )
    data = forecasting.TimeSeriesDataSet(
        frame,
        "time",
        "sales",
        ["shop"],
        max_encoder_length=8,
        max_prediction_length=3,
        static_categoricals=["shop"],
        time_varying_unknown_reals=["sales"],
    )
    model = forecasting.TemporalFusionTransformer.from_dataset(
        data, hidden_size=4, attention_head_size=1, hidden_continuous_size=2, log_interval=2
    )
    trainer = lightning.Trainer(
        max_epochs=1,
        logger=TensorBoardLogger("tb"),
        log_every_n_steps=1,
        gradient_clip_val=0.1,
        num_sanity_val_steps=0,
        **QUIET,
    )
    with hookbus.Bus(plugins=["log_model", "throughput"]) as bus:
        loaders = data.to_dataloader(True, 16), data.to_dataloader(False, 32)
        bus.wrap(trainer).fit(model, *loaders)
    found = native.read("tb")
    assert len(found.media) > 3
    check(bus, found, trainer.global_step)


def test_darts_which_builds_its_own_trainers():
    import darts
    import pytorch_lightning
    from darts.models import NBEATSModel

    logger = HookbusLogger(plugins=["log_model"])
    loggers = [pytorch_lightning.loggers.TensorBoardLogger("tb"), logger]
    sizes = {"num_stacks": 1, "num_layers": 1, "layer_widths": 8, "batch_size": 16, "n_epochs": 2}
    options = {"logger": loggers, "log_every_n_steps": 1, **QUIET}
    model = NBEATSModel(8, 2, **sizes, pl_trainer_kwargs=options)
    series = darts.TimeSeries.from_values(np.sin(np.arange(80, dtype=np.float32) / 3))
    with logger.bus as bus:
        model.fit(series[:57], val_series=series[57:])
        model.predict(2)
        model.save("forecaster.pt")
    check(bus, native.read("tb"), 6)
    assert b"hookbus" not in Path("forecaster.pt").read_bytes()


def test_torchgeo():
    from torchgeo.datamodules import NonGeoDataModule
    from torchgeo.datasets import NonGeoDataset
    from torchgeo.trainers import ClassificationTask

    class Tiles(NonGeoDataset):
        def __init__(self, split):
            self.pixels = torch.rand(8, 3, 32, 32)

        def __len__(self):
            return len(self.pixels)

        def __getitem__(self, index):
            return {"image": self.pixels[index], "label": torch.tensor(index % 2)}

        def plot(self, sample):
            figure, axes = pyplot.subplots(figsize=(1, 1))
            axes.imshow(sample["image"][0])
            return figure

    task = ClassificationTask("test_resnet", num_classes=2)
    trainer = lightning.Trainer(
        max_epochs=2, logger=TensorBoardLogger("tb"), log_every_n_steps=1, **QUIET
    )
    with hookbus.Bus(plugins=["log_model"]) as bus:
        bus.wrap(trainer).fit(task, NonGeoDataModule(Tiles, 4))
    found = native.read("tb")
    assert found.media
    check(bus, found, 4)

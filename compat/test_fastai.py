"""fastai's applications, and tsai, beside fastai's TensorBoard callback."""

import numpy as np
import pandas
import PIL.Image
from fastai.callback.tensorboard import TensorBoardCallback

import hookbus
from parity import native
from parity.check import check


def train(learn, fit, updates):
    learn.add_cb(TensorBoardCallback("tb", trace_model=False, log_preds=False))
    with hookbus.Bus(plugins=["log_model", "predictions", hookbus.Watch(2)]) as bus, learn.no_bar():
        fit(bus.wrap(learn))
    found, renamed = native.read("tb"), {"train_loss": "train/loss_smooth"}
    for tag in found.scalars:
        name, _, group = tag.rpartition("_")
        if group.isdigit():
            suffix = f"/group{group}" if len(learn.opt.hypers) > 1 else ""
            renamed[tag] = f"optim/{name.replace('sqr_mom', 'beta2')}{suffix}"
    return check(bus, found, updates, renamed=renamed)


def test_vision(tmp_path):
    from fastai.vision import all as vision

    pixels = np.random.default_rng(0).integers(0, 255, (20, 32, 32, 3), dtype=np.uint8)
    for index, picture in enumerate(pixels):
        (folder := tmp_path / "pets" / ("cat", "dog")[index % 2]).mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(picture).save(folder / f"{index}.png")
    loaders = vision.ImageDataLoaders.from_folder(
        tmp_path / "pets", valid_pct=0.4, seed=0, bs=4, num_workers=0
    )
    learn = vision.vision_learner(loaders, "test_resnet", pretrained=False, metrics=vision.accuracy)
    run = train(learn, lambda learn: learn.fine_tune(1, cbs=[vision.GradientClip(0.1)]), 6)
    assert min(run.scalars["grad/norm"].values) > 0.11


def test_tabular(tmp_path):
    from fastai.tabular import all as tabular

    numbers = np.linspace(-1, 1, 60)
    frame = pandas.DataFrame({"a": numbers, "b": ["x", "y", "z"] * 20, "y": numbers > 0})
    loaders = tabular.TabularDataLoaders.from_df(
        frame,
        tmp_path,
        [tabular.Categorify, tabular.Normalize],
        ["b"],
        ["a"],
        "y",
        tabular.CategoryBlock(),
        bs=8,
    )
    metrics = [tabular.accuracy, tabular.F1Score()]
    learn = tabular.tabular_learner(loaders, [8], metrics=metrics, opt_func=tabular.ranger)
    train(learn, lambda learn: learn.fit_flat_cos(2), 12)


def test_tsai():
    from fastai.metrics import accuracy
    from tsai.basics import TSClassification, TSClassifier

    series = np.random.default_rng(0).normal(size=(32, 2, 12)).astype(np.float32)
    labels = np.array(["up", "down"] * 16)
    splits = list(range(24)), list(range(24, 32))
    options = {"arch": "FCN", "arch_config": {"layers": [4, 4, 4]}, "metrics": accuracy}
    learn = TSClassifier(series, labels, splits, [None, TSClassification()], bs=8, **options)
    train(learn, lambda learn: learn.fit_one_cycle(2, 1e-3), 6)

"""Every framework, read back from every tracker."""

import json
import math
from pathlib import Path

import numpy as np
import plotly.graph_objects
import pytest

import hookbus
from hookbus.testing import Task, assert_same_stream
from support import trackers
from support.rigs import RIGS
from support.trackers import TRACKERS


def log_everything(rig, folder, name):
    Path(folder, "config.yaml").write_text("lr: 0.1")
    plugins = [
        hookbus.Watch(8, include="*0.weight", summary=True, graph=True),
        hookbus.Predictions(2),
        hookbus.ConfigSnapshot(folder / "config.yaml"),
        hookbus.LogModel(),
        hookbus.Throughput(),
    ]
    sinks = [trackers.sink(tracker, folder) for tracker in TRACKERS]
    picture = hookbus.Image(np.add.outer(np.arange(64), np.arange(64)), caption="a ramp")
    about = {"project": "digits", "name": name, "tags": ["cnn"], "config": {"width": 16}}
    with hookbus.Bus(sinks, plugins, strict=True, close_timeout=120, **about) as bus:
        bus.wrap(rig.trainer, **rig.wrap_options)
        hookbus.find_lr(rig.trainer, *rig.fit_args, num_iter=40, start_lr=1e-4, progress=False)
        rig.fit()
        bus.log({"val/image": picture})
        bus.log({"val/audio": hookbus.Audio(np.sin(np.arange(800.0)), 8000), "val/text": "<b>"})
        bus.log({"val/table": hookbus.Table([[1, picture]], columns=["n", "picture"])})
        bus.log({"val/figure": hookbus.Image(plotly.graph_objects.Figure())})
        bus.log({"val/histogram": hookbus.Histogram([1, 2, 2, math.nan])}, step=7)
        bus.log_artifact(folder / "config.yaml", "notes", type="notes", aliases=["best"])
    return bus


@pytest.fixture(scope="module", params=RIGS)
def logged(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("WANDB_DATA_DIR", str(folder / ".wandb-home"))
        log_everything(RIGS[request.param](Task(2, noisy=False), folder), folder, request.param)
    return request.param, {tracker: trackers.read_one(tracker, folder) for tracker in TRACKERS}


@pytest.mark.parametrize("tracker", TRACKERS)
def test_names_steps_and_values_are_those_of_a_loop_written_by_hand(logged, tracker):
    framework, found = logged[0], logged[1][tracker]
    extras = ("weights/", "gradients/", "grad/", "throughput/", "memory/", "lr_find/")
    canonical = {
        name: points for name, points in found.scalars.items() if not name.startswith(extras)
    }
    assert_same_stream(canonical, Task(2, noisy=False).train_by_hand())
    assert (found.name, found.project, found.status) == (framework, "digits", "finished")
    assert "cnn" in found.tags
    assert (str(found.params["width"]), found.params["fit1/framework"]) == ("16", framework)
    assert "code/python" in found.params
    assert [step for step, _ in found.scalars["grad/norm"]] == [8]
    assert [step for step, _ in found.scalars["lr_find/suggestion"]] == [0]
    assert [step for step, _ in found.scalars["throughput/samples_per_second"]] == [4, 8]


def test_mlflow_has_every_record(logged):
    found = logged[1]["mlflow"]
    client, run = found.raw
    assert (found.media["image", "val/image"], found.media["image", "lr_find/plot"]) == ([8], [0])
    starts = """audio/val/audio/step-000008 text/val/text/step-000008 figures/val/figure/step-000008
        histograms/val/histogram/step-000007 histograms/gradients/ tables/val/predictions/
        tables/model/summary/ tables/lr_find/curve/ text/model/graph/ files/config/
        captions/images/"""
    for start in starts.split():
        assert any(path.startswith(start) for path in found.files), start
    (table,) = (path for path in found.files if path.startswith("tables/val/table/"))
    loaded = client.load_table(run.info.experiment_id, table, [run.info.run_id])
    assert loaded["n"].tolist() == [1] and loaded["picture"][0]["filepath"] in found.files
    best = client.download_artifacts(run.info.run_id, run.data.tags["artifact/notes/best"], ".")
    assert Path(best, "config.yaml").read_text() == "lr: 0.1"
    (model,) = client.search_logged_models([run.info.experiment_id])
    assert (model.name, model.status, model.source_run_id) == ("model", "READY", run.info.run_id)


def test_wandb_has_every_record(logged):
    media = logged[1]["wandb"].media
    kinds = {
        "image": "image-file",
        "audio": "audio-file",
        "text": "html-file",
        "table": "table-file",
    }
    for name, kind in {**kinds, "figure": "plotly-file"}.items():
        assert media[kind, f"val/{name}"] == [8]
    assert (media["histogram", "val/histogram"], media["table-file", "val/predictions"]) == (
        [7],
        [4, 8],
    )
    assert media["image-file", "lr_find/plot"] == media["table-file", "lr_find/curve"] == [0]
    (notes,) = media["artifact", "notes"]
    assert (notes["type"], sorted(notes["aliases"])) == ("notes", ["best", "latest"])
    assert "model.pth" in json.dumps(media["artifact", "model"]) and media["artifact", "config"]


def test_aim_has_every_record(logged):
    found = logged[1]["aim"]
    kinds = {
        "image": "images",
        "audio": "audios",
        "text": "texts",
        "table": "texts",
        "figure": "figures",
    }
    for name, kind in kinds.items():
        assert found.media[kind, f"val/{name}"] == [8]
    assert found.media["distributions", "val/histogram"] == [7]
    assert {"name": "loss", "context": {"subset": "train"}} in [
        {"name": metric.name, "context": metric.context.to_dict()} for metric in found.raw.metrics()
    ]
    for start, end in [
        ("files/model/", "model.pth"),
        ("tables/lr_find/curve/", "table.json"),
        ("files/config/", "yaml"),
    ]:
        assert any(path.startswith(start) and path.endswith(end) for path in found.files)
    (notes,) = (path for path in found.files if path.startswith("files/notes/"))
    assert Path(found.raw.artifacts[notes].download(".")).read_text() == "lr: 0.1"


def test_tensorboard_has_every_record(logged):
    found = logged[1]["tensorboard"]
    kinds = {
        "image": "images",
        "audio": "audio",
        "text": "tensors",
        "table": "tensors",
        "figure": "tensors",
    }
    for name, kind in kinds.items():
        assert found.media[kind, f"val/{name}"] == [8]
    assert found.media["histograms", "val/histogram"] == [7]
    assert found.hparams["width"].number_value == 16
    assert {"model.pth", "config.yaml", "table.json", "figure.html"} <= {
        path.name for path in found.files
    }

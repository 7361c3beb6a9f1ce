import importlib
import threading

import lightning
import numpy as np
import pytest
import torch

import hookbus
from hookbus import LogModel
from hookbus.testing import Task
from support import processes, rigs, trackers
from support.runs import faults, media, train


def with_checkpointer(framework, task, folder):
    """Each keeps the epoch with the highest validation loss, which is the first."""
    if framework == "fastai":
        from fastai.callback.tracker import SaveModelCallback

        rig = rigs.fastai_rig(task, folder)
        rig.fit = lambda: rig.trainer.fit(2, cbs=SaveModelCallback(comp=np.greater))
    elif framework == "lightning":
        from lightning.pytorch.callbacks import ModelCheckpoint

        saver = ModelCheckpoint(folder, monitor="val_loss", mode="max", save_last=True)
        rig = rigs.lightning_rig(task, folder, callbacks=[saver], enable_checkpointing=True)
    elif framework == "ignite":
        from ignite.engine import Events
        from ignite.handlers import Checkpoint

        rig = rigs.ignite_rig(task, folder)
        saver = Checkpoint({"model": task.model}, str(folder / "saved"), score_name="loss")
        rig.wrap_options["evaluators"]["val"].add_event_handler(Events.COMPLETED, saver)
    else:
        options = {"metric_for_best_model": "loss", "greater_is_better": True}
        rig = rigs.transformers_rig(task, folder, save_strategy="epoch", **options)
    return rig


@pytest.mark.parametrize("framework", ["fastai", "lightning", "ignite", "transformers"])
def test_the_best_model_is_logged_and_the_live_one_is_left_alone(framework, tmp_path):
    best, final = Task(noisy=False), Task(noisy=False)
    best.epochs = 1
    best.train_by_hand(), final.train_by_hand()
    task = Task(noisy=False)
    bus = train(with_checkpointer(framework, task, tmp_path), LogModel(checkpoints=True))
    (record,), inputs = media(bus, "model"), task.val_loader.dataset[:][0]
    loaded = torch.load(record.path / "model.pth", weights_only=False)
    assert torch.allclose(loaded(inputs), best.model(inputs), atol=1e-5)
    assert torch.allclose(
        task.model(inputs), (best if framework == "fastai" else final).model(inputs), atol=1e-5
    )
    assert record.aliases == ("latest", "best")
    checkpoints = media(bus, "model-checkpoint")
    assert [c.step for c in checkpoints if "best" in c.aliases] == [8]
    assert "latest" in checkpoints[-1].aliases


def test_mlflow_models_predict_the_same_in_a_fresh_process(tmp_path):
    learn, task = rigs.tabular_learner(tmp_path), Task()

    class Module(lightning.LightningModule):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    plugin = LogModel(registered_name="shared")
    with hookbus.Bus([trackers.sink("mlflow", tmp_path)], [plugin], strict=True) as bus:
        bus.wrap(learn).fit(1)
        optimizer = learn.opt
        bus.wrap(rigs.lightning_trainer(task, tmp_path)).fit(Module(task.model), task.train_loader)
    assert learn.opt is optimizer and len(learn.dls.train_ds)
    frame, inputs = rigs.tabular_frame().drop(columns="y"), task.val_loader.dataset[:][0]
    expected = learn.get_preds(dl=learn.dls.test_dl(frame))[0], task.model.eval()(inputs).detach()
    torch.save((frame, inputs, *expected), "expected.pt")
    source = """
        import sys
        sys.modules["hookbus"] = None
        import mlflow, numpy, torch
        frame, inputs, from_learner, from_module = torch.load("expected.pt", weights_only=False)
        first, second = (mlflow.pyfunc.load_model(f"models:/shared/{n}") for n in (1, 2))
        assert numpy.allclose(first.predict(frame), from_learner)
        assert numpy.allclose(second.predict(inputs.numpy()), from_module)
        module = mlflow.pytorch.load_model("models:/shared/latest")
        assert torch.equal(module(inputs), from_module)
    """
    processes.run(source, PYTHONPATH="", MLFLOW_ALLOW_MODEL_CODE_EXECUTION="true")


def logged_after_training(model, tmp_path):
    task = Task(noisy=False)
    task.model, task.epochs = model, 1
    return train(rigs.torch_rig(task, tmp_path), LogModel(), strict=False)


def load_elsewhere(path, model):
    inputs = torch.randn(2, 6)
    torch.save((inputs, model.eval()(inputs)), "expected.pt")
    source = f"""
        import torch
        inputs, expected = torch.load("expected.pt")
        assert torch.equal(torch.load({str(path)!r}, weights_only=False)(inputs), expected)
    """
    processes.run(source, PYTHONPATH="")


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_parametrized_and_traced_layers_load_in_a_fresh_process(tmp_path):
    from torch.nn.utils import parametrizations

    changes = [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        torch.nn.utils.weight_norm,
        torch.jit.script,
        lambda layer: torch.jit.trace(layer, torch.ones(1, 6)),
    ]
    model = torch.nn.Sequential(*(change(torch.nn.Linear(6, 6)) for change in changes))
    bus = logged_after_training(model, tmp_path)
    assert faults(bus) == []
    load_elsewhere(media(bus, "model")[0].path / "model.pth", model)


def test_a_model_that_cannot_be_pickled_keeps_its_weights_and_leaves_no_broken_file(tmp_path):
    model = torch.nn.Linear(6, 3)
    model.lock = threading.Lock()
    bus = logged_after_training(model, tmp_path)
    (record,) = media(bus, "model-weights")
    assert torch.equal(torch.load(record.path)["weight"], model.weight)
    assert [path.name for path in bus.path.rglob("*.pth")] == ["weights.pth"]
    assert ["cannot be saved whole" in fault for fault in faults(bus)] == [True]


def test_a_library_in_any_folder_is_referred_to_and_the_users_package_is_included(
    tmp_path, monkeypatch
):
    files = {
        "deps/shelf.py": "import threading, torch\nLOCK = threading.Lock()\n"
        "class Layer(torch.nn.Linear):\n  def lock(self): return LOCK\n",
        "deps/shelf-1.2.dist-info/METADATA": "Name: shelf\nVersion: 1.2\n",
        "deps/shelf-1.2.dist-info/RECORD": "shelf.py,,\n",
        "src/mine/__init__.py": "",
        "src/mine/helpers.py": "def double(x): return 2 * x\n",
        "src/mine/net.py": "import shelf\nfrom mine.helpers import double\n"
        "class Net(shelf.Layer):\n  def forward(self, x): return double(super().forward(x))\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for folder in ("deps", "src"):
        monkeypatch.syspath_prepend(tmp_path / folder)
    model = importlib.import_module("mine.net").Net(6, 3)
    (record,) = media(logged_after_training(model, tmp_path), "model")
    assert record.requirements["shelf"] == "1.2"
    (tmp_path / "deps/shelf.py").rename("shelf.py")
    load_elsewhere(record.path / "model.pth", model)


def test_a_best_checkpoint_that_is_gone_gives_the_final_model_and_says_so(tmp_path):
    class Tidy:
        @hookbus.hookimpl
        def fit_end(self, loop):
            loop.checkpoints().best.unlink()

    rig = with_checkpointer("lightning", Task(noisy=False), tmp_path)
    bus = train(rig, LogModel(), Tidy(), strict=False)
    assert media(bus, "model")[0].aliases == ("latest",)
    assert ["the final model is logged" in fault for fault in faults(bus)] == [True]

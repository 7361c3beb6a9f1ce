import numpy as np
import pytest
import torch

import hookbus
from hookbus import LogModel
from hookbus.testing import Task
from support import processes, rigs, trackers
from support.runs import media, train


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
    rig = rigs.lightning_rig(task, tmp_path)
    rig.fit_args[0].task = type(
        "Recipe",
        (),
        {
            "loss": staticmethod(torch.nn.functional.cross_entropy),
            "make_optimizer": staticmethod(torch.optim.SGD),
        },
    )()
    plugin = LogModel(registered_name="shared")
    with hookbus.Bus([trackers.sink("mlflow", tmp_path)], [plugin], strict=True) as bus:
        bus.wrap(learn).fit(1)
        optimizer = learn.opt
        bus.wrap(rig.trainer).fit(*rig.fit_args)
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

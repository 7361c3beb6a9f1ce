import pytest
import torch

import hookbus
from hookbus import Predictions
from hookbus.testing import Task
from hookbus_torch import TorchLoop
from support.rigs import RIGS, Steps, lightning_rig
from support.runs import media, train


@pytest.mark.parametrize("framework", RIGS)
def test_classification_works_by_default_and_changes_nothing(framework, tmp_path):
    plain = Task()
    RIGS[framework](plain, tmp_path).fit()
    task = Task()
    bus = train(
        RIGS[framework](task, tmp_path), Predictions(10, train=True, classes="a b c".split())
    )
    assert task.weights() == plain.weights()
    inputs, labels = task.val_loader.dataset[:10]
    predicted = task.model.eval()(inputs).argmax(1)
    table = media(bus, "val/predictions")[-1]
    assert table.step == 16
    assert [row[1:] for row in table.rows] == [
        ("abc"[p], "abc"[t]) for p, t in zip(predicted, labels, strict=True)
    ]
    assert [(t.step, len(t.rows)) for t in media(bus, "train/predictions")] == [(8, 10), (16, 10)]


def test_step_outputs_a_function_and_the_test_phase(tmp_path):
    class Returning(Steps):
        def test_step(self, batch, index):
            return {"predictions": ["p"] * len(batch[1]), "ground_truths": ["g"] * len(batch[1])}

    task = Task()
    rig = lightning_rig(task, tmp_path, steps=Returning)
    rig.fit = lambda: rig.trainer.test(rig.fit_args[0], task.val_loader, verbose=False)
    assert [row[1:] for row in media(train(rig, Predictions(99)), "test/predictions")[0].rows] == [
        ("p", "g")
    ] * 20
    own = Predictions(1, extract=lambda batch, output: (["in"], [1.5], None))
    assert media(train(rig, own), "test/predictions")[0].rows == (("in", 1.5, None),)


def test_pictures_get_captions_and_a_model_may_return_a_tuple():
    class Model(torch.nn.Linear):
        def forward(self, x):
            return torch.tensor([[0.0, 1.0]]).expand(len(x), 2), x

    model = Model(1, 1)
    with hookbus.Bus(plugins=[Predictions(2)], strict=True) as bus:
        loop = bus.wrap(TorchLoop(model, torch.optim.SGD(model.parameters())))
        list(loop.evaluate([(torch.rand(3, 1, 8, 8), torch.tensor([0, 1, 0]))]))
    assert model.training
    assert media(bus, "val/predictions/0")[0].caption == "prediction: 1, ground truth: 0"
    assert media(bus, "val/predictions")[0].rows[1][0].path.exists()

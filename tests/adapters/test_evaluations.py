"""Evaluations keep their names, weigh their batches rightly, and report only what is whole."""

import contextlib
import itertools

import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_evaluator
from ignite.metrics import ConfusionMatrix, Loss, Recall
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset
from tqdm import tqdm

import hookbus
from hookbus.testing import RecordingPlugin, Task
from hookbus_torch import TorchLoop
from support.rigs import ignite_rig, tabular_learner, transformers_rig
from support.runs import faults, media, steps, stream, train, values


@contextlib.contextmanager
def plain_loop(*plugins):
    task = Task()
    with hookbus.Bus(plugins=plugins, strict=True) as bus:
        loop = bus.wrap(TorchLoop(task.model, task.make_optimizer(task.model.parameters())))
        yield bus, loop, task


def nested(count):
    return torch.nested.nested_tensor([torch.ones(i + 1) for i in range(count)])


BATCHES = {
    "strings": lambda n: ["text"] * n,
    "strings and labels": lambda n: (["text"] * n, torch.ones(n)),
    "time first": lambda n: (torch.ones(7, n, 3), torch.ones(n)),
    "nested": lambda n: (nested(n), torch.ones(n)),
    "detection": lambda n: ([torch.ones(3, 9, 9)] * n, [{"boxes": torch.ones(7, 6)}] * n),
    "two views": lambda n: ([torch.ones(n, 3), torch.ones(n, 3)], torch.ones(n)),
    "packed": lambda n: torch.nn.utils.rnn.pack_sequence([torch.ones(7)] * n),
    "dict with a scalar": lambda n: {"scale": torch.tensor(2.0), "x": torch.ones(n, 3)},
}


@pytest.mark.parametrize("kind", BATCHES)
def test_means_are_weighed_by_samples(kind):
    with plain_loop() as (bus, loop, _):
        batches = [BATCHES[kind](count) for count in (4, 4, 2)]
        for loss, _ in zip((1.0, 2.0, 9.0), loop.evaluate(batches), strict=True):
            loop.record(loss)
    assert (values(bus, "val/loss"), faults(bus)) == ([3.0], [])


def test_a_size_that_is_unclear_is_asked_of_the_loader_or_the_user():
    def collate(samples):
        return torch.ones(7, len(samples)), torch.ones(7, len(samples))

    loader = DataLoader(range(10), 4, collate_fn=collate)
    with plain_loop() as (bus, loop, _):
        for name, batches in {
            "loader": loader,
            "given": list(loader),
            "open": list(loader),
        }.items():
            assert faults(bus) == []
            for loss, (x, _) in zip(
                (1.0, 2.0, 9.0), loop.evaluate(batches, name=name), strict=True
            ):
                loop.record(loss, batch_size=x.shape[1] if name == "given" else None)
    assert values(bus, "val/loss/loader") == values(bus, "val/loss/given") == [3.0]
    assert "batch_size=" in faults(bus)[0]


@pytest.mark.parametrize("wrap", [iter, enumerate, lambda batches: tqdm(batches, disable=True)])
def test_a_crashed_evaluation_has_no_mean_and_one_that_is_left_on_purpose_has(wrap):
    with plain_loop() as (bus, loop, task):
        with contextlib.suppress(MemoryError):
            for _ in wrap(loop.evaluate(task.val_loader, name="crashed")):
                loop.record(1.0)
                raise MemoryError
        for _ in wrap(loop.evaluate(task.val_loader, name="left")):
            loop.record(2.0)
            break
        for _ in itertools.islice(loop.evaluate(task.val_loader, name="cut"), 2):
            loop.record(3.0)
    assert stream(bus) == {"val/loss/left": [(0, 2.0)], "val/loss/cut": [(0, 3.0)]}
    assert ["unfinished" in fault for fault in faults(bus)] == [True]


def test_an_evaluation_in_the_middle_of_a_batch_leaves_that_batch_whole():
    spy, losses = RecordingPlugin(), []
    with plain_loop(spy) as (bus, loop, task):
        for index, (x, y) in enumerate(loop.train(task.train_loader)):
            loss = task.loss(task.model(x), y)
            loss.backward()
            loop.optimizers[0].step()
            if index % 4 == 3:
                for _ in loop.evaluate(task.val_loader):
                    loop.record(5.0)
            losses.append(loss.item())
            loop.record(loss)
        loop.record(accuracy=0.5)
    found = stream(bus)
    assert found["train/loss"] == list(enumerate(losses, 1))
    assert (found["val/loss"], found["accuracy"]) == ([(4, 5.0), (8, 5.0)], [(8, 0.5)])
    assert ["accuracy came between batches" in fault for fault in faults(bus)] == [True]
    assert spy.unclosed() == []


def test_an_ignite_step_that_evaluates_keeps_its_loss():
    task = Task()
    optimizer = task.make_optimizer(task.model.parameters())
    evaluator = create_supervised_evaluator(task.model, {"loss": Loss(task.loss)})

    def step(engine, batch):
        task.loss(task.model(batch[0]), batch[1]).backward()
        optimizer.step()
        evaluator.run(task.val_loader)
        return float(engine.state.iteration)

    with hookbus.Bus(strict=True) as bus:
        options = {"model": task.model, "optimizer": optimizer, "evaluators": {"val": evaluator}}
        bus.wrap(Engine(step), **options).run(task.train_loader)
    assert values(bus, "train/loss") == steps(bus, "val/loss") == list(range(1, 9))


def copied(data):
    return TensorDataset(*(tensor.clone() for tensor in data.tensors))


REBUILT = {
    "loader": lambda data: DataLoader(data, 8),
    "subset": lambda data: DataLoader(Subset(data, list(range(12))), 8),
    "copy": lambda data: DataLoader(copied(data), 8, shuffle=True),
    "list": lambda data: list(DataLoader(data, 8)),
}


@pytest.mark.parametrize("kind", REBUILT)
def test_sets_keep_their_names_however_they_are_rebuilt(kind, tmp_path):
    rig, kept = ignite_rig(task := Task(), tmp_path), []
    evaluator = create_supervised_evaluator(task.model, {"loss": Loss(task.loss)})
    first = task.val_loader.dataset
    second = TensorDataset(-first.tensors[0], first.tensors[1])

    @rig.trainer.on(Events.ITERATION_COMPLETED(every=4))
    def evaluate(engine):
        for data in {4: [first], 8: [second], 12: [second, first]}.get(bus.step, [first, first]):
            kept.append(REBUILT[kind](data))
            evaluator.run(kept[-1])

    with hookbus.Bus(strict=True) as bus:
        bus.wrap(rig.trainer, **rig.wrap_options | {"evaluators": {"val": evaluator}})
        rig.fit()
    found = {name: steps(bus, name) for name in stream(bus) if name.startswith("val/")}
    assert found == {"val/loss": [4, 12, 16, 16], "val/loss/1": [8, 12]}


def test_data_that_is_drawn_anew_and_a_split_by_sampler_are_validation_data(tmp_path):
    rig = ignite_rig(task := Task(), tmp_path)
    data = task.train_loader.dataset
    task.train_loader, task.val_loader = (
        DataLoader(data, 8, sampler=SubsetRandomSampler(range(start, start + 32)))
        for start in (0, 32)
    )
    assert steps(train(rig), "val/loss") == [4, 8]
    rig = ignite_rig(task := Task(), tmp_path)

    @rig.trainer.on(Events.EPOCH_STARTED)
    def draw():
        task.val_loader = DataLoader(TensorDataset(torch.randn(8, 6), torch.zeros(8).long()), 4)

    assert steps(train(rig), "val/loss") == [8, 16]


def test_ignites_vectors_and_matrices_arrive(tmp_path):
    rig = ignite_rig(Task(), tmp_path)
    evaluator = rig.wrap_options["evaluators"]["val"]
    Recall().attach(evaluator, "recall")
    ConfusionMatrix(3).attach(evaluator, "confusion")
    bus, results = train(rig), evaluator.state.metrics
    assert [values(bus, f"val/recall/{k}")[-1] for k in range(3)] == results["recall"].tolist()
    assert list(map(list, media(bus, "val/confusion")[-1].rows)) == results["confusion"].tolist()


def test_fastais_per_class_scores_have_their_classes_names(tmp_path):
    from fastai.metrics import Recall

    learn = tabular_learner(tmp_path)
    learn.metrics = [Recall(average=None)]
    with hookbus.Bus(strict=True) as bus:
        scores = bus.wrap(learn).validate()[1]
    assert [values(bus, f"val/recall_score/{k}")[0] for k in (False, True)] == list(scores)


def test_what_cannot_be_a_metric_is_named_once(tmp_path):
    rig = transformers_rig(Task(), tmp_path)
    rig.trainer.compute_metrics = lambda _: {
        "report": {"cat": {"f1": 0.5}, "support": [1, 2]},
        "summary": "all good",
        "long": [0.0] * 1001,
        "odd": object(),
        "absent": None,
    }
    bus = train(rig, strict=False)
    assert (values(bus, "val/report/cat/f1"), values(bus, "val/report/support/1")) == (
        [0.5, 0.5],
        [2, 2],
    )
    assert media(bus, "val/summary")[0].text == "all good"
    assert [fault.split()[1] for fault in faults(bus)] == ["'long'", "'odd'"]

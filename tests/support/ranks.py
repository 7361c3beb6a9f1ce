"""What each rank runs in the distributed tests: `ranks.py SCENARIO...`."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from lightning import LightningModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import hookbus
from hookbus.testing import Task
from hookbus_lightning import HookbusLogger
from hookbus_torch import TorchLoop
from support import rigs
from support.sinks import file_sink

SHARED = Path(os.environ["SHARED"])


def note(name, value):
    (SHARED / f"{name}-{dist.get_rank()}.json").write_text(json.dumps(value))


def halved_task():
    """Each rank gets half of each batch, so the mean over ranks is one process's loss."""
    task = Task(noisy=False)
    task.batch_size = 4
    task.train_loader = DataLoader(task.train_loader.dataset, 4)
    return task


def sampled_task():
    task = halved_task()
    data = task.train_loader.dataset
    task.train_loader = DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False))
    return task


def new_bus(name, *plugins, strict=True):
    sinks = [file_sink(SHARED / f"{name}.jsonl")]
    return hookbus.Bus(
        sinks, [hookbus.Watch(8), *plugins], name=name, config={"a": 1}, strict=strict
    )


def search_and_fit(name, rig, bus=None):
    options = {"budget": 60, "progress": False, **rig.wrap_options}
    result = hookbus.find_lr(rig.trainer, *rig.fit_args, **options)
    note(name, [result.suggestion, repr(result.history)])
    with bus or new_bus(name) as bus:
        bus.wrap(rig.trainer, **rig.wrap_options)
        rig.fit()


def ddp():
    bus = new_bus("ddp")
    bus.log_params({"before": "the process group"})
    dist.init_process_group("gloo")
    task = sampled_task()
    task.model = DistributedDataParallel(task.model)
    search_and_fit("ddp", rigs.torch_rig(task, Path()), bus)


def fsdp():
    from torch.distributed.fsdp import fully_shard

    task = sampled_task()
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in (task.model[0], task.model[2], task.model):
        fully_shard(module, mesh=mesh)
    search_and_fit("fsdp", rigs.torch_rig(task, Path()))


def fsdp_skips():
    """Two batches make an update, gradients are clipped, and the third batch overflows."""
    from torch.distributed.fsdp import fully_shard

    task, scaler, losses, norms = sampled_task(), torch.amp.GradScaler("cpu"), [], []
    fully_shard(task.model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    optimizer = task.make_optimizer(task.model.parameters())
    with hookbus.Bus(plugins=[hookbus.Watch(1)], name="fsdp_skips", strict=True) as bus:
        loop = bus.wrap(TorchLoop(task.model, optimizer))
        for index, (x, y) in enumerate(loop.train(task.train_loader)):
            loss = task.loss(task.model(x), y)
            losses.append(loss.item())
            loop.record(loss)
            scaler.scale(loss * (float("inf") if index == 2 else 1)).backward()
            if index % 2:
                scaler.unscale_(optimizer)
                norm = torch.nn.utils.clip_grad_norm_(task.model.parameters(), 0.01)
                norms.append(norm.full_tensor().item())
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    note("fsdp_skips", [losses, list(map(str, norms))])


def lopsided():
    """A bus on one rank only, each way round, and then a plugin that fails on one rank."""

    class FailsOnOne:
        @hookbus.hookimpl
        def step_end(self, loop):
            loop.bus.log({f"only_{dist.get_rank()}": 1})
            assert dist.get_rank() == 0

    for name, ranks in (("on-zero", [0]), ("on-one", [1]), ("failing", [0, 1])):
        task = sampled_task()
        task.model = DistributedDataParallel(task.model)
        rig = rigs.torch_rig(task, Path())
        if dist.get_rank() in ranks:
            with new_bus(name, FailsOnOne(), strict=False) as bus:
                bus.wrap(rig.trainer)
                rig.fit()
        else:
            rig.fit()


def one_diverges():
    task = sampled_task()
    task.model, healthy, calls = DistributedDataParallel(task.model), task.loss, []

    def loss(*pair):
        calls.append(1)
        return healthy(*pair) + (float("inf") if dist.get_rank() == 1 and len(calls) > 30 else 0)

    task.loss = loss
    rig = rigs.torch_rig(task, Path())
    result = hookbus.find_lr(rig.trainer, *rig.fit_args, num_iter=50, start_lr=1e-3, progress=False)
    note("one_diverges", [len(calls), result.suggestion])


def ignite():
    import ignite.distributed as idist

    task = halved_task()
    task.train_loader = idist.auto_dataloader(
        task.train_loader.dataset, batch_size=8, shuffle=False
    )
    task.model = idist.auto_model(task.model)
    search_and_fit("ignite", rigs.ignite_rig(task, Path()))


def transformers():
    search_and_fit("transformers", rigs.transformers_rig(halved_task(), Path()))


def fastai_on_ranks(task):
    import fastai.distributed
    from fastai.data.load import DataLoader

    def broadcast(self, values, rank):  # fastai's own moves them to a GPU first.
        dist.broadcast(shared := torch.LongTensor(values), rank)
        return shared.tolist()

    fastai.distributed.DistributedDL._broadcast = broadcast
    task.train_loader, task.val_loader = (
        DataLoader(loader.dataset, bs=4) for loader in (task.train_loader, task.val_loader)
    )
    rig = rigs.fastai_rig(task, Path())
    rig.trainer.add_cb(fastai.distributed.DistributedTrainer(sync_bn=False, cpu=True))
    return rig


def fastai():
    search_and_fit("fastai", fastai_on_ranks(Task(noisy=False)))


class Module(rigs.Steps, LightningModule):
    def on_train_end(self):
        self.logger.log_metrics({"direct": 1.0})


def lightning_logger():
    task, logger = halved_task(), HookbusLogger(name="logger", strict=True)
    trainer = rigs.lightning_trainer(task, Path(), strategy="ddp_spawn", devices=2, logger=logger)
    trainer.fit(Module(task), task.train_loader, task.val_loader)


def lightning(strategy="ddp"):
    task, name = halved_task(), f"lightning-{strategy}"
    module, bus = Module(task), new_bus(name)
    trainer = rigs.lightning_trainer(task, Path(), strategy=strategy, devices=2)
    with bus:
        bus.log_params({"before": "the launch"})
        if strategy == "ddp":
            result = hookbus.find_lr(trainer, module, task.train_loader, budget=60, progress=False)
            note(name, [result.suggestion, repr(result.history)])
        bus.wrap(trainer).fit(module, task.train_loader, task.val_loader)
        bus.log({"after": 1})


def dealt_rig(framework, task):
    """Set the task up for two ranks, each of which trains on 8 batches an epoch."""
    task.batch_size, data = 4, task.train_loader.dataset
    task.train_loader = DataLoader(data, 4)
    if framework == "fastai":
        return fastai_on_ranks(task)
    if framework == "lightning":
        return rigs.lightning_rig(task, Path(), strategy="ddp", devices=2)
    if framework != "transformers":
        task.train_loader = DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False))
        task.model = DistributedDataParallel(task.model)
    return rigs.RIGS[framework](task, Path())


class StopsOnOne:
    def __init__(self, rank, step):
        self.rank, self.step = rank, step

    @hookbus.hookimpl
    def step_end(self, loop):
        if (dist.get_rank(), loop.step) == (self.rank, self.step):
            loop.stop(f"rank {self.rank} asked", failed=self.rank == 1)


class Disagreeing(Task):
    """Rank zero's validation loss is best in the second epoch, and rank one's in the first."""

    epochs = 6

    def loss(self, scores, labels):
        loss, epoch = super().loss(scores, labels), self.batches_trained // 8
        best = 2 - dist.get_rank()
        return loss if scores.requires_grad else 0 * loss + abs(epoch - best) * (1 + 9 * (best - 1))


def control():
    from hookbus_example.average import WeightAverage

    for framework in rigs.RIGS:
        cases = {
            "zero": (Task(noisy=False), [StopsOnOne(0, 3)]),
            "one": (Task(noisy=False), [StopsOnOne(1, 8)]),
            "early": (Disagreeing(noisy=False), [hookbus.EarlyStopping(patience=2)]),
            "average": (Task(noisy=False), [WeightAverage(0.5)]),
        }
        for case, (task, plugins) in cases.items():
            rig, name = dealt_rig(framework, task), f"{framework}-{case}"
            with hookbus.Bus(plugins=plugins, name=name, strict=True) as bus:
                bus.wrap(rig.trainer, **rig.wrap_options)
                rig.fit()
            note(name, [task.batches_trained, task.weights()])


def evaluates_alone():
    """Only rank zero evaluates, while rank one waits at a barrier. Then the run is resumed."""
    paths = [None]
    for first, epochs in ((0, 3), (3, 6)):
        task = Disagreeing(noisy=False)
        rig, task.batches_trained = dealt_rig("torch", task), 8 * first
        plugins = [hookbus.EarlyStopping(patience=2)]
        with hookbus.Bus(plugins=plugins, name="alone", resume=paths[0], strict=True) as bus:
            loop = bus.wrap(rig.trainer)
            for epoch in range(first, epochs):
                for batch in loop.train(task.train_loader, epoch):
                    loop.record(rig.fit_args[1](batch))
                for x, y in loop.evaluate(task.val_loader) if dist.get_rank() == 0 else ():
                    with torch.no_grad():
                        loop.record(task.loss(task.model.module(x), y))
                dist.barrier()
        dist.broadcast_object_list(paths := [bus.path])
    note("alone", [task.batches_trained, bus.step])


def lightning_spawn():
    lightning("ddp_spawn")


def lightning_fork():
    lightning("ddp_fork")


def late_rank(rank, port):
    """No variable says which rank this is until the process group exists."""
    bus = new_bus("late")
    bus.log_params({"before": "the process group"})
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    task = sampled_task()
    task.model = DistributedDataParallel(task.model)
    rig = rigs.torch_rig(task, Path())
    bus.wrap(rig.trainer)
    rig.fit()


def spawned():
    torch.multiprocessing.spawn(late_rank, (os.environ["PORT"],), nprocs=2)


if __name__ == "__main__":
    if "TORCHELASTIC_RUN_ID" in os.environ:  # As on machines that share no disk.
        os.makedirs(f"rank{os.environ['RANK']}")
        os.chdir(f"rank{os.environ['RANK']}")
    for scenario in sys.argv[1:]:
        globals()[scenario]()

"""Trains for some epochs with the framework's own checkpoints, or goes on from the last of them."""

import torch

from support import rigs


def fastai(bus, task, folder, resumed):
    from fastai.callback.tracker import SaveModelCallback

    learn = bus.wrap(rigs.fastai_rig(task, folder).trainer)
    if resumed:
        learn.load(f"model_{resumed - 1}")
    saver = SaveModelCallback(every_epoch=True, with_opt=True)
    learn.fit(task.epochs, start_epoch=resumed, cbs=saver)


def lightning(bus, task, folder, resumed):
    from lightning.pytorch.callbacks import ModelCheckpoint

    saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    rig = rigs.lightning_rig(task, folder, callbacks=[saver], enable_checkpointing=True)
    path = folder / f"epoch={resumed - 1}.ckpt" if resumed else None
    bus.wrap(rig.trainer).fit(*rig.fit_args, ckpt_path=path)


def ignite(bus, task, folder, resumed):
    from ignite.engine import Events
    from ignite.handlers import Checkpoint, DiskSaver

    rig = rigs.ignite_rig(task, folder)
    engine = bus.wrap(rig.trainer, **rig.wrap_options)
    parts = {"trainer": engine, "model": task.model, "optimizer": rig.wrap_options["optimizer"]}
    saver = Checkpoint(parts, DiskSaver(folder, require_empty=False), n_saved=None)
    engine.add_event_handler(Events.EPOCH_COMPLETED, saver)
    if resumed:
        Checkpoint.load_objects(parts, str(folder / f"checkpoint_{8 * resumed}.pt"))
    rig.fit()


def transformers(bus, task, folder, resumed):
    rig = rigs.transformers_rig(task, folder, save_strategy="epoch")
    path = str(folder / "trainer" / f"checkpoint-{8 * resumed}") if resumed else None
    bus.wrap(rig.trainer).train(path)


def plain(bus, task, folder, resumed):
    rig = rigs.torch_rig(task, folder)
    loop, step = bus.wrap(rig.trainer), rig.fit_args[1]
    parts = {"loop": loop, "model": task.model, "optimizer": loop.optimizers[0]}
    for name, state in torch.load(folder / f"{resumed}.pt").items() if resumed else ():
        parts[name].load_state_dict(state)
    with loop:
        for epoch in range(resumed, task.epochs):
            for batch in loop.train(task.train_loader):
                loop.record(step(batch))
            with torch.no_grad():
                for x, y in loop.evaluate(task.val_loader):
                    loop.record(task.loss(task.model(x), y))
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save(states, folder / f"{epoch + 1}.pt")
            if loop.stopped:
                break


FITS = {
    "fastai": fastai,
    "lightning": lightning,
    "ignite": ignite,
    "torch": plain,
    "transformers": transformers,
}

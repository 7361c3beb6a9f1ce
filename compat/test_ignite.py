"""An Ignite GAN, and MONAI's engines, beside their TensorBoard handlers."""

import torch
from ignite.engine import Engine, Events
from ignite.handlers.tensorboard_logger import TensorboardLogger
from ignite.metrics import RunningAverage
from torch.nn.functional import binary_cross_entropy_with_logits as bce

import hookbus
from parity import native
from parity.check import check


def test_a_gan():
    nets = torch.nn.ModuleDict({"g": torch.nn.Linear(2, 4), "d": torch.nn.Linear(4, 1)})
    for_g, for_d = (
        torch.optim.Adam(nets[n].parameters(), r) for n, r in (("g", 0.01), ("d", 0.02))
    )

    def step(engine, real):
        fake, ones = nets["g"](torch.randn(len(real), 2)), torch.ones(len(real), 1)
        for_d.zero_grad()
        critic = bce(nets["d"](real), ones) + bce(nets["d"](fake.detach()), 0 * ones)
        critic.backward()
        for_d.step()
        for_g.zero_grad()
        forger = bce(nets["d"](fake), ones)
        forger.backward()
        for_g.step()
        return {"errD": critic.item(), "errG": forger.item(), "spread": fake.detach().std(0)}

    engine = Engine(step)
    RunningAverage(output_transform=lambda output: output["errD"]).attach(engine, "critic")
    with TensorboardLogger("tb") as logger, hookbus.Bus() as bus:
        each = Events.ITERATION_COMPLETED
        logger.attach_output_handler(engine, each, "train", "all", lambda output: output)
        for tag, optimizer in (("opt0", for_g), ("opt1", for_d)):
            logger.attach_opt_params_handler(engine, Events.ITERATION_STARTED, optimizer, tag=tag)
        bus.wrap(engine, model=nets, optimizer=[for_g, for_d]).run(torch.randn(5, 8, 4), 2)
    renamed = {f"opt{index}/lr/group_0": f"optim/lr/opt{index}" for index in (0, 1)}
    faults = ["output_transform="]
    check(bus, native.read("tb"), 10, same_steps=True, renamed=renamed, faults=faults)


def test_monai():
    from monai import data, engines, handlers, losses, networks, transforms

    def loader(count):
        images = torch.rand(count, 1, 8, 8)
        samples = [{"image": image, "label": (image > 0.5).float()} for image in images]
        return data.DataLoader(data.Dataset(samples), batch_size=4)

    net = networks.nets.UNet(2, 1, 1, (2, 4), (2,))
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    dice = handlers.MeanDice(output_transform=handlers.from_engine(["pred", "label"]))
    evaluator = engines.SupervisedEvaluator(
        "cpu",
        loader(6),
        net,
        postprocessing=transforms.AsDiscreted("pred", threshold=0.0),
        key_val_metric={"val_mean_dice": dice},
        val_handlers=[handlers.TensorBoardStatsHandler(log_dir="tb", iteration_log=False)],
    )
    loss = handlers.from_engine(["loss"], first=True)
    trainer = engines.SupervisedTrainer(
        "cpu",
        2,
        loader(12),
        net,
        optimizer,
        losses.DiceLoss(sigmoid=True),
        train_handlers=[
            handlers.ValidationHandler(1, evaluator),
            handlers.LrScheduleHandler(torch.optim.lr_scheduler.StepLR(optimizer, 1)),
            handlers.TensorBoardStatsHandler(
                log_dir="tb", tag_name="train_loss", output_transform=loss
            ),
        ],
    )
    with hookbus.Bus(plugins=["log_model", "throughput"]) as bus:
        bus.wrap(trainer, model=net, optimizer=optimizer, evaluators={"val": evaluator}).run()
    run = check(bus, native.read("tb"), 6)
    assert run.scalars["val/mean_dice"].steps == [3, 6]
    assert run.params["fit1/scheduler"] == "StepLR"

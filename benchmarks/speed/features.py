"""Plugins, media and reading, each beside its native counterpart."""

import statistics
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
import wandb
from torch.utils.tensorboard import SummaryWriter

import hookbus
from benchmarks.speed import natives
from benchmarks.speed.measuring import alternate, header, ms, ratio, seconds
from hookbus._delivery.sync import sync
from hookbus._session.session import session_of
from hookbus_torch import TorchLoop

Rows = Iterator[Sequence[str]]


class _Idle(torch.optim.Optimizer):
    """Fires the step hooks and updates nothing, so that only the plugin is timed."""

    def step(self) -> None: ...


def _stepper(stack: ExitStack, model: Any, *plugins: object) -> tuple[Callable[[], None], Any]:
    optimizer = _Idle(model.parameters(), {})
    bus = stack.enter_context(hookbus.Bus(plugins=plugins, strict=True))
    loop = bus.wrap(TorchLoop(model, optimizer))

    def step() -> None:
        for _ in loop.train([None]):
            optimizer.step()

    step()
    return step, loop


def watch(rounds: int) -> Rows:
    from wandb.integration.torch.wandb_torch import TorchHistory

    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    models = {
        "ResNet-18": (torchvision.models.resnet18(), torch.randn(2, 3, 64, 64)),
        "MobileNetV3": (torchvision.models.mobilenet_v3_large(), torch.randn(2, 3, 64, 64)),
        "Transformer": (torch.nn.TransformerEncoder(layer, 4), torch.randn(2, 16, 256)),
    }
    yield from header(
        "Model",
        "W&B",
        "TensorBoard",
        "hookbus",
        "Times faster",
        "Extra memory",
        "Largest parameter",
    )
    for name, (model, inputs) in models.items():
        model(inputs).square().mean().backward()
        tensors = {
            f"{k}/{n}": t for n, p in model.named_parameters() for k, t in (("w", p), ("g", p.grad))
        }
        with ExitStack() as stack:
            run, writer = stack.enter_context(wandb.init()), stack.enter_context(SummaryWriter())
            step, _ = _stepper(stack, model, hookbus.Watch(every=1))

            def with_wandb(tensors: Any = tensors, run: Any = run) -> None:
                history = TorchHistory()  # What the hooks of `wandb.watch` call.
                for key, tensor in tensors.items():
                    history.log_tensor_stats(tensor.detach(), key)
                run.log({})

            def with_tensorboard(tensors: Any = tensors, writer: Any = writer) -> None:
                for key, tensor in tensors.items():
                    writer.add_histogram(key, tensor)

            calls = {"wandb": with_wandb, "tensorboard": with_tensorboard, "hookbus": step}
            timers = {who: partial(seconds, call) for who, call in calls.items()}
            times = alternate(timers, rounds + 2, writer.flush)
            tracemalloc.start()  # On the host, Watch works in NumPy, which tracemalloc sees.
            step()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        faster = min(times["wandb"], times["tensorboard"], key=statistics.median)
        largest = max(p.nbytes for p in model.parameters())
        sizes = f"{peak / 1e6:.1f} MB", f"{largest / 1e6:.1f} MB"
        yield name, *map(ms, times.values()), ratio(faster, times["hookbus"]), *sizes


def media(rounds: int) -> Rows:
    import aim
    import mlflow
    from sklearn.datasets import load_sample_image

    photo, generator = load_sample_image("china.jpg"), np.random.default_rng(0)
    inputs = {
        "Image, 32 x 32": photo[:32, :32].copy(),
        "Image, 427 x 640": photo,
        "Audio, 1 s": generator.uniform(-1, 1, 16_000).astype(np.float32),
        "Audio, 30 s": generator.uniform(-1, 1, 480_000).astype(np.float32),
    }
    yield from header("Value", "Fastest native", "hookbus", "Times faster")
    with ExitStack() as stack:
        runs = {
            n: stack.enter_context(natives.direct(n, Path.cwd()))[1]
            for n in ("mlflow", "wandb", "aim", "tensorboard")
        }
        bus = stack.enter_context(hookbus.Bus(strict=True))
        images = {
            "MLflow": lambda x: mlflow.log_image(x, key="x", synchronous=True),
            "W&B": lambda x: runs["wandb"].log({"x": wandb.Image(x)}),
            "Aim": lambda x: runs["aim"].track(aim.Image(x), "x"),
            "TensorBoard": lambda x: runs["tensorboard"].add_image("x", x, dataformats="HWC"),
            "hookbus": lambda x: bus.log({"x": hookbus.Image(x)}),
        }
        clips = {
            "W&B": lambda x: runs["wandb"].log({"y": wandb.Audio(x, 16_000)}),
            "Aim": lambda x: runs["aim"].track(aim.Audio(x, rate=16_000), "y"),
            "TensorBoard": lambda x: runs["tensorboard"].add_audio("y", x, sample_rate=16_000),
            "hookbus": lambda x: bus.log({"y": hookbus.Audio(x, 16_000)}),
        }
        for name, data in inputs.items():
            calls = images if name.startswith("Image") else clips
            for call in calls.values():
                call(data)  # Each imports its encoder on first use.
            timers = {who: partial(seconds, partial(call, data), 5) for who, call in calls.items()}
            times = alternate(timers, rounds + 2, runs["tensorboard"].flush)
            ours = times.pop("hookbus")
            best = min(times, key=lambda who: statistics.median(times[who]))
            yield name, f"{best}, {ms(times[best])}", ms(ours), ratio(times[best], ours)


def plugins(rounds: int) -> Rows:
    """The time on the training thread for one use of each."""
    import mlflow.pytorch
    from lightning.fabric.utilities.throughput import Throughput

    model, batch = (
        torchvision.models.resnet18().eval(),
        (torch.rand(8, 3, 32, 32), torch.zeros(8).long()),
    )
    Path("config.yaml").write_text("lr: 0.1\n" * 50)
    yield from header("Plugin", "Native counterpart", "Native", "hookbus", "Times faster")
    with ExitStack() as stack:
        run = stack.enter_context(natives.direct("wandb", Path.cwd()))[1]
        stack.enter_context(natives.direct("mlflow", Path.cwd()))

        def once(plugin: Callable[[], object], hook: str, **arguments: Any) -> Callable[[], object]:
            _, loop = _stepper(stack, model)
            return lambda: getattr(plugin(), hook)(loop.adapter, **arguments)

        def wandb_table() -> None:
            with torch.no_grad():
                labels = model(batch[0]).argmax(1).tolist()
            rows = [
                [wandb.Image((x * 255).byte()), p, 0] for x, p in zip(batch[0], labels, strict=True)
            ]
            run.log({"predictions": wandb.Table(["input", "prediction", "truth"], rows)})

        _, predicting = _stepper(stack, model, hookbus.Predictions())
        meter, counts = Throughput(window_size=50), iter(range(1, 10**9))
        ours, idle_loop = hookbus.Throughput(), _stepper(stack, model)[1].adapter

        def lightning_meter() -> None:
            for _ in range(50):
                count = next(counts)
                meter.update(time=count, batches=count, samples=count * 8)
            run.log(meter.compute())

        def hookbus_meter() -> None:
            for _ in range(50):
                session_of(idle_loop.bus).recorder.begin_step(None)
                ours.batch_start(idle_loop)
                ours.batch_end(idle_loop, batch)

        pairs = {
            ("Predictions", "a wandb.Table of images"): (
                wandb_table,
                lambda: list(predicting.evaluate([batch])),
            ),
            ("LogModel", "mlflow.pytorch.log_model"): (
                lambda: mlflow.pytorch.log_model(
                    model, name="m", serialization_format="pickle", pip_requirements=[]
                ),
                once(hookbus.LogModel, "fit_end", error=None),
            ),
            ("ConfigSnapshot", "W&B's log_artifact, with no versions or commit"): (
                lambda: run.log_artifact("config.yaml", type="config"),
                once(lambda: hookbus.ConfigSnapshot("config.yaml"), "fit_start"),
            ),
            ("Throughput, 50 steps", "Lightning's Throughput to W&B"): (
                lightning_meter,
                hookbus_meter,
            ),
        }
        for names, calls in pairs.items():
            timers = {str(index): partial(seconds, call) for index, call in enumerate(calls)}
            theirs, own = alternate(timers, rounds + 2).values()
            yield *names, ms(theirs), ms(own), ratio(theirs, own)


def reading(rounds: int) -> Rows:
    from hookbus._cli.page import render

    times: dict[str, list[list[float]]] = {
        "read_run": [],
        "sync to TensorBoard": [],
        "the page": [],
    }
    for steps in (100_000, 1_000_000):
        with hookbus.Bus() as bus:
            for step in range(steps):
                bus.log({"train/loss": 1 / (step + 1), "optim/lr": 0.1, "epoch": 0.0}, step)
        run = hookbus.read_run(bus.path)
        times["read_run"].append(
            [seconds(partial(hookbus.read_run, bus.path)) for _ in range(rounds)]
        )
        times["the page"].append([seconds(partial(render, [run])) for _ in range(rounds)])
        times["sync to TensorBoard"].append([seconds(partial(sync, bus.path, ["tensorboard"]))])
    yield from header("What", "100,000 steps", "1,000,000 steps", "Times longer")
    for name, (short, long) in times.items():
        yield name, ms(short), ms(long), ratio(long, short)


def gpu(rounds: int) -> Rows:
    if not torch.cuda.is_available():
        yield ["Not run: there is no GPU."]
        return
    model, inputs = torchvision.models.resnet18().cuda(), torch.randn(64, 3, 224, 224).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)

    def fit(loop: TorchLoop) -> None:
        with loop:
            for x in loop.train([inputs] * 300):
                optimizer.zero_grad()
                loss = model(x).square().mean()
                loss.backward()
                optimizer.step()
                loop.record(loss)
        torch.cuda.synchronize()

    with hookbus.Bus(["tensorboard"], strict=True) as bus:
        loops = {
            "bare": TorchLoop(model, optimizer),
            "hookbus": bus.wrap(TorchLoop(model, optimizer)),
        }
        fit(loops["bare"])
        times = alternate({n: partial(seconds, partial(fit, x)) for n, x in loops.items()}, rounds)
    bare, ours = (statistics.median(found) / 300 for found in times.values())
    yield from header("Bare step", "With hookbus", "Added")
    yield ms([bare]), ms([ours]), f"{ours / bare - 1:.1%}"

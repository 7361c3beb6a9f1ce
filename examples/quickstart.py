"""Finds a rate and trains a digit classifier in three frameworks, logged to three trackers.

The data is scikit-learn's copy of the UCI handwritten digits, by E. Alpaydin and C. Kaynak.
Nothing is downloaded or uploaded. Everything is written under the working directory.
"""

import importlib.util
import logging
import os
import warnings
from functools import partial

import lightning
import torch
from fastai.basics import DataLoaders, Learner, accuracy
from fastai.callback import progress, schedule  # noqa: F401  These add methods to Learner.
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy, Loss
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset, random_split

import hookbus

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
warnings.filterwarnings("ignore", module="lightning")

EPOCHS = 5
torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
train_set, val_set = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2])
train_loader, val_loader = DataLoader(train_set, 32, shuffle=True), DataLoader(val_set, 128)
STEPS = EPOCHS * len(train_loader)
find_lr = partial(hookbus.find_lr, run_length=STEPS)


def new_model() -> nn.Module:
    return nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(576, 10))


def one_cycle(model: nn.Module) -> tuple[torch.optim.AdamW, torch.optim.lr_scheduler.OneCycleLR]:
    optimizer = torch.optim.AdamW(model.parameters())
    return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=STEPS)


def with_fastai(bus: hookbus.Bus) -> None:
    loaders = DataLoaders(train_loader, val_loader)
    learn = bus.wrap(Learner(loaders, new_model(), cross_entropy, metrics=accuracy))
    find_lr(learn).apply()
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(EPOCHS)


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = new_model()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(x)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        scores, labels = self(batch[0]), batch[1]
        self.log("val_loss", cross_entropy(scores, labels))
        self.log("val_accuracy", (scores.argmax(1) == labels).float().mean())

    def configure_optimizers(self) -> tuple[list[object], list[object]]:
        optimizer, scheduler = one_cycle(self)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def with_lightning(bus: hookbus.Bus) -> None:
    quiet = {
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = bus.wrap(lightning.Trainer(max_epochs=EPOCHS, devices=1, logger=False, **quiet))
    module = Classifier()
    find_lr(trainer, module, train_loader).apply()
    trainer.fit(module, train_loader, val_loader)


def with_ignite(bus: hookbus.Bus) -> None:
    model = new_model()
    optimizer, scheduler = one_cycle(model)
    engine = create_supervised_trainer(model, optimizer, cross_entropy)
    metrics = {"loss": Loss(cross_entropy), "accuracy": Accuracy()}
    evaluator = create_supervised_evaluator(model, metrics)
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: scheduler.step())
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(val_loader))
    bus.wrap(engine, model=model, optimizer=optimizer, evaluators={"val": evaluator})
    find_lr(engine, train_loader).apply()
    engine.run(train_loader, max_epochs=EPOCHS)


sinks = ["mlflow", hookbus.sink("wandb", mode="offline")]
if importlib.util.find_spec("aim"):
    sinks.append("aim")
else:
    print("Aim is left out: it has no wheels past Python 3.12.")

for name, train in {
    "fastai": with_fastai,
    "lightning": with_lightning,
    "ignite": with_ignite,
}.items():
    plugins = [hookbus.Watch(every=15), hookbus.Predictions(4)]
    with hookbus.Bus(sinks, plugins, project="digits", name=name, config={"trainer": name}) as bus:
        train(bus)
    scalars = hookbus.read_run(bus.path).scalars
    rate, score = scalars["lr_find/suggestion"].values[0], scalars["val/accuracy"].values[-1]
    print(f"{name}: rate {rate:.2g}, validation accuracy {score:.1%}\n")

print(f"""To look at the runs, from {os.getcwd()}:
  MLflow      mlflow ui --backend-store-uri sqlite:///mlflow.db
  Aim         aim up
  W&B         wandb leet wandb/latest-run   (`wandb sync wandb/offline-run-*` uploads them)
  No tracker  hookbus show latest --html run.html""")

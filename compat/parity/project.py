"""A small Lightning project, for config files to name."""

import lightning
import torch
import torchmetrics
from matplotlib import pyplot
from torch.utils.data import DataLoader, TensorDataset


class Digits(lightning.LightningDataModule):
    def __init__(self, batch_size: int = 8, noise: float = 0.1):
        super().__init__()
        self.save_hyperparameters()

    def _loader(self, count, seed):
        inputs = torch.randn(count, 1, 4, 4, generator=torch.Generator().manual_seed(seed))
        labels = inputs[:, 0, 0, :3].argmax(1)
        return DataLoader(TensorDataset(inputs, labels), self.hparams.batch_size)

    def train_dataloader(self):
        return self._loader(32, 0)

    def val_dataloader(self):
        return self._loader(20, 1)

    def test_dataloader(self):
        return [self._loader(12, 2), self._loader(9, 3)]


class Classifier(lightning.LightningModule):
    def __init__(self, width: int = 8, lr: float = 0.01):
        super().__init__()
        self.save_hyperparameters()
        layers = torch.nn.Linear(16, width), torch.nn.ReLU(), torch.nn.Linear(width, 3)
        self.net = torch.nn.Sequential(torch.nn.Flatten(), *layers)
        self.recall = torchmetrics.ClasswiseWrapper(
            torchmetrics.Recall("multiclass", num_classes=3, average=None), prefix="val_recall_"
        )

    def forward(self, x):
        return self.net(x)

    def _loss(self, batch):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, index):
        loss = self._loss(batch)
        self.log("train_loss", loss, on_epoch=True)
        if index == 0:
            self.logger.experiment.add_images("inputs", batch[0], self.global_step)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self._loss(batch), on_step=True, on_epoch=True)
        self.recall.update(self(batch[0]), batch[1])

    def on_validation_epoch_end(self):
        self.log_dict(self.recall.compute())
        self.recall.reset()
        weights = self.net[1].weight.detach()
        figure, axes = pyplot.subplots(figsize=(2, 2))
        axes.plot(weights[0])
        self.logger.experiment.add_figure("first_row", figure, self.global_step)
        self.logger.experiment.add_histogram("weights", weights, self.global_step)
        self.logger.log_metrics(
            {"sparsity": (weights.abs() < 0.1).float().mean()}, self.global_step
        )

    def test_step(self, batch, index, dataloader_idx):
        self.log("test_loss", self._loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=1)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}

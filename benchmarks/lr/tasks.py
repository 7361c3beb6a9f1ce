"""The tasks, and the full training that measures a rate on one."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from . import data
from .models import Bert, Recurrent, ResNet, Transformer, cnn, mlp

SHORT, LONG = 300, 1000
WARM_UP = 0.1


def loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Squared error for real targets, cross-entropy for classes."""
    if target.is_floating_point():
        return functional.mse_loss(prediction, target)
    return functional.cross_entropy(prediction.flatten(0, -2), target.flatten())


@dataclass(frozen=True)
class Task:
    """A model, its data and how it is trained, all but the rate."""

    name: str
    make_model: Callable[[], nn.Module]
    make_data: Callable[[], data.Split]
    adamw: bool
    steps: int
    batch_size: int = 32

    @property
    def default_rate(self) -> float:
        """What people use without a search."""
        return 1e-3 if self.adamw else 1e-2

    def start(self, seed: int) -> tuple[nn.Module, torch.optim.Optimizer]:
        """Seed torch, and build a new model and its optimizer."""
        self.make_data()
        torch.manual_seed(seed)
        model = self.make_model()
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        if self.adamw:
            return model, torch.optim.AdamW(weights, self.default_rate, fused=True)
        return model, torch.optim.SGD(weights, self.default_rate, momentum=0.9, fused=True)

    def loader(self) -> DataLoader:
        """The shuffling loader that a finder is given."""
        examples = TensorDataset(*self.make_data().train)
        return DataLoader(examples, self.batch_size, shuffle=True, drop_last=True)

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Shuffled batches without end, like the loader's but quicker."""
        x, y = self.make_data().train
        while True:
            for rows in torch.randperm(len(x)).unfold(0, self.batch_size, self.batch_size):
                yield x[rows], y[rows]

    def train(self, peak: float, seed: int) -> float:
        """Validation loss after linear warm-up and cosine decay. Infinite if it diverges."""
        model, optimizer = self.start(seed)
        warm = round(WARM_UP * self.steps)
        for step, (x, y) in zip(range(self.steps), self.batches(), strict=False):
            decay = (1 + math.cos(math.pi * (step - warm) / (self.steps - warm))) / 2
            optimizer.param_groups[0]["lr"] = peak * ((step + 1) / warm if step < warm else decay)
            value = loss(model(x), y)
            if not math.isfinite(value.item()):
                return math.inf
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
        x, y = self.make_data().valid
        with torch.no_grad():
            final = loss(model.eval()(x), y).item()
        return final if math.isfinite(final) else math.inf


ADAMW, SGD = True, False

# fmt: off
TUNING = (
    Task("mlp-digits", partial(mlp, 64, 64, 64, 10), data.digits, SGD, SHORT),
    Task("mlp-moved-digits-raw", partial(mlp, 144, 96, 64, 10),
         partial(data.moved_digits, 255.0), ADAMW, LONG),
    Task("mlp-friedman", partial(mlp, 10, 64, 64, 1), partial(data.friedman, True), ADAMW, SHORT),
    Task("mlp-friedman-raw", partial(mlp, 10, 64, 64, 1), partial(data.friedman, False),
         SGD, LONG),
    Task("mlp-norm-clusters", partial(mlp, 24, 96, 96, 8, norm=True, dropout=0.1),
         partial(data.clusters, True), SGD, LONG),
    Task("cnn-norm-moved-digits", partial(cnn, 10, norm=True), data.moved_digits, SGD, SHORT),
    Task("cnn-blobs", partial(cnn, 3, norm=False), data.blobs, ADAMW, LONG, 16),
    Task("lstm-characters", partial(Recurrent, nn.LSTM, 32, 32, every=True), data.characters,
         ADAMW, SHORT, 16),
    Task("lstm-waves", partial(Recurrent, nn.LSTM, None, 2, every=False), data.waves, SGD, SHORT),
    Task("transformer-characters", partial(Transformer, 32, 32, every=True, pre_norm=True),
         data.characters, ADAMW, LONG, 8),
    Task("transformer-most-common", partial(Transformer, 8, 8, every=False, pre_norm=False),
         data.most_common, SGD, SHORT, 16),
    Task("pretrained-bert-masked-words", Bert, data.masked_words, ADAMW, SHORT, 12),
)

# Fixed before the method was designed. Its handling of slow starts was added after seeing these.
SET_ASIDE = (
    Task("mlp-clusters-raw", partial(mlp, 24, 64, 64, 64, 8), partial(data.clusters, False),
         ADAMW, LONG),
    Task("cnn-moved-digits", partial(cnn, 10, norm=False), data.moved_digits, SGD, LONG, 16),
    Task("gru-most-common", partial(Recurrent, nn.GRU, 8, 8, every=False), data.most_common,
         ADAMW, SHORT),
    Task("rnn-characters", partial(Recurrent, nn.RNN, 32, 32, every=True), data.characters,
         SGD, LONG, 16),
    Task("transformer-waves-raw", partial(Transformer, None, 2, every=False, pre_norm=False),
         partial(data.waves, 10.0), ADAMW, SHORT, 16),
    Task("pretrained-resnet-moved-digits", ResNet, data.moved_digits, SGD, SHORT, 16),
)

# Fixed before that addition was written, and never used to tune the method.
FRESH = (
    Task("deep-mlp-clusters", partial(mlp, 24, 48, 48, 48, 48, 8), partial(data.clusters, True),
         SGD, LONG, 16),
    Task("mlp-dropout-waves-raw", partial(mlp, 12, 96, 96, 2, dropout=0.1),
         partial(data.waves, 30.0), ADAMW, LONG),
    Task("cnn-moved-digits-raw", partial(cnn, 10, norm=False), partial(data.moved_digits, 16.0),
         ADAMW, SHORT),
    Task("cnn-norm-blobs", partial(cnn, 3, norm=True), data.blobs, SGD, SHORT, 16),
    Task("lstm-most-common", partial(Recurrent, nn.LSTM, 8, 8, every=False), data.most_common,
         SGD, SHORT),
    Task("transformer-post-norm-characters",
         partial(Transformer, 32, 32, every=True, pre_norm=False), data.characters,
         ADAMW, SHORT, 16),
)
# fmt: on

TASKS = {task.name: task for task in TUNING + SET_ASIDE + FRESH}

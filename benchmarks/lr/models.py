"""The models. Each maps a batch of inputs to predictions, with classes on the last axis."""

import copy
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor, nn

from .data import BERT

RESNET = "timm/resnet18.a1_in1k"


def mlp(*widths: int, norm: bool = False, dropout: float = 0.0) -> nn.Module:
    """Linear layers with ReLU between them."""
    layers: list[nn.Module] = [nn.Flatten()]
    for before, after in pairwise(widths[:-1]):
        layers.append(nn.Linear(before, after))
        if norm:
            layers.append(nn.BatchNorm1d(after))
        layers.append(nn.ReLU())
        if dropout:
            layers.append(nn.Dropout(dropout))
    return nn.Sequential(*layers, nn.Linear(*widths[-2:]))


def cnn(outputs: int, norm: bool) -> nn.Module:
    """Two strided convolutions and two linear layers, for 12 by 12 images."""
    layers: list[nn.Module] = []
    for before, after in pairwise((1, 12, 24)):
        layers.append(nn.Conv2d(before, after, 3, stride=2, padding=1))
        if norm:
            layers.append(nn.BatchNorm2d(after))
        layers.append(nn.ReLU())
    return nn.Sequential(*layers, mlp(24 * 9, 48, outputs))


def _reader(tokens: int | None, width: int) -> nn.Module:
    return nn.Embedding(tokens, width) if tokens else nn.Linear(1, width)


class Recurrent(nn.Module):
    """One recurrent layer that predicts at every position, or at the last."""

    def __init__(self, cell: type, tokens: int | None, outputs: int, every: bool) -> None:
        super().__init__()
        self.read = _reader(tokens, 16)
        self.cell = cell(16, 48, batch_first=True)
        self.head = nn.Linear(48, outputs)
        self.every = every

    def forward(self, x: Tensor) -> Tensor:
        states = self.cell(self.read(x))[0]
        return self.head(states if self.every else states[:, -1])


class Transformer(nn.Module):
    """One encoder layer. It is causal if it predicts at every position, and else averages."""

    def __init__(self, tokens: int | None, outputs: int, every: bool, pre_norm: bool) -> None:
        super().__init__()
        self.read = _reader(tokens, 32)
        self.places = nn.Parameter(0.3 * torch.randn(16, 32))
        self.layer = nn.TransformerEncoderLayer(
            32, 2, 64, dropout=0.0, batch_first=True, norm_first=pre_norm
        )
        self.head = nn.Linear(32, outputs)
        self.every = every

    def forward(self, x: Tensor) -> Tensor:
        length = x.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length) if self.every else None
        states = self.layer(self.read(x) + self.places[:length], mask, is_causal=self.every)
        return self.head(states if self.every else states.mean(1))


@cache
def _bert() -> nn.Module:
    from transformers import BertModel

    bert = BertModel.from_pretrained(BERT, add_pooling_layer=False)
    bert.embeddings.requires_grad_(False)
    return bert


class Bert(nn.Module):
    """Pretrained BERT-Tiny with frozen embeddings and a new head on the masked word."""

    def __init__(self) -> None:
        super().__init__()
        with torch.random.fork_rng():  # Only the first call loads, and that draws numbers.
            self.bert = copy.deepcopy(_bert()).train()
        self.head = nn.Linear(128, 32)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.bert(x).last_hidden_state[:, 4])


@cache
def _resnet() -> nn.Module:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torchvision.models import resnet18

    net = resnet18()
    net.load_state_dict(load_file(hf_hub_download(RESNET, "model.safetensors")))
    return nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool, net.layer1[0])


class ResNet(nn.Module):
    """The stem and first block of a pretrained ResNet-18, with a new ten-class head."""

    def __init__(self) -> None:
        super().__init__()
        with torch.random.fork_rng():
            self.body = copy.deepcopy(_resnet())
        self.head = nn.Linear(64 * 9, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x.expand(-1, 3, -1, -1)).flatten(1))

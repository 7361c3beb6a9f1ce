"""The data sets: bundled with scikit-learn or Python, or generated from a fixed seed."""

import re
from functools import cache
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from sklearn import datasets
from torch import Tensor
from torch.nn import functional

BERT = "google/bert_uncased_L-2_H-128_A-2"


class Split(NamedTuple):
    """Inputs and targets to train on, and others to validate on."""

    train: tuple[Tensor, Tensor]
    valid: tuple[Tensor, Tensor]


def _random(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _split(x: Tensor, y: Tensor, held_out: int = 1000) -> Split:
    order = torch.randperm(len(x), generator=_random(0))
    train, valid = order[held_out:], order[:held_out]
    return Split((x[train], y[train]), (x[valid], y[valid]))


def _digits() -> Split:
    x, y = datasets.load_digits(return_X_y=True)
    return _split(torch.tensor(x, dtype=torch.float32), torch.tensor(y), held_out=500)


@cache
def digits() -> Split:
    """Handwritten digits as 64 values from 0 to 1. Small enough to overfit."""
    return Split(*((x / 16, y) for x, y in _digits()))


@cache
def moved_digits(scale: float = 1.0) -> Split:
    """Each digit at several places on a noisy 12 by 12 canvas."""
    random = _random(1)

    def move(x: Tensor, y: Tensor, copies: int) -> tuple[Tensor, Tensor]:
        canvas = torch.zeros(len(x) * copies, 1, 12, 12)
        corners = torch.randint(5, (len(canvas), 2), generator=random).tolist()
        for index, (top, left) in enumerate(corners):
            canvas[index, 0, top : top + 8, left : left + 8] = x[index % len(x)].view(8, 8) / 16
        noise = 0.15 * torch.randn(canvas.shape, generator=random)
        return scale * (canvas + noise), y.repeat(copies)

    train, valid = _digits()
    return Split(move(*train, copies=8), move(*valid, copies=2))


@cache
def friedman(scaled: bool) -> Split:
    """Friedman's first regression problem, standardised or with columns of mixed scale."""
    x, y = (
        torch.tensor(values, dtype=torch.float32)
        for values in datasets.make_friedman1(9000, noise=0.7, random_state=0)
    )
    if scaled:
        return _split((x - x.mean(0)) / x.std(0), ((y - y.mean()) / y.std())[:, None])
    return _split(x * torch.logspace(0, 1.3, 10).flip(0), y[:, None])


@cache
def clusters(scaled: bool) -> Split:
    """Eight classes of three Gaussian clusters each."""
    x, y = datasets.make_classification(
        12000, 24, n_informative=12, n_classes=8, n_clusters_per_class=3, class_sep=1.6,
        random_state=0,
    )  # fmt: skip
    x = torch.tensor(x, dtype=torch.float32)
    x = x / x.std(0) if scaled else (x + 3) * torch.logspace(0, 1.5, 24)
    return _split(x, torch.tensor(y))


@cache
def blobs() -> Split:
    """A blurred spot in a noisy image. The targets are its position and width."""
    random = _random(2)
    y = torch.rand(9000, 3, generator=random) * 2 - 1
    axis = torch.linspace(-1.5, 1.5, 12)
    row, column, width = (y[:, index, None, None] for index in range(3))
    distance = (axis[:, None] - row) ** 2 + (axis - column) ** 2
    x = torch.exp(-distance / (0.5 + 0.2 * width) ** 2)
    return _split((x + 0.15 * torch.randn(x.shape, generator=random))[:, None], y)


@cache
def waves(scale: float = 1.0) -> Split:
    """Twelve noisy samples of a sum of two sines. The targets are the next two."""
    random = _random(3)
    speed = 0.2 + torch.rand(9000, 2, 1, generator=random)
    phase = 6.283 * torch.rand(9000, 2, 1, generator=random)
    series = torch.sin(speed * torch.arange(14) + phase).sum(1)
    x = series[:, :12] + 0.05 * torch.randn(9000, 12, generator=random)
    return _split(scale * x[..., None], series[:, 12:])


@cache
def most_common() -> Split:
    """Twelve tokens out of eight. The target is the most frequent, the lowest in a tie."""
    x = torch.randint(8, (12000, 12), generator=_random(4))
    return _split(x, functional.one_hot(x).sum(1).argmax(1))


def _manual() -> str:
    """The Python language reference, without the paragraphs that topics repeat."""
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    return re.sub(r"\s+", " ", " ".join(dict.fromkeys(paragraphs))).lower()


@cache
def characters() -> Split:
    """Sixteen characters of the Python language reference. The targets are their successors."""
    alphabet = ' abcdefghijklmnopqrstuvwxyz.,"('
    codes = torch.tensor([alphabet.find(character) + 1 for character in _manual()])
    windows = codes.unfold(0, 17, 17)
    return _split(windows[:, :-1], windows[:, 1:], held_out=500)


@cache
def masked_words() -> Split:
    """Seven word pieces of the Python language reference, with a common one masked mid-way."""
    from huggingface_hub import hf_hub_download
    from tokenizers import BertWordPieceTokenizer

    tokenizer = BertWordPieceTokenizer(hf_hub_download(BERT, "vocab.txt"))
    words = " ".join(re.findall("[a-z]+", _manual()))
    pieces = torch.tensor(tokenizer.encode(words, add_special_tokens=False).ids)
    common = pieces.bincount().argsort(descending=True, stable=True)[:32]
    windows = pieces.unfold(0, 7, 4)
    rows, y = (windows[:, 3, None] == common).nonzero(as_tuple=True)
    x = windows[rows]
    x[:, 3] = tokenizer.token_to_id("[MASK]")
    x = functional.pad(x, (1, 0), value=tokenizer.token_to_id("[CLS]"))
    return _split(functional.pad(x, (0, 1), value=tokenizer.token_to_id("[SEP]")), y, held_out=800)

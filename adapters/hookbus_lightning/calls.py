"""Reads the calls of a Lightning logger, and of a writer in TensorBoard's manner."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hookbus import Audio, Histogram, Image, Table, Text


class Call(NamedTuple):
    values: Mapping[str, Any]
    step: Any = None
    params: Any = None


def log_metrics(metrics: Mapping[str, Any], step: Any = None) -> Call:
    return Call(metrics, step)


def log_hyperparams(params: Any, metrics: Any = None, step: Any = None, *_: Any, **__: Any) -> Call:
    return Call(metrics if isinstance(metrics, Mapping) else {}, step, params)


def log_image(key: str, images: Sequence[Any], step: Any = None, **options: Any) -> Call:
    captions = options.get("caption") or [None] * len(images)
    return Call(_numbered(key, list(map(Image, images, captions))), step)


def log_table(
    key: str, columns: Any = None, data: Any = None, dataframe: Any = None, step: Any = None
) -> Call:
    return Call({key: Table(data if dataframe is None else dataframe, columns)}, step)


def add_scalar(tag: str, scalar_value: Any, global_step: Any = None, *_: Any, **__: Any) -> Call:
    return Call({tag: scalar_value}, global_step)


def add_scalars(
    main_tag: str, tag_scalar_dict: Any, global_step: Any = None, *_: Any, **__: Any
) -> Call:
    return Call({f"{main_tag}/{tag}": value for tag, value in tag_scalar_dict.items()}, global_step)


def add_hparams(hparam_dict: Any, metric_dict: Any, *_: Any, **options: Any) -> Call:
    return Call(metric_dict, options.get("global_step"), hparam_dict)


def add_image(
    tag: str,
    img_tensor: Any,
    global_step: Any = None,
    walltime: Any = None,
    dataformats: str = "CHW",
) -> Call:
    pixels = torch.stack(img_tensor) if isinstance(img_tensor, list) else img_tensor
    pixels = pixels if torch.is_tensor(pixels) else torch.from_numpy(pixels.copy())
    axes = dataformats.upper()
    if "C" not in axes:
        pixels, axes = pixels[None], "C" + axes
    if len(axes) != pixels.ndim:
        raise ValueError(f"its shape does not have the axes {dataformats}.")
    picture = pixels.permute([axes.index(axis) for axis in "NCHW" if axis in axes])
    return Call({tag: Image(picture)}, global_step)


def add_images(
    tag: str,
    img_tensor: Any,
    global_step: Any = None,
    walltime: Any = None,
    dataformats: str = "NCHW",
) -> Call:
    return add_image(tag, img_tensor, global_step, walltime, dataformats)


def add_figure(tag: str, figure: Any, global_step: Any = None, *_: Any, **__: Any) -> Call:
    figures = figure if isinstance(figure, list) else [figure]
    return Call(_numbered(tag, list(map(Image, figures))), global_step)


def add_histogram(tag: str, values: Any, global_step: Any = None, *_: Any, **__: Any) -> Call:
    return Call({tag: Histogram(values)}, global_step)


def add_text(tag: str, text_string: str, global_step: Any = None, *_: Any, **__: Any) -> Call:
    return Call({tag: Text(text_string)}, global_step)


def add_audio(
    tag: str, snd_tensor: Any, global_step: Any = None, sample_rate: int = 44100, *_: Any, **__: Any
) -> Call:
    return Call({tag: Audio(snd_tensor.squeeze(), sample_rate)}, global_step)


def add_embedding(
    mat: Any,
    metadata: Any = None,
    label_img: Any = None,
    global_step: Any = None,
    tag: str = "default",
    metadata_header: Any = None,
) -> Call:
    labels = range(len(mat)) if metadata is None else metadata
    rows = [[str(label), *row] for label, row in zip(labels, mat.tolist(), strict=True)]
    columns = ["label", *map(str, range(mat.shape[1]))]
    return Call({f"embeddings/{tag}": Table(rows, columns)}, global_step)


def _numbered(name: str, items: Sequence[Any]) -> dict[str, Any]:
    return {name if len(items) == 1 else f"{name}/{i}": item for i, item in enumerate(items)}


Readers = dict[str, Callable[..., Call] | None]
LOGGER: Readers = {
    "log_metrics": log_metrics,
    "log_hyperparams": log_hyperparams,
    "log_image": log_image,
    "log_table": log_table,
    "log_text": log_table,
}
EXPERIMENT: Readers = {
    "add_scalar": add_scalar,
    "add_scalars": add_scalars,
    "add_hparams": add_hparams,
    "add_image": add_image,
    "add_images": add_images,
    "add_figure": add_figure,
    "add_histogram": add_histogram,
    "add_text": add_text,
    "add_audio": add_audio,
    "add_embedding": add_embedding,
    **dict.fromkeys(("add_video", "add_mesh", "add_pr_curve", "add_image_with_boxes")),
}
"""A method without a reader is reported."""

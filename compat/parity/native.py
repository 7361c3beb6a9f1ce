"""Reads what a framework's own TensorBoard logger stored."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from tensorboard.backend.event_processing.event_accumulator import (
    STORE_EVERYTHING_SIZE_GUIDANCE,
    EventAccumulator,
)


@dataclass
class Native:
    scalars: dict = field(default_factory=dict)
    """Each name's steps and values."""
    media: dict = field(default_factory=dict)
    """How many images or histograms each name has."""
    params: dict = field(default_factory=dict)


def read(folder):
    found = Native()
    for path in sorted({file.parent for file in Path(folder).rglob("events.out.tfevents.*")}):
        events = EventAccumulator(
            str(path), STORE_EVERYTHING_SIZE_GUIDANCE, purge_orphaned_data=False
        ).Reload()
        tags = events.Tags()
        for tag in tags["scalars"]:
            found.scalars.setdefault(tag, []).extend((e.step, e.value) for e in events.Scalars(tag))
        for kind, reader in {"images": events.Images, "histograms": events.Histograms}.items():
            found.media.update({tag: len(reader(tag)) for tag in tags[kind]})
        for tag in ("model_config/text_summary", "args/text_summary"):
            if tag in tags["tensors"]:
                found.params.update(json.loads(events.Tensors(tag)[0].tensor_proto.string_val[0]))
    for file in Path(folder).rglob("hparams.yaml"):
        found.params.update(yaml.load(file.read_text(), _PlainLoader) or {})
    found.scalars.pop("hp_metric", None)  # A placeholder of Lightning's, always -1.
    return found


OBJECT = object()
"""Stands for a param that is no plain data. Only its presence is checked."""


class _PlainLoader(yaml.SafeLoader):
    pass


_PlainLoader.add_multi_constructor("tag:yaml.org,2002:python/", lambda *_: OBJECT)

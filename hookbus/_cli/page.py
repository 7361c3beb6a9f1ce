"""One self-contained page for one or more runs. It has no script, and loads nothing."""

import base64
import html
import io
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import PIL.Image

from hookbus import records
from hookbus._cli import charts
from hookbus._cli.summary import describe_sink, details, headline_first
from hookbus._cli.terminal import when
from hookbus._journal.contents import Contents
from hookbus.sinkkit._names import shorten

_POINTS_IN_ALL = 150_000
_POINTS_IN_A_CURVE = 1400
_COLUMNS_IN_ALL = 4000
_MOST_STEPS_OF_MEDIA = 6
_MOST_ROWS = 100
_LARGEST_SIDE = 900
_EMBEDDED_BYTES = 20 * 2**20
_SECTIONS = {
    "optim": "Schedules",
    "gradients": "Layers",
    "weights": "Layers",
    "lr_find": "Rate search",
}
_ORDER = ("Curves", "Schedules", "Rate search", "Media", "Histograms", "Layers")


@dataclass
class _Card:
    name: str
    run: int | None = None
    chart: charts.Chart | None = None
    media: list[Any] = field(default_factory=list)
    note: str = ""


def render(runs: Sequence[Contents]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hookbus._cli", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    sections: dict[str, list[_Card]] = {title: [] for title in _ORDER}
    for title, card in (*_curves(runs), *_media(runs)):
        sections[title].append(card)
    sections["Rate search"].sort(key=lambda card: card.name != "lr_find/plot")
    names = dict.fromkeys(name for run in runs for name in run.params)
    params = {n: [shorten(str(run.params.get(n, "")), 2000) for run in runs] for n in names}
    return environment.get_template("page.html").render(
        runs=[details(run) for run in runs],
        sections={title: cards for title, cards in sections.items() if cards},
        differing={name: values for name, values in params.items() if len(set(values)) > 1},
        shared={name: values[:1] for name, values in params.items() if len(set(values)) == 1},
        box=charts,
        most_rows=_MOST_ROWS,
        embed=_Embedder(),
        when=when,
        describe_sink=describe_sink,
    )


def notebook_frame(run: Contents) -> str:
    """In a frame of its own, so that the page's styles and the notebook's stay apart."""
    style = "width:100%;height:640px;border:1px solid #8884"
    return f'<iframe sandbox style="{style}" srcdoc="{html.escape(render([run]))}"></iframe>'


def _section(name: str, default: str) -> str:
    return "Schedules" if "/schedule/" in name else _SECTIONS.get(name.partition("/")[0], default)


def _curves(runs: Sequence[Contents]) -> list[tuple[str, _Card]]:
    lengths = [len(series.values) for run in runs for series in run.scalars.values()]
    most = _POINTS_IN_A_CURVE
    while most > 20 and sum(min(length, most) for length in lengths) > _POINTS_IN_ALL:
        most = most * 3 // 4
    cards = []
    for name in sorted({name for run in runs for name in run.scalars}, key=headline_first):
        found = {i: run.scalars[name] for i, run in enumerate(runs) if name in run.scalars}
        chart = charts.line_chart({i: (s.steps, s.values) for i, s in found.items()}, most)
        note = "last " + ", ".join(f"{series.values[-1]:.4g}" for series in found.values())
        cards.append((_section(name, "Curves"), _Card(name, chart=chart, note=note)))
    return cards


def _media(runs: Sequence[Contents]) -> list[tuple[str, _Card]]:
    groups: defaultdict[tuple[str, str, int], list[Any]] = defaultdict(list)
    for index, run in enumerate(runs):
        for record in run.media:
            groups[record.name, record.kind, index].append(record)
    columns = math.ceil(_COLUMNS_IN_ALL / max(sum(kind == "histogram" for _, kind, _ in groups), 1))
    cards = []
    for (name, kind, index), logged in sorted(groups.items()):
        if kind == "histogram":
            cards.append(("Histograms", _Card(name, index, charts.heat_map(logged, columns))))
        else:
            shown = charts.spaced(logged, _MOST_STEPS_OF_MEDIA)[::-1]
            note = f"{len(shown)} of {len(logged)}" if len(shown) < len(logged) else ""
            cards.append((_section(name, "Media"), _Card(name, index, media=shown, note=note)))
    return cards


class _Embedder:
    """Turns files into data URLs, until the page is as large as a browser takes in its stride."""

    def __init__(self) -> None:
        self._left = _EMBEDDED_BYTES

    def __call__(self, record: Any) -> str | None:
        if self._left <= 0:
            return None
        try:
            if isinstance(record, records.Image | records.ImageCell):
                kind, content = "image/png", _reduced(record.path)
            elif record.path.stat().st_size > self._left:
                return None
            else:
                kind = "audio/wav" if isinstance(record, records.Audio) else "application/json"
                content = record.path.read_bytes()
        except OSError:
            return None
        self._left -= len(content)
        return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _reduced(path: Path) -> bytes:
    content = io.BytesIO()
    with PIL.Image.open(path, formats=["png"]) as image:
        image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
        image.save(content, "png")
    return content.getvalue()

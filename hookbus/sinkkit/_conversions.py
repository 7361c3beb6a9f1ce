"""Plain forms of records, for the sinks whose tracker has no type for them."""

import html
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hookbus import records
from hookbus._text.messages import printable
from hookbus.sinkkit._names import path_name


def unique_name(record: Any) -> str:
    """A relative path without a suffix that no other record has, and that each replay repeats."""
    return f"{path_name(record.name)}/step-{record.step:06d}-{record.id}"


def table_json(table: records.Table, image: Callable[[records.ImageCell, int], Any]) -> bytes:
    """Columns and rows, as pandas reads with `orient="split"`. `image` stores a numbered cell."""
    width = len(table.columns)
    data = [
        [
            image(cell, r * width + c) if isinstance(cell, records.ImageCell) else cell
            for c, cell in enumerate(row)
        ]
        for r, row in enumerate(table.rows)
    ]
    return json.dumps({"columns": table.columns, "data": data}).encode()


def table_markdown(
    table: records.Table, rows: int, image: Callable[[records.ImageCell], str]
) -> str:
    """The first `rows` rows, with the user's text escaped."""

    def line(cells: Any) -> str:
        texts = (
            image(c) if isinstance(c, records.ImageCell) else escape_markdown(c) for c in cells
        )
        return f"| {' | '.join(texts)} |"

    lines = [
        line(table.columns),
        "|" + " --- |" * len(table.columns),
        *map(line, table.rows[:rows]),
    ]
    if len(table.rows) > rows:
        lines.append(f"\nThe first {rows:,} of {len(table.rows):,} rows.")
    return "\n".join(lines)


def escape_markdown(value: object) -> str:
    special = "\\`*_{}[]()#!|<>&~\n\r"
    return "".join(f"&#{ord(c)};" if c in special else c for c in str(value))


def plotly_figure(record: records.Figure) -> Any:
    """The figure, with its caption under it."""
    import plotly.io

    figure = plotly.io.read_json(record.path)
    if record.caption:
        place = {"xref": "paper", "yref": "paper", "x": 0.5, "y": -0.15}
        figure.add_annotation(text=html.escape(record.caption), showarrow=False, **place)
    return figure


def figure_html(record: records.Figure) -> str:
    """A page that shows the figure with no network."""
    return str(plotly_figure(record).to_html())


def compress_png(source: Path, target: Any) -> None:
    """The journal's PNG files are not compressed, to spare the training thread."""
    import PIL.Image

    with PIL.Image.open(source) as image:
        image.save(target, "png")


def store_files(record: Any, folder: Path) -> Path:
    """Write a record into `folder` as ordinary files. Doing so again changes nothing."""
    target = folder / unique_name(record)
    target.mkdir(parents=True, exist_ok=True)
    if isinstance(record, records.Table):

        def image(cell: records.ImageCell, number: int) -> dict[str, str]:
            compress_png(cell.path, target / f"{number}.png")
            return {"image": f"{number}.png", "caption": cell.caption}

        (target / "table.json").write_bytes(table_json(record, image))
    elif isinstance(record, records.Figure):
        (target / "figure.html").write_text(figure_html(record), encoding="utf-8")
    elif record.path.is_dir():
        shutil.copytree(record.path, target, dirs_exist_ok=True)
    else:
        shutil.copyfile(record.path, target / record.path.name)
    return target


def description(record: records.Artifact | records.Model) -> dict[str, Any]:
    kind = record.type if isinstance(record, records.Artifact) else "model"
    return {"name": record.name, "type": kind, "aliases": list(record.aliases), "step": record.step}


def histogram_svg(record: records.Histogram, data: str) -> str:
    """A picture that any browser shows, with `data` inside it as its metadata."""
    width, tallest = 480 / len(record.counts), max(*record.counts, 1)
    bars = "".join(
        f"M{10 + i * width:.1f} 200v{-170 * count / tallest:.1f}h{width:.1f}V200z"
        for i, count in enumerate(record.counts)
    )
    title = html.escape(printable(f"{record.name} at step {record.step}"))
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" width="500" height="224" font-size="12" '
        f'font-family="sans-serif"><metadata>{html.escape(data, quote=False)}</metadata>'
        f'<rect width="500" height="224" fill="white"/><path d="{bars}" fill="steelblue"/>'
        f'<text x="10" y="18">{title}</text><text x="10" y="216">{record.low:.4g}</text>'
        f'<text x="490" y="216" text-anchor="end">{record.high:.4g}</text></svg>'
    )

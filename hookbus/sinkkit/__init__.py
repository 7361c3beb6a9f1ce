"""What sinks share. docs/sinks.md describes each name."""

from hookbus.errors import expect, expect_count, expect_text, require
from hookbus.sinkkit._conversions import (
    compress_png,
    description,
    escape_markdown,
    figure_html,
    histogram_svg,
    plotly_figure,
    store_files,
    table_json,
    table_markdown,
    unique_name,
)
from hookbus.sinkkit._names import digest, new_params, path_name, sanitize_name, shorten
from hookbus.sinkkit._writer import RecordWriter

__all__ = [
    "RecordWriter",
    "compress_png",
    "description",
    "digest",
    "escape_markdown",
    "expect",
    "expect_count",
    "expect_text",
    "figure_html",
    "histogram_svg",
    "new_params",
    "path_name",
    "plotly_figure",
    "require",
    "sanitize_name",
    "shorten",
    "store_files",
    "table_json",
    "table_markdown",
    "unique_name",
]

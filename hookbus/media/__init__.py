"""The values other than numbers that `bus.log` takes, and what helps to make them."""

from hookbus._text.masking import mask_text
from hookbus.media.audio import Audio
from hookbus.media.base import Media
from hookbus.media.histogram import MOST_BINS, Histogram, bin_range, count_bins
from hookbus.media.image import Image
from hookbus.media.plots import add_legend, new_figure, style_axes
from hookbus.media.table import Table
from hookbus.media.text import Text
from hookbus.media.thinning import thin

__all__ = [
    "MOST_BINS",
    "Audio",
    "Histogram",
    "Image",
    "Media",
    "Table",
    "Text",
    "add_legend",
    "bin_range",
    "count_bins",
    "mask_text",
    "new_figure",
    "style_axes",
    "thin",
]
